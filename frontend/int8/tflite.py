"""Restores the quantization of models converted from TensorFlow Lite.

MNN's converter keeps only some scales, and mixes quantized ops with float ops. Where the remaining
scales determine the result, the graph is rewritten to compute it. Otherwise a `FormatError` names the loss.
"""

from dataclasses import replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.graph.dtypes import infer_dtypes
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.int8.layers import packed_integers
from mnnjax.frontend.int8.tensor_info import get_data_inputs
from mnnjax.frontend.schema.op_types import Trait

_UINT8_ONLY_TABLES = (s.QuantizedLogistic, s.QuantizedAdd, s.QuantizedConcat)
_PROBABILITY = s.Affine(scale=1 / 256)


def is_from_tflite(graph: Graph) -> bool:
    return graph.metadata.get("source") == s.Source.TFLITE


def restore_quantization(graph: Graph) -> Graph:
    """Return a graph in which no op misreads quantized values, or `graph` itself if it needs no change."""
    if not is_from_tflite(graph) and not any("Quantized" in node.op for node in graph.nodes):
        return graph
    restored = _CodeRewriter(_replace_uint8_only_ops(graph)).rewrite()
    if is_from_tflite(graph):
        dtypes = infer_dtypes(restored)
        for node in restored.pruned().nodes:
            if lost := _find_lost_scale(restored, node, dtypes):
                raise _build_error(node, lost)
    return graph if restored.nodes == graph.nodes else restored


def _build_error(node: Node, lost: str) -> FormatError:
    return FormatError(
        f"{node}: MNN's converter dropped {lost}, so the result can't be computed; "
        "convert the float TensorFlow Lite model instead, then quantize it"
    )


def _get_info(graph: Graph, name: str) -> s.TensorQuantInfo | None:
    return graph.described[name].quant if name in graph.described else None


def _get_operands(node: Node) -> tuple[str, ...]:
    return node.inputs if node.op == "DetectionPostProcess" else get_data_inputs(node)


def _find_lost_scale(graph: Graph, node: Node, dtypes: dict[str, str]) -> str | None:
    params = node.params
    if isinstance(params, s.Convolution2D) and node.inputs:
        if params.int8 and params.int8.clamp_min == params.int8.clamp_max:
            return "the weight scales and the bias of this fully connected layer"
        packed = packed_integers(params)
        if packed and dtypes[node.inputs[0]] == "int8" and not node.op.endswith("Int8"):
            return "the scale and zero point of the model's int8 input"
        # It reads one weight scale per channel to scale the bias, even if the source has only one.
        single_scale = packed and packed.alpha is not None and len(packed.alpha) == 1
        has_bias = "bias" in node.weights and node.weights["bias"].load().any()
        if single_scale and has_bias and node.op == "Convolution" and params.common.output_count > 1:
            return "the bias of this convolution, which has one weight scale for all channels"
    if node.op == "PReLU" and any(_get_info(graph, name) for name in (*node.inputs, *node.outputs)):
        return "the int8 slopes"
    if node.has(Trait.REAL_VALUED):
        for name in _get_operands(node):
            if dtypes[name] == "int8":
                return f"the scale and zero point of the int8 tensor {name!r}"
    return None


def _get_affines(node: Node) -> dict[str, s.Affine]:
    """Return the scales and zero points that the attributes of `node` state, by tensor name."""
    params = node.params
    inputs: list[s.Affine | None]
    match params:
        case s.QuantizedConv():
            inputs, output = [params.input_affine], params.output_affine
        case s.QuantizedAdd():
            inputs, output = [params.first, params.second], params.output
        case s.QuantizedLogistic():
            inputs, output = [params.input], params.output
        case s.QuantizedConcat():
            pairs = zip(params.input_scales or (), params.input_zero_points or (), strict=False)
            inputs, output = [s.Affine(scale=scale, zero_point=zero) for scale, zero in pairs], params.output
        case s.QuantizedSoftmax():
            inputs, output = [], _PROBABILITY
        case s.Dequantize():
            inputs, output = [params.input], s.Affine()
        case _:
            return {}
    stated = [*zip(node.inputs, inputs, strict=False), *((name, output) for name in node.outputs)]
    return {name: affine for name, affine in stated if affine and affine.scale}


def _replace_uint8_only_ops(graph: Graph) -> Graph:
    """Replace uint8 ops in an int8 graph, where tensors are floats with quantization info."""
    dtypes, described, nodes = infer_dtypes(graph), dict(graph.described), []
    for node in graph.nodes:
        if node.op == "QuantizedReshape" and isinstance(node.params, s.Reshape):  # converters 3.0 to 3.2
            node = replace(node, op="Reshape")
        elif (
            isinstance(node.params, _UINT8_ONLY_TABLES)
            and node.inputs
            and dtypes[node.inputs[0]] == "float32"
        ):
            for name, affine in _get_affines(node).items():
                info = s.TensorQuantInfo(scale=affine.scale, zero=affine.zero_point)
                described[name] = s.TensorDescribe(quant=info)
            # A fused activation is implied by the output's range.
            if isinstance(node.params, s.QuantizedConcat):
                node = replace(node, op="Concat", params=s.Axis(axis=node.params.axis))
            elif isinstance(node.params, s.QuantizedAdd):
                node = replace(node, op="BinaryOp", params=s.BinaryOp())
            else:
                node = replace(node, op="Sigmoid", params=None)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), described=described)


class _CodeRewriter:
    """Inserts conversions between uint8 codes and real values around float ops."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.dtypes = graph, infer_dtypes(graph)
        self.names = set(self.dtypes)
        self.nodes: list[Node] = []
        self.affines = {name: affine for node in graph.nodes for name, affine in _get_affines(node).items()}
        links = [
            (source, target)
            for node in graph.nodes
            if node.has(Trait.KEEPS_SCALE)
            for source in get_data_inputs(node)
            for target in node.outputs
        ]
        for source, target in (*links, *(link[::-1] for link in reversed(links)), *links):
            if source in self.affines:
                self.affines.setdefault(target, self.affines[source])

    def rewrite(self) -> Graph:
        for node in self.graph.nodes:
            codes = [name for name in _get_operands(node) if self.dtypes[name] == "uint8"]
            if codes and node.has(Trait.REAL_VALUED) and self._is_quantized(node, codes):
                self._add_float_op(node, codes)
            elif not (node.op == "Cast" and is_from_tflite(self.graph) and self._add_sign_change(node)):
                self.nodes.append(node)
        return replace(self.graph, nodes=tuple(self.nodes))

    def _is_quantized(self, node: Node, names: list[str]) -> bool:
        """Whether the uint8 tensors `names` hold codes, as opposed to plain integers such as pixels."""
        return node.op == "DetectionPostProcess" or any(name in self.affines for name in names)

    def _add_float_op(self, node: Node, codes: list[str]) -> None:
        results = [name for name in node.outputs if self.dtypes[name] == "uint8"]
        for name in (*codes, *results):
            if name not in self.affines:
                raise _build_error(node, f"the scale and zero point of the uint8 tensor {name!r}")
        real = {name: claim_name(f"{name}/real", self.names) for name in dict.fromkeys((*codes, *results))}
        for name in dict.fromkeys(codes):
            self._add_dequantize(name, real[name], self.affines[name])
        self.nodes.append(node.rename_tensors(real))
        for name in results:
            self._add_quantize(real[name], name, self.affines[name])

    def _add_sign_change(self, node: Node) -> bool:
        """Rewrite the Cast that stands for a uint8 input or output of an int8 model, if `node` is one.

        TensorFlow Lite gives such a tensor the scale of its int8 neighbor, and a zero point 128 higher.
        """
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            return False
        (source,), (target,) = node.inputs, node.outputs
        ends = self.dtypes[source], self.dtypes[target]
        if ends == ("uint8", "float32") and (info := _get_info(self.graph, target)):
            add_conversion = self._add_dequantize
        elif ends == ("float32", "uint8") and (info := _get_info(self.graph, source)):
            add_conversion = self._add_quantize
        else:
            return False
        if not -128 <= info.zero <= 127:
            raise FormatError(f"{node}: expected an int8 zero point, got {info.zero}")
        add_conversion(source, target, s.Affine(scale=info.scale, zero_point=int(info.zero) + 128))
        return True

    def _add_dequantize(self, source: str, target: str, affine: s.Affine) -> None:
        params = s.Dequantize(input=affine, model_format=s.ModelFormat.TFLITE)
        self.nodes.append(Node("Dequantize", target, (source,), (target,), params))

    def _add_quantize(self, source: str, target: str, affine: s.Affine) -> None:
        signed, unsigned = (claim_name(f"{target}/{suffix}", self.names) for suffix in ("int8", "codes"))
        with np.errstate(all="ignore"):
            factor = 1 / np.float32([affine.scale])
        to_signed = s.Int8Params(tensor_scale=factor, float_zeros=np.float32([affine.zero_point - 128]))
        to_unsigned = s.Int8Params(tensor_scale=np.float32([1]), zero_point=-128)
        self.nodes += [
            Node("FloatToInt8", signed, (source,), (signed,), to_signed),
            Node("Int8ToFloat", unsigned, (signed,), (unsigned,), to_unsigned),
            Node("Cast", target, (unsigned,), (target,), s.Cast(target=s.DataType.UINT8)),
        ]
