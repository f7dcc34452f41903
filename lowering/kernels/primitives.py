"""The private primitive that an op binds in place of a reference implementation, with its `Operation`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.interpreter.sizes import Size, is_symbolic
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.jax_core import Primitive
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.library.window import Reduction
from mnnjax.lowering.kernels.operations import (
    Convolution,
    Deconvolution,
    Matmul,
    Operation,
    Pooling,
    Take,
    WordConvolution,
)
from mnnjax.lowering.kernels.target import Target

_MAX_DECONVOLUTION_PHASES = 64
_MAX_RANKED_LENGTH = 1 << 22  # each thread keeps scratch memory for one row

operation_p = Primitive("kernel_operation")
operation_p.def_abstract_eval(
    lambda *inputs, operation: jax.core.ShapedArray(operation.shape, operation.dtype)
)
_fill_on_host_p = Primitive("fill_on_host")
_fill_on_host_p.def_abstract_eval(lambda *, function, shape, dtype: jax.core.ShapedArray(shape, dtype))


@dataclass(frozen=True)
class KernelBinder:
    """Binds operations on arrays that are not empty, and are float32 unless a method says otherwise.

    Each takes the program's `context` operand, which thereby reaches the bodies of loops and branches.
    """

    context: Array
    target: Target
    assumptions: list[str] = field(default_factory=list)  # on symbolic sizes; a generic program checks them

    def assume_at_most(self, size: Size, limit: int) -> bool:
        """Return `size <= limit`. For a symbolic size, that becomes one of the `assumptions`."""
        if is_symbolic(size):
            self.assumptions.append(f"{size} <= {limit}")
        return is_symbolic(size) or size <= limit

    @staticmethod
    def fill_on_host(
        function: Callable[[tuple[int, ...]], np.ndarray], shape: Sequence[Size], dtype: np.dtype
    ) -> Array:
        """Return `function(shape)` in a generic program. `function` must be hashable and serializable."""
        return _fill_on_host_p.bind(function=function, shape=tuple(shape), dtype=dtype)

    def _bind(self, operation: Operation, *inputs: Array) -> Array:
        return operation_p.bind(self.context, *inputs, operation=operation)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """The slices of `x` at a vector of int32 `indices`, or zeros for those that are out of bounds."""
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        return self._bind(Take(shape, axis, 1, fills_zeros=True), x, indices)

    def resample(self, x: Array, indices: Sequence[Array], weights: Sequence[Array], axis: int) -> Array:
        """The weighted sum of the slices of `x` at each vector of `indices`. One vector needs no weights."""
        shape = (*x.shape[:axis], indices[0].size, *x.shape[axis + 1 :])
        return self._bind(Take(shape, axis, 1), x, *indices, *weights)

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` for ranks of 2 and more. A NumPy `b` is packed at compile time."""
        batch_shape = jax.lax.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch_shape, a.shape[-2], b.shape[-1])
        is_one_matrix = b.size == b.shape[-2] * b.shape[-1]
        if isinstance(b, np.ndarray) and (is_one_matrix or b.shape[:-2] == batch_shape):
            return self._bind(Matmul(shape, 0 if is_one_matrix else len(batch_shape), b), a)
        if is_one_matrix:
            return self._bind(Matmul(shape, 0, None), a, b.reshape(b.shape[-2:]))
        return self._bind(Matmul(shape, len(batch_shape), None), a, b)

    def multiply_packed(self, x: Array, weight: Weight, column_count: int, *matrix_indices: Array) -> Array:
        """`x @ weight.T` for a weight that `can_pack`, whose stack `matrix_indices` index by row."""
        from mnnjax.lowering.kernels.language_operations import PackedMatmul

        return self._bind(PackedMatmul((x.shape[0], column_count), weight), x, *matrix_indices)

    def attend_in_place(
        self, queries: Array, cache: Array, past_length: Array, *added: Array, scale: float, window: int
    ) -> Array:
        """Write the `added` keys and values into `cache`, an input of the program, and attend to it."""
        from mnnjax.lowering.kernels.language_operations import CachedAttention

        return self._bind(CachedAttention(queries.shape, scale, window), queries, cache, past_length, *added)

    def convolve_in_place(self, x: Array, taps: Array, history: Array, valid_token_count: Array) -> Array:
        """Convolve [token, channel] causally after `history`, an input of the program, and update that."""
        from mnnjax.lowering.kernels.language_operations import CausalConvolution

        return self._bind(CausalConvolution(x.shape), x, taps, history, valid_token_count)

    def apply_delta_rule_in_place(self, *inputs: Array) -> Array:
        """`inputs` are those of `DeltaRule`. The last is an input of the program, in a layout of its own."""
        from mnnjax.lowering.kernels.language_operations import DeltaRule

        return self._bind(DeltaRule(inputs[2].shape), *inputs)

    def convolve(self, x: Array, weight: Weight, window: Window, is_exact: bool = False) -> Array:
        if len(window.kernel) != 2:
            x, window = window.padded(x), window.without_padding()
        shape = (x.shape[0], *window.outputs, weight.shape[0])
        return self._bind(Convolution(shape, window, weight, is_exact), x)

    def convolve_words(
        self, x: Array, weight: Weight, window: Window, fill: int, dot_product: DotProduct
    ) -> Array:
        """Return the sums of `dot_product` for a 2-D `window`. A group's channels must fill whole words."""
        shape = (x.shape[0], *window.outputs, weight.shape[0])
        return self._bind(WordConvolution(shape, window, weight, dot_product=dot_product, fill=fill), x)

    @staticmethod
    def can_deconvolve(window: Window) -> bool:
        return len(window.kernel) == 2 and window.strides[0] * window.strides[1] <= _MAX_DECONVOLUTION_PHASES

    def deconvolve(self, x: Array, weight: Weight, window: Window, group_count: int) -> Array:
        shape = (x.shape[0], *window.outputs, weight.shape[1] * group_count)
        return self._bind(Deconvolution(shape, window, weight, group_count), x)

    def pool(self, x: Array, window: Window, reduction: Reduction) -> Array:
        return self._bind(Pooling((x.shape[0], *window.outputs, x.shape[-1]), window, reduction), x)

    def sample_bilinearly(self, x: Array, rows: Array, columns: Array, zeros_outside: bool) -> Array:
        """Sample the images `x` at positions [image, point...] that count pixels."""
        from mnnjax.lowering.kernels.detection_operations import BilinearSampling

        shape = (x.shape[0], math.prod(rows.shape[1:]))
        operation = BilinearSampling((*shape, x.shape[-1]), zeros_outside)
        return self._bind(operation, x, rows.reshape(shape), columns.reshape(shape)).reshape(
            *rows.shape, x.shape[-1]
        )

    @staticmethod
    def can_rank(x: Array, *sizes: Size) -> bool:
        """Return whether the two methods below take the last axis of `x`, with these other `sizes`."""
        return (
            x.dtype == np.float32 and not is_symbolic(*x.shape, *sizes) and x.shape[-1] <= _MAX_RANKED_LENGTH
        )

    def find_top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        """Return the `k` largest elements along the last axis, and their indices."""
        from mnnjax.lowering.kernels.detection_operations import TopK

        rows = x.reshape(-1, x.shape[-1])
        fields = self._bind(TopK((2, len(rows), k)), rows).reshape(2, *x.shape[:-1], k)
        return jax.lax.bitcast_convert_type(fields[1], np.float32), fields[0]

    def suppress_boxes(
        self, boxes: Array, scores: Array, threshold: Array, limit: Array, capacity: int
    ) -> tuple[Array, Array]:
        """Return `capacity` indices into the flattened `scores` [class, box], and how many are valid."""
        from mnnjax.lowering.kernels.detection_operations import Suppression

        result = self._bind(Suppression((capacity + 1,)), boxes, scores, threshold, limit)
        return result[:capacity], result[capacity]
