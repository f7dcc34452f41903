"""Checks the structure of a graph that was built or edited in Python."""

from dataclasses import replace

from mnnjax.frontend.errors import GraphError, annotate_errors
from mnnjax.frontend.format.weights import synchronize_weights
from mnnjax.frontend.graph import Graph, Node


def validate_graph(graph: Graph) -> Graph:
    """Return `graph` with each node's attributes made consistent with its weights.

    Raises `GraphError` unless every tensor has exactly one producer, which precedes its consumers.
    """
    producers: dict[str, Node | str] = dict.fromkeys(graph.inputs, "an input of the graph")
    nodes = []
    for node in graph.nodes:
        for name in node.inputs:
            if name not in producers:
                raise GraphError(f"{node} reads {name!r}, which no input or earlier node produces")
        for name in node.outputs:
            if name in producers:
                raise GraphError(f"{node} produces {name!r}, which is already produced by {producers[name]}")
            producers[name] = node
        with annotate_errors(node):
            nodes.append(synchronize_weights(node))
    if missing := [name for name in graph.outputs if name not in producers]:
        raise GraphError(f"no input or node produces the outputs {missing}")
    subgraphs = {name: validate_graph(subgraph) for name, subgraph in graph.subgraphs.items()}
    if tuple(nodes) == graph.nodes and subgraphs == graph.subgraphs:
        return graph
    return replace(graph, nodes=tuple(nodes), subgraphs=subgraphs)
