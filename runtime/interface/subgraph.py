"""Resolves the tensor names that a caller gives, and extracts the subgraph that computes them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mnnjax.frontend.errors import check_name
from mnnjax.frontend.graph import Graph, Node, Weight
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.runtime.interface.feeds import Names, as_names


def index_tensors(graph: Graph) -> dict[str, str]:
    """Map each tensor's name to itself, and each op's name to the name of its first output."""
    by_op = {node.name: node.outputs[0] for node in graph.nodes if node.outputs}
    return by_op | {name: name for name in graph.tensors()}


def resolve_tensor_names(graph: Graph, names: Names) -> list[str]:
    """Return the tensor for each of `names`, which name tensors or ops."""
    tensors, names = index_tensors(graph), as_names(names)
    for name in names:
        check_name(name, tensors, "the model has no tensor or op")
    return [tensors[name] for name in names]


def extract_subgraph(graph: Graph, outputs: tuple[str, ...]) -> Graph:
    """Return the nodes that compute `outputs`, which name tensors or ops."""
    tensors = dict(zip(outputs, resolve_tensor_names(graph, outputs), strict=True))
    aliases = (Node("Identity", new, (old,), (new,)) for new, old in tensors.items() if new != old)
    return replace(graph, nodes=(*graph.nodes, *aliases)).pruned(tensors)


def pin_inputs(graph: Graph, values: Mapping[str, np.ndarray]) -> Graph:
    """Return `graph` with constants in place of the inputs in `values`."""
    pinned = {name: spec for name, spec in graph.inputs.items() if name in values}
    nodes = (constant_node(name, Weight.of(values[name]), spec.layout) for name, spec in pinned.items())
    inputs = {name: spec for name, spec in graph.inputs.items() if name not in pinned}
    return replace(graph, inputs=inputs, nodes=(*nodes, *graph.nodes))
