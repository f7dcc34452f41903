"""Ops that join, pad or repeat tensors."""

import math

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.fusion import insert_fusion_barrier
from mnnjax.lowering.algorithms.indexing.slices import checked_slice, slice_tensor
from mnnjax.lowering.interpreter import (
    Call,
    Size,
    Tensor,
    align_operands,
    at_least,
    batch_rules,
    copy_op,
    movement_op,
    namespace,
    op,
)
from mnnjax.lowering.interpreter.sizes import is_provably_at_least
from mnnjax.lowering.ops.reshaping import insert_axes

_LONG_RUN = 64  # contiguous elements
_MAX_ROUNDED_SIZES = 4  # the time that JAX needs to bound their sum grows exponentially


def concatenate(parts: list[Tensor], axis: int) -> Tensor:
    layout = parts[0].layout
    nonempty = [part for part in parts if part.size != 0]
    parts = nonempty or [part for part in parts if part.ndim == parts[0].ndim]
    rank = max(parts[0].ndim, 1)  # MNN takes the axes that a later part lacks to have size 1
    parts = [part.reshaped(part.shape + (1,) * (rank - part.ndim)) for part in parts]
    axis = parts[0].axis(axis)
    if len({(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise GraphError(f"{' and '.join(map(str, parts))} don't join along axis {axis}")
    lead, arrays = align_operands(*parts)
    return lead.like(namespace(*arrays).concatenate(arrays, lead.get_physical_axis(axis))).with_layout(layout)


@movement_op("Concat", params=s.Axis, batch_rule=batch_rules.concat, copied_inputs=slice(None))
def concat(call: Call[s.Axis], first: Tensor, *others: Tensor) -> Tensor:
    if call.interpreter.bind_size and first.ndim:
        sizes = {str(x.shape[x.axis(call.params.axis)]) for x in (first, *others) if x.ndim == first.ndim}
        if sum("floordiv" in size for size in sizes) > _MAX_ROUNDED_SIZES:
            raise UnsupportedError(f"expected at most {_MAX_ROUNDED_SIZES} parts with rounded symbolic sizes")
    result = concatenate([first, *others], call.params.axis)
    run = math.prod(result.data.shape[result.get_physical_axis(call.params.axis) + 1 :])
    # Fused into a reader that takes another order, it would choose between its parts for each element.
    in_runs = isinstance(run, int) and run >= _LONG_RUN and not call.get_kernels(result.data)
    return result.like(insert_fusion_barrier(call, result.data)) if in_runs else result


@movement_op("Pack", params=s.Pack, batch_rule=batch_rules.stack, copied_inputs=slice(None))
def stack(call: Call[s.Pack], first: Tensor, *others: Tensor) -> Tensor:
    parts = [part.reshaped(first.shape) if first.size == 1 else part for part in (first, *others)]
    return concatenate([insert_axes(part, [call.params.axis]) for part in parts], call.params.axis)


def _clamp_padding(amount: Size) -> Size:
    """A negative amount of padding crops."""
    return amount if not is_provably_at_least(0, amount) and at_least(amount, 0) else 0


@op("Padding", params=s.Pad, arithmetic=False, batch_rule=batch_rules.pad, copied_inputs=slice(0, 3, 2))
def padding(call: Call[s.Pad], x: Tensor, amounts: Tensor, value: Tensor | None = None) -> Tensor:
    flat = amounts.ints()
    if len(flat) < 2 * x.ndim:
        raise GraphError(f"expected {2 * x.ndim} padding amounts for {x}, got {len(flat)}")
    pairs = list(zip(flat[::2], flat[1::2], strict=False))[: x.ndim]
    kept = [(_clamp_padding(before), _clamp_padding(after)) for before, after in pairs]
    for axis, ((before, after), (lead, trail)) in enumerate(zip(pairs, kept, strict=True)):
        if (before, after) != (lead, trail):
            start = lead - before
            length = x.shape[axis] - start - (trail - after)
            x = slice_tensor(x, {axis: checked_slice(x, axis, start, length)})
    if all(pair == (0, 0) for pair in kept):
        return x
    widths, mode = [kept[axis] for axis in x.order], call.params.mode
    if mode != s.PadFill.CONSTANT:
        widths_by_size = [(size, width) for size, pair in zip(x.shape, kept, strict=True) for width in pair]
        if mode != s.PadFill.EDGE and not all(at_least(size, width) for size, width in widths_by_size):
            raise GraphError(f"{x} is too small to mirror by {pairs}")
        return x.like(call.xp.pad(x.data, widths, mode.lower()))
    fill = 0 if value is None or value.size == 0 else value.first.astype(x.dtype)
    return x.like(call.xp.pad(x.data, widths, constant_values=fill))


@copy_op("Tile", grows=True, batch_rule=batch_rules.any_axis)
def tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.ints()
    if len(counts) < x.ndim or not all(at_least(count, 0) for count in counts):
        raise GraphError(f"expected a non-negative repeat count for each axis of {x}, got {counts}")
    return x.like(call.xp.tile(x.data, [counts[axis] for axis in x.order]))


@copy_op("BroadcastTo", grows=True, batch_rule=batch_rules.broadcast_to)
def broadcast_to(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    """As ONNX's Expand, a size of 1 in the target keeps the input's. An Axis table aligns the first axes."""
    target = shape.ints()
    rank = max(x.ndim, len(target))
    target, units = [1] * (rank - len(target)) + target, (1,) * (rank - x.ndim)
    leading = isinstance(call.params, s.Axis) and call.params.axis
    x = x.reshaped(x.shape + units if leading else units + x.shape)
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(x.shape, target, strict=True)):
        raise GraphError(f"{x} doesn't broadcast to {target}")
    dims = [x.shape[axis] if target[axis] == 1 else target[axis] for axis in x.order]
    return x.like(call.xp.broadcast_to(x.data, dims))
