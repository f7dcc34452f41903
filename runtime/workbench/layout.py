"""Positions for boxes and arrows, from Graphviz. It is given sizes only, never text."""

from collections.abc import Sequence
from typing import NamedTuple

from mnnjax.frontend.errors import UnsupportedError

Point = tuple[float, float]

_POINTS_PER_INCH = 72
_MAX_EDGE_OFFSET = 500  # how far to the side an unrouted edge may swing
_ROUTED_ROWS = 5000  # Graphviz's time grows steeply with the rows that edges cross
_CURVED_EDGES = 3000  # routing more than this around the boxes takes too long


class Placement(NamedTuple):
    """In pixels, from the top left."""

    size: Point
    centers: list[Point]
    curves: list[list[Point]]  # a start, then three points per cubic Bézier segment


def compute_layout(sizes: Sequence[Point], edges: Sequence[tuple[int, int]], gaps: Point) -> Placement:
    """Edges point down, to later boxes. `gaps` is the room between neighbors and between rows."""
    try:
        from pygraphviz import AGraph
    except ImportError:
        raise UnsupportedError("drawing needs pygraphviz: pip install 'mnnjax[notebooks]'") from None

    graph = AGraph(
        directed=True,
        strict=False,
        nodesep=gaps[0] / _POINTS_PER_INCH,
        ranksep=gaps[1] / _POINTS_PER_INCH,
        nslimit=3,  # these two bound the search, which would take minutes on large graphs
        mclimit=0.5,
        splines="spline" if len(edges) <= _CURVED_EDGES else "line",
    )
    graph.node_attr.update(shape="box", label="", fixedsize=True)
    graph.edge_attr.update(arrowhead="none")
    for index, (width, height) in enumerate(sizes):
        graph.add_node(index, width=width / _POINTS_PER_INCH, height=height / _POINTS_PER_INCH)
    unrouted = _select_unrouted_edges(len(sizes), edges)
    graph.add_edges_from(edge for edge in edges if edge not in unrouted)
    graph.layout("dot")
    width, height = map(float, graph.graph_attr["bb"].split(",")[2:])

    def points(text: str) -> list[Point]:
        return [(float(x), height - float(y)) for x, y in (pair.split(",") for pair in text.split())]

    centers = [points(graph.get_node(index).attr["pos"])[0] for index in range(len(sizes))]

    def curve(source: int, target: int) -> list[Point]:
        if (source, target) not in unrouted:
            return points(graph.get_edge(source, target).attr["pos"] or "")
        start, end = ((centers[box][0] + sizes[box][0] / 2, centers[box][1]) for box in (source, target))
        side = max(start[0], end[0]) + min((end[1] - start[1]) / 8, _MAX_EDGE_OFFSET)
        return [start, (side, start[1]), (side, end[1]), end]

    curves = [curve(*edge) for edge in edges]
    graph.close()
    width = max([width, *(x for curve in curves for x, _ in curve)])
    return Placement((width, height), centers, curves)


def _select_unrouted_edges(count: int, edges: Sequence[tuple[int, int]]) -> set[tuple[int, int]]:
    """The edges past the budget of rows. Each box keeps its shortest, which holds it in place."""
    rows = [0] * count
    for source, target in sorted(edges):
        rows[target] = max(rows[target], rows[source] + 1)
    spent, held, dropped = 0, set(), set()
    for source, target in sorted(edges, key=lambda edge: rows[edge[1]] - rows[edge[0]]):
        crossed = rows[target] - rows[source] - 1
        if source in held:
            spent += crossed
            if spent > _ROUTED_ROWS:
                dropped.add((source, target))
        held.add(source)
    return dropped
