"""Traces a graph with symbolic sizes, and splits the jaxpr into stages at the sizes that depend on data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.core import Atom

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import merge
from mnnjax.frontend.schema import Layout
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.generic.host_primitives import check_host_support
from mnnjax.lowering.generic.patterns import Pattern, SymbolicShape, format_size
from mnnjax.lowering.inference import Shapes, abstract_feeds, infer, input_tensors
from mnnjax.lowering.interpreter.core import Interpreter, use_default_jax_config
from mnnjax.lowering.interpreter.evaluation import Evaluation
from mnnjax.lowering.interpreter.sizes import Size, is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, Tensor
from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn
from mnnjax.lowering.kernels.execution.handler import EMPTY_CONTEXT
from mnnjax.lowering.kernels.jaxprs import find_ancestors, get_aval, get_variables, inline_calls
from mnnjax.lowering.kernels.operations import Take
from mnnjax.lowering.kernels.primitives import KernelBinder, operation_p
from mnnjax.lowering.kernels.selection.recurrence import replace_scans
from mnnjax.lowering.kernels.target import select_target
from mnnjax.lowering.shape_constraints import add_needed_constraints, get_scope


@dataclass(frozen=True)
class Stage:
    equations: list[JaxprEqn]
    results: list[
        Atom
    ]  # the model's outputs; or else the value of the next symbol, and all that is read later


@dataclass(frozen=True)
class GenericTrace:
    """Each stage but the last computes one more symbol, after those of the pattern."""

    jaxpr: Jaxpr  # its inputs are the kernels' context and the model's inputs
    stages: list[Stage]
    constraints: tuple[str, ...]
    result_types: tuple[tuple[Layout, SymbolicShape], ...]


@dataclass
class _SizeBinder:
    """Gives a symbol to a length that the graph computes from data."""

    scope: Any
    first_index: int
    values: list[Array] = field(default_factory=list)

    def __call__(self, node: Node, tensor: Tensor) -> Tensor | None:
        if node.op != "Range" or tensor.size != 1 or tensor.dtype != np.int32:
            return None
        (symbol,) = jax.export.symbolic_shape(
            format_size(self.first_index + len(self.values)), scope=self.scope
        )
        self.values.append(tensor.data)
        return replace(tensor, symbolic=np.full(tensor.shape, symbol, object))


def trace_pattern(graph: Graph, pattern: Pattern, options: Options, is_part: bool) -> GenericTrace:
    """Raises Error if an op has no symbolic form, or a primitive has neither a kernel nor a NumPy rule.

    A whole graph also needs a heavy operation, or XLA is faster. One that `is_part` of another does not.
    """
    symbol_count = len(pattern.divisors)
    result_types: list[tuple[Layout, SymbolicShape]] = []

    def trace(shapes: Shapes) -> tuple[Jaxpr, list[str]]:
        scope = next((size.scope for shape in shapes.values() for size in shape if is_symbolic(size)), None)
        scope = scope or get_scope(())
        target = select_target(options)
        assert target is not None
        facts = infer(graph, shapes, options, bind_size=_SizeBinder(scope, symbol_count)).inferred
        merged, feeds = merge(graph, facts, options.skipped_rules()), abstract_feeds(graph, shapes)
        assumptions: list[str] = []

        def run(context: Array, *arrays: Array) -> list[Array]:
            binder, kernels = (
                _SizeBinder(scope, symbol_count),
                KernelBinder(context, target, assumptions),
            )
            interpreter = Interpreter(merged, options, kernels=kernels, bind_size=binder)
            evaluation = interpreter.evaluate(
                merged, input_tensors(merged, dict(zip(feeds, arrays, strict=True)))
            )
            if evaluation.fallback_nodes:
                raise UnsupportedError(f"{evaluation.fallback_nodes[0]}: its shape depends on data")
            outputs = [evaluation.tensors[name] for name in merged.outputs]
            if any(tensor.valid_row_count is not None for tensor in outputs):
                raise UnsupportedError("the shape of an output depends on data")
            result_types[:] = (
                (x.layout, tuple(str(size) if is_symbolic(size) else int(size) for size in x.shape))
                for x in outputs
            )
            assumptions.extend(_list_minimum_sizes(evaluation))
            return [*(tensor.dense for tensor in outputs), *binder.values]

        with use_default_jax_config():
            jaxpr = inline_calls(jax.make_jaxpr(run)(EMPTY_CONTEXT, *feeds.values()))
        return replace_scans(jaxpr), assumptions

    (jaxpr, assumptions), constraints = add_needed_constraints(dict(pattern.shapes), (), trace)
    stages = list(_split_stages(jaxpr, len(graph.outputs)))
    equations = [equation for stage in stages for equation in stage.equations]
    for equation in equations:
        if equation.primitive is not operation_p:
            check_host_support(equation)
    if not is_part and not any(equation.primitive is operation_p for equation in equations):
        raise UnsupportedError("the graph has no operation that a kernel computes")
    for stage in stages:
        stage.equations[:] = (_replace_gather(equation, jaxpr) for equation in stage.equations)
    return GenericTrace(
        jaxpr, stages, tuple(dict.fromkeys([*constraints, *assumptions])), tuple(result_types)
    )


def _replace_gather(equation: JaxprEqn, jaxpr: Jaxpr) -> JaxprEqn:
    """Give a kernel the gathers from computed floats. After `check_host_support`, each is a take."""
    if equation.primitive.name != "gather" or any(equation.invars[0] is var for var in jaxpr.constvars):
        return equation
    x, indices, result = map(get_aval, (*equation.invars, *equation.outvars))
    if x.dtype != np.float32 or indices.dtype != np.int32 or 0 in (x.size, result.size):
        return equation
    operation = Take(result.shape, equation.params["dimension_numbers"].start_index_map[0], indices.ndim - 1)
    return equation.replace(
        [jaxpr.invars[0], *equation.invars], primitive=operation_p, params={"operation": operation}
    )


def _list_minimum_sizes(evaluation: Evaluation) -> list[str]:
    """A lowering may treat a size of 0 or 1 specially, but `==` is false for a symbolic size."""
    minimums: dict[Size, int] = {}
    for node in (call.node for call in evaluation.calls):
        minimum = 1 if node.has(Trait.UNIT_AXES) else 2
        for name in (*node.inputs, *node.outputs):
            for size in filter(is_symbolic, evaluation.tensors[name].shape):
                minimums[size] = max(minimums.get(size, 0), minimum)
    return [f"{size} >= {minimum}" for size, minimum in minimums.items()]


def _split_stages(jaxpr: Jaxpr, output_count: int) -> Iterator[Stage]:
    """Each equation goes to the first stage that needs it."""
    outputs, remaining = jaxpr.outvars[:output_count], jaxpr.eqns
    for index, size in enumerate(jaxpr.outvars[output_count:], output_count):
        equations = find_ancestors(remaining, [size])
        taken, later_results = set(map(id, equations)), [*outputs, *jaxpr.outvars[index + 1 :]]
        remaining = find_ancestors([each for each in remaining if id(each) not in taken], later_results)
        read = get_variables([*(atom for each in remaining for atom in each.invars), *later_results])
        yield Stage(equations, [size, *(var for each in equations for var in each.outvars if var in read)])
    yield Stage(find_ancestors(remaining, outputs), outputs)
