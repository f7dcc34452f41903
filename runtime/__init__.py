"""Compiles and runs models."""
