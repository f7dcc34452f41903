"""MatMul and InnerProduct."""

import math

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.bfloat16 import multiply_bfloat16
from mnnjax.lowering.algorithms.matmul import get_operand_dtype, matmul
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, elementwise_op, op


def _to_right_operand(matrix: Array, transpose: bool, dtype: np.dtype) -> Array:
    return (matrix.mT if transpose else matrix).astype(dtype, copy=False)


def _multiply(call: Call, a: Array, b: Array) -> Array:
    is_linear_layer = isinstance(b, np.ndarray) and b.ndim == 2 and a.dtype == b.dtype == np.float32
    kernels = call.get_kernels(a, b) if is_linear_layer and call.kernels_may_round else None
    rounded = multiply_bfloat16(kernels, a, np.asarray(b)) if kernels else None
    return matmul(call, a, b) if rounded is None else rounded


@elementwise_op("MatMul", "BatchMatMul", params=(s.MatMul, s.BatchMatMul), batch_rule=batch_rules.matmul)
def matrix_product(call: Call[s.MatMul], a: Tensor, b: Tensor, bias: Tensor | None = None) -> Array:
    if any(np.size(array) for array in vars(call.params).values() if isinstance(array, np.ndarray)):
        raise UnsupportedError("expected the weight and bias as inputs, got them as attributes")
    left = a.dense[None] if a.ndim == 1 else a.dense.mT if call.params.transpose_a else a.dense
    right, transpose = (b.dense[None], True) if b.ndim == 1 else (b.dense, call.params.transpose_b)
    if left.shape[-1] != right.shape[-1 if transpose else -2]:
        raise GraphError(f"the inner sizes of {a} and {b} differ")
    if call.interpreter.shapes_only and call.xp is not np:
        right = call.xp.zeros(right.shape, right.dtype)
    right = call.prepare_weight(right, _to_right_operand, transpose, get_operand_dtype(call, b.dtype))
    product = _multiply(call, left, right)
    call.flops = 2 * product.size * left.shape[-1]
    if bias is not None:
        product = product + bias.dense.reshape(-1)
    return product.squeeze(tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1))


@op("InnerProduct", params=s.InnerProduct, batch_rule=batch_rules.first_axis)
def inner_product(call: Call[s.InnerProduct], x: Tensor) -> Array:
    """Multiply `x`, flattened from `axis` on, by the transposed weights. The result has the rank of `x`."""
    if call.params.transpose:
        raise UnsupportedError("expected transpose=False, which MNN's converter always writes, got True")
    axis = x.axis(call.params.axis) if call.params.axis else 1
    weight, depth = call.get_lazy_weight("weight"), math.prod(x.shape[axis:])
    if weight.shape[1] != depth:
        raise GraphError(f"expected {weight.shape[1]} values per row, got {depth} in input {x}")
    matrix = call.prepare_weight(weight, _to_right_operand, True, get_operand_dtype(call, x.dtype))
    product = _multiply(call, x.dense.reshape(math.prod(x.shape[:axis]), depth), matrix)
    bias = call.optional_weight("bias")
    call.flops = 2 * product.size * depth
    shape = (*x.shape[:axis], weight.shape[0], *[1] * (x.ndim - axis - 1))
    return (product if bias is None else product + bias).reshape(shape)
