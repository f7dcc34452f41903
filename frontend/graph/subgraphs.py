"""Checks how a model's subgraphs call each other."""

from graphlib import CycleError, TopologicalSorter

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.limits import Limits


def get_called_subgraphs(node: Node) -> list[str]:
    """Return the names of the subgraphs that an If or a While runs."""
    if isinstance(node.params, s.If):
        return [node.params.then_graph, node.params.else_graph]
    if isinstance(node.params, s.While):
        return [name for name in (node.params.cond_graph, node.params.body_graph) if name]
    return []


def check_nesting(graph: Graph, limits: Limits) -> None:
    """Check the nesting depth, and the op count with every call inlined, which can grow exponentially."""
    parts: dict[str | None, Graph] = dict([(None, graph), *graph.subgraphs.items()])
    calls = {key: [x for node in parts[key].nodes for x in get_called_subgraphs(node)] for key in parts}
    depth: dict[str | None, int] = {}
    size: dict[str | None, int] = {}
    try:
        order = list(TopologicalSorter[str | None](calls).static_order())
    except CycleError as error:
        raise FormatError(f"the subgraph {error.args[1][0]!r} contains itself") from None
    for key in order:
        if key not in parts:
            raise FormatError(f"the subgraph {key!r} is missing from the file")
        depth[key] = max((1 + depth[name] for name in calls[key]), default=0)
        size[key] = len(parts[key].nodes) + sum(size[name] for name in calls[key])
        limits.check("subgraph_depth", depth[key], "the nesting of its subgraphs")
        limits.check("ops", size[key], "the model, with its subgraphs inlined,")
