"""Compiles a graph for given input shapes, and runs the result. Start at `pipeline.py`."""
