"""Splits a graph around the ops whose results have a size that depends on data, such as Where."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from mnnjax.frontend.graph import Graph, Node, TensorSpec
from mnnjax.frontend.schema.op_types import Trait


class Part(NamedTuple):
    """Nodes of a graph, and the tensors that they read from earlier parts and give to later ones."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_selection: bool  # the sizes of its outputs depend on data

    def to_graph(self, graph: Graph, specs: Mapping[str, TensorSpec]) -> Graph:
        return replace(graph, inputs=specs, nodes=self.nodes, outputs=self.outputs)


def can_partition(graph: Graph) -> bool:
    """Parts exchange only plain arrays, and hold only the nodes that an output needs."""
    return all(node.outputs and not node.op.startswith("TensorArray") for node in graph.nodes)


def partition_graph(graph: Graph) -> list[Part]:
    """Return parts that alternate between other ops and selections. The first takes all the graph's inputs.

    Each part repeats the shape arithmetic that it needs, so that it knows those values as sizes.
    """
    repeatable: set[str] = set()  # tensors that follow from shapes and constants
    first_readers = dict.fromkeys(graph.inputs, 0)  # the index of the first part that can read each tensor
    members: dict[int, list[Node]] = {0: []}
    for node in graph.nodes:
        is_selection = node.has(Trait.DYNAMIC_SIZE)
        if not is_selection and (node.has(Trait.SHAPE) or repeatable.issuperset(node.inputs)):
            repeatable.update(node.outputs)
        index = max((first_readers[name] for name in node.inputs), default=0)
        members.setdefault(index + is_selection, []).append(node)
        first_readers |= dict.fromkeys(node.outputs, index + 2 * is_selection)

    parts, needed = [], set(graph.outputs)
    for index, nodes in sorted(members.items(), reverse=True):
        outputs = [name for node in nodes for name in node.outputs if name in needed]
        if outputs or index == 0:
            parts.append(part := _extract_part(graph, set(nodes), repeatable, outputs, index % 2 == 1))
            needed.update(part.inputs)
    return [parts.pop()._replace(inputs=tuple(graph.inputs)), *reversed(parts)]


def _extract_part(
    graph: Graph, members: set[Node], repeatable: set[str], outputs: Iterable[str], is_selection: bool
) -> Part:
    outputs = tuple(outputs)
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(graph.nodes):
        is_needed = any(name in needed for name in node.outputs)
        if is_needed and (node in members or repeatable.issuperset(node.outputs)):
            nodes.append(node)
            needed |= dict.fromkeys(node.inputs)
    computed = {name for node in nodes for name in node.outputs}
    inputs = tuple(name for name in needed if name not in computed)
    return Part(tuple(reversed(nodes)), inputs, outputs, is_selection)
