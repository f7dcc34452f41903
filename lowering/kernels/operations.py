"""The operations that kernels compute, and which kernels compute each. Images are channels-last."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from mnnjax.frontend.graph import Weight
from mnnjax.frontend.io.derivation import convert_weight, derive
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.codegen.formula import FLOAT32
from mnnjax.lowering.kernels.expressions import max_size, min_size
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library import winograd, winograd_plan
from mnnjax.lowering.kernels.library.elementwise import schedule_elementwise
from mnnjax.lowering.kernels.library.matmul import MatmulOperands, schedule_matmul
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.padding import schedule_padding
from mnnjax.lowering.kernels.library.rowwise import schedule_rowwise
from mnnjax.lowering.kernels.library.take import schedule_take
from mnnjax.lowering.kernels.library.transpose import schedule_transpose
from mnnjax.lowering.kernels.library.weights import to_words
from mnnjax.lowering.kernels.library.window import Reduction, schedule_window
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import LayoutError, View, check_contiguous_rows

_MAX_WINOGRAD_GROUPS = 32  # each is a launch
_MAX_STRIDED_CHANNELS = 8  # with more, a transposed copy is faster than reading each channel's plane
_ZERO = View.of_constant(np.zeros((), FLOAT32))


@dataclass(frozen=True, eq=False)
class Temporary:
    """A buffer that only the launches of one kernel call use."""

    shape: tuple[int, ...]


@dataclass
class Scheduler:
    target: Target
    thread_count: int
    prepare: Callable[[Launch, Target], object] = lambda launch, target: None  # called on each final launch

    def allocate(self, shape: Sequence[int]) -> View:
        return View.of_buffer(Temporary(tuple(shape)), shape, FLOAT32)


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    shape: tuple[int, ...]  # of the result, before any epilogue
    dtype: ClassVar[np.dtype] = FLOAT32

    def check_output_view(self, view: View) -> None:
        """Raise LayoutError unless the kernels can address `view`, a destination or an epilogue's operand."""
        if view.strides[-1]:
            check_contiguous_rows(view)

    def load_matrix(self) -> np.ndarray | None:
        """Return [column, term] if the operation multiplies the last axis of its input by that constant."""
        return None

    @abstractmethod
    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        """Raises LayoutError for `inputs` that it can't read in place. Row-major inputs always work."""


@dataclass(frozen=True, eq=False)
class Copy(Operation):
    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        (x,) = inputs
        try:
            return [schedule_elementwise(x, output, scheduler.target, scheduler.thread_count)]
        except LayoutError:
            return [schedule_transpose(x, output, scheduler.target, scheduler.thread_count)]


@dataclass(frozen=True, eq=False)
class Take(Operation):
    """The slices of the first input along `axis`, at the int32 indices in the second.

    For a weighted sum of several such taps, all their indices are followed by all their weights.
    """

    axis: int
    index_rank: int  # the number of the result's axes that replace `axis`
    fills_zeros: bool = False  # for an index that is out of bounds, which is otherwise clamped

    def _flatten(self, view: View, rank: int) -> View:
        start, stop = self.axis, self.axis + rank
        return view.reshape(
            [math.prod(view.shape[x]) for x in (slice(start), slice(start, stop), slice(stop, None))]
        )

    def check_output_view(self, view: View) -> None:
        super().check_output_view(self._flatten(view, self.index_rank))

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        x, vectors = self._flatten(inputs[0], 1), [each.reshape((each.size,)) for each in inputs[1:]]
        tap_count = max(len(vectors) // 2, 1)
        indices, weights = vectors[:tap_count], vectors[tap_count:]
        output = output.map(lambda view: self._flatten(view, self.index_rank))
        return [
            schedule_take(
                x, indices, weights, self.fills_zeros, output, scheduler.target, scheduler.thread_count
            )
        ]


@dataclass(frozen=True, eq=False)
class Rowwise(Operation):
    """A copy whose epilogue may reduce each row: the last `row_rank` axes."""

    row_rank: int

    def _flatten(self, view: View) -> View:
        return view.reshape((*view.shape[: -self.row_rank], math.prod(view.shape[-self.row_rank :])))

    def check_output_view(self, view: View) -> None:
        super().check_output_view(self._flatten(view))

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        x, output = self._flatten(inputs[0]), output.map(self._flatten)
        return [schedule_rowwise(x, output, scheduler.target, scheduler.thread_count)]


@dataclass(frozen=True, eq=False)
class Matmul(Operation):
    """[batch..., rows..., term] times [batch..., term, column]: a second input, or else `weight`."""

    batch_rank: int
    weight: np.ndarray | None = field(repr=False)

    def load_matrix(self) -> np.ndarray | None:
        return (
            None if self.weight is None or self.batch_rank else self.weight.reshape(self.weight.shape[-2:]).T
        )

    def check_output_view(self, view: View) -> None:
        super().check_output_view(view)
        view.reshape(
            (*self.shape[: self.batch_rank], math.prod(self.shape[self.batch_rank : -1]), self.shape[-1])
        )

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        x, batch_shape = inputs[0], self.shape[: self.batch_rank]
        _check_channel_stride(x)
        weights: np.ndarray | View
        if self.weight is None:
            weights = inputs[1].broadcast_to((*batch_shape, *inputs[1].shape[-2:]))
        else:
            weights = self.weight.reshape(-1, *self.weight.shape[-2:]).mT
        operands = MatmulOperands(
            x.broadcast_to((*self.shape[:-1], x.shape[-1])), weights, output, self.batch_rank
        )
        return [schedule_matmul(operands, scheduler.target, scheduler.thread_count)]


@dataclass(frozen=True, eq=False)
class Pooling(Operation):
    """The maximum or the sum of each two-dimensional window, without its padding."""

    window: Window
    reduction: Reduction

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        target, thread_count = scheduler.target, scheduler.thread_count
        return [schedule_window(self.reduction, inputs[0], None, output, self.window, target, thread_count)]


@dataclass(frozen=True, eq=False)
class Convolution(Operation):
    """`weight` is [filter, channel in its group, taps...]. Only a two-dimensional window may have padding."""

    window: Window
    weight: Weight
    is_exact: bool = False  # sums of integers must not be rounded, which rules out Winograd

    def load_matrix(self) -> np.ndarray | None:
        is_pointwise = {*self.window.kernel, *self.window.strides} == {1} and not any(self.window.padding_low)
        return _load_floats(self.weight).reshape(self.weight.shape[:2]) if is_pointwise else None

    def check_output_view(self, view: View) -> None:
        super().check_output_view(view)
        view.reshape((math.prod(self.shape[:-1]), self.shape[-1]))

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        (x,), weight = inputs, _load_floats(self.weight)
        if not self.is_exact and (launches := _schedule_winograd(scheduler, x, weight, output, self.window)):
            return launches
        _check_channel_stride(x)
        return _schedule_direct(scheduler, x, weight, output, self.window, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class WordConvolution(Convolution):
    """The input has the element size of `dot_product`, and its padding holds `fill`.

    Adjacent channels form 32-bit words, which are padded and packed as if they were floats.
    """

    dot_product: DotProduct
    fill: int

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.dot_product.sum_dtype

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        x, weight, dot_product = inputs[0].reinterpret(FLOAT32), self.weight.load(), self.dot_product
        fill = to_words(np.full(dot_product.terms_per_word, self.fill), dot_product.input_dtype)
        is_int16 = dot_product.input_dtype == np.int16 and not dot_product.is_bfloat16
        if is_int16 and weight.shape[1] == inputs[0].shape[-1]:
            integers, thread_count = (dot_product, weight), scheduler.thread_count
            if plan := winograd_plan.choose_plan(
                x.shape, len(weight), self.window, scheduler.target, integers
            ):
                return [winograd.schedule_winograd(plan, x, weight, output, self.window, thread_count, fill)]
        words = np.moveaxis(derive(to_words, np.moveaxis(weight, 1, -1), dot_product.weight_dtype), -1, 1)
        return _schedule_direct(
            scheduler, x, words, output, self.window, 0, View.of_constant(fill), dot_product
        )


@dataclass(frozen=True, eq=False)
class Deconvolution(Operation):
    """A two-dimensional transposed convolution. `weight` is [channel, filter in its group, taps...].

    The outputs at each offset within one stride are an ordinary convolution with a subset of the taps.
    """

    window: Window
    weight: Weight
    group_count: int

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        (x,), window = inputs, self.window
        _check_channel_stride(x, 1)
        grouped = _load_floats(self.weight).reshape(self.group_count, -1, *self.weight.shape[1:])
        weight = grouped.swapaxes(1, 2).reshape(self.shape[-1], -1, *window.kernel)
        launches = []
        for phases in product(*(self._list_phases(axis) for axis in range(2))):
            outputs, taps, dilations, before = zip(*phases, strict=True)
            part = output.map(lambda view, outputs=outputs: view[[slice(None), *outputs]])  # type: ignore[misc]
            if not all(taps):
                zeros = _ZERO.broadcast_to(part.destination.shape)
                launches.append(schedule_elementwise(zeros, part, scheduler.target, scheduler.thread_count))
                continue
            kernel = tuple(map(len, taps))
            phase_window = Window(kernel, (1, 1), dilations, before, part.destination.shape[1:3])
            unmerged_rank = 1 if window.outputs[1] == 1 else 2  # a sequence's steps are the rows of a tile
            arguments = scheduler, x, weight[:, :, taps[0]][..., taps[1]], part, phase_window
            launches += _schedule_winograd(*arguments) or _schedule_direct(*arguments, unmerged_rank)
        return launches

    def _list_phases(self, axis: int) -> list[tuple[slice, list[int], int, int]]:
        """Return each phase's outputs, its taps in the order of its inputs, and its dilation and padding."""
        window = self.window
        stride, dilation, phases = window.strides[axis], window.dilations[axis], []
        for first in range(min(stride, window.outputs[axis])):
            position = first + window.padding_low[axis]
            taps = [
                tap
                for tap in reversed(range(window.kernel[axis]))
                if (position - tap * dilation) % stride == 0
            ]
            padding = (taps[0] * dilation - position) // stride if taps else 0
            phases.append((slice(first, None, stride), taps, dilation // math.gcd(stride, dilation), padding))
        return phases


def _get_group(images: View, group: int, group_count: int) -> View:
    width = images.shape[-1] // group_count
    return images.slice_axis(3, group * width, (group + 1) * width)


def _load_floats(weight: Weight) -> np.ndarray:
    return convert_weight(weight.load(), FLOAT32)


def _check_channel_stride(x: View, max_strided_channels: int = _MAX_STRIDED_CHANNELS) -> None:
    if not x.has_contiguous_rows and x.shape[-1] > max_strided_channels:
        raise LayoutError(f"expected contiguous channels, got the strides {x.strides}")


def _schedule_winograd(
    scheduler: Scheduler, x: View, weight: np.ndarray, output: Output, window: Window
) -> list[Launch]:
    """Return a launch per group, or none where direct convolution is faster."""
    group_width = weight.shape[1]
    group_count = x.shape[-1] // group_width
    if len(window.kernel) != 2 or group_count > _MAX_WINOGRAD_GROUPS:
        return []
    plan = winograd_plan.choose_plan(
        (*x.shape[:-1], group_width), len(weight) // group_count, window, scheduler.target
    )
    if not plan:
        return []
    _check_channel_stride(x, 1)
    return [
        winograd.schedule_winograd(
            plan,
            _get_group(x, group, group_count),
            group_weight,
            output.map(partial(_get_group, group=group, group_count=group_count)),
            window,
            scheduler.thread_count,
        )
        for group, group_weight in enumerate(np.split(weight, group_count))
    ]


def _schedule_direct(
    scheduler: Scheduler,
    x: View,
    weight: np.ndarray,
    output: Output,
    window: Window,
    unmerged_rank: int,
    fill: View = _ZERO,
    dot_product: DotProduct | None = None,
) -> list[Launch]:
    """`unmerged_rank` counts the leading axes of `output` that can't be merged with the following ones."""
    target, thread_count = scheduler.target, scheduler.thread_count
    (filter_count, group_width), rank = weight.shape[:2], len(window.kernel)
    group_count = x.shape[-1] // group_width
    if group_count == filter_count == x.shape[-1] > 1 and rank == 2 and not dot_product:
        return [schedule_window("depthwise", x, weight[:, 0], output, window, target, thread_count)]

    x, launches = _pad_images(scheduler, x, window, fill)
    *pixel_strides, channel_stride = x.strides
    pixel_shape = output.destination.shape[:-1]
    # [group, image, output pixel..., tap..., channel], or with the channel before the taps in planar images.
    patches = replace(
        x,
        shape=(group_count, *pixel_shape, *window.kernel, group_width),
        strides=(
            group_width * channel_stride,
            *map(operator.mul, pixel_strides, (1, *window.strides), strict=True),
            *map(operator.mul, pixel_strides[1:], window.dilations, strict=True),
            channel_stride,
        ),
    )
    weight = weight.reshape(group_count, -1, *weight.shape[1:])
    if x.has_contiguous_rows:
        weight = np.moveaxis(weight, 2, -1)
    else:
        patches = patches.transpose([*range(rank + 2), 2 * rank + 2, *range(rank + 2, 2 * rank + 2)])
    output = output.reshape((*pixel_shape, group_count, weight.shape[1]))
    output = output.map(lambda view: view.transpose([rank + 1, *range(rank + 1), rank + 2]))
    operands = MatmulOperands(patches, weight, output, 1 + unmerged_rank, dot_product)
    return [*launches, schedule_matmul(operands, target, thread_count)]


def _pad_images(scheduler: Scheduler, x: View, window: Window, fill: View) -> tuple[View, list[Launch]]:
    """Return the images that `window` covers exactly, and the launch that pads them if they need it."""
    sizes = x.shape[1:-1]
    amounts = window.padding(sizes)
    if any(
        min_size(before, 0) + min_size(after, 0) + size <= 0
        for (before, after), size in zip(amounts, sizes, strict=True)
    ):
        shape = (
            x.shape[0],
            *(size + sum(pair) for pair, size in zip(amounts, sizes, strict=True)),
            x.shape[-1],
        )
        padded = scheduler.allocate(shape)
        return padded, Copy(shape).schedule(scheduler, Output(padded), fill.broadcast_to(shape))
    crops = [
        slice(max_size(-before, 0), size + min_size(after, 0))
        for (before, after), size in zip(amounts, sizes, strict=True)
    ]
    if max_size(*(amount for pair in amounts for amount in pair)) <= 0:
        return x[[slice(None), *crops]], []
    x, (image_count, channel_count) = x[[slice(None), *crops]], (x.shape[0], x.shape[-1])
    (top, bottom), (left, right) = ((max_size(before, 0), max_size(after, 0)) for before, after in amounts)
    height, width = top + x.shape[1] + bottom, left + x.shape[2] + right
    if not x.has_contiguous_rows:
        planes = scheduler.allocate((image_count, channel_count, height, width))
        launch = schedule_padding(x.transpose([0, 3, 1, 2]), planes, top, left, fill, scheduler.thread_count)
        return planes.transpose([0, 2, 3, 1]), [launch]
    rows = x.reshape((image_count, 1, x.shape[1], x.shape[2] * channel_count))
    padded = scheduler.allocate((image_count, 1, height, width * channel_count))
    launch = schedule_padding(rows, padded, top, left * channel_count, fill, scheduler.thread_count)
    return padded.reshape((image_count, height, width, channel_count)), [launch]
