"""Assigns offsets in one arena to the buffers of a sequence of launches. Sizes may be expressions."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mnnjax.frontend.io.memory import ALIGNMENT
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.expressions import get_example, max_size
from mnnjax.lowering.kernels.launch import Launch


class ArenaPlan(NamedTuple):
    offsets: dict[Any, Any]  # in bytes, by buffer
    byte_count: Any


def plan_arena(launches: Sequence[Launch], is_in_arena: Callable[[Any], bool]) -> ArenaPlan:
    """Give each buffer, largest first, the first slot that is free from its first launch to its last.

    It is centered there. Threads divide all buffers in the same proportions, so most addresses stay with
    one core, and a write seldom has to take a line from another core's cache.
    """
    sizes: dict[Any, Any] = {}
    lifetimes: dict[Any, list[int]] = {}
    for index, launch in enumerate(launches):
        for view in launch.get_views():
            if not isinstance(buffer := view.buffer, np.ndarray) and is_in_arena(buffer):
                if buffer not in sizes:
                    sizes[buffer] = ceil_div(view.buffer_size * view.dtype.itemsize, ALIGNMENT) * ALIGNMENT
                lifetimes.setdefault(buffer, [index, index])[1] = index
    buffers = sorted(sizes, key=lambda buffer: -get_example(sizes[buffer]))
    first_uses, last_uses = np.array([*map(lifetimes.get, buffers)], np.int32).reshape(-1, 2).T.copy()
    slots, slot_sizes = np.zeros(len(buffers), np.int32), list[Any]()
    for index, buffer in enumerate(buffers):
        is_live = (first_uses[:index] <= last_uses[index]) & (last_uses[:index] >= first_uses[index])
        slots[index] = slot = np.bincount(slots[:index][is_live], minlength=len(slot_sizes) + 1).argmin()
        if slot == len(slot_sizes):
            slot_sizes.append(sizes[buffer])
        slot_sizes[slot] = max_size(slot_sizes[slot], sizes[buffer])
    starts = [*accumulate(slot_sizes, initial=0)]
    offsets = {
        buffer: starts[slot] + (slot_sizes[slot] - sizes[buffer]) // (2 * ALIGNMENT) * ALIGNMENT
        for buffer, slot in zip(buffers, slots.tolist(), strict=True)
    }
    return ArenaPlan(offsets, starts[-1])
