"""Activations, functions of one argument and casts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.frontend.schema import Unary
from mnnjax.lowering.algorithms import formulas, logarithms
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, elementwise_op, namespace

_FORMULAS: dict[Unary, Callable[[Any, Array], Array]] = {
    Unary.NEG: lambda xp, x: -x,
    Unary.RSQRT: lambda xp, x: formulas.divide(np.float32(1), xp.sqrt(x)),
    Unary.SQUARE: lambda xp, x: formulas.prevent_contraction(x * x),
    Unary.LOG: lambda xp, x: logarithms.compute_log(x),
    Unary.RECIPROCAL: lambda xp, x: formulas.divide(np.float32(1), x),
    Unary.BNLL: lambda xp, x: logarithms.softplus(x),
    Unary.ROUND: lambda xp, x: formulas.round_half_away(x),
    Unary.ERF: lambda xp, x: formulas.erf(x),
    Unary.ERFC: lambda xp, x: formulas.erfc(x),
    Unary.ERFINV: lambda xp, x: formulas.erfinv(x),
    Unary.SIGMOID: lambda xp, x: formulas.sigmoid(x),
    Unary.HARDSWISH: lambda xp, x: formulas.hard_swish(x),
    Unary.GELU: lambda xp, x: 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    Unary.GELU_STANDARD: lambda xp, x: 0.5 * x * (1 + formulas.erf(x * math.sqrt(0.5))),
    Unary.SILU: lambda xp, x: formulas.silu(x),
}  # the rest have the same name in NumPy
_EXACT_ON_INTEGERS = (Unary.ABS, Unary.NEG, Unary.SQUARE, Unary.SIGN)


def apply_unary(operation: Unary, x: Array) -> Array:
    xp = namespace(x)
    if x.dtype.kind != "f" and operation not in _EXACT_ON_INTEGERS:
        if operation in (Unary.FLOOR, Unary.CEIL, Unary.ROUND):
            return x
        return apply_unary(operation, x.astype(np.float32)).astype(x.dtype)
    return _FORMULAS[operation](xp, x) if operation in _FORMULAS else getattr(xp, operation.lower())(x)


def lower_unary(call: Call, operation: Unary, x: Tensor) -> Tensor:
    """Apply `operation` as the source model meant it, and in the log domain where that is more stable."""
    if operation == Unary.ROUND and call.source not in (None, s.Source.CAFFE):
        return x.like(namespace(x.data).round(x.data))  # ties go to even in every framework but MNN
    if operation in (Unary.LOG, Unary.LOG1P) and isinstance(x, logarithms.LogDomainTensor):
        logarithm = logarithms.take_logarithm(x)
        return logarithm if operation == Unary.LOG else logarithm.like(logarithms.softplus(logarithm.data))
    result = x.like(apply_unary(operation, x.data))
    if operation == Unary.EXP:
        return logarithms.attach_logarithm(result, lambda: x)
    if operation == Unary.SIGMOID:
        return logarithms.attach_logarithm(result, lambda: x.like(-logarithms.softplus(-x.data)))
    return result


@elementwise_op("UnaryOp", params=s.UnaryOp, batch_rule=batch_rules.any_axis)
def unary(call: Call[s.UnaryOp], x: Tensor) -> Tensor:
    if x.dtype == np.int8 and (table := call.params.table_int8) is not None:
        if table.size < 255:
            raise GraphError(f"expected a table of 255 entries, for -127 to 127, got {table.size}")
        return x.like(call.xp.take(table, call.xp.maximum(x.data.astype(np.int32) + 127, 0)))
    return lower_unary(call, call.params.operation, x)


@elementwise_op("Sigmoid", "TanH", batch_rule=batch_rules.any_axis)
def named_unary(call: Call, x: Tensor) -> Tensor:
    return lower_unary(call, Unary(call.node.op.upper()), x)


@elementwise_op("ReLU", params=s.Relu, batch_rule=batch_rules.any_axis)
def leaky_relu(call: Call[s.Relu], x: Tensor) -> Tensor:
    slope = call.params.slope
    data = call.xp.where(x.data < 0, x.data * slope, x.data) if slope else formulas.relu(x.data)
    return x.like(data.astype(x.dtype))


@elementwise_op("ReLU6", params=s.Relu6, batch_rule=batch_rules.any_axis)
def relu6(call: Call[s.Relu6], x: Tensor) -> Tensor:
    low, high = call.params.min, call.params.max
    if x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        low, high = max(low, limits.min), min(high, limits.max)
    if not formulas.is_subnormal(low) or low < 0 or x.is_constant:
        return x.like(formulas.clip(x.data, low, high))
    clipped = x.like(formulas.clip(x.data, formulas.round_up_subnormal(low), high))
    return logarithms.attach_epsilon_logarithm(clipped, low)


def along_channels(x: Tensor, vector: Array, declared_count: int = 0) -> Array:
    """Return `vector`, which has one value per channel or one for all, shaped to broadcast against `x.data`.

    Values past a positive `declared_count` are padding.
    """
    if 0 < declared_count < vector.size:
        vector = vector.reshape(-1)[:declared_count]
    if vector.size == 1:
        return vector.reshape(())
    channel_count = x.shape[x.channel_axis]
    if vector.size != channel_count:
        raise GraphError(f"expected {vector.size} input channels, got {channel_count} in input {x}")
    return vector.reshape([channel_count if axis == x.channel_axis else 1 for axis in x.order])


@elementwise_op("PReLU", params=s.PRelu, batch_rule=batch_rules.any_axis)
def prelu(call: Call[s.PRelu], x: Tensor) -> Tensor:
    slope = along_channels(x, call.weight("slope"), call.params.slope_count)
    return x.like(call.xp.where(x.data < 0, x.data * slope, x.data))


def _exponential_linear(x: Array, alpha: float) -> Array:
    xp = namespace(x)
    return xp.where(x < 0, alpha * xp.expm1(formulas.clip(x, high=0)), x)


@elementwise_op("ELU", params=s.ELU, batch_rule=batch_rules.any_axis)
def elu(call: Call[s.ELU], x: Tensor) -> Tensor:
    return x.like(_exponential_linear(x.data, call.params.alpha))


@elementwise_op("Selu", params=s.Selu, batch_rule=batch_rules.any_axis)
def selu(call: Call[s.Selu], x: Tensor) -> Tensor:
    return x.like(call.params.scale * _exponential_linear(x.data, call.params.alpha))


@elementwise_op("Threshold", params=s.ELU, batch_rule=batch_rules.any_axis)
def threshold(call: Call[s.ELU], x: Tensor) -> Tensor:
    return x.like((x.data > call.params.alpha).astype(x.dtype))


def convert(x: Array, dtype: np.dtype) -> Array:
    """A cast in which floats saturate at the int32 limits in NumPy too, as they do in XLA."""
    if x.dtype.kind == "f" and dtype.kind != "f":
        if namespace(x) is np:
            x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
        x = x.astype(np.int32)
    return x.astype(dtype)


@elementwise_op("Cast", params=s.Cast, arithmetic=False, batch_rule=batch_rules.any_axis)
def cast(call: Call[s.Cast], x: Tensor) -> Tensor:
    target = call.params.target
    return x.like(x.data != 0 if target == s.DataType.BOOL else convert(x.data, runtime_dtype(target)))


@elementwise_op("CastLike", arithmetic=False, batch_rule=batch_rules.any_axis)
def cast_like(call: Call, x: Tensor, model: Tensor) -> Tensor:
    return x.like(convert(x.data, model.dtype))
