"""The value that flows between ops: an array, its MNN layout, and the physical order of its axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax.errors import InconclusiveDimensionOperation

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import TensorSpec, format_tensor_type
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.interpreter.sizes import Ratio, Size, is_symbolic, sizes_p

# A NumPy array for a compile-time constant, otherwise a JAX array or tracer.
Array = Any


class ConstantRequiredError(Exception):
    """An op needs the value of `tensor`, which is not a constant. The op moves to the NumPy fallback."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.tensor = tensor


def namespace(*arrays: Array) -> Any:
    """Return NumPy if every array is a compile-time constant, otherwise `jax.numpy`."""
    return next((a.__array_namespace__() for a in arrays if not isinstance(a, np.ndarray | np.generic)), np)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A transpose changes only `order`, so data moves only when a consumer needs another order."""

    data: Array
    layout: Layout = Layout.NCHW
    order: tuple[int, ...] = ()  # the logical axis that each axis of `data` holds; by default, the same
    valid_row_count: Array | None = None  # where the size depends on data: the rest of the rows are padding
    # For a value computed from symbolic sizes: its elements in logical order, or why they aren't known.
    symbolic: np.ndarray | GraphError | None = None
    row_axis: int = 0  # the logical axis along which `valid_row_count` counts

    @staticmethod
    def of_sizes(sizes: Size | Sequence[Size] | np.ndarray, layout: Layout) -> Tensor:
        """Return `sizes`, which may be symbolic, as an int32 tensor."""
        elements = np.array(sizes, object)
        if not is_symbolic(*elements.flat):
            return Tensor(elements.astype(np.int32), layout)
        traced = sizes_p.bind(sizes=tuple(elements.flat), shape=elements.shape)
        return Tensor(traced, layout, symbolic=elements)

    def __post_init__(self) -> None:
        if not self.order:
            object.__setattr__(self, "order", tuple(range(self.data.ndim)))

    def __repr__(self) -> str:
        return format_tensor_type(self.shape, self.dtype)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[self.order.index(axis)] for axis in range(self.ndim))

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.layout)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.data, np.ndarray)

    @property
    def dense(self) -> Array:
        """The array in logical order."""
        return self.get_data_in_order(range(self.ndim))

    @property
    def first(self) -> Array:
        """The first element, as a NumPy or JAX scalar."""
        return self.dense.reshape(-1)[0]

    def require_constant(self) -> np.ndarray:
        """Return the value, or raise ConstantRequiredError if it is not a compile-time constant."""
        if self.symbolic is not None:
            raise GraphError(f"expected static integers, got the symbolic sizes {self.elements().tolist()}")
        if not self.is_constant:
            raise ConstantRequiredError(self)
        return self.dense

    def elements(self) -> np.ndarray:
        """Like `require_constant`, but return an object array, whose elements may be symbolic."""
        if isinstance(self.symbolic, GraphError):
            raise GraphError(*self.symbolic.args) from self.symbolic.__cause__
        return self.require_constant().astype(object) if self.symbolic is None else self.symbolic

    def ints(self) -> list[Size]:
        """Return the elements as a flat list of integers or symbolic sizes."""
        return [
            value.truncated() if isinstance(value, Ratio) else value if is_symbolic(value) else int(value)
            for value in self.elements().flat
        ]

    def item(self) -> Any:
        """Return the first value, as a Python number or a symbolic size."""
        if self.symbolic is None:
            return self.require_constant().ravel()[0].item()
        value = self.elements().flat[0]
        if isinstance(value, Ratio) and value.numerator % value.denominator != 0:
            raise GraphError(f"the symbolic size {value} may not be an integer")
        return self.ints()[0] if isinstance(value, Ratio) else value

    def axis(self, axis: int) -> int:
        """Return the logical `axis`, validated and non-negative."""
        if not -self.ndim <= axis < self.ndim:
            raise GraphError(f"axis {axis} is out of range for {self}")
        return axis % self.ndim

    def get_physical_axis(self, axis: int) -> int:
        """Return the axis of `data` that holds a logical axis."""
        return self.order.index(self.axis(axis))

    def get_data_in_order(self, order: Sequence[int]) -> Array:
        order = tuple(order)
        return self.data if order == self.order else self.data.transpose([self.order.index(a) for a in order])

    def like(self, data: Array) -> Tensor:
        """Return a tensor of `data`, with this tensor's layout and physical axis order."""
        return Tensor(data, self.layout, self.order)

    def with_layout(self, layout: Layout) -> Tensor:
        return replace(self, layout=layout)

    @property
    def channel_axis(self) -> int:
        return self.axis(-1 if self.layout == Layout.NHWC else 1)

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis in range(1, self.ndim) if axis != self.channel_axis]

    @property
    def channels_last(self) -> Array:
        """The array as [N, spatial..., C], for any layout."""
        return self.get_data_in_order(self._channels_last_order(self.ndim))

    def from_channels_last(self, data: Array) -> Tensor:
        """Return a tensor of `data` [N, spatial..., C], with this tensor's layout."""
        return Tensor(data, self.layout, self._channels_last_order(data.ndim))

    def _channels_last_order(self, rank: int) -> tuple[int, ...]:
        if rank < 2:
            raise GraphError(f"expected batch and channel axes, got {self}")
        return tuple(range(rank)) if self.layout == Layout.NHWC else (0, *range(2, rank), 1)

    def transposed(self, permutation: Sequence[int]) -> Tensor:
        axes = [self.axis(axis) for axis in permutation]
        if sorted(axes) != list(range(self.ndim)):
            raise GraphError(f"expected a permutation of the axes of {self}, got {list(permutation)}")
        return Tensor(self.data, self.layout, tuple(axes.index(axis) for axis in self.order))

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        """Reshape the logical array in row-major order. Data moves only if the physical order requires it."""
        shape = tuple(shape)
        if math.prod(shape) != self.size:
            target = ",".join(map(str, shape))
            raise GraphError(
                f"{self} has {self.size} elements, but the target [{target}] needs {math.prod(shape)}"
            )
        if shape == self.shape:
            return self
        try:
            orders = None if self.is_constant else self._find_reshape_orders(shape)
        except InconclusiveDimensionOperation:
            orders = None
        if orders is None:
            return Tensor(self.dense.reshape(shape), self.layout)
        before, after = orders
        data = self.get_data_in_order(before).reshape([shape[axis] for axis in after])
        return Tensor(data, self.layout, after)

    def _find_reshape_orders(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Return physical orders for before and after the reshape, in which merged axes are adjacent."""

        def elements(sizes: Sequence[int], axes: list[int]) -> int:
            return math.prod(sizes[axis] for axis in axes)

        old_shape = self.shape
        physical_axes = [axis for axis in self.order if old_shape[axis] != 1]
        if physical_axes == sorted(physical_axes) or 0 in shape:
            return None
        old, new = sorted(physical_axes), [axis for axis, size in enumerate(shape) if size != 1]
        runs = {}
        while old:
            old_run, new_run = [old.pop(0)], [new.pop(0)]
            while (difference := elements(shape, new_run) - elements(old_shape, old_run)) != 0:
                rest, run = (old, old_run) if difference > 0 else (new, new_run)
                if not rest:
                    return None
                run.append(rest.pop(0))
            runs[min(map(physical_axes.index, old_run))] = old_run, new_run

        def order(sizes: Sequence[int], side: int) -> tuple[int, ...]:
            units = [axis for axis, size in enumerate(sizes) if size == 1]
            return (*units, *(axis for start in sorted(runs) for axis in runs[start][side]))

        return order(old_shape, 0), order(shape, 1)


def align_operands(*tensors: Tensor) -> tuple[Tensor, list[Array]]:
    """Return the operand whose physical order is used, and all arrays at that rank and in that order."""
    rank = max(tensor.ndim for tensor in tensors)
    expanded = [tensor.reshaped((1,) * (rank - tensor.ndim) + tensor.shape) for tensor in tensors]

    def get_priority(tensor: Tensor) -> tuple[bool, int, bool]:
        long_axes = [axis for axis, size in zip(tensor.order, tensor.data.shape, strict=True) if size != 1]
        return not tensor.is_constant, len(long_axes), long_axes != sorted(long_axes)

    lead = max(expanded, key=get_priority)
    return lead, [tensor.get_data_in_order(lead.order) for tensor in expanded]
