"""Elementwise ops of several inputs."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.schema import Binary, Fold
from mnnjax.lowering.algorithms import formulas
from mnnjax.lowering.algorithms.atan2 import compute_slope, find_atan2_nodes
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.algorithms.logarithms import attach_epsilon_logarithm, log_add_exp, propagate_logarithm
from mnnjax.lowering.interpreter import (
    Array,
    Call,
    Tensor,
    align_operands,
    batch_rules,
    elementwise_op,
    namespace,
)

_SUBNORMAL_SCALE = np.float32(2**24)  # makes any subnormal float32 normal


def _divide_integers(a: Array, b: Array, floor: bool) -> Array:
    """Division by zero returns 0, as in NumPy. XLA would return -1."""
    xp = namespace(a, b)
    divisor = xp.where(b == 0, 1, b)
    return xp.where(b == 0, 0, (a if floor else a - xp.fmod(a, divisor)) // divisor)


def _divide(xp: Any, a: Array, b: Array) -> Array:
    return formulas.divide(a, b) if a.dtype.kind == "f" else _divide_integers(a, b, floor=False)


def _floor_divide(xp: Any, a: Array, b: Array) -> Array:
    return xp.floor(formulas.divide(a, b)) if a.dtype.kind == "f" else _divide_integers(a, b, floor=True)


def _truncated_remainder(a: Array, b: Array) -> Array:
    return namespace(a, b).fmod(a, b)


def _floored_remainder(a: Array, b: Array) -> Array:
    """ONNX's importer wraps indices like this. With a positive constant `b`, it takes four primitives."""
    if a.dtype == b.dtype == np.int32 and namespace(a) is not np and namespace(b) is np and (b > 0).all():
        remainder = jax.lax.rem(a, b)
        return namespace(a).where(remainder < 0, remainder + b, remainder)
    return a % b


def _compute_mean(a: Array, b: Array) -> Array:
    return a * np.float32(0.5) + b * np.float32(0.5)


def _subtract(xp: Any, a: Array, b: Array) -> Array:
    """Operands are rounded here too, since activations and normalizations also end in a product."""
    return formulas.prevent_contraction(a) - formulas.prevent_contraction(b)


def _raise_to_power(xp: Any, a: Array, b: Array) -> Array:
    if isinstance(b, np.ndarray) and b.size == 1 and b.item() in (1, 2, 3):
        return reduce(xp.multiply, [a] * int(b.item()))
    if a.dtype.kind == "f":
        return xp.power(a, b)
    return xp.where((b < 0) & (abs(a) != 1), 0, xp.power(a, abs(b))).astype(a.dtype)


_FORMULAS: dict[Binary, Callable[[Any, Array, Array], Array]] = {
    Binary.ADD: lambda xp, a, b: formulas.add(a, b),
    Binary.SUB: _subtract,
    Binary.MUL: lambda xp, a, b: formulas.multiply(a, b),
    Binary.DIV: _divide,
    Binary.REALDIV: _divide,
    Binary.MAX_TEMP: lambda xp, a, b: xp.maximum(a, b),
    Binary.MIN_TEMP: lambda xp, a, b: xp.minimum(a, b),
    Binary.POW: _raise_to_power,
    Binary.FLOORDIV: _floor_divide,
    Binary.SQUARED_DIFFERENCE: lambda xp, a, b: xp.square(_subtract(xp, a, b)),
    Binary.FLOORMOD: lambda xp, a, b: _floored_remainder(a, b),
    Binary.MOD: lambda xp, a, b: xp.fmod(a, b) if a.dtype.kind == "f" else _floored_remainder(a, b),
    Binary.MUL_SILU: lambda xp, a, b: a * formulas.silu(b),
}  # the rest have the same name in NumPy
_PRODUCTS = (Binary.MUL, Binary.POW, Binary.SQUARED_DIFFERENCE)
# The logarithm of a result, as a function of the logarithms of the operands.
_LOG_DOMAIN_FORMULAS: dict[Binary, Callable[[Array, Array], Array]] = {
    Binary.ADD: log_add_exp,
    Binary.MUL: operator.add,
    Binary.REALDIV: operator.sub,
    Binary.MAXIMUM: lambda a, b: namespace(a, b).maximum(a, b),
}
FOLDS = {Fold.PROD: Binary.MUL, Fold.SUM: Binary.ADD, Fold.MAXIMUM: Binary.MAXIMUM, Fold.SUB: Binary.SUB}


def apply_binary(operation: Binary, a: Array, b: Array) -> Array:
    """MNN's meaning of a binary operation, with NumPy's broadcasting."""
    if operation in (Binary.NONE, Binary.UNASSIGNED):
        raise UnsupportedError(f"expected an operation that MNN defines, got {operation}")
    if (a.dtype.kind == "f") != (b.dtype.kind == "f"):
        a, b = a.astype(np.float32), b.astype(np.float32)
    xp = namespace(a, b)
    if xp is not np and (formulas.is_subnormal(a) or formulas.is_subnormal(b)):
        return _apply_with_subnormal(operation, a, b)
    formula = partial(_FORMULAS[operation], xp) if operation in _FORMULAS else getattr(xp, operation.lower())
    result = formula(a, b)
    return formulas.prevent_contraction(result) if operation in _PRODUCTS else result


def _apply_with_subnormal(operation: Binary, a: Array, b: Array) -> Array:
    """Apply `operation` where one operand is a subnormal constant, which XLA would read as zero."""
    if operation not in (Binary.MUL, Binary.DIV, Binary.REALDIV):
        return apply_binary(operation, formulas.round_up_subnormal(a), formulas.round_up_subnormal(b))
    is_divisor = operation != Binary.MUL and formulas.is_subnormal(b)
    operands = (x * _SUBNORMAL_SCALE if formulas.is_subnormal(x) else x for x in (a, b))
    return apply_binary(operation, *operands) * (_SUBNORMAL_SCALE if is_divisor else 1 / _SUBNORMAL_SCALE)


def broadcast_operands(*tensors: Tensor) -> tuple[Tensor, list[Array]]:
    """`align_operands`, checked, and with the layout of the first input of the highest rank."""
    lead, arrays = align_operands(*tensors)
    if any(len(set(sizes) - {1}) > 1 for sizes in zip(*(array.shape for array in arrays), strict=True)):
        raise GraphError(f"{' and '.join(map(str, tensors))} don't broadcast")
    return lead.with_layout(max(tensors, key=lambda tensor: tensor.ndim).layout), arrays


def _find_source_formula(call: Call, operation: Binary, is_float: bool) -> Callable[..., Array] | None:
    """Return the source model's formula where an importer wrote an `operation` that means another in MNN."""
    source = call.source
    if operation == Binary.FLOORMOD:  # the ONNX importer's `fmod=1`; MNN itself truncates only integers
        truncates = source == s.Source.ONNX if is_float else not call.is_from_tensorflow
        return _truncated_remainder if truncates else None
    if operation == Binary.MOD and source in (s.Source.TENSORFLOW, s.Source.TORCH):
        return _truncated_remainder if source == s.Source.TENSORFLOW else operator.mod
    # The ONNX importer's Mean of two inputs. Its ops are NHWC; one that a user has added is NCHW.
    if operation == Binary.DIV and source == s.Source.ONNX and call.node.layout == s.Layout.NHWC:
        return _compute_mean
    if (
        is_float
        and operation in (Binary.REALDIV, Binary.GREATER)
        and call.node in find_atan2_nodes(call.graph)
    ):
        return compute_slope if operation == Binary.REALDIV else operator.ge
    return None


def apply_binary_op(call: Call, params: s.BinaryOp, a: Array, b: Array) -> Array:
    """Apply a BinaryOp's operation, as the source model meant it, and its activation."""
    if params.activation not in (0, 1):
        raise UnsupportedError(f"expected activation 0 (none) or 1 (ReLU), got {params.activation}")
    formula = _find_source_formula(call, params.operation, "f" in (a.dtype.kind, b.dtype.kind))
    result = formula(a, b) if formula else apply_binary(params.operation, a, b)
    return formulas.relu(result) if params.activation and result.dtype != bool else result


def _reduce_operands(formula: Callable[[Array, Array], Array], *tensors: Tensor) -> Tensor:
    lead, operands = broadcast_operands(*tensors)
    return lead.like(reduce(formula, operands))


def _attach_result_logarithm(result: Tensor, operation: Binary, *operands: Tensor) -> Tensor:
    if operation not in _LOG_DOMAIN_FORMULAS:
        return result
    epsilons = [x.item() for x in operands if formulas.is_subnormal(x.data) and x.item() > 0]
    if epsilons and operation in (Binary.ADD, Binary.MAXIMUM):
        result = attach_epsilon_logarithm(result, epsilons[0])
    return propagate_logarithm(result, operands, partial(_reduce_operands, _LOG_DOMAIN_FORMULAS[operation]))


@elementwise_op("BinaryOp", params=s.BinaryOp, batch_rule=batch_rules.broadcast)
def binary(call: Call[s.BinaryOp], a: Tensor, b: Tensor) -> Tensor:
    result = _reduce_operands(partial(apply_binary_op, call, call.params), a, b)
    return _attach_result_logarithm(result, call.params.operation, a, b)


@elementwise_op("Eltwise", params=s.Eltwise, batch_rule=batch_rules.broadcast)
def eltwise(call: Call[s.Eltwise], first: Tensor, *others: Tensor) -> Tensor:
    """MNN pairs elements by position, so [N, C] fits [N, C, 1, 1]."""
    tensors = [first, *(x.reshaped(first.shape) if x.size == first.size else x for x in others)]
    operation, coefficients = call.params.operation, call.params.coefficients
    if coefficients == (1, 0) and len(others) <= 1:
        return first
    if coefficients and set(coefficients) != {1}:
        if len(coefficients) != len(tensors):
            raise GraphError(f"expected {len(tensors)} coefficients, one per input, got {len(coefficients)}")
        if operation != Fold.SUM:
            raise UnsupportedError(f"expected coefficients only for SUM, got them for {operation}")
        scaled = zip(tensors, coefficients, strict=True)
        tensors = [x.like(formulas.prevent_contraction(x.data * factor)) for x, factor in scaled]
    result = _reduce_operands(partial(apply_binary, FOLDS[operation]), *tensors)
    return _attach_result_logarithm(result, FOLDS[operation], *tensors)


@elementwise_op("Select", batch_rule=batch_rules.broadcast)
def select(call: Call, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    lead, (mask, a, b) = broadcast_operands(condition, chosen, otherwise)
    return lead.like(call.xp.where(mask != 0, a, b)).with_layout(chosen.layout)


@elementwise_op("SpatialProduct")
def spatial_product(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    lead, (a, b) = broadcast_operands(x, slice_tensor(mask, {mask.channel_axis: slice(1)}))
    return lead.like(a * b)
