"""Recognizes the ops that PyTorch's ONNX exporter writes for `atan2(y, x)`.

    angle = atan(y / x)
    where(x < 0, where(y > 0, angle + pi, angle - pi), angle)

Run as written, they return -pi instead of pi for y = 0 and x < 0, and NaN instead of 0 at the origin. The
first bin of every STFT has y = 0. The lowering corrects the two nodes at fault instead of using a merge
rule, so that `to_jax` and subgraphs get the same result.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np

from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.schema import Binary, Unary
from mnnjax.lowering.algorithms.formulas import divide
from mnnjax.lowering.interpreter import Array, namespace

_NODES_BY_GRAPH: WeakKeyDictionary[Graph, set[Node]] = WeakKeyDictionary()


def compute_slope(y: Array, x: Array) -> Array:
    """Return `y / x`, but 0 at the origin, and with x = -0.0 read as 0.0, as `x < 0` reads it."""
    xp = namespace(y, x)
    return divide(y, xp.where(x == 0, (y == 0).astype(np.float32), x))


def find_atan2_nodes(graph: Graph) -> set[Node]:
    """Return the REALDIV and GREATER nodes of each decomposed atan2 whose intermediates are not shared."""
    if graph not in _NODES_BY_GRAPH:
        _NODES_BY_GRAPH[graph] = _match_all(graph)
    return _NODES_BY_GRAPH[graph]


def _match_all(graph: Graph) -> set[Node]:
    producers, use_counts = graph.find_producers(), graph.count_uses()

    def get_operands(name: str, operation: Binary | Unary) -> tuple[str, ...]:
        node = producers.get(name)
        return node.inputs if node and getattr(node.params, "operation", None) is operation else ()

    def get_left_operand(name: str, operation: Binary, constant: float) -> str | None:
        operands = get_operands(name, operation)
        node = producers.get(operands[1]) if len(operands) == 2 else None
        weight = node.weights.get("value") if node and node.op == "Const" else None
        is_match = weight and weight.size == 1 and math.isclose(weight.load().item(), constant, rel_tol=1e-6)
        return operands[0] if is_match else None

    selects = {name: node.inputs for name, node in producers.items() if node.op == "Select"}
    selects = {name: inputs for name, inputs in selects.items() if len(inputs) == 3}
    matches = set()
    for is_left, shifted, angle in selects.values():
        if shifted not in selects or not (slope := next(iter(get_operands(angle, Unary.ATAN)), None)):
            continue
        is_above, raised, lowered = selects[shifted]
        y, x = get_left_operand(is_above, Binary.GREATER, 0), get_left_operand(is_left, Binary.LESS, 0)
        if (
            get_operands(slope, Binary.REALDIV) == (y, x)
            and get_left_operand(raised, Binary.ADD, math.pi) == angle
            and get_left_operand(lowered, Binary.SUB, math.pi) == angle
            and use_counts[angle] == 3
            and all(use_counts[name] == 1 for name in (slope, is_above, shifted, raised, lowered))
        ):
            matches |= {producers[slope], producers[is_above]}
    return matches
