"""The merge passes, applied so that the result holds for every input size and keeps compressed weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mnnjax.frontend.errors import Error
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import Event, merge
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.inference import infer
from mnnjax.lowering.shape_constraints import infer_symbolic_shapes
from mnnjax.runtime.interface.symbolic_shapes import name_dynamic_dimensions


def merge_for_all_shapes(graph: Graph, options: Options) -> Graph:
    """Apply the rewrites that fire for the declared shapes and for each resized shape that is valid."""
    compressed = {node.name for node in graph.nodes if _is_compressed(node)}
    resized_rewrites = [
        _list_rewrites(resized, inferred, options)
        for resized in _generate_resized_graphs(graph)
        if (inferred := _infer_symbolically(resized, options))
    ]

    def accept(event: Event, replacement: list[Node]) -> bool:
        decompresses = any(node.name in compressed and not _is_compressed(node) for node in replacement)
        return not decompresses and all((event.rule, event.node.name) in fired for fired in resized_rewrites)

    # Without shapes, only the rules that need none fire.
    inferred = _infer_symbolically(graph, options) or ShapeInferenceResult()
    return merge(graph, inferred, options.skipped_rules(), accept=accept)


def _is_compressed(node: Node) -> bool:
    return any(
        weight.encoding != weight.dtype.name and weight.dtype.kind == "f" for weight in node.weights.values()
    )


def _generate_resized_graphs(graph: Graph) -> Iterator[Graph]:
    """Yield the graph once per axis index, with that axis doubled in every input that declares its size."""
    for axis in range(max((len(spec.shape or ()) for spec in graph.inputs.values()), default=0)):
        inputs = {
            name: replace(spec, shape=(*spec.shape[:axis], 2 * spec.shape[axis], *spec.shape[axis + 1 :]))
            for name, spec in graph.inputs.items()
            if spec.shape and axis < len(spec.shape) and spec.shape[axis]
        }
        if inputs:
            yield replace(graph, inputs={**graph.inputs, **inputs})


def _list_rewrites(graph: Graph, inferred: ShapeInferenceResult, options: Options) -> set[tuple[str, str]]:
    events: list[Event] = []
    merge(graph, inferred, options.skipped_rules(), events.append)
    return {(event.rule, event.node.name) for event in events if event.reason is None}


def _infer_symbolically(graph: Graph, options: Options) -> ShapeInferenceResult | None:
    """Infer with symbolic sizes. Values computed from shapes or compressed constants are not folded."""
    sources = (node for node in graph.nodes if node.has(Trait.SHAPE) or _is_compressed(node))
    unfolded = graph.find_dependents(name for node in sources for name in node.outputs)
    for shared in (False, True):
        with suppress(Error):
            shapes, _ = infer_symbolic_shapes(
                graph, name_dynamic_dimensions(graph.inputs, shared=shared), options
            )
            inferred = infer(graph, shapes, options).inferred
            return replace(inferred, values={k: v for k, v in inferred.values.items() if k not in unfolded})
    return None
