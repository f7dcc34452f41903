"""The `.mnn` format, the graph and its merge passes. Nothing here imports JAX."""
