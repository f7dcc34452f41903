"""Shape inference: the lowering, run abstractly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult, TensorSpec, Weight
from mnnjax.frontend.options import Options
from mnnjax.lowering.control.lists import TensorList
from mnnjax.lowering.interpreter.call import SizeBinder
from mnnjax.lowering.interpreter.core import Interpreter, check_supported, use_default_jax_config
from mnnjax.lowering.interpreter.evaluation import Evaluation
from mnnjax.lowering.interpreter.tensor import Array, Tensor

Shapes = Mapping[str, tuple[Any, ...]]

_PINNED_ELEMENTS = 64  # an input no larger than this may become part of a program's key


@dataclass(frozen=True)
class Inference:
    inferred: ShapeInferenceResult
    fallback_nodes: tuple[Node, ...]  # ops whose shapes depend on data
    pinnable: frozenset[str]  # small inputs whose values would determine some of those shapes


def abstract_feeds(graph: Graph, shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, graph.inputs[name].dtype) for name, shape in shapes.items()}


def input_tensors(graph: Graph, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: Tensor(array, graph.inputs[name].layout) for name, array in arrays.items()}


def infer(
    graph: Graph,
    shapes: Shapes,
    options: Options,
    pinned: Mapping[str, np.ndarray] | None = None,
    bind_size: SizeBinder | None = None,
) -> Inference:
    """Infer every tensor's type and every op's FLOPs. The `pinned` inputs are compile-time constants."""
    check_supported(graph)
    found: list[Inference] = []

    def trace(feeds: dict[str, Array]) -> None:
        interpreter = Interpreter(graph, options, shapes_only=True, bind_size=bind_size)
        evaluation = interpreter.evaluate(graph, input_tensors(graph, {**feeds, **(pinned or {})}))
        inferred = _summarize_evaluation(graph, evaluation)
        found.append(Inference(inferred, tuple(evaluation.fallback_nodes), _find_pinnable_inputs(evaluation)))

    with use_default_jax_config():
        jax.eval_shape(trace, abstract_feeds(graph, shapes))
    return found[0]


def _open_row_axis(x: Tensor) -> TensorSpec:
    return replace(x.spec, shape=(*x.shape[: x.row_axis], None, *x.shape[x.row_axis + 1 :]))


def _summarize_evaluation(graph: Graph, evaluation: Evaluation) -> ShapeInferenceResult:
    tensors = evaluation.tensors
    specs = {name: x.spec if x.valid_row_count is None else _open_row_axis(x) for name, x in tensors.items()}
    computed = (name for node in graph.nodes if node.inputs for name in node.outputs if name in tensors)
    arrays = (name for name in computed if not isinstance(tensors[name], TensorList))
    values = {name: Weight.of(tensors[name].dense) for name in arrays if tensors[name].is_constant}
    return ShapeInferenceResult(specs, values, {call.node: call.flops or 0 for call in evaluation.calls})


def _find_pinnable_inputs(evaluation: Evaluation) -> frozenset[str]:
    """Return the small inputs that alone determine a constant which a fallback op requires."""
    if not evaluation.required_constants:
        return frozenset()
    origins = evaluation.find_source_inputs()

    def is_small(name: str) -> bool:
        size = evaluation.tensors[name].size
        return isinstance(size, int) and size <= _PINNED_ELEMENTS

    required = (origins.get(name, frozenset()) for name in evaluation.required_constants.values())
    return frozenset[str]().union(*(sources for sources in required if all(map(is_small, sources))))


def find_static_inputs(graph: Graph, options: Options, feeds: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    """Return the small inputs whose values, as constants, move ops from the fallback into the program.

    An op reports only the first constant that it requires, so the rest are found by pinning `feeds` in turn.
    Any choice is correct for any feeds, since the remaining ops run in the NumPy fallback.
    """
    pinned: dict[str, np.ndarray] = {}

    def infer_with_pinned() -> Inference:
        shapes = {name: array.shape for name, array in feeds.items() if name not in pinned}
        return infer(graph, shapes, options, pinned)

    inference = infer_with_pinned()
    chosen, fewest = tuple(pinned), len(inference.fallback_nodes)
    while inference.pinnable:
        pinned |= {name: feeds[name] for name in inference.pinnable}
        inference = infer_with_pinned()
        if len(inference.fallback_nodes) < fewest:
            chosen, fewest = tuple(sorted(pinned)), len(inference.fallback_nodes)
    return chosen
