"""Rules that fold a neighboring op into a convolution's weights or attributes."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mnnjax.frontend.graph import Node, Weight
from mnnjax.frontend.io.derivation import derive
from mnnjax.frontend.passes.engine import Outcome, Rewriter, identity, rule
from mnnjax.frontend.schema import Binary, ConvCommon, Convolution2D, Layout, PadFill, PadMode, Relu, Relu6
from mnnjax.frontend.schema.op_types import Trait

_MAX_VIEWS = 8
_MAX_CONSTANT = 2.0**60  # a larger factor could overflow the weights where the result stays finite
STAYS_COMPRESSED = "the convolution keeps its weights compressed"
_NO_SHAPES = "the shapes are not known"


class _Source(NamedTuple):
    """A convolution whose result reaches a tensor through reshapes and conversions alone."""

    conv: Node
    channels: int
    channel_stride: int | None  # in elements of that tensor; None if the channels are irregularly spaced


def has_float_weights(conv: Node) -> bool:
    """Whether it is a float convolution of one input. Its weights may be compressed."""
    params = conv.params
    if not isinstance(params, Convolution2D) or len(conv.inputs) != 1 or "weight" not in conv.weights:
        return False
    return conv.weights["weight"].dtype == np.float32 and not (params.packed and params.packed.has_scale_int)


def is_plain_convolution(graph: Rewriter, conv: Node) -> bool:
    """Whether it is a float convolution of one group, with a bias."""
    if not has_float_weights(conv) or any(map(graph.is_quantized, (*conv.outputs, *conv.inputs))):
        return False
    biases = conv.weights["bias"].shape if "bias" in conv.weights else None
    return conv.params.common.group <= 1 and biases == conv.weights["weight"].shape[:1]


def list_activations(conv: Node) -> list[Node]:
    """Return the convolution's own activation, if any, as a node without inputs and outputs."""
    if conv.params.common.relu6:
        return [Node("ReLU6", f"{conv.name}/relu6", (), (), Relu6())]
    return [Node("ReLU", f"{conv.name}/relu", (), (), Relu())] if conv.params.common.relu else []


def get_pads(common: ConvCommon) -> tuple[int, ...]:
    """Return the explicit padding as (top, left, bottom, right)."""
    pads = common.pads or (common.pad_y, common.pad_x)
    return pads[:4] if len(pads) >= 4 else (pads * 2)[:2] * 2


def _find_source_convolution(graph: Rewriter, name: str) -> _Source | str | None:
    chain = [name]
    while len(chain) <= _MAX_VIEWS and (view := graph.producer(chain[-1], Trait.VIEW)) and view.inputs:
        chain.append(view.inputs[0])
    conv = graph.producer(chain[-1], Trait.CONVOLUTION)
    if not conv:
        return None
    if not has_float_weights(conv):
        return "the convolution has no float weights in the file"
    if any(map(graph.is_quantized, chain)):
        return "the convolution's result is rounded to int8"
    if any(graph.uses(tensor) > 1 for tensor in chain):
        return "the convolution's result is also used elsewhere"
    if conv.params.common.relu or conv.params.common.relu6:
        return "the convolution already has an activation"
    if any(graph.spec(tensor) is None for tensor in chain):
        return _NO_SHAPES
    channels = conv.params.common.output_count
    channel_stride: int | None = None
    for tensor in reversed(chain):
        node, spec = graph.producer(tensor), graph.specs[tensor]
        assert node is not None
        before = graph.specs.get(node.inputs[0], spec)
        was_last, is_last = before.layout == Layout.NHWC, spec.layout == Layout.NHWC
        follows_axis = channel_stride == _get_channel_stride(before.shape, was_last, channels)
        if node is conv or (was_last != is_last and follows_axis):
            channel_stride = _get_channel_stride(spec.shape, is_last, channels)
        elif was_last != is_last or (before.layout == Layout.NC4HW4 and _reshapes_as_nhwc(node)):
            channel_stride = None
    return _Source(conv, channels, channel_stride)


def _get_channel_stride(shape: tuple[int, ...] | None, channels_last: bool, channels: int) -> int | None:
    if shape is None or len(shape) < 2 or shape[-1 if channels_last else 1] != channels:
        return None
    return 1 if channels_last else math.prod(shape[2:])


def _reshapes_as_nhwc(node: Node) -> bool:
    return node.op == "Reshape" and (node.params is None or node.params.layout == Layout.NHWC)


def _to_channel_vector(source: _Source, shape: tuple[int, ...], value: np.ndarray) -> np.ndarray | str:
    """Return `value`, which broadcasts against `shape`, as one number per channel."""
    if value.dtype != np.float32 or not (abs(value) < _MAX_CONSTANT).all():
        return "the constant is not float32, or is huge"
    varying = [axis for axis in range(-value.ndim, 0) if value.shape[axis] != 1]
    if varying:
        size, *inner_sizes = shape[varying[0] :]
        if len(varying) > 1 or size != source.channels or math.prod(inner_sizes) != source.channel_stride:
            return "the constant varies along an axis that is not the channel"
    return np.broadcast_to(value.ravel(), source.channels)


def with_common(conv: Node, **changes: object) -> Node:
    return replace(conv, params=replace(conv.params, common=replace(conv.params.common, **changes)))


def _scale_weight(weight: Weight, factors: np.ndarray) -> np.ndarray:
    """`factors` is [groups, 1, outputs per group, 1]."""
    grouped = weight.load().reshape(len(factors), -1, factors.shape[2], math.prod(weight.shape[2:]))
    return derive(_multiply, grouped, factors).reshape(weight.shape)


def _multiply(weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return weight * factors


def _fold_affine(conv: Node, scale: np.ndarray | None, shift: np.ndarray | None) -> Node:
    """Return a convolution that computes `conv(x) * scale + shift`."""
    weight, params = conv.weights["weight"], conv.params
    bias = np.zeros(params.common.output_count, np.float32)
    if "bias" in conv.weights:
        bias = conv.weights["bias"].load()[: len(bias)]
    if scale is not None:
        groups = max(params.common.group, 1) if conv.op == "Deconvolution" else len(scale)
        original, factors = weight, scale.reshape(groups, 1, -1, 1)
        if isinstance(weight.load, partial) and weight.load.func is _scale_weight:  # keep long chains flat
            original, factors = weight.load.args[0], weight.load.args[1] * factors
        weight = Weight(weight.shape, weight.dtype, partial(_scale_weight, original, factors))
        params, bias = replace(params, packed=None), bias * scale
    bias = bias if shift is None else bias + shift
    return replace(conv, params=params, weights={"weight": weight, "bias": Weight.of(bias)})


def _is_compressed_linear(graph: Rewriter, conv: Node) -> bool:
    """Whether `conv` maps rows to rows with weights that the kernels read without decoding them."""
    weight, shape = conv.weights["weight"], graph.shape(conv.outputs[0]) or ()
    return bool(weight.packed) and conv.op == "Convolution" and weight.shape[2:] == shape[2:] == (1, 1)


def _match_constant_operand(
    graph: Rewriter, node: Node, commutes: bool
) -> tuple[str, _Source, np.ndarray] | str | None:
    """For `conv (op) constant`: the first operand's name, its convolution, and the constant per channel."""
    for name, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        source = _find_source_convolution(graph, name) if graph.producer(other, "Const") else None
        if isinstance(source, _Source):
            value, shape = graph.constant(other), graph.shape(name)
            assert value is not None and shape is not None
            if graph.spec(node.outputs[0]) != graph.spec(name):
                return "the constant changes the result's shape or layout"
            if value.size == 1 and 0 < abs(value.item()) < np.finfo(np.float32).smallest_normal:
                return "the constant is subnormal, and would be flushed to zero"
            vector = _to_channel_vector(source, shape, value)
            return vector if isinstance(vector, str) else (name, source, vector)
        if source:
            return source
    return None


def _get_operation(graph: Rewriter, node: Node) -> Binary | None:
    return node.params.operation if graph.is_typed(node) and node.params else None


def _replace_binary_op(node: Node, operand: str, conv: Node) -> list[Node]:
    return [with_common(conv, relu=node.params.activation == 1), identity(node, operand)]


@rule("BinaryOp")
def bias_add_into_conv(graph: Rewriter, node: Node) -> Outcome:
    """Add a per-channel constant to a convolution's bias, also through reshapes."""
    operation = _get_operation(graph, node)
    if operation not in (Binary.ADD, Binary.SUB):
        return None
    match = _match_constant_operand(graph, node, commutes=operation == Binary.ADD)
    if not isinstance(match, tuple):
        return match
    operand, source, shift = match
    shift = shift if operation == Binary.ADD else -shift
    return _replace_binary_op(node, operand, _fold_affine(source.conv, None, shift))


@rule("BinaryOp")
def multiply_into_conv(graph: Rewriter, node: Node) -> Outcome:
    """Scale a convolution's weights by a per-channel constant."""
    if _get_operation(graph, node) != Binary.MUL:
        return None
    match = _match_constant_operand(graph, node, commutes=True)
    if not isinstance(match, tuple):
        return match
    operand, source, scale = match
    if _is_compressed_linear(graph, source.conv):
        return STAYS_COMPRESSED
    return _replace_binary_op(node, operand, _fold_affine(source.conv, scale, None))


@rule("Scale", "BatchNorm")
def scale_into_conv(graph: Rewriter, node: Node) -> Outcome:
    """Fold a Scale or BatchNorm into the convolution before it."""
    is_candidate = graph.is_typed(node) and len(node.inputs) == 1
    source = _find_source_convolution(graph, node.inputs[0]) if is_candidate else None
    if not isinstance(source, _Source):
        return source
    spec = graph.specs[node.inputs[0]]
    stride = _get_channel_stride(spec.shape, spec.layout == Layout.NHWC, source.channels)
    if stride is None or stride != source.channel_stride:
        return "a reshape moved the channel axis"
    weights = {name: weight.load() for name, weight in node.weights.items()}
    required_names = {"scale"} if node.op == "Scale" else {"slope", "mean", "variance"}
    shapes = {array.shape for array in weights.values()}
    if not required_names <= weights.keys() or shapes != {(source.channels,)}:
        return "it doesn't have one factor per channel"
    if 0 < getattr(node.params, "channels", 0) < source.channels:
        return "it declares fewer channels than it has factors"
    scale, shift = weights.get("scale"), weights.get("bias", np.float32(0))
    if scale is None:
        with np.errstate(all="ignore"):
            scale = weights["slope"] / np.sqrt(weights["variance"] + np.float32(node.params.epsilon))
            shift = shift - weights["mean"] * scale
    if not (abs(scale) < _MAX_CONSTANT).all():
        return "a factor is huge"
    if _is_compressed_linear(graph, source.conv):
        return STAYS_COMPRESSED
    return [_fold_affine(source.conv, scale, np.asarray(shift)), identity(node, node.inputs[0])]


@rule("ReLU", "ReLU6")
def activation_into_conv(graph: Rewriter, node: Node) -> Outcome:
    """Make a ReLU or ReLU6 the convolution's own activation."""
    source = _find_source_convolution(graph, node.inputs[0]) if graph.is_typed(node) else None
    if not isinstance(source, _Source):
        return source
    if node.params is not None and node.params.changed():
        return "a convolution has no leaky or general clip"
    return [with_common(source.conv, **{node.op.lower(): True}), identity(node, node.inputs[0])]


@rule("Convolution", "ConvolutionDepthwise")
def padding_into_conv(graph: Rewriter, node: Node) -> Outcome:
    """Add zero padding of the height and width to the convolution's own."""
    if not graph.is_typed(node) or node.params is None:
        return None
    convert = graph.producer(node.inputs[0], "ConvertTensor")
    padding = graph.producer((convert or node).inputs[0], "Padding")
    if not padding:
        return None
    amounts, spec = graph.constant(padding.inputs[1]), graph.spec(padding.outputs[0])
    if amounts is None or not spec or amounts.size != 8 or len(spec.shape or ()) != 4:
        return "it is not a fixed padding of an image"
    if any(map(graph.is_quantized, (*padding.outputs, *node.inputs))):
        return "the padded tensor is rounded to int8"
    fill = graph.constant(padding.inputs[2]) if len(padding.inputs) > 2 else np.zeros(())
    if (padding.params and padding.params.mode != PadFill.CONSTANT) or fill is None or fill.any():
        return "the padding is not zeros"
    pairs = amounts.reshape(4, 2)[[0, 3, 1, 2] if spec.layout == Layout.NHWC else slice(None)]
    common: ConvCommon = node.params.common
    if pairs[:2].any() or (pairs < 0).any():
        return "it pads the batch or channels, or crops"
    if common.pad_mode == PadMode.SAME or (common.pad_mode == PadMode.VALID and any(get_pads(common))):
        return "the convolution derives its padding from the input's size"
    if min(get_pads(common)) < 0:
        return "the convolution crops"
    pads = tuple(int(total) for total in pairs[2:].T.ravel() + get_pads(common))
    source, nodes = padding.inputs[0], []
    if convert:
        nodes = [replace(convert, inputs=(source,), outputs=(graph.fresh_name(f"{node.name}/unpadded"),))]
        source = nodes[0].outputs[0]
    conv = with_common(node, pads=pads, pad_mode=PadMode.CAFFE)
    return [*nodes, replace(conv, inputs=(source, *node.inputs[1:]))]
