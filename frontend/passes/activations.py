"""Rules that recognize a decomposed activation."""

from dataclasses import replace

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Node
from mnnjax.frontend.passes.engine import Outcome, Rewriter, rule


def _is_sigmoid(node: Node) -> bool:
    return node.op == "Sigmoid" or getattr(node.params, "operation", None) == s.Unary.SIGMOID


@rule("BinaryOp", "Eltwise")
def silu_from_sigmoid(graph: Rewriter, node: Node) -> Outcome:
    """Turn `x * sigmoid(x)` into one SiLU."""
    if len(node.inputs) != 2 or getattr(node.params, "operation", None) not in (s.Binary.MUL, s.Fold.PROD):
        return None
    for x, gate in (node.inputs, node.inputs[::-1]):
        sigmoid = graph.producer(gate, "Sigmoid", "UnaryOp")
        if not sigmoid or not _is_sigmoid(sigmoid) or sigmoid.inputs != (x,):
            continue
        if graph.uses(gate) > 1 or node.params.changed().keys() & {"activation", "coefficients"}:
            return "the sigmoid is also used elsewhere, or the product does more"
        return [replace(node, op="UnaryOp", inputs=(x,), params=s.UnaryOp(operation=s.Unary.SILU))]
    return None
