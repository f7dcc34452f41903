"""Tools to inspect, probe, compare and profile a model. `methods.py` lists them."""

from collections.abc import Mapping, Sequence

Shapes = Mapping[str, Sequence[int]]
