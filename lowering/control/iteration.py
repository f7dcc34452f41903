"""Loops within a lowering: XLA's on tracers, and Python's on NumPy arrays."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from mnnjax.lowering.algorithms.fusion import materialize_slice
from mnnjax.lowering.interpreter import Array, Call, namespace


def scan_sequence[State](
    call: Call,
    step: Callable[..., tuple[State, Array]],
    state: State,
    sequences: Sequence[Array],
    reverse: bool = False,
) -> tuple[State, Array]:
    """Return the last state and the stacked outputs of `step(state, *items)`."""
    length = sequences[0].shape[0]
    if isinstance(length, int):
        call.options.limits.check("loop_iterations", length, "its sequence")
    if call.xp is not np:
        return jax.lax.scan(
            lambda state, items: step(state, *map(materialize_slice, items)),
            state,
            sequences,
            reverse=reverse,
        )
    if length == 0:
        output = step(state, *(np.zeros(x.shape[1:], x.dtype) for x in sequences))[1]
        return state, np.zeros((0, *output.shape), output.dtype)
    outputs = [np.empty(0)] * length
    for index in reversed(range(length)) if reverse else range(length):
        state, outputs[index] = step(state, *(x[index] for x in sequences))
    return state, np.stack(outputs)


def fori_loop[State](call: Call, count: int, step: Callable[[Array, State], State], state: State) -> State:
    if call.xp is not np:
        return jax.lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def map_rows(function: Callable[..., tuple[Array, ...]], *arrays: Array) -> tuple[Array, ...]:
    """Apply `function` to the rows of `arrays` in turn, and stack its results."""
    if arrays[0].shape[0] == 1:
        return tuple(result[None] for result in function(*(array[0] for array in arrays)))
    if namespace(*arrays) is np:
        return tuple(map(np.stack, zip(*map(function, *arrays, strict=False), strict=True)))
    return jax.lax.map(lambda rows: function(*rows), arrays)
