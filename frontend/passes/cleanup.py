"""Rules that remove work: constants, duplicates and layout round trips."""

from dataclasses import replace

from mnnjax.frontend.graph import Node
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.frontend.graph.sources import get_source
from mnnjax.frontend.passes.engine import Outcome, Rewriter, identity, rule
from mnnjax.frontend.schema import Layout
from mnnjax.frontend.schema.fields import fingerprint
from mnnjax.frontend.schema.op_types import Trait

_COMPARED_WEIGHT_SIZE = 64  # larger weights count as different without being decoded


@rule()
def constant_folding(graph: Rewriter, node: Node) -> Outcome:
    """Replace an op whose results are known at compile time, shape arithmetic included."""
    values = graph.inferred.values
    if node.op == "Const" or not all(name in values for name in node.outputs):
        return None
    return [constant_node(name, values[name], graph.specs[name].layout) for name in node.outputs]


@rule()
def duplicate_nodes(graph: Rewriter, node: Node) -> Outcome:
    """Reuse an earlier op with the same type, parameters and inputs."""
    large = any(weight.size > _COMPARED_WEIGHT_SIZE for weight in node.weights.values())
    if large or len(node.outputs) != 1 or node.has(Trait.DISTINCT) or (graph.graph.static and node.inputs):
        return None
    if graph.is_quantized(node.outputs[0]) or (node.op == "Const" and graph.is_output(node.outputs[0])):
        return None
    weights = fingerprint([(name, weight.load()) for name, weight in node.weights.items()])
    source = get_source(graph.graph.metadata, node.name)
    key = (node.op, node.inputs, node.layout, source, fingerprint(node.params), weights)
    earlier = graph.seen.setdefault(key, node)
    is_live = graph.producer(earlier.outputs[0]) is earlier and graph.uses(earlier.outputs[0])
    return [identity(node, earlier.outputs[0])] if earlier is not node and is_live else None


@rule("ConvertTensor")
def inverse_conversions(graph: Rewriter, node: Node) -> Outcome:
    """Skip a layout conversion that the next one undoes or overrides."""
    result = graph.spec(node.outputs[0])
    source = result and graph.spec(node.inputs[0])
    if not source or not result:
        return None
    if source.layout == result.layout:
        return [identity(node, node.inputs[0])]
    first = graph.producer(node.inputs[0], "ConvertTensor")
    origin = first and graph.spec(first.inputs[0])
    if not first or not origin or graph.is_quantized(node.inputs[0]):
        return None
    if Layout.NHWC in (origin.layout, source.layout) and len(source.shape or ()) not in (2, 4):
        return "conversions with NHWC are inverses only at ranks 2 and 4"
    return [replace(node, inputs=first.inputs)]
