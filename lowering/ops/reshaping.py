"""Ops that change only a tensor's shape, axis order or layout."""

import math
from collections.abc import Sequence

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.algorithms.logarithms import preserves_logarithm
from mnnjax.lowering.interpreter import Call, Tensor, batch_rules, copy_op, movement_op
from mnnjax.lowering.interpreter.sizes import equal


def convert_layout(x: Tensor, target: Layout) -> Tensor:
    """Return `x` in the `target` layout, with its channel axis moved accordingly."""
    if (x.layout == Layout.NHWC) == (target == Layout.NHWC) or x.ndim <= 2:
        return x.with_layout(target)
    axes = (0, *range(2, x.ndim), 1) if target == Layout.NHWC else (0, x.ndim - 1, *range(1, x.ndim - 1))
    return x.transposed(axes).with_layout(target)


@copy_op("ConvertTensor", params=s.TensorConvert, batch_rule=batch_rules.any_axis)
@preserves_logarithm
def convert_tensor(call: Call[s.TensorConvert], x: Tensor) -> Tensor:
    target = call.params.target
    if target not in (Layout.NCHW, Layout.NHWC, Layout.NC4HW4):
        raise UnsupportedError(f"expected the target NCHW, NHWC or NC4HW4, got {target}")
    result = convert_layout(x, target)
    long_axes = [[axis for axis in t.order if t.shape[axis] != 1] for t in (x, result)]
    ranks_of_axes = [[sorted(axes).index(axis) for axis in axes] for axes in long_axes]
    if ranks_of_axes[0] != ranks_of_axes[1] and (x.ndim > 4 or (x.ndim == 3 and x.layout == Layout.NHWC)):
        raise UnsupportedError(
            f"converting {x} from {x.layout} to {target} is ambiguous: at this rank MNN swaps the dims "
            "but not the data"
        )
    return result


@movement_op("Identity", batch_rule=batch_rules.any_axis, copied_inputs=slice(None))
def identity(call: Call, *inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@movement_op("Dropout", batch_rule=batch_rules.any_axis)
def dropout(call: Call, x: Tensor, *training_inputs: Tensor) -> Tensor:
    return x


def resolve_shape(x: Tensor, target: Sequence[int], zero_copies: bool = True) -> list[int]:
    """Return a reshape's target with its 0 and -1 entries filled in."""
    dims = [x.shape[x.axis(axis)] if size == 0 and zero_copies else size for axis, size in enumerate(target)]
    if dims.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in dims):
        raise GraphError(f"expected a target of sizes and at most one -1, got {list(target)}")
    if -1 in dims:
        rest = math.prod(size for size in dims if size != -1)
        if rest != 0 and x.size % rest != 0:
            raise GraphError(f"the target {list(target)} needs a multiple of {rest} elements, got {x}")
        dims[dims.index(-1)] = 0 if rest == 0 else x.size // rest
    return dims


@copy_op("Reshape", params=s.Reshape, batch_rule=batch_rules.reshape)
@preserves_logarithm
def reshape(call: Call[s.Reshape], x: Tensor, shape: Tensor | None = None) -> Tensor:
    as_nhwc = x.layout == Layout.NC4HW4 and (call.node.params is None or call.params.layout == Layout.NHWC)
    target = list(call.params.dims or ()) if shape is None else shape.ints()
    if as_nhwc and shape is not None and len(target) > 2:
        target = [target[0], target[-1], *target[1:-1]]
    dims = resolve_shape(x, target, zero_copies=shape is None or shape.layout != Layout.NHWC)
    if not as_nhwc:
        return x.reshaped(dims)
    channels_last = [*dims[:1], *dims[2:], *dims[1:2]]
    return convert_layout(convert_layout(x, Layout.NHWC).reshaped(channels_last), Layout.NC4HW4)


@copy_op("Flatten", params=s.Flatten, batch_rule=batch_rules.regroup)
@preserves_logarithm
def flatten(call: Call[s.Flatten], x: Tensor) -> Tensor:
    axis, shape = call.params.axis, x.shape
    start = axis if axis == x.ndim else x.axis(axis)
    end = call.params.end_axis and x.axis(call.params.end_axis)
    if not end:
        return x.reshaped((math.prod(shape[:start]), math.prod(shape[start:])))
    return x.reshaped((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def remove_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {x.axis(axis) for axis in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise GraphError(f"expected size 1 on the axes {list(axes)}, got {x}")
    return x.reshaped([size for axis, size in enumerate(x.shape) if axis not in dropped])


def insert_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(added) != len(axes):
        raise GraphError(f"expected distinct axes below {rank} to add to {x}, got {list(axes)}")
    return x.reshaped([1 if axis in added else next(sizes) for axis in range(rank)])


def _read_axes(call: Call[s.Squeeze], axes: Tensor | None) -> Sequence[int]:
    return axes.ints() if call.params.axes is None and axes is not None else call.params.axes or ()


@copy_op("Squeeze", params=s.Squeeze, batch_rule=batch_rules.regroup)
@preserves_logarithm
def squeeze(call: Call[s.Squeeze], x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = _read_axes(call, axes)
    return remove_axes(x, listed or [axis for axis, size in enumerate(x.shape) if equal(size, 1)])


@copy_op("Unsqueeze", params=s.Squeeze, batch_rule=batch_rules.regroup)
@preserves_logarithm
def unsqueeze(call: Call[s.Squeeze], x: Tensor, axes: Tensor | None = None) -> Tensor:
    return insert_axes(x, _read_axes(call, axes))


@copy_op("ExpandDims", params=s.ExpandDims, batch_rule=batch_rules.regroup)
@preserves_logarithm
def expand_dims(call: Call[s.ExpandDims], x: Tensor, axis: Tensor | None = None) -> Tensor:
    return insert_axes(x, [call.params.axis if axis is None else axis.item()])


@copy_op("Permute", params=s.Permute, batch_rule=batch_rules.any_axis)
@preserves_logarithm
def permute(call: Call[s.Permute], x: Tensor) -> Tensor:
    return x.transposed(range(x.ndim)[::-1] if call.params.dims is None else call.params.dims)


@copy_op("Transpose", batch_rule=batch_rules.any_axis)
@preserves_logarithm
def transpose(call: Call, x: Tensor, permutation: Tensor) -> Tensor:
    return x.transposed(permutation.ints())
