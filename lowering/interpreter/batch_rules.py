"""The rules with which an op declares that it computes each row of a batch from that row alone.

`batch_independence.py` calls a rule only after it has checked that each output of the node grows with the
batch along exactly one axis. That already excludes, say, a reduction over the batch axis.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnjax.frontend.graph import Node
from mnnjax.frontend.schema import Layout

INTERLEAVED = 0  # the `group_count` of an axis that holds the rows in an irregular order


@dataclass(frozen=True)
class BatchAxis:
    """The axis of a tensor that holds the rows. It factors as [group_count, batch size, rest]."""

    index: int
    group_count: int = 1


@dataclass(frozen=True)
class BatchContext:
    """One node as a batch rule sees it. Inputs are identified by their index."""

    node: Node
    params: Any
    layout: Layout  # of the first input
    input_shapes: Sequence[tuple[int, ...]]
    input_axes: Mapping[int, BatchAxis]  # of the inputs that hold rows
    size_inputs: Collection[int]  # compile-time constants that depend on the batch size
    output_shapes: Sequence[tuple[int, ...]]
    output_axes: Sequence[int]
    get_constant: Callable[[int], np.ndarray | None]

    def is_batch_axis(self, axis: int) -> bool:
        """Return whether `axis` of the first input, which may be negative, holds the rows."""
        return 0 in self.input_axes and axis % len(self.input_shapes[0]) == self.input_axes[0].index


# Returns the `group_count` of the outputs, or None if an output row may depend on another input row.
type BatchRule = Callable[[BatchContext], int | None]


def independent_if(condition: Callable[[BatchContext], bool], size_inputs: Collection[int] = ()) -> BatchRule:
    """Return the rule of an op that keeps the batch axis intact where `condition` holds.

    The inputs at `size_inputs` may depend on the batch size, because they only determine the output's shape.
    """

    def rule(context: BatchContext) -> int | None:
        sizes = {context.input_shapes[index][axis.index] for index, axis in context.input_axes.items()}
        sizes |= {shape[axis] for shape, axis in zip(context.output_shapes, context.output_axes, strict=True)}
        group_counts = {axis.group_count for axis in context.input_axes.values()} or {1}
        is_intact = len(sizes) == len(group_counts) == 1 and set(context.size_inputs) <= set(size_inputs)
        return group_counts.pop() if is_intact and condition(context) else None

    return rule


def _only_first_input(context: BatchContext) -> bool:
    return context.input_axes.keys() == {0}


def _all_on_axis(context: BatchContext, index: int) -> bool:
    return 0 in context.input_axes and all(axis.index == index for axis in context.input_axes.values())


def _align_from_right(context: BatchContext) -> set[int]:
    """Return the negative indices of the batch axes of the inputs and of the first output."""
    indices = {axis.index - len(context.input_shapes[i]) for i, axis in context.input_axes.items()}
    return indices | {context.output_axes[0] - len(context.output_shapes[0])}


def _avoids_axes(context: BatchContext, axes: np.ndarray | Sequence[int] | None) -> bool:
    is_avoided = axes is not None and not any(map(context.is_batch_axis, np.ravel(axes)))
    return _only_first_input(context) and is_avoided


any_axis = independent_if(_only_first_input)
first_axis = independent_if(lambda context: _all_on_axis(context, 0))
broadcast = independent_if(lambda context: len(_align_from_right(context)) == 1)
except_axis_attribute = independent_if(lambda context: _avoids_axes(context, [context.params.axis]))
except_axis_input = independent_if(lambda context: _avoids_axes(context, context.get_constant(1)))
gather = independent_if(lambda context: context.input_axes.keys() in ({0}, {1}))
broadcast_to = independent_if(lambda context: context.input_axes.keys() <= {0}, size_inputs=[1])
slice_by_size = independent_if(_only_first_input, size_inputs=[2])
recurrent = independent_if(lambda context: len(context.input_shapes[0]) == 3 and _all_on_axis(context, 1))


@independent_if
def stack(context: BatchContext) -> bool:
    return len(context.input_axes) == len(context.input_shapes) and len(set(context.input_axes.values())) == 1


@independent_if
def matmul(context: BatchContext) -> bool:
    if context.input_axes.keys() == {0, 1}:
        indices = _align_from_right(context)
        return len(indices) == 1 and indices.pop() < -2
    return context.input_axes.keys() in ({0}, {1})


@independent_if
def attention(context: BatchContext) -> bool:
    return _all_on_axis(context, 0) and all(len(context.input_shapes[i]) == 4 for i in context.input_axes)


@independent_if
def layer_norm(context: BatchContext) -> bool:
    """Depending on the file, the op normalizes the listed axes, as many trailing axes, or the channels."""
    if context.params.group > 1:
        return _only_first_input(context) and context.is_batch_axis(0)
    listed = context.params.axis or (-1,)
    channel_axes = [1] if Layout.NC4HW4 in (context.layout, context.node.layout) else []
    axes = [*listed, *range(-len(listed), 0), *channel_axes]
    is_aligned = 0 in context.input_axes and len(_align_from_right(context)) == 1
    return is_aligned and not any(map(context.is_batch_axis, axes))


@independent_if
def arg_max(context: BatchContext) -> bool:
    return _only_first_input(context) and (context.layout != Layout.NC4HW4 or context.is_batch_axis(0))


@independent_if
def pad(context: BatchContext) -> bool:
    amounts = context.get_constant(1)
    if not _only_first_input(context) or amounts is None:
        return False
    return not amounts.ravel()[2 * context.input_axes[0].index :][:2].any()


def _slices_forward(context: BatchContext) -> bool:
    step_index = 4 if context.params.from_type == 1 else 3
    steps = context.get_constant(step_index) if len(context.input_shapes) > step_index else np.ones(1)
    assigns = len(context.input_shapes) > step_index + 1
    return _only_first_input(context) and not assigns and steps is not None and bool((steps > 0).all())


def _resizes_images(context: BatchContext) -> bool:
    target = context.get_constant(1) if context.size_inputs else None
    has_sizes = target is None or target.dtype.kind == "i"
    return _only_first_input(context) and context.is_batch_axis(0) and has_sizes


strided_slice = independent_if(_slices_forward, size_inputs=[2])
resize = independent_if(_resizes_images, size_inputs=[1])


def concat(context: BatchContext) -> int | None:
    if not context.is_batch_axis(context.params.axis):
        return stack(context)
    return INTERLEAVED if len(context.input_axes) == len(context.input_shapes) else None


def regroup(context: BatchContext, channels_last: bool = False) -> int | None:
    """The rule of an op that keeps the row-major order of elements, in logical or channels-last order."""

    def count_outer_elements(shape: tuple[int, ...], axis: int) -> int:
        order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
        return math.prod(shape[outer] for outer in order[: order.index(axis)])

    if not _only_first_input(context):
        return None
    axis = context.input_axes[0]
    outer_count = axis.group_count * count_outer_elements(context.input_shapes[0], axis.index)
    new_outer_count = count_outer_elements(context.output_shapes[0], context.output_axes[0])
    group_count, remainder = divmod(outer_count, new_outer_count)
    return None if remainder else group_count


def reshape(context: BatchContext) -> int | None:
    """The rule of an op with an explicit target shape, where tracing can leave a batch size of 1."""
    is_nhwc = context.node.params is None or getattr(context.params, "layout", None) == Layout.NHWC
    return regroup(context, channels_last=context.layout == Layout.NC4HW4 and is_nhwc)
