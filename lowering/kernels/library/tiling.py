"""How kernels divide their work: channels into panels of vectors, and index ranges into tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import Index, Value, minimum, to_index
from mnnjax.lowering.kernels.expressions import fit_width, max_size, min_size, select_if_greater, truncate

_MIN_PARALLEL_CYCLES = 3_000  # less work doesn't repay the synchronization
_TASK_CYCLES = 20_000
MAX_TASKS_PER_THREAD = 16


@dataclass(frozen=True)
class Panel:
    """A run of `width` channels, held in vectors.

    Nothing is masked. Where the width is no multiple of the vector length, the last vector overlaps the one
    before it, and likewise the last panel of a row. Overlapping lanes compute and store the same values.
    """

    width: int
    lanes: int  # per vector

    @staticmethod
    def fit(channel_count: int, vector_count: int, lanes: int) -> Panel:
        """Return the panel of at most `vector_count` vectors that fits in `channel_count` channels."""
        width = fit_width(channel_count, vector_count * lanes)
        return Panel(width, min(width, lanes))

    @property
    def offsets(self) -> list[int]:
        """The first channel of each vector."""
        return [min(offset, self.width - self.lanes) for offset in range(0, self.width, self.lanes)]

    @property
    def vector_count(self) -> int:
        return len(self.offsets)

    def get_start(self, index: Value, channel_count: Index) -> Value:
        """Return the first channel of panel number `index`."""
        return minimum(index * self.width, channel_count - self.width)

    def list_channels(self, channel_count: int) -> list[int]:
        """Return the channel in each lane of each vector of each panel."""
        starts = (min(start, channel_count - self.width) for start in range(0, channel_count, self.width))
        return [
            start + offset + lane for start in starts for offset in self.offsets for lane in range(self.lanes)
        ]


class Partition(NamedTuple):
    """The range from `start` to `size`, in `part_count` nearly equal parts that are multiples of `step`."""

    size: Any
    part_count: Any
    step: Any = 1
    start: Any = 0

    @staticmethod
    def create(size: int, max_part_count: int, step: int = 1) -> Partition:
        return Partition(size, max_size(min_size(max_part_count, ceil_div(size, step)), 1), step)

    def get_range(self, part: Index) -> tuple[Value, Value]:
        step_count = ceil_div(self.size - self.start, self.step)
        start, stop = (
            index * step_count // self.part_count * self.step + self.start for index in (part, part + 1)
        )
        return start, minimum(stop, self.size)


def count_tasks(*partitions: Partition) -> int:
    return math.prod(partition.part_count for partition in partitions)


def get_task_ranges(number: Value, *partitions: Partition) -> list[tuple[Value, Value]]:
    """Return the range of each partition that task `number` covers. The last partition varies fastest."""
    parts = unravel_index(number, [partition.part_count for partition in partitions])
    return [partition.get_range(part) for partition, part in zip(partitions, parts, strict=True)]


def choose_task_count(cycles: float, thread_count: int) -> int:
    """Return how many tasks to make of work that takes one core about `cycles`: the same for each thread."""
    used_thread_count = min_size(thread_count, truncate(cycles / (_MIN_PARALLEL_CYCLES / 2)))
    tasks_per_thread = max_size(truncate(cycles / (_TASK_CYCLES * thread_count)), 1)
    task_count = used_thread_count * min_size(tasks_per_thread, MAX_TASKS_PER_THREAD)
    return select_if_greater(used_thread_count, 1, task_count, 1)


def partition_axes(task_count: int, *axes: tuple[int, int]) -> list[Partition]:
    """Split axes, given as (size, step), into about `task_count` tasks. Earlier axes are split first."""
    partitions = []
    for size, step in axes:
        partitions.append(Partition.create(size, task_count, step))
        task_count = ceil_div(task_count, partitions[-1].part_count)
    return partitions


def unravel_index(index: Index, shape: Sequence[Index]) -> list[Value]:
    """Return the row-major coordinates of `index`."""
    remaining, coordinates = to_index(index), []
    for size in reversed(shape[1:]):
        coordinates.append(remaining % size)
        remaining //= size
    return [remaining, *reversed(coordinates)][: len(shape)]
