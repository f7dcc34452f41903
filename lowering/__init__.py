"""Lowers a graph to JAX. Shape inference is the same lowering, run abstractly."""
