"""Converts between tensors and the plain arrays that XLA's loops and branches pass."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.control.lists import TensorList
from mnnjax.lowering.interpreter import Array, Tensor


def evaluate_condition(condition: Tensor) -> Array:
    if condition.size == 0:
        raise GraphError(f"expected a condition of at least one element, got {condition}")
    return condition.first > 0


def have_same_types(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Return whether a later op could tell the tensors apart only by their values."""
    return list(map(_get_type, first)) == list(map(_get_type, second))


def _get_type(x: Tensor) -> Hashable:
    return (x.spec, x.shapes, x.growable, x.blank) if isinstance(x, TensorList) else x.spec


def replace_data(x: Tensor, array: Array) -> Tensor:
    """Return a tensor of the same kind as `x` that holds `array`, which is in logical order."""
    is_list = isinstance(x, TensorList)
    return replace(x, data=array, order=(), symbolic=None) if is_list else Tensor(array, x.layout)


def to_abstract_value(x: Tensor) -> Tensor:
    """Return `x` without its data, so that it can outlive its trace."""
    return replace_data(x, jax.ShapeDtypeStruct(x.shape, x.dtype))
