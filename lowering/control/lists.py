"""The value of a TensorArray."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from mnnjax.lowering.interpreter.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class TensorList(Tensor):
    """Its elements lie end to end in `data`, as in MNN, which is what a graph output shows."""

    shapes: tuple[tuple[int, ...], ...] = ()
    growable: bool = False
    blank: bool = False  # nothing is written yet, so the elements have no shapes of their own

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(map(math.prod, self.shapes))]
