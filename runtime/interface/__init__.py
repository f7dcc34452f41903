"""Validates what a caller passes to a model (arrays, names, shapes, options), and describes its outputs."""
