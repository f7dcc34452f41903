"""Array algorithms that several ops share. Each takes NumPy or JAX arrays."""
