"""Applies a precision to each layer of a graph."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.format.compression import FLOAT16_BITS, compress_constant, compress_weight
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.graph.dtypes import infer_dtypes
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.graph.params import ParameterIndex
from mnnjax.frontend.int8.tensor_info import INT8_CONVOLUTIONS, propagate_infos
from mnnjax.frontend.passes.convolution_folding import has_float_weights
from mnnjax.frontend.schema.op_types import Trait

Range = tuple[float, float]

# MNN's int8 pooling is inexact or wrong. It pools in float if the scales of input and output differ.
_SCALE_PERTURBATION = 1 + 2**-10


class Precision(NamedTuple):
    weight_bits: int
    int8_activations: bool = False


Plan = Mapping[Node, Precision]  # a layer that is absent stays as it is


def list_layers(graph: Graph, weight_bits: int) -> list[Node]:
    """Return the nodes whose weights MNN can store in `weight_bits` bits."""
    layers = [node for node in graph.all_nodes() if node.has(Trait.CONVOLUTION) and has_float_weights(node)]
    if weight_bits == FLOAT16_BITS:
        layers += [node for node in ParameterIndex(graph, graph).nodes.values() if "value" in node.weights]
    return layers


def find_rounded_tensors(graph: Graph, layers: Collection[Node]) -> list[str]:
    """Return the tensors that need a range if `layers` compute in int8.

    These are the layers' inputs and outputs, and the tensors to which MNN would otherwise copy their ranges.
    """
    convolutions = [node for node in graph.nodes if node in layers and node.op in INT8_CONVOLUTIONS]
    stated = {name: s.TensorQuantInfo() for node in convolutions for name in (*node.inputs, *node.outputs)}
    return list(propagate_infos(graph, stated, infer_dtypes(graph)))


class Quantizer:
    """Builds quantized variants of `graph`, encoding each weight once per precision."""

    def __init__(self, graph: Graph, ranges: Mapping[str, Range], block_size: int | None) -> None:
        self._graph, self._ranges, self._block_size = graph, ranges, block_size
        self._compress = cache(self._compress_layer)

    def apply(self, plan: Plan) -> Graph:
        graph = self._graph.map_nodes(lambda node: self._compress(node, plan[node]) if node in plan else node)
        infos = self._compute_infos({node for node, precision in plan.items() if precision.int8_activations})
        described = {name: s.TensorDescribe(quant=info) for name, info in infos.items()}
        return _split_activations(replace(graph, described={**graph.described, **described}))

    def _compress_layer(self, node: Node, precision: Precision) -> Node:
        if "value" in node.weights:
            return replace(node, weights={"value": compress_constant(node.weights["value"])})
        if precision.int8_activations and node.op in INT8_CONVOLUTIONS:
            node = compress_weight(node, precision.weight_bits, symmetric=True)
            return replace(node, params=replace(node.params, int8=s.Int8Params()))
        return compress_weight(node, precision.weight_bits, self._block_size)

    def _compute_infos(self, layers: Collection[Node]) -> dict[str, s.TensorQuantInfo]:
        names = find_rounded_tensors(self._graph, layers)
        infos = {name: _compute_info(*self._ranges[name]) for name in names}
        use_counts = self._graph.count_uses()
        computed = {name for node in self._graph.nodes if node.op == "BinaryOp" for name in node.outputs}
        for node in self._graph.nodes:
            if not infos.keys() >= {*node.inputs[:1], *node.outputs[:1]} or not node.inputs:
                continue
            source, target = node.inputs[0], node.outputs[0]
            is_clamp = node.op in ("ReLU", "ReLU6") and not getattr(node.params, "slope", 0)
            if is_clamp and use_counts[source] == 1:
                infos[source] = infos[target]  # values that the activation discards need no codes
                if source in computed:
                    del infos[source]  # MNN copies the info back, and then runs a ReLU in int8 too
            elif node.has(Trait.POOL) and np.isclose(infos[source].scale, infos[target].scale, 1e-4, 0):
                infos[target] = replace(infos[target], scale=infos[source].scale * _SCALE_PERTURBATION)
        return infos


def _compute_info(low: float, high: float) -> s.TensorQuantInfo:
    """Return the int8 scale and zero point for a range that includes 0."""
    scale = float(np.float32((high - low) / 255)) or 1.0
    return s.TensorQuantInfo(scale=scale, zero=round(-128 - low / scale), dtype=s.DataType.INT8)


def _split_activations(graph: Graph) -> Graph:
    """Give the fused ReLU of an int8 BinaryOp a node of its own: MNN clamps it at code 0, not at real 0."""
    names, nodes = set(graph.tensors()), []
    for node in graph.nodes:
        has_activation = isinstance(node.params, s.BinaryOp) and node.params.activation
        if has_activation and node.outputs[0] in graph.described:
            unclamped = claim_name(f"{node.outputs[0]}/unclamped", names)
            nodes.append(replace(node, params=replace(node.params, activation=0), outputs=(unclamped,)))
            node = Node("ReLU", f"{node.name}/relu", (unclamped,), node.outputs, s.Relu())
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
