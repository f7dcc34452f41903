"""Constants, and tensors that follow from shapes."""

import math

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, is_symbolic, movement_op, op
from mnnjax.lowering.ops.reshaping import convert_layout


@movement_op("Const", "TrainableParam", params=s.Blob)
def constant(call: Call[s.Blob], *ignored: Tensor) -> Tensor:
    return Tensor(call.node.weights["value"].load(), call.params.layout)


@movement_op("Shape", params=s.Shape)
def shape(call: Call[s.Shape], x: Tensor) -> Tensor:
    layout, params = call.node.layout, call.params
    dims = x.shape
    if x.layout == s.Layout.NC4HW4 and layout == s.Layout.NHWC:
        dims = convert_layout(x.reshaped(dims + (1,) * (4 - x.ndim)), layout).shape
    dims = dims[params.start if params.has_start else None : params.end if params.has_end else None]
    return Tensor.of_sizes(dims, layout)


@movement_op("Size")
def size(call: Call, x: Tensor) -> Tensor:
    return Tensor.of_sizes(x.size, call.node.layout)


@movement_op("Rank")
def rank(call: Call, x: Tensor) -> Tensor:
    return Tensor.of_sizes(x.ndim, call.node.layout)


@op("Fill", arithmetic=False, copied_inputs=slice(1, 2))
def fill(call: Call, dims: Tensor, value: Tensor) -> Tensor:
    return Tensor(call.xp.broadcast_to(value.first, dims.ints()), value.layout)


@movement_op("ZerosLike", "ZeroGrad", batch_rule=batch_rules.any_axis)
def zeros_like(call: Call, x: Tensor) -> Tensor:
    return x.like(call.xp.zeros(x.data.shape, x.dtype))


@op("Range", arithmetic=False)
def arange(call: Call, start: Tensor, limit: Tensor, delta: Tensor) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise GraphError("expected a nonzero step, got 0")
    if any(isinstance(value, float) for value in (first, last, step)) and not is_symbolic(first, last, step):
        count = math.ceil((np.float32(last) - np.float32(first)) / np.float32(step))
    elif any(isinstance(value, float) and not value.is_integer() for value in (first, last, step)):
        raise GraphError(f"a range from {first} to {last} by {step} has no symbolic length")
    else:
        first, last, step = (x.ints()[0] for x in (start, limit, delta))
        count = (last - first + step - 1) // step if step > 0 else (first - last - step - 1) // -step
    offset, stride = (x.first.astype(start.dtype) for x in (start, delta))
    return offset + stride * call.xp.arange(jax.core.max_dim(count, 0), dtype=start.dtype)
