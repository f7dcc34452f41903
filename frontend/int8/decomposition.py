"""Decomposes the int8 arithmetic that a file only implies into FloatToInt8, ConvInt8 and Int8ToFloat nodes.

A tensor keeps its name for its real values. Its int8 form is a new tensor, named `name/int8`.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, annotate_errors
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.graph.dtypes import infer_dtypes
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.int8 import tensor_info
from mnnjax.frontend.int8.layers import packed_integers
from mnnjax.frontend.int8.tflite import is_from_tflite, restore_quantization
from mnnjax.frontend.schema.op_types import Trait

_CASTS = ("FloatToInt8", "Int8ToFloat")
_ROUNDED_UNARY = (s.Unary.NEG, s.Unary.ABS, s.Unary.SIGN)
_UNIT = s.TensorQuantInfo(scale=1)
_ROUND_DOWN = s.TensorQuantInfo(scale=1, zero=-0.4999)  # a mean that is whole but for float error stays whole


def with_explicit_quantization(graph: Graph) -> Graph:
    subgraphs = {name: _decompose_graph(part) for name, part in graph.subgraphs.items()}
    top = _decompose_graph(restore_quantization(graph))
    return top if subgraphs == graph.subgraphs else replace(top, subgraphs=subgraphs)


def _decompose_graph(graph: Graph) -> Graph:
    is_quantized = (
        any(described.quant for described in graph.described.values())
        or any(spec.dtype == np.int8 for spec in graph.inputs.values())
        or any(node.op.endswith("Int8") or _quantizes_own_input(node) for node in graph.nodes)
    )
    return _Decomposer(graph).result() if is_quantized else graph


def _has_int8_weights(node: Node) -> bool:
    params = node.params
    if not isinstance(params, s.Convolution2D) or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    if packed_integers(params):
        return True
    return "weight" not in node.weights and params.int8 is not None and params.int8.weight is not None


def _quantizes_own_input(node: Node) -> bool:
    """The earliest scheme, `has_scaleInt`: float in and out, and int8 inside."""
    packed = node.op == "Convolution" and _has_int8_weights(node) and node.params.packed
    return bool(packed and packed.has_scale_int)


def _clamp_to_int8(value: float, what: str) -> int:
    if not math.isfinite(value):
        raise FormatError(f"expected a finite {what}, got {value}")
    return min(max(int(value), -128), 127)


def _check_scales(node: Node) -> None:
    """Raise if a scale of an int8 op is NaN or infinite, which would make every result NaN."""
    table = node.params.int8 if isinstance(node.params, s.Convolution2D) else node.params
    packed = getattr(node.params, "packed", None)
    scales: list[Any] = [table.scale, table.tensor_scale] if isinstance(table, s.Int8Params) else []
    scales += [packed.alpha, [packed.scale_in, packed.scale_out]] if packed else []
    if not all(np.isfinite(scale).all() for scale in scales if scale is not None):
        raise FormatError("expected finite scales, got NaN or infinity; the converter lost them")


def _include_zero_point(table: s.Int8Params, zero_point: float) -> s.Int8Params:
    """Converters clamp at -127 even where the zero point is -128, which turns every 0 into one step."""
    return replace(table, clamp_min=-128) if (table.clamp_min, zero_point) == (-127, -128) else table


def _make_cast_params(op: str, info: s.TensorQuantInfo) -> s.Int8Params:
    """Both casts multiply, so FloatToInt8 holds the scale's reciprocal."""
    if not math.isfinite(info.scale + info.zero):
        raise FormatError(f"expected a finite scale and zero point, got {info.scale} and {info.zero}")
    scale = np.float32([info.scale])
    with np.errstate(over="ignore"):
        factor = 1 / scale if op == "FloatToInt8" and scale.all() else scale
    table = s.Int8Params(
        tensor_scale=factor,
        float_zeros=np.float32([info.zero]),
        clamp_min=_clamp_to_int8(info.min, "lowest int8 value"),
        clamp_max=_clamp_to_int8(info.max, "highest int8 value"),
    )
    return _include_zero_point(table, info.zero)


def _to_int8_convolution(node: Node, packed: s.PackedWeights | None, table: s.Int8Params) -> Node:
    """All its numbers are in its table, so that nothing takes them for float weights to fold or train."""
    bias = node.weights["bias"].load() if "bias" in node.weights else node.params.bias
    params = replace(node.params, bias=bias, packed=packed, int8=table)
    return replace(node, op=tensor_info.INT8_CONVOLUTIONS.get(node.op, node.op), params=params, weights={})


class _Decomposer:
    def __init__(self, graph: Graph) -> None:
        nodes = (replace(node, op="Pooling") if node.op == "PoolInt8" else node for node in graph.nodes)
        self.graph = graph = replace(graph, nodes=tuple(nodes))  # PoolInt8 was the same op, on int8 tensors
        declared = tensor_info.get_declared_infos(graph)
        self.from_tflite = is_from_tflite(graph)
        if self.from_tflite:  # it uses the full range, whatever clamp the converter wrote
            declared = {name: replace(info, min=-128) for name, info in declared.items()}
        self.types = infer_dtypes(graph, declared)
        # TensorFlow Lite rounds and clamps after every op, and omits activations that the clamp implies.
        self.always_rounded = set(declared if self.from_tflite else ())
        self.infos = tensor_info.propagate_infos(graph, declared, self.types)
        self.int8 = {name: name for name, dtype in self.types.items() if dtype == "int8"}  # by real name
        self.names = set(self.types)
        self.described = {name: replace(described, quant=None) for name, described in graph.described.items()}
        self.nodes: list[Node] = []

    def result(self) -> Graph:
        for node in self.graph.nodes:
            with annotate_errors(node):
                self._add(node)
        return replace(self.graph, nodes=tuple(self.nodes), described=self.described)

    def _add(self, node: Node) -> None:
        _check_scales(node)
        if not node.inputs or not node.outputs:
            self.nodes.append(node)
        elif node.op in _CASTS:
            self._add_cast(node)
        elif self._is_int8_convolution(node):
            self._add_convolution(node)
        elif _quantizes_own_input(node):
            self._add_early_convolution(node)
        elif not self._runs_in_int8(node):
            if all(name in self.always_rounded and name in self.infos for name in node.outputs):
                self._add_rounded(node)
            else:
                self.nodes.append(node)
        elif node.has(Trait.POOL) and getattr(node.params, "type", None) == s.PoolType.AVERAGE:
            uncounted = {"count": s.PoolCount.EXCLUDE_PADDING} if node.op == "Pooling" else {}
            rounding = _UNIT if self.from_tflite else _ROUND_DOWN
            self._add_rounded(replace(node, params=replace(node.params, **uncounted)), _UNIT, rounding)
        elif node.has(Trait.COPY | Trait.POOL):
            self._add_on_int8(node)
        else:  # a UnaryOp computes its function here, because the converter can write invalid lookup tables
            self._add_rounded(node)

    def _is_int8_convolution(self, node: Node) -> bool:
        if not _has_int8_weights(node):
            return False
        source, target = node.inputs[0], node.outputs[0]
        ends = (source in self.infos or self.types[source] == "int8") and target in self.infos
        return node.op in tensor_info.INT8_CONVOLUTIONS.values() or (
            node.op in tensor_info.INT8_CONVOLUTIONS and ends
        )

    def _runs_in_int8(self, node: Node) -> bool:
        reads, params = tensor_info.get_data_inputs(node), node.params
        if node.has(Trait.POOL) and self.types[reads[0]] == "int8":
            return len(node.outputs) == 1
        if not all(name in self.infos for name in (*reads, *node.outputs)):
            return False
        infos = [self.infos[name] for name in (*reads, *node.outputs)]
        if node.has(Trait.COPY | Trait.FILL | Trait.POOL):
            return len({(info.scale, info.zero) for info in infos}) == 1 and infos[0].scale != 0
        if node.op == "ReLU":
            return infos[0] is infos[-1] and not getattr(params, "slope", 0)
        if isinstance(params, s.UnaryOp):
            return params.table_int8 is not None or params.operation in _ROUNDED_UNARY
        return node.has(Trait.ROUNDS)

    def _add_cast(self, node: Node) -> None:
        """Static models hold the casts that MNN inserted, which take their numbers from the tensor's info."""
        source = node.inputs[0]
        info = self.infos.get(source) or self.infos.get(node.outputs[0])
        if node.params is None and info:
            node = replace(node, params=_make_cast_params(node.op, info))
        if node.op == "Int8ToFloat" and source in self.infos:
            node = replace(node, inputs=(self._as_int8(source), *node.inputs[1:]))
        if isinstance(node.params, s.Int8Params):
            node = replace(node, params=_include_zero_point(node.params, node.params.zero_point))
        self.nodes.append(node)

    def _add_convolution(self, node: Node) -> None:
        """The tensors' info, where they have any, overrides the numbers in the table."""
        source, target, params = node.inputs[0], node.outputs[0], node.params
        packed, table = params.packed, params.int8 or s.Int8Params()
        if packed is not None and table.bias is None:
            if packed.scale_in:
                self.infos.setdefault(source, s.TensorQuantInfo(scale=packed.scale_in, zero=table.zero_point))
            if first := self.infos.get(source):
                packed = replace(packed, scale_in=first.scale or packed.scale_in)
                table = replace(table, zero_point=_clamp_to_int8(first.zero, "input's zero point"))
            if last := self.infos.get(target):
                packed = replace(packed, scale_out=last.scale or packed.scale_out)
                limits = _make_cast_params("Int8ToFloat", last)
                table = replace(table, clamp_min=limits.clamp_min, clamp_max=limits.clamp_max)
                table = replace(table, output_zero_point=_clamp_to_int8(last.zero, "output's zero point"))
            if params.common.relu6 and packed.scale_out > 0:
                six = round(min(6 / packed.scale_out, 255)) + table.output_zero_point
                table = replace(table, clamp_max=min(table.clamp_max, six))
        node = _to_int8_convolution(node, packed, _include_zero_point(table, table.output_zero_point))
        if table.output_dtype == s.DataType.FLOAT:
            self.nodes.append(replace(node, inputs=(self._as_int8(source),)))
        else:
            self._add_on_int8(node)

    def _add_early_convolution(self, node: Node) -> None:
        packed = node.params.packed
        limits = _make_cast_params("FloatToInt8", replace(_UNIT, min=packed.a_min, max=packed.a_max_or_bits))
        source = claim_name(f"{node.inputs[0]}/int8", self.names)
        table = replace(limits, tensor_scale=np.float32([packed.quant_scale]))
        self.nodes.append(Node("FloatToInt8", source, node.inputs, (source,), table))
        to_float = s.Int8Params(output_dtype=s.DataType.FLOAT)
        node = _to_int8_convolution(node, replace(packed, scale_in=1), to_float)
        self.nodes.append(replace(node, inputs=(source,)))

    def _add_on_int8(self, node: Node) -> None:
        """Add an op that takes and gives the int8 values themselves."""
        reads = {name: self._as_int8(name) for name in tensor_info.get_data_inputs(node)}
        writes = tuple(self.int8.get(name) or claim_name(f"{name}/int8", self.names) for name in node.outputs)
        self._append(node, reads, writes)
        self._name_results(node, writes)

    def _add_rounded(
        self, node: Node, source: s.TensorQuantInfo | None = None, target: s.TensorQuantInfo | None = None
    ) -> None:
        """Add an op that computes in float32 between int8 values, by default with the tensors' own info."""
        operands = (
            name for name in dict.fromkeys(tensor_info.get_data_inputs(node)) if source or name in self.infos
        )
        reads = {name: claim_name(f"{name}/rounded", self.names) for name in operands}
        for name, rounded in reads.items():
            self._cast("Int8ToFloat", self._as_int8(name), rounded, source or self.infos[name])
        unrounded = tuple(claim_name(f"{name}/unrounded", self.names) for name in node.outputs)
        self._append(node, reads, unrounded)
        writes = tuple(self.int8.get(name) or claim_name(f"{name}/int8", self.names) for name in node.outputs)
        for name, real, int8 in zip(node.outputs, unrounded, writes, strict=True):
            self._cast("FloatToInt8", real, int8, target or self.infos[name])
        self._name_results(node, writes)

    def _append(self, node: Node, reads: dict[str, str], writes: tuple[str, ...]) -> None:
        self.nodes.append(replace(node, inputs=tuple(reads.get(n, n) for n in node.inputs), outputs=writes))
        for old, new in zip(node.outputs, writes, strict=True):
            if old in self.described:  # a Raster finds its regions by its output's name
                self.described[new] = self.described[old]

    def _name_results(self, node: Node, int8_names: tuple[str, ...]) -> None:
        """Give the file's names to the real values. The op's own name leads to its first result."""
        for name, int8 in reversed(list(zip(node.outputs, int8_names, strict=True))):
            self.int8[name] = int8
            if int8 != name:
                self._cast("Int8ToFloat", int8, name, self.infos[name], node.name)

    def _as_int8(self, name: str) -> str:
        if name not in self.int8 and name in self.infos:
            self.int8[name] = claim_name(f"{name}/int8", self.names)
            self._cast("FloatToInt8", name, self.int8[name], self.infos[name])
        return self.int8.get(name, name)

    def _cast(self, op: str, source: str, target: str, info: s.TensorQuantInfo, name: str = "") -> None:
        self.nodes.append(Node(op, name or target, (source,), (target,), _make_cast_params(op, info)))
