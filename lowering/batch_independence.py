"""Follows the rows of a batch through a graph, to find the nodes that may combine different rows.

The analysis compares shape inference at two batch sizes. A tensor holds rows if exactly one of its axes
grows in proportion to the batch. Each op's `batch_rule` says whether those rows stay independent.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult
from mnnjax.lowering.interpreter import batch_rules
from mnnjax.lowering.interpreter.batch_rules import BatchAxis, BatchContext
from mnnjax.lowering.interpreter.registry import get_lowering


@dataclass
class BatchAnalysis:
    axes: dict[str, BatchAxis]  # of the tensors that hold rows
    # The nodes that may combine rows, or whose result depends on the batch size.
    cross_batch_nodes: list[Node] = field(default_factory=list)
    # The reshapes to a constant such as [1, -1, 4], which move the rows out of the first axis.
    merging_nodes: list[Node] = field(default_factory=list)

    def is_separable(self, outputs: Collection[str]) -> bool:
        """Return whether concatenating the `outputs` of micro-batches gives those of the whole batch."""
        return not self.cross_batch_nodes and all(self.axes.get(name) == BatchAxis(0) for name in outputs)


def analyze_batch(
    graph: Graph, batched_inputs: Collection[str], large: ShapeInferenceResult, small: ShapeInferenceResult
) -> BatchAnalysis:
    """Analyze `graph`, given its inference for two sizes of the first axis of `batched_inputs`."""

    def get_constant(name: str) -> np.ndarray | None:
        weight = constants.get(name) or large.values.get(name)
        return weight.load() if weight else None

    def find_growing_axis(name: str) -> int | None:
        large_shape, small_shape = large.get_shape(name), small.get_shape(name)
        if len(large_shape) != len(small_shape) or not all((*large_shape, *small_shape)):
            return None
        axes = [axis for axis, size in enumerate(large_shape) if size != small_shape[axis]]
        if len(axes) != 1:
            return None
        row_length, remainder = divmod(large_shape[axes[0]], large_size)
        return axes[0] if not remainder and small_shape[axes[0]] == row_length * small_size else None

    def classify_constant(name: str) -> None:
        """A constant is the same for every batch, or repeats one row, or else holds sizes."""
        values = large.values[name].load(), small.values[name].load()
        if np.array_equal(*values):
            return
        if (axis := find_growing_axis(name)) is not None:
            rows = np.moveaxis(np.concatenate(values, axis), axis, 0).reshape(large_size + small_size, -1)
            if (rows == rows[0]).all():
                analysis.axes[name] = BatchAxis(axis)
                return
        size_tensors.add(name)

    def apply_rule(node: Node, output_axes: list[int]) -> int | None:
        lowering = get_lowering(node)
        if lowering.batch_rule is None:
            return None
        context = BatchContext(
            node,
            lowering.params_of(node),
            large.specs[node.inputs[0]].layout,
            input_shapes=[large.get_shape(name) for name in node.inputs],
            input_axes={i: analysis.axes[n] for i, n in enumerate(node.inputs) if n in analysis.axes},
            size_inputs=[i for i, name in enumerate(node.inputs) if name in size_tensors],
            output_shapes=[large.get_shape(name) for name in node.outputs],
            output_axes=output_axes,
            get_constant=lambda index: get_constant(node.inputs[index]),
        )
        has_constant_target = lowering.batch_rule is batch_rules.reshape and not context.size_inputs
        if has_constant_target and context.is_batch_axis(0) and context.output_shapes[0][0] == 1:
            analysis.merging_nodes.append(node)
        return lowering.batch_rule(context)

    first_input = next(iter(batched_inputs))
    large_size, small_size = large.get_shape(first_input)[0], small.get_shape(first_input)[0]
    constants = {node.outputs[0]: node.weights["value"] for node in graph.nodes if node.op == "Const"}
    analysis = BatchAnalysis(dict.fromkeys(batched_inputs, BatchAxis(0)))
    size_tensors: set[str] = set()
    for node in graph.nodes:
        if all(name in large.values and name in small.values for name in node.outputs):
            for name in node.outputs:
                classify_constant(name)
        elif any(name in analysis.axes or name in size_tensors for name in node.inputs):
            axes = {name: axis for name in node.outputs if (axis := find_growing_axis(name)) is not None}
            group_count = apply_rule(node, list(axes.values())) if len(axes) == len(node.outputs) else None
            if group_count is None:
                analysis.cross_batch_nodes.append(node)
                group_count = 1  # go on, to find the merging nodes that follow
            analysis.axes |= {name: BatchAxis(axis, group_count) for name, axis in axes.items()}
    return analysis
