"""The primitives that a generic program may run in NumPy, between its kernels. Any other needs an exact one.

A rule's keyword-only parameters are those of the equation, or else the `shape` or `dtype` of its result.
"""

import functools
import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.lowering.algorithms.formulas import erf
from mnnjax.lowering.algorithms.windows import pad_or_crop
from mnnjax.lowering.jax_core import JaxprEqn, Literal
from mnnjax.lowering.kernels.jaxprs import get_aval, is_rounding_guard

_DTYPES = (np.float32, np.int32, np.int16, np.int8, np.uint8, np.bool_)


def _convert(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """XLA saturates, and turns NaN into 0."""
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = np.clip(np.nan_to_num(x.astype(np.float64)), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype, copy=False)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """XLA truncates a quotient of integers, and sets all its bits where `b` is 0."""
    return a / b if a.dtype.kind == "f" else np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _compute_remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _broadcast(x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...]) -> np.ndarray:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    x = x.reshape(sizes)
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or (1,) * x.ndim, strict=True))]


def _locate_box(x: np.ndarray, starts: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return the slices of a box of `shape`. XLA moves a box that would exceed `x` inside it."""
    firsts = [
        min(max(int(start), 0), old - new) for start, old, new in zip(starts, x.shape, shape, strict=True)
    ]
    return *(slice(first, first + size) for first, size in zip(firsts, shape, strict=True)), ...


def _update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = np.array(x)
    result[_locate_box(x, starts, update.shape)] = update
    return result


def _pad(x: np.ndarray, fill: np.ndarray, *, padding_config: Any) -> np.ndarray:
    return pad_or_crop(x, [(before, after) for before, after, _ in padding_config], fill)


def _create_iota(*, shape: tuple[int, ...], dtype: np.dtype, dimension: int) -> np.ndarray:
    return _broadcast(
        np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=(dimension,)
    )


def _gather(x: np.ndarray, indices: np.ndarray, *, dimension_numbers: Any) -> np.ndarray:
    return np.take(x, indices[..., 0], dimension_numbers.start_index_map[0], mode="clip")


def _is_take(equation: JaxprEqn) -> bool:
    """Return whether a gather is `take` along one axis, with its indices clamped."""
    numbers, (x, indices) = equation.params["dimension_numbers"], map(get_aval, equation.invars)
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        return False
    (axis,), index_rank = numbers.start_index_map, indices.ndim - 1
    return (
        equation.params["mode"] in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS)
        and numbers.collapsed_slice_dims == (axis,)
        and numbers.offset_dims == (*range(axis), *range(axis + index_rank, x.ndim + index_rank - 1))
        and equation.params["slice_sizes"] == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    )


def _scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result, is_inside = np.array(x), (indices[:, 0] >= 0) & (indices[:, 0] < len(x))
    result[indices[is_inside, 0]] = updates[is_inside]
    return result


def _is_row_assignment(equation: JaxprEqn) -> bool:
    """Return whether a scatter replaces whole rows, and drops those that are out of bounds."""
    x, indices, updates = map(get_aval, equation.invars)
    return (
        equation.params["mode"] == GatherScatterMode.FILL_OR_DROP
        and equation.params["dimension_numbers"] == (tuple(range(1, x.ndim)), (0,), (0,), (), ())
        and indices.ndim == 2
        and updates.shape[1:] == x.shape[1:]
    )


def _get_accumulator(x: np.ndarray) -> np.dtype:
    """NumPy adds in sequence along all axes but the last, which would lose digits in float32."""
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def _accumulate(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    flipped_axes = (axis,) if reverse else ()
    return np.flip(np.flip(x, flipped_axes).cumsum(axis, _get_accumulator(x)), flipped_axes).astype(x.dtype)


_SAME_NAMES = """add abs sign floor ceil sqrt square pow exp expm1 log log1p
sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh"""
RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _compute_remainder,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "is_finite": np.isfinite,
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "round": lambda x, *, rounding_method: (
        np.rint(x) if rounding_method else np.trunc(x + np.copysign(0.5, x, dtype=np.float64)).astype(x.dtype)
    ),
    "integer_pow": lambda x, *, y: x**y,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, *, dtype: x.view(dtype),
    "dim_as_value": lambda *, dim, dtype: np.array(dim).astype(dtype),
    "jit": lambda x, operand, *, shape: x if x.shape == shape else np.broadcast_to(x, shape),
    "sizes": lambda *, sizes, shape: np.array(sizes).astype(np.int32).reshape(shape),
    "stop_gradient": lambda x: x,
    "optimization_barrier": lambda *arrays: list(arrays),
    "iota": _create_iota,
    "fill_on_host": lambda *, function, shape: function(shape),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "squeeze": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, shape: x[_locate_box(x, starts, shape)],
    "dynamic_update_slice": _update_slice,
    "split": lambda x, *, sizes, axis: np.split(x, [*accumulate(sizes[:-1])], axis),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_sum": lambda x, *, axes: x.sum(axes, _get_accumulator(x)).astype(x.dtype),
    "reduce_prod": lambda x, *, axes: x.prod(axes, x.dtype),
    "reduce_max": lambda x, *, axes: x.max(axes),
    "reduce_min": lambda x, *, axes: x.min(axes),
    "reduce_and": lambda x, *, axes: np.bitwise_and.reduce(x, axes),
    "reduce_or": lambda x, *, axes: np.bitwise_or.reduce(x, axes),
    "argmax": lambda x, *, axes, dtype: x.argmax(axes[0]).astype(dtype),
    "argmin": lambda x, *, axes, dtype: x.argmin(axes[0]).astype(dtype),
    "cumsum": _accumulate,
}
_CONDITIONS: dict[str, Callable[[JaxprEqn], bool]] = {
    "jit": is_rounding_guard,
    "gather": _is_take,
    "scatter": _is_row_assignment,
    "reshape": lambda equation: equation.params["dimensions"] is None,
    "select_n": lambda equation: get_aval(equation.invars[0]).dtype == np.bool_ and len(equation.invars) == 3,
    "pad": lambda equation: all(gap == 0 for _, _, gap in equation.params["padding_config"]),
    "broadcast_in_dim": lambda equation: (axes := [*equation.params["broadcast_dimensions"]]) == sorted(axes),
    "bitcast_convert_type": lambda equation: (
        get_aval(equation.invars[0]).dtype.itemsize == get_aval(equation.outvars[0]).dtype.itemsize
    ),
    "integer_pow": lambda equation: get_aval(equation.invars[0]).dtype.kind == "f",
    "pow": lambda equation: all(get_aval(atom).dtype.kind == "f" for atom in equation.invars),
    "mul": lambda equation: (
        len({get_aval(atom).dtype for atom in (*equation.invars, *equation.outvars)}) == 1
    ),
}


def check_host_support(equation: JaxprEqn) -> None:
    """Raise UnsupportedError unless a rule computes `equation`."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    has_rule = name in RULES and (name not in _CONDITIONS or _CONDITIONS[name](equation))
    if not has_rule or not all(isinstance(x, Literal) or get_aval(x).dtype in _DTYPES for x in atoms):
        op_name = str(equation.source_info.name_stack).partition("/")[0].replace("|", "/")
        raise UnsupportedError(f"the op {op_name!r} needs the primitive {name!r}, which only XLA computes")


def get_rule_parameters(equation: JaxprEqn) -> dict[str, Any]:
    result = get_aval(equation.outvars[0])
    available = {**equation.params, "shape": result.shape, "dtype": result.dtype}
    return {name: available[name] for name in _list_keywords(equation.primitive.name)}


@functools.cache
def _list_keywords(name: str) -> list[str]:
    return inspect.getfullargspec(RULES[name]).kwonlyargs if inspect.isfunction(RULES[name]) else []
