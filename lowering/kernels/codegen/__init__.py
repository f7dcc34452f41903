"""The builder that kernels are written in, and their compilation to object code."""
