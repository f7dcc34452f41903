"""Rules that undo what the converter does to suit MNN's kernels."""

import math
from dataclasses import replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Node, TensorSpec, Weight
from mnnjax.frontend.passes.convolution_folding import (
    STAYS_COMPRESSED,
    get_pads,
    is_plain_convolution,
    list_activations,
)
from mnnjax.frontend.passes.engine import Outcome, Rewriter, rule
from mnnjax.frontend.schema.fields import fingerprint
from mnnjax.frontend.schema.op_types import Trait

_MAX_STEPS = 8


def _trace_back(graph: Rewriter, name: str, *ops: Trait) -> tuple[str, list[Node]]:
    """Return the tensor that conversions and `ops` turned into `name`, and those nodes in order."""
    steps: list[Node] = []
    while len(steps) < _MAX_STEPS and (step := graph.producer(name, "ConvertTensor", *ops)):
        steps.insert(0, step)
        name = step.inputs[0]
    return name, steps


def _is_shared(graph: Rewriter, name: str, steps: list[Node]) -> bool:
    return any(graph.uses(tensor) > 1 for tensor in (name, *(step.outputs[0] for step in steps)))


def _match_plain_convolution(graph: Rewriter, name: str) -> Node | None:
    conv = graph.producer(name, "Convolution")
    return conv if conv and is_plain_convolution(graph, conv) else None


@rule("Reshape")
def matmul_from_conv(graph: Rewriter, node: Node) -> Outcome:
    """Turn a 1x1 convolution between two reshapes back into a MatMul, followed by its activations."""
    if not graph.is_typed(node):
        return None
    result, steps = _trace_back(graph, node.inputs[0], Trait.ACTIVATION)
    conv = _match_plain_convolution(graph, result)
    flatten = conv and graph.producer(_trace_back(graph, conv.inputs[0])[0], "Reshape")
    if not conv or not flatten:
        return None
    if _is_shared(graph, result, steps):
        return "the convolution's result is also used elsewhere"
    source, target = graph.spec(flatten.inputs[0]), graph.spec(node.outputs[0])
    if not source or not target or source.shape is None or len(source.shape) < 2:
        return "the shapes are not known, or not a matrix's"
    weight, rows = conv.weights["weight"], source.shape[:-1]
    outputs, depth = weight.shape[:2]
    if (
        weight.shape[2:] != (1, 1)
        or any(get_pads(conv.params.common))
        or source.shape[-1] != depth
        or graph.shape(conv.inputs[0]) != (math.prod(rows), depth, 1, 1)
        or graph.shape(conv.outputs[0]) != (math.prod(rows), outputs, 1, 1)
        or target.shape != (*rows, outputs)
    ):
        return "the convolution doesn't map each row of the input to a row of the result"
    if source.layout != target.layout or source.layout == s.Layout.NC4HW4:
        return "the reshapes change the layout"
    if weight.packed:
        return STAYS_COMPRESSED
    matrix = replace(weight, shape=(outputs, depth), load=lambda: weight.load().reshape(outputs, depth))
    operands = [
        graph.new_constant(f"{conv.name}/weight", matrix),
        graph.new_constant(f"{conv.name}/bias", conv.weights["bias"]),
    ]
    inputs = (flatten.inputs[0], *(operand.outputs[0] for operand in operands))
    nodes = [Node("MatMul", conv.name, inputs, (), s.MatMul(transpose_b=True), index=conv.index)]
    nodes += list_activations(conv) + [step for step in steps if step.op != "ConvertTensor"]
    names = [*(graph.fresh_name(f"{each.name}/rows", target) for each in nodes[:-1]), node.outputs[0]]
    reads = [inputs, *((name,) for name in names)]
    chain = zip(nodes, reads, names, strict=False)
    return [*operands, *(replace(each, inputs=read, outputs=(name,)) for each, read, name in chain)]


def _get_channel_axis(image: TensorSpec) -> int:
    return 3 if image.layout == s.Layout.NHWC else 1


def _to_packed_spec(image: TensorSpec) -> TensorSpec:
    sizes = list(image.shape or ())
    sizes.insert(1, sizes.pop(_get_channel_axis(image)))
    return TensorSpec(tuple(sizes), image.dtype, s.Layout.NC4HW4)


@rule("Concat")
def grouped_conv_from_slices(graph: Rewriter, node: Node) -> Outcome:
    """Turn a Slice, one convolution per part and a Concat back into a grouped convolution."""
    if not graph.is_typed(node):
        return None
    results = [_trace_back(graph, name) for name in node.inputs]
    convs = [conv for name, _ in results if (conv := _match_plain_convolution(graph, name))]
    if len(convs) != len(results) or len(convs) < 2:
        return None
    parts = tuple(_trace_back(graph, conv.inputs[0])[0] for conv in convs)
    split = graph.producer(parts[0], "Slice")
    if not split:
        return None
    if split.outputs != parts or any(_is_shared(graph, *result) for result in results):
        return "the convolutions don't take each part once, in order, for this Concat alone"
    source, target = graph.spec(split.inputs[0]), graph.spec(node.outputs[0])
    if not source or not target or len(source.shape or ()) != 4 or len(set(map(graph.spec, node.inputs))) > 1:
        return "the parts are not images of one shape and layout"
    channel_axis = _get_channel_axis(source)
    ends = ((split, source), (node, target))
    if any(each.params is None or each.params.axis % 4 != _get_channel_axis(spec) for each, spec in ends):
        return "the Slice or the Concat is not along the channels"
    first = convs[0].weights["weight"]
    if len({(fingerprint(conv.params.common), conv.weights["weight"].shape) for conv in convs}) > 1:
        return "the convolutions differ in size or attributes"
    if source.shape is None or source.shape[channel_axis] != first.shape[1] * len(convs):
        return "the parts are not one group each"

    def concatenate_weights(name: str) -> Weight:
        parts = [conv.weights[name] for conv in convs]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Weight(shape, first.dtype, lambda: np.concatenate([part.load() for part in parts]))

    weights = {"weight": concatenate_weights("weight"), "bias": concatenate_weights("bias")}
    packed = graph.fresh_name(f"{node.name}/packed", _to_packed_spec(source))
    result = graph.fresh_name(f"{node.name}/grouped", _to_packed_spec(target))
    count = len(convs)
    sizes = {"group": count, "output_count": first.shape[0] * count, "input_count": first.shape[1] * count}
    params = s.Convolution2D(common=replace(convs[0].params.common, **sizes))
    return [
        Node("ConvertTensor", packed, split.inputs[:1], (packed,), s.TensorConvert(target=s.Layout.NC4HW4)),
        replace(convs[0], inputs=(packed,), outputs=(result,), params=params, weights=weights),
        Node("ConvertTensor", node.name, (result,), node.outputs, s.TensorConvert(target=target.layout)),
    ]
