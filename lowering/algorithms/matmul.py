"""Matrix multiplication, which all heavy ops use."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.interpreter import Array, Call, namespace


def get_operand_dtype(call: Call, dtype: np.dtype) -> np.dtype:
    """Return the dtype of a product's operands. The kernels take float32, and round it themselves."""
    is_reduced = call.options.precision == "bfloat16" and dtype == np.float32 and call.xp is not np
    return np.dtype(jnp.bfloat16) if is_reduced and not call.get_kernels() else dtype


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32 if dtype.kind in "iu" else np.float32)


def matmul(call: Call, a: Array, b: Array) -> Array:
    """`a @ b` for ranks of 2 and more, accumulated in float32 or int32."""
    if a.dtype == b.dtype == np.float32 and (kernels := call.get_kernels(a, b)):
        return kernels.matmul(a, b)
    result = get_accumulator_dtype(a.dtype)
    if namespace(a, b) is np:
        multiply: Any = np.matmul
        a, b = a.astype(result, copy=False), b.astype(result, copy=False)
    else:
        multiply = partial(jnp.matmul if b.ndim > 2 else jax.lax.dot, preferred_element_type=result)
        a, b = (operand.astype(get_operand_dtype(call, operand.dtype)) for operand in (a, b))
    if b.ndim > 2:
        return multiply(a, b)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])  # a 2-D product is the fast path
    return multiply(rows, b).reshape(*a.shape[:-1], b.shape[1])
