"""Writes a model as one file: for mnnjax, for JAX alone, or for other compilers."""
