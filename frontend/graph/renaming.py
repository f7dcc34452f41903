"""Renames the tensors, nodes and subgraphs of a graph."""

from collections.abc import Mapping
from dataclasses import replace

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.graph.sources import get_source, record_sources


def rename_tensors(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Rename all tensors in `names` simultaneously. Subgraphs have their own namespaces."""
    return replace(
        graph,
        inputs={names.get(name, name): spec for name, spec in graph.inputs.items()},
        nodes=tuple(node.rename_tensors(names) for node in graph.nodes),
        outputs=tuple(names.get(name, name) for name in graph.outputs),
        described={names.get(name, name): entry for name, entry in graph.described.items()},
    )


def add_prefix(graph: Graph, prefix: str) -> Graph:
    """Prefix the names of all nodes and subgraphs, and of the top graph's tensors."""

    sources = {prefix + node.name: get_source(graph.metadata, node.name) for node in graph.all_nodes()}
    graph = rename_tensors(graph, {name: prefix + name for name in graph.tensors()})
    graph = graph.map_nodes(lambda node: _prefix_node(node, prefix))
    subgraphs = {prefix + name: subgraph for name, subgraph in graph.subgraphs.items()}
    return replace(graph, subgraphs=subgraphs, metadata=record_sources(graph.metadata, sources))


def _prefix_node(node: Node, prefix: str) -> Node:
    params = node.params
    if isinstance(params, s.If):
        params = replace(params, then_graph=prefix + params.then_graph, else_graph=prefix + params.else_graph)
    elif isinstance(params, s.While):
        condition = params.cond_graph and prefix + params.cond_graph
        params = replace(params, cond_graph=condition, body_graph=prefix + params.body_graph)
    return replace(node, name=prefix + node.name, params=params, index=None)
