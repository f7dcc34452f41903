"""If and While."""

from functools import partial

import jax

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.lowering.control import checks, values
from mnnjax.lowering.control.commands import run_commands
from mnnjax.lowering.control.loop_normalization import (
    bind_inputs_by_name,
    normalize_onnx_loop,
    normalize_tensorflow_loop,
)
from mnnjax.lowering.control.loops import run_loop
from mnnjax.lowering.interpreter import Array, Call, Tensor, op
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError


@op("While", params=(s.While, s.Loop, checks.RuntimeCheck), arithmetic=False, folds=False)
def loop(call: Call, *inputs: Tensor) -> list[Tensor]:
    if isinstance(call.params, s.Loop):
        return run_commands(call, inputs)
    if isinstance(call.params, checks.RuntimeCheck):
        call.params.validate(call, *inputs)
        return []
    normalize_loop = normalize_tensorflow_loop if call.params.cond_graph else normalize_onnx_loop
    return checks.run_checked(call, lambda: run_loop(call, normalize_loop(call, inputs)))


@op("If", params=(s.If, checks.RuntimeCheck), arithmetic=False, folds=False)
def branch(call: Call, condition: Tensor, *others: Tensor) -> list[Tensor]:
    if isinstance(call.params, checks.RuntimeCheck):
        call.params.validate(call, condition)
        return []
    return checks.run_checked(call, partial(_lower_branches, call, condition, *others))


def _lower_branches(call: Call[s.If], condition: Tensor, *others: Tensor) -> list[Tensor]:
    """Lower to `lax.cond`. Branches whose result types differ require a constant condition."""
    params = call.params
    call.count_iterations(1 if call.scope.depth else 0)

    def evaluate_branch(side: int, traced: bool) -> list[Tensor]:
        graph = call.subgraph((params.then_graph, params.else_graph)[side])
        feeds = bind_inputs_by_name(params.aliases_inputs, (condition, *others), graph)
        outputs = call.evaluate(graph, feeds, traced)
        names = [pair.data[side] for pair in params.aliases_outputs] or graph.outputs
        if missing := set(names).difference(graph.outputs):
            raise FormatError(f"its branch has no outputs {sorted(missing)}")
        return [outputs[graph.outputs.index(name)] for name in names][: len(call.node.outputs)]

    if condition.is_constant or condition.symbolic is not None:
        return evaluate_branch(0 if condition.item() > 0 else 1, traced=False)
    result_types: list[list[Tensor]] = []
    has_bounds_checks = False

    def trace_branch(side: int) -> list[Array]:
        nonlocal has_bounds_checks
        with checks.collect_bounds_checks(call) as get_is_in_bounds:
            tensors = evaluate_branch(side, traced=True)
        is_in_bounds = get_is_in_bounds()
        has_bounds_checks |= is_in_bounds is not None
        result_types.append(list(map(values.to_abstract_value, tensors)))
        if not values.have_same_types(tensors, result_types[0]):
            raise ConstantRequiredError
        return [*(x.dense for x in tensors), True if is_in_bounds is None else is_in_bounds]

    try:
        *chosen, is_in_bounds = jax.lax.cond(
            values.evaluate_condition(condition), partial(trace_branch, 0), partial(trace_branch, 1)
        )
    except ConstantRequiredError, GraphError:  # a branch may fit only the shapes for which it is taken
        raise ConstantRequiredError(condition) from None
    if has_bounds_checks:
        checks.record_bounds_check(call, is_in_bounds)
    return list(map(values.replace_data, result_types[0], chosen, strict=False))
