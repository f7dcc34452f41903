"""Records how weights were computed from a model's bytes, so that a stored program needn't hold a copy."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds


class Strides(NamedTuple):
    """Where an array's elements are in a buffer. `offset` and `strides` count bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def find(array: np.ndarray, bounds: tuple[int, int]) -> Strides | None:
        """Return None unless `array` is within the addresses `bounds`."""
        start, stop = byte_bounds(array)
        if not bounds[0] <= start < stop <= bounds[1]:
            return None
        return Strides(array.shape, array.dtype, array.ctypes.data - bounds[0], array.strides)

    def create_view(self, buffer: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)


class DerivedArray(NamedTuple):
    """A view of `function(*arguments)`. An argument may be a DerivedArray too."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]
    strides: Strides

    def compute(self) -> np.ndarray:
        arguments = (each.compute() if type(each) is DerivedArray else each for each in self.arguments)
        return self.strides.create_view(self.function(*arguments))


class DerivationLog:
    """The derivations of arrays, by the object that owns their memory. It keeps no derived array alive."""

    def __init__(self) -> None:
        self._entries: dict[int, list[tuple[weakref.ref, tuple[int, int], Callable, tuple]]] = {}

    def add(self, result: np.ndarray, function: Callable, arguments: tuple) -> None:
        arguments = tuple((isinstance(each, np.ndarray) and self.find(each)) or each for each in arguments)
        entry = weakref.ref(owner := _get_owner(result)), byte_bounds(result), function, arguments
        self._entries.setdefault(id(owner), []).append(entry)

    def find(self, array: np.ndarray) -> DerivedArray | None:
        owner = _get_owner(array)
        for get_owner, bounds, function, arguments in self._entries.get(id(owner), ()):
            if get_owner() is owner and (strides := Strides.find(array, bounds)):
                return DerivedArray(function, arguments, strides)
        return None


_active_logs: list[DerivationLog] = []  # of all threads, since a compilation may use several


@contextmanager
def log_derivations() -> Iterator[DerivationLog]:
    _active_logs.append(log := DerivationLog())
    try:
        yield log
    finally:
        _active_logs.remove(log)


def derive(function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    """Return `function(*arguments)`, which a stored program repeats when it is loaded.

    `function` must be pure and defined at the top of a module, and nothing may write to its result.
    """
    return record_derivation(function(*arguments), function, *arguments)


def convert_weight(weight: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Like `astype` without a needless copy, as a derivation."""
    return weight if weight.dtype == dtype else derive(_copy_as, weight, np.dtype(dtype))


def _copy_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.astype(dtype, order="C")


def record_derivation(result: np.ndarray, function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    """Like `derive`, for a `result` that is computed already."""
    for log in _active_logs.copy() if result.flags.c_contiguous else ():
        log.add(result, function, arguments)
    return result


def _get_owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
