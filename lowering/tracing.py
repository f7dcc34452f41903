"""Turns a merged graph into one JAX function of its weights and inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mnnjax.frontend.graph import Graph, TensorSpec, Weight
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.frontend.options import Options
from mnnjax.lowering.inference import Shapes, abstract_feeds, input_tensors
from mnnjax.lowering.interpreter.core import Evaluation, Interpreter, use_default_jax_config
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.jax_core import Jaxpr, subjaxprs
from mnnjax.lowering.kernels.assembler import start_compiling_kernel, start_compiling_runtime
from mnnjax.lowering.kernels.execution.handler import EMPTY_CONTEXT, HostArrays
from mnnjax.lowering.kernels.jaxprs import get_aval
from mnnjax.lowering.kernels.operations import Scheduler
from mnnjax.lowering.kernels.primitives import KernelBinder
from mnnjax.lowering.kernels.selection.calls import KernelCall
from mnnjax.lowering.kernels.selection.custom_calls import CustomCall, replace_operations
from mnnjax.lowering.kernels.target import Target, select_target

_PRODUCTS = ("dot_general", "conv_general_dilated")
_PARALLEL_SIZE, _PARALLEL_PRODUCT_SIZE = 1 << 19, 1 << 15  # elements
_INLINED_BYTES = 1024  # smaller constants become part of the program; larger ones are its arguments


@dataclass(frozen=True)
class Traced:
    """`function(weights, context, *inputs)` returns the `results`, then each dynamic output's row count.

    `context` is the operand that kernel calls need.
    """

    jaxpr: Jaxpr
    inputs: dict[str, jax.ShapeDtypeStruct]
    results: dict[str, TensorSpec]
    dynamic_outputs: dict[str, int]  # for each result whose size depends on data, the axis that does
    fallback_subgraph: Graph | None  # the ops whose sizes depend on data; `results` are its inputs
    algorithms: dict[str, str]  # the reference implementation of each op that has several, by node name
    target: Target | None  # of the kernels
    custom_calls: Sequence[CustomCall] = ()
    host_arrays: HostArrays | None = None  # `function` returns a scalar in place of each such result
    is_direct: bool = False  # `function` is one custom call on host arrays, which needs no XLA

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [call for custom_call in self.custom_calls for call in custom_call.calls]

    @property
    def weights(self) -> list[np.ndarray]:
        return [np.asarray(constant) for constant in self.jaxpr.consts if constant.nbytes > _INLINED_BYTES]

    @property
    def has_large_equation(self) -> bool:
        """Whether XLA itself has work that repays its threads, which compete with the kernels' workers."""
        kernel_size = sum(get_aval(call.result).size for call in self.kernel_calls)
        return _has_large_equation(self.jaxpr, max(_PARALLEL_SIZE, kernel_size // 4))

    def function(self, weights: Sequence[Array], context: Array, *inputs: Array) -> list[Array]:
        passed = iter(weights)
        constants = [next(passed) if each.nbytes > _INLINED_BYTES else each for each in self.jaxpr.consts]
        return jax.core.eval_jaxpr(self.jaxpr, constants, context, *inputs)


def trace(graph: Graph, shapes: Shapes, options: Options, pinned: Mapping[str, np.ndarray]) -> Traced:
    """Return the graph as a jaxpr. `pinned` inputs are constants of the program.

    Where the host has a kernel target, the heavy operations are primitives that `select_kernels` replaces.
    """
    inputs = abstract_feeds(graph, {name: shape for name, shape in shapes.items() if name not in pinned})
    target = select_target(options) if options.kernels == "auto" else None
    if target:
        start_compiling_runtime(target)
    found: dict[str, Any] = {}

    def run(context: Array, *arrays: Array) -> list[Array]:
        interpreter = Interpreter(graph, options, kernels=KernelBinder(context, target) if target else None)
        feeds = input_tensors(graph, {**dict(zip(inputs, arrays, strict=True)), **pinned})
        evaluation = interpreter.evaluate(graph, feeds)
        fallback_subgraph = _build_fallback_subgraph(graph, evaluation)
        result_names = fallback_subgraph.inputs if fallback_subgraph else graph.outputs
        tensors = {name: evaluation.tensors[name] for name in result_names}
        row_counts = {name: x.valid_row_count for name, x in tensors.items() if x.valid_row_count is not None}
        found["fallback_subgraph"] = fallback_subgraph
        found["dynamic_outputs"] = {name: tensors[name].row_axis for name in row_counts}
        found["results"] = {name: tensor.spec for name, tensor in tensors.items()}
        found["algorithms"] = {call.node.name: call.algorithm for call in evaluation.calls if call.algorithm}
        return [*(tensor.dense for tensor in tensors.values()), *row_counts.values()]

    with use_default_jax_config():
        jaxpr = jax.make_jaxpr(run)(EMPTY_CONTEXT, *inputs.values())
    return Traced(jaxpr, inputs, target=target, **found)


def select_kernels(traced: Traced, thread_count: int, merges_calls: bool = True) -> Traced:
    """Return the program with kernel calls, whose tasks are sized for `thread_count` threads.

    With `merges_calls`, consecutive kernel calls become one custom call.
    """
    if not traced.target:
        return traced
    scheduler = Scheduler(traced.target, thread_count, start_compiling_kernel)
    return replace(traced, **replace_operations(traced.jaxpr, scheduler, merges_calls)._asdict())


def _build_fallback_subgraph(graph: Graph, evaluation: Evaluation) -> Graph | None:
    if not evaluation.fallback_nodes:
        return None
    read = (*(name for node in evaluation.fallback_nodes for name in node.inputs), *graph.outputs)
    ready = {name: evaluation.tensors[name] for name in read if name in evaluation.tensors}
    constants = [
        constant_node(name, Weight.of(t.dense), t.layout) for name, t in ready.items() if t.is_constant
    ]
    inputs = {name: tensor.spec for name, tensor in ready.items() if not tensor.is_constant}
    return replace(graph, inputs=inputs, nodes=(*constants, *evaluation.fallback_nodes))


def _has_large_equation(jaxpr: Jaxpr, min_size: int) -> bool:
    """`min_size` counts the elements of an equation that is not a product."""
    return any(_has_large_equation(inner, min_size) for inner in subjaxprs(jaxpr)) or any(
        get_aval(atom).size >= (_PARALLEL_PRODUCT_SIZE if equation.primitive.name in _PRODUCTS else min_size)
        for equation in jaxpr.eqns
        if equation.primitive.name not in ("kernel_call", "reshape", "squeeze")
        for atom in (equation.invars if "reduce" in equation.primitive.name else equation.outvars)
    )
