"""Chooses the transforms of a Winograd convolution with a cost model.

A strided or a long window is first split into *phases*: subsets of its taps that are one stride apart. Each
phase is a short window with stride 1, and the kernel treats the phases as further input channels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.expressions import get_nominal, is_expression
from mnnjax.lowering.kernels.library.integer_transform import list_exact_transforms
from mnnjax.lowering.kernels.library.tile import Tile, choose_tile
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.library.toom_cook import MAX_SPAN, Transform
from mnnjax.lowering.kernels.target import Target

if TYPE_CHECKING:
    from mnnjax.lowering.algorithms.windows import Window

_MIN_DEPTH = 8  # channels times phases
_MAX_SPLIT_DEPTH = 2048  # likewise, with several phases; it bounds the scratch memory
_MIN_SAVED_CYCLES = 40_000  # a smaller gain does not repay compiling this kernel
_CHUNK_WIDTH = 64  # the output channels that are multiplied before they are transformed back
_MAX_OUTPUT_COUNT = 6  # per axis of a patch; 7 would double the rounding error
_SPLIT_TAP_COUNTS = (4, 3)  # in each phase of a long window

# For the cost model, in cycles of one core.
_INPUT_VECTOR_CYCLES, _OUTPUT_VECTOR_CYCLES, _WEIGHT_BYTE_CYCLES = 3.5, 4.0, 0.2
_ADDRESSING_CYCLES = 4  # per position of a patch


@dataclass(frozen=True)
class Phases:
    """The split of a window's taps along one axis. The last phases may reach beyond the window."""

    count: int
    stride: int
    tap_count: int  # in each phase

    @staticmethod
    def create(window_size: int, stride: int, max_tap_count: int) -> Phases:
        tap_count = min(ceil_div(window_size, stride), max_tap_count)
        return Phases(ceil_div(window_size, stride * tap_count) * stride, stride, tap_count)

    def get_window_tap(self, phase: Any, tap: Any) -> Any:
        return (phase // self.stride * self.tap_count + tap) * self.stride + phase % self.stride


@dataclass(frozen=True)
class Plan:
    vertical: Transform
    horizontal: Transform
    phases: tuple[Phases, ...]  # by axis
    tile: Tile
    input_panel: Panel
    is_dilated: bool  # only with stride 1

    @property
    def position_count(self) -> int:
        return self.vertical.span * self.horizontal.span

    @property
    def phase_count(self) -> int:
        return math.prod(axis.count for axis in self.phases)

    @property
    def long_axis(self) -> Transform:
        return max(self.vertical, self.horizontal, key=lambda transform: transform.span)

    @property
    def chunk_panel_count(self) -> int:
        return ceil_div(_CHUNK_WIDTH, self.tile.packed_width)

    @property
    def chunk_width(self) -> int:
        return self.chunk_panel_count * self.tile.packed_width


def count_patches(image_count: int, window: Window, vertical: Transform, horizontal: Transform) -> int:
    axes = zip(window.outputs, window.dilations, (vertical, horizontal), strict=True)
    return image_count * math.prod(
        ceil_div(size, step * each.output_count) * step for size, step, each in axes
    )


def choose_plan(
    input_shape: tuple[int, ...],
    filter_count: int,
    window: Window,
    target: Target,
    integers: tuple[DotProduct, np.ndarray] | None = None,
) -> Plan | None:
    """Return the fastest plan, or None where direct convolution is faster.

    For an input of words, `integers` holds their dot product and the weights.
    """
    image_count, channel_count = 1 if is_expression(input_shape[0]) else input_shape[0], input_shape[-1]
    if not (splits := [*_list_splits(window, channel_count, allows_several_phases=not integers)]):
        return None
    window = replace(window, outputs=tuple(max(get_nominal(size), 1) for size in window.outputs))
    dot_product, is_dilated = integers[0] if integers else None, window.dilations != (1, 1)

    def count_product_cycles(row_count: int, depth: int) -> float:
        """Loading the weights overlaps the multiplication, though not perfectly."""
        tile = choose_tile(row_count, filter_count, depth, target, dot_product)
        loading = 4 * filter_count * _WEIGHT_BYTE_CYCLES
        return depth * math.hypot(tile.count_cycles(row_count, filter_count), loading)

    def count_cycles(phases: tuple[Phases, ...], transforms: Sequence[Transform]) -> float:
        patch_count, phase_count = (
            count_patches(image_count, window, *transforms),
            math.prod(x.count for x in phases),
        )
        input_cycles = ceil_div(channel_count, target.lanes) * _INPUT_VECTOR_CYCLES + _ADDRESSING_CYCLES
        output_cycles = ceil_div(filter_count, target.lanes) * _OUTPUT_VECTOR_CYCLES
        cycles = count_product_cycles(patch_count, channel_count * phase_count)
        return math.prod(each.span for each in transforms) * (
            cycles + patch_count * (phase_count * input_cycles + output_cycles)
        )

    candidates = []
    for phases in splits:
        # One output count for both axes, unless an axis has one tap, so that layers share code.
        counts = range(2, min(MAX_SPAN + 1 - max(axis.tap_count for axis in phases), _MAX_OUTPUT_COUNT) + 1)
        pairs = [
            [Transform(count if axis.tap_count > 1 else 1, axis.tap_count) for axis in phases]
            for count in counts
        ]
        candidates += [
            (phases, pair) for pair in (list_exact_transforms(integers[1], pairs) if integers else pairs)
        ]
    best = min(candidates, key=lambda candidate: count_cycles(*candidate), default=None)
    direct_cycles = math.prod(window.kernel) * count_product_cycles(
        image_count * math.prod(window.outputs), channel_count
    )
    if not best or count_cycles(*best) + _MIN_SAVED_CYCLES >= direct_cycles:
        return None
    phases, (vertical, horizontal) = best
    depth = channel_count * math.prod(axis.count for axis in phases)
    tile = choose_tile(
        count_patches(image_count, window, vertical, horizontal), filter_count, depth, target, dot_product
    )
    return Plan(vertical, horizontal, phases, tile, Panel.fit(channel_count, 1, target.lanes), is_dilated)


def _list_splits(
    window: Window, channel_count: int, allows_several_phases: bool
) -> Iterator[tuple[Phases, ...]]:
    allows_several_phases &= window.strides == (1, 1) or window.dilations == (1, 1)
    axes = [*zip(window.kernel, window.strides, strict=True)]
    limits = MAX_SPAN - 1, *_SPLIT_TAP_COUNTS
    for phases in dict.fromkeys(tuple(Phases.create(*axis, limit) for axis in axes) for limit in limits):
        phase_count = math.prod(axis.count for axis in phases)
        depth = channel_count * phase_count
        is_allowed = phase_count == 1 or (allows_several_phases and depth <= _MAX_SPLIT_DEPTH)
        if is_allowed and depth >= _MIN_DEPTH and any(axis.tap_count > 1 for axis in phases):
            yield phases
