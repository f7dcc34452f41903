"""Lowers a loop to one `lax.scan` or `lax.while_loop` if its shapes allow that, and otherwise unrolls it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.control import checks
from mnnjax.lowering.control.induction import Iterations, create_counter
from mnnjax.lowering.control.loop_normalization import TRUE, Loop
from mnnjax.lowering.control.values import (
    evaluate_condition,
    have_same_types,
    replace_data,
    to_abstract_value,
)
from mnnjax.lowering.interpreter import Array, Call, Tensor, is_symbolic
from mnnjax.lowering.interpreter.call import OpCounters
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError
from mnnjax.lowering.ops.joining import concatenate

_MAX_PEELED_STEPS = 2  # shapes may change in this many first steps, as when a state broadcasts to the batch
_UNROLLED_STEPS = 128
_UNROLLED_OPS = 4000
_MAX_SIMULATED_STEPS = 4096  # how far a condition on known values is followed to find the trip count
_STACKED_ELEMENTS = 1 << 24  # the largest buffer for stacked values of a loop that may end early

type _Step = tuple[Tensor, list[Tensor], list[Tensor]]  # the next condition, carried values, values to stack


def _reset_counters(call: Call) -> Call:
    """Return a call for trial iterations, which don't count against the limits."""
    return replace(call, scope=replace(call.scope, counters=OpCounters()))


class _LoopState:
    """The values of a loop after `step_count` iterations."""

    def __init__(self, call: Call, loop: Loop) -> None:
        self.call, self.loop = call, loop
        self.feeds, self.condition, self.step_count = dict(loop.feeds), loop.condition, 0
        self.has_bounds_checks = False
        self.stacks: list[list[Tensor]] = [[] for _ in loop.body.outputs[1 + len(loop.carried) :]]

    def evaluate_body(self, counter: Tensor, feeds: dict[str, Tensor], traced: bool) -> _Step:
        loop = self.loop
        if loop.counter is not None:
            feeds = feeds | {loop.counter: counter}
        condition, *outputs = self.call.evaluate(loop.body, feeds, traced)
        return condition, outputs[: len(loop.carried)], outputs[len(loop.carried) :]

    def is_running(self) -> bool:
        limit = self.loop.max_trip_count
        return self.condition.item() > 0 and (limit is None or self.step_count < limit.item())

    def step(self) -> None:
        self.call.count_iterations(1)
        counter = Tensor(np.array(self.step_count, np.int32))
        self.condition, carried, values = self.evaluate_body(counter, self.feeds, traced=False)
        self.feeds.update(zip(self.loop.carried, carried, strict=True))
        for stack, value in zip(self.stacks, values, strict=True):
            self.call.check_size((self.step_count + 1, *value.shape), value.dtype)
            stack.append(value.reshaped((1, *value.shape)))
        self.step_count += 1

    def get_results(self) -> list[Tensor]:
        stacks = self.stacks
        if stacks and not stacks[0]:
            types = self.infer_stacked_types()
            stacks = [[Tensor(np.zeros((0, *x.shape), x.dtype), x.layout)] for x in types]
        joined = [parts[0] if len(parts) == 1 else concatenate(parts, 0) for parts in stacks]
        return [*(self.feeds[name] for name in self.loop.results), *joined]

    def infer_stacked_types(self) -> list[Tensor]:
        """Return the types of the values to stack, or float scalars if the body can't be traced."""
        call = self.call
        found: list[Tensor] = []
        trial = _LoopState(replace(_reset_counters(call), interpreter=call.interpreter.abstract()), self.loop)
        first_step = partial(trial.evaluate_body, Tensor(np.array(0, np.int32)), self.feeds, traced=False)
        try:
            jax.eval_shape(lambda: found.extend(map(to_abstract_value, first_step()[2])))
        except GraphError, ConstantRequiredError:
            return [Tensor(np.zeros((), np.float32))] * len(self.stacks)
        return found

    def trace_step(self, counter: Tensor, arrays: Sequence[Array]) -> tuple[Array, list[Array], list[Tensor]]:
        """Trace one step, whose values must keep their types. The last of `arrays` is the bounds flag."""
        *arrays, is_in_bounds = arrays
        before = [self.feeds[name] for name in self.loop.carried]
        carried = map(replace_data, before, arrays, strict=False)
        feeds = self.feeds | dict(zip(self.loop.carried, carried, strict=True))
        with checks.collect_bounds_checks(self.call) as get_is_in_bounds:
            condition, after, values = self.evaluate_body(counter, feeds, traced=True)
        if (is_step_in_bounds := get_is_in_bounds()) is not None:
            self.has_bounds_checks, is_in_bounds = True, is_in_bounds & is_step_in_bounds
        if not have_same_types(before, after):
            raise ConstantRequiredError
        return evaluate_condition(condition), [*(x.dense for x in after), is_in_bounds], values

    def get_carried_arrays(self) -> list[Array]:
        return [*(self.feeds[name].dense for name in self.loop.carried), np.True_]

    def finish(self, arrays: Sequence[Array], stacks: Sequence[Tensor]) -> list[Tensor]:
        *arrays, is_in_bounds = arrays
        if self.has_bounds_checks:
            checks.record_bounds_check(self.call, is_in_bounds)
        for name, array in zip(self.loop.carried, arrays, strict=True):
            self.feeds[name] = replace_data(self.feeds[name], array)
        for parts, stack in zip(self.stacks, stacks, strict=True):
            parts.append(stack)
        return self.get_results()


def run_loop(call: Call, loop: Loop) -> list[Tensor]:
    """Unroll the iterations that fold to constants or change shapes, and lower the rest to an XLA loop."""
    run, counters = _LoopState(call, loop), call.scope.counters
    if call.interpreter.on_host:
        while run.is_running():
            call.options.limits.check("host_iterations", counters.iterations + 1, "the loop in NumPy")
            run.step()
        return run.get_results()
    attempts = 0
    while True:
        may_unroll = run.step_count < _UNROLLED_STEPS and counters.lowered < _UNROLLED_OPS
        operands = (run.condition, loop.max_trip_count or TRUE, *run.feeds.values())
        folds = may_unroll and all(x.is_constant for x in operands)
        if not folds and attempts <= _MAX_PEELED_STEPS:
            attempts += 1
            flops, iterations = call.flops, counters.iterations
            try:
                return _lower_to_xla(run)
            except ConstantRequiredError:
                call.flops, counters.iterations = flops, iterations
        if not run.is_running():
            return run.get_results()
        if not may_unroll:
            raise ConstantRequiredError
        run.step()


def _lower_to_xla(run: _LoopState) -> list[Tensor]:
    """Lower the remaining iterations to one XLA loop."""
    steps = _count_remaining_steps(run)
    if steps is None:
        try:
            return _lower_to_while(run)
        except GraphError:  # the body may never run
            raise ConstantRequiredError from None
    return run.get_results() if steps == 0 else _lower_to_scan(run, steps)


def _count_remaining_steps(run: _LoopState) -> Any:
    """Return the remaining trip count if constants determine it, by running only the condition's ops."""
    loop, call = run.loop, run.call
    max_trip_count = loop.max_trip_count or Tensor(np.array(np.iinfo(np.int32).max, np.int32))
    if not run.condition.is_constant or (not max_trip_count.is_constant and max_trip_count.symbolic is None):
        return None
    max_steps = jax.core.max_dim(max_trip_count.item() - run.step_count, 0)
    if not evaluate_condition(run.condition) or max_steps == 0:
        return 0
    updates, deciding = dict(zip(loop.carried, loop.body.outputs[1:], strict=False)), None
    carried: tuple[str, ...] = ()
    while carried != deciding:
        deciding = carried
        body = loop.body.pruned((loop.body.outputs[0], *(updates[name] for name in deciding)))
        read = body.count_uses()
        carried = tuple(name for name in loop.carried if name in read)
    if not all(run.feeds[name].is_constant for name in carried):
        return None
    remainder = replace(loop, body=body, carried=carried, feeds=run.feeds, condition=run.condition)
    simulation = _LoopState(_reset_counters(call), remainder)
    simulation.step_count = run.step_count
    constant = not carried and loop.counter not in read
    for steps in range(1, min(_MAX_SIMULATED_STEPS, call.options.limits.loop_iterations) + 1):
        simulation.call.scope.counters.lowered = 0
        simulation.step()
        if not (simulation.condition.is_constant and all(simulation.feeds[x].is_constant for x in carried)):
            return None
        if constant and evaluate_condition(simulation.condition):
            return max_steps
        if is_symbolic(max_steps):
            return None
        if not simulation.is_running():
            return steps
    return None


def _lower_to_scan(run: _LoopState, steps: Any) -> list[Tensor]:
    call = run.call
    layouts: list[Layout] = []
    flops, iterations = call.flops or 0, call.scope.counters.iterations

    def step(arrays: list[Array], index: Array) -> tuple[list[Array], list[Array]]:
        _, arrays, values = run.trace_step(create_counter(run.step_count, Iterations(index, steps)), arrays)
        layouts[:] = [x.layout for x in values]
        return arrays, [x.dense for x in values]

    arrays, stacks = jax.lax.scan(step, run.get_carried_arrays(), jnp.arange(steps, dtype=np.int32))
    call.flops = flops + steps * ((call.flops or 0) - flops)
    if not is_symbolic(steps):
        call.count_iterations(steps + (steps - 1) * (call.scope.counters.iterations - iterations))
    return run.finish(arrays, list(map(Tensor, stacks, layouts, strict=False)))


def _lower_to_while(run: _LoopState) -> list[Tensor]:
    """A program stops one step past the limit, and a fallback op raises. A JAX function raises at once."""
    call, loop, counters = run.call, run.loop, run.call.scope.counters
    if call.scope.depth:
        raise ConstantRequiredError
    limit, iterations = call.options.limits.loop_iterations, counters.iterations
    max_trip_count = np.iinfo(np.int32).max if loop.max_trip_count is None else loop.max_trip_count.first
    buffers, stacked_types = [], []
    if run.stacks:
        stacked_types = run.infer_stacked_types()
        if (
            run.step_count
            or not isinstance(max_trip_count, int | np.integer)
            or int(max_trip_count) * max(x.size for x in stacked_types) > _STACKED_ELEMENTS
        ):
            raise ConstantRequiredError
        buffers = [jnp.zeros((max(max_trip_count, 1), *x.shape), x.dtype) for x in stacked_types]

    def get_max_steps() -> int:
        return min(limit // (1 + counters.iterations - iterations), np.iinfo(np.int32).max - 1)

    def step(state: tuple) -> tuple:
        index, _, arrays, buffers = state
        condition, arrays, values = run.trace_step(Tensor(index), arrays)
        if not have_same_types(values, stacked_types):
            raise ConstantRequiredError
        buffers = [
            jax.lax.dynamic_update_index_in_dim(b, x.dense, index, 0)
            for b, x in zip(buffers, values, strict=True)
        ]
        may_continue = index < get_max_steps()
        if call.interpreter.traced_weights:
            message = f"{call.node}: expected at most Limits.loop_iterations={limit} iterations, got more"
            may_continue = checks.raise_unless(may_continue | ~condition, message)
        return index + 1, condition & (index + 1 < max_trip_count) & may_continue, arrays, buffers

    is_running = evaluate_condition(run.condition) & (run.step_count < max_trip_count)
    first = (np.int32(run.step_count), is_running, run.get_carried_arrays(), buffers)
    count, _, arrays, buffers = jax.lax.while_loop(lambda state: state[1], step, first)
    call.deferred = checks.RuntimeCheck(1 + counters.iterations - iterations), Tensor(jnp.stack([1, count]))
    stacks = [Tensor(b, x.layout, valid_row_count=count) for b, x in zip(buffers, stacked_types, strict=True)]
    return run.finish(arrays, stacks)
