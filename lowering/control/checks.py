"""Errors that are only detected while XLA runs a loop or a branch.

A compiled program returns a flag, which a fallback op turns into the error. A function from `to_jax` has no
fallback ops, so it raises from a callback, which runs only on failure.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from mnnjax.frontend.errors import GraphError, LimitError
from mnnjax.lowering.control.values import replace_data
from mnnjax.lowering.interpreter import Array, Call, Tensor
from mnnjax.lowering.jax_core import Primitive

_BOUNDS_MESSAGE = (
    "expected each slice and tensor array index in its subgraphs to be in bounds, got one that is not"
)


@dataclass(frozen=True)
class RuntimeCheck:
    """The attributes of the fallback op that reads (is_in_bounds, step count) after the program has run."""

    iterations_per_step: int = 0  # the step itself and the iterations of the loops in it

    def validate(self, call: Call, status: Tensor) -> None:
        is_in_bounds, step_count = status.ints()
        if not is_in_bounds:
            raise GraphError(_BOUNDS_MESSAGE)
        call.count_iterations(step_count * self.iterations_per_step)


def record_bounds_check(call: Call, is_in_bounds: Array) -> None:
    call.scope.counters.bounds_checks.append(is_in_bounds)


@contextmanager
def collect_bounds_checks(call: Call) -> Iterator[Callable[[], Array | None]]:
    """Yield a function that returns the conjunction of the checks recorded so far in the block, or None."""
    counters, outer = call.scope.counters, call.scope.counters.bounds_checks
    recorded = counters.bounds_checks = []
    try:
        yield lambda: reduce(jnp.logical_and, recorded) if recorded else None
    finally:
        counters.bounds_checks = outer


def run_checked(call: Call, lower: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Return `lower()`, the results of a While or an If. The outermost one reports the checks within it."""
    if call.scope.depth:
        return list(lower())
    with collect_bounds_checks(call) as get_is_in_bounds:
        results = list(lower())
    if (is_in_bounds := get_is_in_bounds()) is None:
        return results
    if call.interpreter.traced_weights:
        is_in_bounds &= raise_unless(is_in_bounds, f"{call.node}: {_BOUNDS_MESSAGE}")
        return [x if x.valid_row_count is not None else _invalidate_unless(is_in_bounds, x) for x in results]
    check, status = call.deferred or (RuntimeCheck(), Tensor(np.int32([1, 0])))
    call.deferred = check, Tensor(jnp.asarray(status.data).at[0].set(is_in_bounds))
    return results


def _invalidate_unless(is_valid: Array, x: Tensor) -> Tensor:
    if x.is_constant or x.symbolic is not None:
        return x
    return replace_data(x, jnp.where(is_valid, x.dense, np.nan if x.dtype.kind == "f" else 0))


def raise_unless(condition: Array, message: str) -> Array:
    """Return True, or raise `JaxRuntimeError(message)` at run time if `condition` is false.

    The check runs only if the result is used. `jax.export` can't serialize a callback, so it omits the check.
    """
    return _raise_unless_p.bind(condition, message=message)


@contextmanager
def translate_callback_errors() -> Iterator[None]:
    """Raise the error of a failed `raise_unless` with its own type. JAX keeps only its text."""
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not (match := re.search(r"in raise_error\s+GraphError: (.*)", str(error))):
            raise
        raise (GraphError if match[1].endswith(_BOUNDS_MESSAGE) else LimitError)(match[1]) from None


def _lower_raise_unless(context: Any, condition: Any, *, message: str) -> Any:
    def raise_error() -> None:
        raise GraphError(message)

    def check(condition: Array) -> Array:
        if context.module_context.lowering_parameters.for_export:
            return jnp.ones((), bool)
        result_type = jax.ShapeDtypeStruct((), bool)
        return jax.lax.cond(
            condition.all(), lambda: True, lambda: jax.pure_callback(raise_error, result_type)
        )

    return mlir.lower_fun(check, multiple_results=False)(context, condition)


# A primitive, because `vmap` would turn the `cond` into a select that always runs the callback.
_raise_unless_p = Primitive("mnnjax_raise_unless")
_raise_unless_p.def_abstract_eval(lambda condition, message: jax.core.ShapedArray((), np.dtype(bool)))
batching.primitive_batchers[_raise_unless_p] = lambda xs, _, message: (raise_unless(xs[0], message), None)
mlir.register_lowering(_raise_unless_p, _lower_raise_unless)
