"""Rewrites the quantization that a file only implies as explicit nodes."""
