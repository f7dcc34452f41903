"""Decides what a first axis means when the caller passes more rows than the 1 that the file declares.

MNN's converter writes a dynamic first axis as 1, so that 1 may be dynamic, or a batch size that tracing
fixed in the graph's constants. The graph runs as written unless it shows such a constant; then it runs once
per row. `docs/api.md` states the rule. `micro_batching.py` only makes a call faster.

A warm start needs no analysis, so the interpreter is imported on demand.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from mnnjax.frontend.errors import GraphError, InputError
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult
from mnnjax.frontend.options import Options
from mnnjax.runtime.source import LazyGraph

if TYPE_CHECKING:
    from mnnjax.lowering.batch_independence import BatchAnalysis
    from mnnjax.lowering.inference import Inference

type Shapes = Mapping[str, tuple[int, ...]]
type Infer = Callable[[Shapes], Inference]

_IMAGE_RANK = 4


class Batch(NamedTuple):
    """The inputs that share a first axis, and its size."""

    size: int
    inputs: tuple[str, ...]

    def resize(self, shapes: Shapes, row_count: int) -> dict[str, tuple[int, ...]]:
        """Return `shapes` with `row_count` rows in each batched input."""
        return {**shapes, **{name: (row_count, *shapes[name][1:]) for name in self.inputs}}


def find_batch(
    graph: Graph | LazyGraph, shapes: Shapes, declared_sizes: Collection[int | None] = (1,)
) -> Batch | None:
    """Return the batch among the first axes that the file declares as one of `declared_sizes`.

    There is none unless the inputs of rank 2 or more agree on one size other than 1.
    """
    declared = {name: spec.shape[0] for name, spec in graph.inputs.items() if spec.shape}
    names = [name for name in shapes if name in declared and declared[name] in declared_sizes]
    sizes = {shapes[name][0] for name in names if len(shapes[name]) > 1} - {1}
    if len(sizes) != 1:
        return None
    (size,) = sizes
    return Batch(size, tuple(name for name in names if shapes[name][0] == size))


def get_row_shapes(graph: Graph, shapes: Shapes) -> Shapes:
    """Return `shapes` with the batch size of 1 that the file declares."""
    batch = find_batch(graph, shapes)
    return batch.resize(shapes, 1) if batch else shapes


def find_per_row_batch(graph: Graph, shapes: Shapes, options: Options, infer: Infer) -> Batch | None:
    """Return the batch whose rows must run one at a time, or None if the graph runs as written.

    Raises InputError if both readings are plausible and differ.
    """
    batch = find_batch(graph, shapes)
    if batch is None or options.batch == "whole":
        return None
    if options.batch == "auto" and not _has_static_batch(graph, shapes, batch, infer):
        return None
    if batch.size == 0:
        raise InputError(f"expected at least 1 row in the inputs {list(batch.inputs)}, got an empty batch")
    return batch


def check_row_output(name: str, shapes: Collection[tuple[int, ...]]) -> None:
    """Raise InputError unless the rows' results for the output `name`, of `shapes`, can be concatenated."""
    if len(set(shapes)) > 1 or any(shape[:1] != (1,) for shape in shapes):
        raise InputError(
            f"the file was saved for a batch of 1 and its output {name!r} has no batch axis: expected one "
            f"shape that starts with 1, got {sorted(set(shapes))}; pass one row per call, or use "
            "jax.vmap on a JAX function"
        )


def _has_static_batch(graph: Graph, shapes: Shapes, batch: Batch, infer: Infer) -> bool:
    from mnnjax.lowering.batch_independence import analyze_batch

    try:
        row = infer(batch.resize(shapes, 1)).inferred
    except GraphError:
        return False
    # A graph that accepts 2 rows but not the caller's count has a size limit, not a static batch.
    for size in (batch.size or 2, 2):
        with suppress(GraphError):
            whole = infer(batch.resize(shapes, size)).inferred
            break
    else:
        return True

    analysis = analyze_batch(graph, batch.inputs, whole, row)
    takes_images = any(len(shapes[name]) >= _IMAGE_RANK for name in batch.inputs)
    if analysis.is_separable(graph.outputs):
        return False
    if not set(analysis.merging_nodes).isdisjoint(analysis.cross_batch_nodes):
        return True  # as written, a reshape such as [1, channels, -1] would scramble the rows
    if node := _find_ambiguous_node(graph, analysis, row, takes_images):
        raise InputError(
            f"the graph has a constant batch size of 1, and {node} may combine the {batch.size} entries of "
            'the first axis; load with batch="rows" if they are separate samples, or batch="whole" if they '
            "form one sequence"
        )
    has_batch_axes = all(row.get_shape(name)[:1] == (1,) for name in graph.outputs)
    is_per_image = has_batch_axes or _interleaves_rows(analysis) or bool(analysis.cross_batch_nodes)
    return takes_images and bool(analysis.merging_nodes) and is_per_image


def _find_ambiguous_node(
    graph: Graph, analysis: BatchAnalysis, row: ShapeInferenceResult, takes_images: bool
) -> Node | None:
    """Return a node whose values differ between two plausible readings: as written, and per row."""
    from mnnjax.lowering.interpreter import batch_rules
    from mnnjax.lowering.interpreter.registry import get_lowering

    cropping_rules = batch_rules.slice_by_size, batch_rules.strided_slice, batch_rules.resize

    def is_vector(name: str) -> bool:
        return max(row.get_shape(name), default=0) == math.prod(row.get_shape(name)) > 1

    def is_classifier_head(node: Node) -> bool:
        """A softmax over an image that was flattened to [1, -1], or any op on such pooled features."""
        is_pooled = all(is_vector(merging_node.inputs[0]) for merging_node in analysis.merging_nodes)
        return is_vector(node.inputs[0]) and (is_pooled or node.op == "Softmax")

    def keeps_one_image(node: Node) -> bool:
        """Such as a slice whose constant size starts with 1."""
        is_cropping = get_lowering(node).batch_rule in cropping_rules
        drops_axis = node.inputs[0] in analysis.axes and node.outputs[0] not in analysis.axes
        return is_cropping and drops_axis and row.get_shape(node.outputs[0])[:1] == (1,)

    candidates = analysis.cross_batch_nodes
    if not analysis.merging_nodes:
        return next(filter(keeps_one_image, candidates), None) if takes_images else None
    after_merge = set(graph.nodes[graph.nodes.index(analysis.merging_nodes[0]) :])
    if takes_images:
        return next(
            (node for node in candidates if not (node in after_merge and is_classifier_head(node))), None
        )
    ambiguous = (node for node in candidates if node in after_merge)
    return next(ambiguous, analysis.merging_nodes[0] if _interleaves_rows(analysis) else None)


def _interleaves_rows(analysis: BatchAnalysis) -> bool:
    from mnnjax.lowering.interpreter.batch_rules import INTERLEAVED

    return any(axis.group_count == INTERLEAVED for axis in analysis.axes.values())
