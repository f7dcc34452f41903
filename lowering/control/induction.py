"""Induction variables: integer tensors that are affine in the counter of a loop that becomes a scan.

Their values in the first and last iterations bound all others. That proves at compile time that a converted
LSTM's slices are in bounds, which saves the check at run time, and that they cover a sequence in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from mnnjax.frontend.schema import Binary, BinaryOp, Layout
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import Lowering
from mnnjax.lowering.interpreter.sizes import Size, is_provably_at_least
from mnnjax.lowering.interpreter.tensor import Array, Tensor
from mnnjax.lowering.jax_core import Primitive


class Iterations(NamedTuple):
    """The iterations of one scan. Its identity distinguishes nested loops."""

    position: Array  # the scan's own input, which counts from 0
    length: Size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InductionVariable(Tensor):
    iterations: Iterations
    endpoints: tuple[Tensor, ...]  # the values in the first and the last iteration


def create_counter(start: int, iterations: Iterations) -> Tensor:
    endpoints = tuple(Tensor.of_sizes(start + index, Layout.NCHW) for index in (0, iterations.length - 1))
    return InductionVariable(start + iterations.position, iterations=iterations, endpoints=endpoints)


def _has_elements(x: Tensor) -> bool:
    return x.is_constant or isinstance(x.symbolic, np.ndarray)


def _is_affine(call: Call, lowering: Lowering, inputs: Sequence[Tensor]) -> bool:
    is_variable = [isinstance(x, InductionVariable) for x in inputs]
    if lowering.copied_inputs:  # the other inputs are indices or sizes
        return sum(is_variable[lowering.copied_inputs]) == sum(is_variable)
    if BinaryOp not in lowering.params or call.params.activation:
        return False
    operation = call.params.operation
    return operation in (Binary.ADD, Binary.SUB) or (operation == Binary.MUL and sum(is_variable) == 1)


def propagate_induction(
    call: Call,
    lowering: Lowering,
    inputs: Sequence[Tensor],
    results: list[Tensor],
    fold: Callable[[Call, Lowering, list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """Return `results`, as induction variables where they are. `fold` computes the node on sizes."""
    variables = [x for x in inputs if isinstance(x, InductionVariable)]
    if not variables or len(results) != 1 or not _is_affine(call, lowering, inputs):
        return results
    iterations, (y,) = variables[0].iterations, results
    others = (x for x in inputs if not isinstance(x, InductionVariable))
    if any(x.iterations is not iterations for x in variables) or not all(map(_has_elements, others)):
        return results
    operands = ([x.endpoints[i] if isinstance(x, InductionVariable) else x for x in inputs] for i in (0, 1))
    endpoints = tuple(fold(replace(call), lowering, constants)[0] for constants in operands)
    if not all(map(_has_elements, endpoints)):
        return results
    return [InductionVariable(y.data, y.layout, y.order, iterations=iterations, endpoints=endpoints)]


def is_provably_within(x: Tensor, upper_bounds: Sequence[Size]) -> bool:
    """Return whether each element of `x` is from 0 to its upper bound in every iteration."""
    return isinstance(x, InductionVariable) and all(
        is_provably_at_least(value, 0) and is_provably_at_least(bound, value)
        for endpoint in x.endpoints
        for value, bound in zip(endpoint.ints(), upper_bounds, strict=True)
    )


def slice_sequence(x: Tensor, begin: Tensor, sizes: Sequence[Size]) -> Array | None:
    """Return the data of a slice that is in bounds, if the iterations read consecutive runs of one axis."""
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    if not isinstance(begin, InductionVariable) or len(axes) != 1:
        return None
    (axis,), (position, length) = axes, begin.iterations
    first, last = (endpoint.ints()[axis] for endpoint in begin.endpoints)
    is_descending = first != last - (length - 1) * sizes[axis]
    if is_descending and last != first - (length - 1) * sizes[axis]:
        return None
    return step_slice_p.bind(
        x.data,
        position,
        axis=x.order.index(axis),
        start=last if is_descending else first,
        size=sizes[axis],
        length=length,
        is_descending=is_descending,
    )


def _slice_step(
    x: Array, position: Array, *, axis: int, start: Size, size: Size, length: Size, is_descending: bool
) -> Array:
    index = length - 1 - position if is_descending else position
    return jax.lax.dynamic_slice_in_dim(x, start + index * size, size, axis, allow_negative_indices=False)


# One of `length` consecutive slices. Kernel selection reads them as a sequence; it has no derivative.
step_slice_p = Primitive("step_slice")
step_slice_p.def_abstract_eval(
    lambda x, position, *, axis, size, **_: x.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))
)
mlir.register_lowering(step_slice_p, mlir.lower_fun(_slice_step, multiple_results=False))
