"""Bounds on what a model may ask for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral

from mnnjax.frontend.errors import InputError, LimitError

MAX_RANK = 16  # twice MNN's own; lowerings add axes, and NumPy takes 64


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Pass larger values to `load` for a model that really needs them."""

    ops: int = 200_000  # a subgraph's ops count once for each op that calls it
    subgraph_depth: int = 12
    tensor_bytes: int = 8 << 30
    weight_growth: int = 64  # decoded weights, as a multiple of the files' size
    loop_iterations: int = 1_000_000
    host_iterations: int = 20_000  # a loop's steps are far slower in NumPy than in XLA

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, Integral) or int(value) < 0:
                raise InputError(f"the limit {field.name} must be a non-negative integer, got {value!r}")
            object.__setattr__(self, field.name, int(value))

    def check(self, limit: str, amount: int, what: str) -> None:
        """Raise LimitError if `amount` exceeds the field named `limit`."""
        if amount > getattr(self, limit):
            raise LimitError(
                f"{what} needs {amount:,}, past the limit {limit}={getattr(self, limit):,}; "
                f"raise it with load(..., limits=Limits({limit}=...)) or --limit {limit}=..."
            )

    def check_tensor(self, shape: Sequence[int | None], item_size: int, what: str) -> None:
        """Empty and dynamic axes count as 1, since the others must still be addressable."""
        if len(shape) > MAX_RANK:
            raise LimitError(f"{what} has {len(shape)} axes; at most {MAX_RANK} are supported")
        self.check("tensor_bytes", item_size * math.prod(size or 1 for size in shape), what)
