"""A pointwise convolution commutes with resizing, so it can run on the smaller image."""

import math
from dataclasses import replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Node, Weight
from mnnjax.frontend.io.derivation import derive
from mnnjax.frontend.passes.convolution_folding import (
    get_pads,
    is_plain_convolution,
    list_activations,
    with_common,
)
from mnnjax.frontend.passes.engine import Outcome, Rewriter, rule

_MIN_CHANNEL_COUNT = 32  # with fewer, resizing and adding the result costs as much as the product saves


def _is_upsampled(graph: Rewriter, name: str) -> bool:
    """Whether an Interp that accepts any channel count makes `name`, with at least twice the pixels."""
    resize = graph.producer(name, "Interp")
    if not resize or graph.graph.static or graph.is_quantized(resize.inputs[0]):
        return False
    old, new = graph.shape(resize.inputs[0]) or (), graph.shape(name) or ()
    if len(old) != 4 or old[:2] != new[:2] or old[1] < _MIN_CHANNEL_COUNT:
        return False
    ratio = math.prod(new[2:]) // math.prod(old[2:]) if all(size != 0 for size in old) else 0
    is_larger = ratio >= 2 if isinstance(ratio, int) else old[2:] == (1, 1)
    return is_larger and all(graph.producer(target, "Const") for target in resize.inputs[1:])


def _take_channels(weight: np.ndarray, channels: np.ndarray) -> np.ndarray:
    return weight.take(channels, 1)


def _restrict_channels(conv: Node, channels: np.ndarray, has_bias: bool) -> Node:
    """Return the convolution of these input channels alone, without its activation."""
    weight, bias = conv.weights["weight"], conv.weights["bias"]
    shape = (weight.shape[0], len(channels), 1, 1)
    weights = {
        "weight": Weight(shape, weight.dtype, lambda: derive(_take_channels, weight.load(), channels)),
        "bias": bias if has_bias else Weight.of(np.zeros(bias.shape, np.float32)),
    }
    conv = replace(conv, params=replace(conv.params, packed=None), weights=weights)
    return with_common(conv, input_count=len(channels), relu=False, relu6=False)


def _find_obstacle(graph: Rewriter, conv: Node, concat: Node | None) -> str | None:
    common, specs = conv.params.common, [graph.specs[name] for name in (concat or conv).inputs]
    is_strided = (common.stride_y, common.stride_x) != (1, 1)
    if conv.weights["weight"].shape[2:] != (1, 1) or is_strided or any(get_pads(common)):
        return "the convolution is not pointwise"
    if concat and (concat.params is None or concat.params.axis % 4 != 1):
        return "the Concat is not along the channels"
    if any(map(graph.is_quantized, (concat or conv).inputs)):
        return "an input is rounded to int8"
    layout = graph.specs[conv.outputs[0]].layout
    expected_type = 4, np.float32, layout
    if layout == s.Layout.NHWC or any(
        (len(x.shape or ()), x.dtype, x.layout) != expected_type for x in specs
    ):
        return "the inputs are not float images with channels first, in the layout of the result"
    return None


@rule("Convolution")
def conv_before_upsampling(graph: Rewriter, node: Node) -> Outcome:
    """Apply a 1x1 convolution to an image before it is upsampled, also through a Concat of channels."""
    if not graph.is_typed(node) or not is_plain_convolution(graph, node):
        return None
    concat = graph.producer(node.inputs[0], "Concat")
    parts, (result,) = list((concat or node).inputs), node.outputs
    index = next((index for index, name in enumerate(parts) if _is_upsampled(graph, name)), None)
    if index is None:
        return None
    if obstacle := _find_obstacle(graph, node, concat):
        return obstacle
    counts, filter_count = [(graph.shape(name) or ())[1] for name in parts], node.weights["weight"].shape[0]
    channels = np.arange(counts[index]) + sum(counts[:index])
    other_channels, resize = np.delete(np.arange(sum(counts)), channels), graph.producer(parts.pop(index))
    assert resize is not None
    (image, *targets), nodes = resize.inputs, []

    def append_node(new: Node, *inputs: str, like: str = result, channel_count: int = filter_count) -> str:
        """Its result has the batch size, height and width of the tensor `like`."""
        batch_size, _, *sizes = graph.shape(like) or ()
        spec = replace(graph.specs[result], shape=(batch_size, channel_count, *sizes))
        nodes.append(replace(new, inputs=inputs, outputs=(graph.fresh_name(new.name, spec),)))
        return nodes[-1].outputs[0]

    sizes = graph.constant(targets[0]) if targets else None
    if sizes is not None and sizes.size == 4 and sizes.dtype.kind != "f":
        sizes = np.where(np.arange(4) == 1, filter_count, sizes.ravel())
        nodes.append(graph.new_constant(f"{resize.name}/sizes", Weight.of(sizes)))
        targets = [*nodes[0].outputs]
    hoisted = _restrict_channels(node, channels, has_bias=not other_channels.size)
    hoisted = replace(hoisted, name=f"{node.name}/small") if other_channels.size else hoisted
    total = append_node(resize, append_node(hoisted, image, like=image), *targets)
    if concat and other_channels.size:
        if len(parts) > 1:
            parts = [append_node(concat, *parts, channel_count=len(other_channels))]
        others = append_node(_restrict_channels(node, other_channels, has_bias=True), *parts)
        total = append_node(Node("BinaryOp", f"{node.name}/sum", (), (), s.BinaryOp()), others, total)
    for activation in list_activations(node):
        append_node(activation, total)
    return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs)]
