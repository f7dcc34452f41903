"""Rewrites matrix products as 1x1 convolutions, the only form whose weights MNN stores as integers."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Graph, Node, TensorSpec, Weight
from mnnjax.frontend.graph.builder import GraphBuilder
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.workbench.partial_inference import infer_partially


def convert_matmuls(model: BaseModel, excluded: Container[str]) -> Graph:
    """Convert each product with a constant float matrix, unless its name is in `excluded`."""
    graph = model.graph
    constants = {name: n.weights["value"] for n in graph.nodes if "value" in n.weights for name in n.outputs}
    operands = {
        node: found
        for node in graph.nodes
        if node.has(Trait.MATMUL) and node.name not in excluded and (found := _read_operands(node, constants))
    }
    if not operands:
        return graph
    specs, names, nodes = infer_partially(model).inferred.specs, set(graph.tensors()), []
    for node in graph.nodes:
        spec = specs.get(node.inputs[0]) if node in operands and node.outputs[0] in specs else None
        if spec and spec.shape and spec.dtype == np.float32 and _has_plain_rows(spec, specs[node.outputs[0]]):
            nodes += _build_convolution(node, spec, *operands[node], names)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes)).pruned()


def _has_plain_rows(source: TensorSpec, result: TensorSpec) -> bool:
    rank = len(source.shape or ())
    return source.layout == result.layout != s.Layout.NC4HW4 and rank == len(result.shape or ()) >= 2


def _read_operands(node: Node, constants: dict[str, Weight]) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the weight as [outputs, inputs] and the bias, if both are constant."""
    if node.op == "InnerProduct":
        weights, is_transposed = [node.weights[n] for n in ("weight", "bias") if n in node.weights], True
    elif node.params and node.params.changed().keys() & {"transpose_a", "weight", "bias"}:
        return None
    else:
        weights = [constants[name] for name in node.inputs[1:] if name in constants]
        is_transposed = bool(node.params and node.params.transpose_b)
    are_constant = len(weights) >= max(len(node.inputs) - 1, 1)
    if not are_constant or len(weights[0].shape) != 2 or weights[0].dtype.kind != "f":
        return None
    matrix = weights[0].load() if is_transposed else weights[0].load().T
    bias = weights[1].load().ravel() if len(weights) > 1 else None
    return (matrix, bias) if bias is None or bias.size == len(matrix) else None


def _build_convolution(
    node: Node, spec: TensorSpec, matrix: np.ndarray, bias: np.ndarray | None, names: set[str]
) -> list[Node]:
    builder, (output_count, input_count) = GraphBuilder(), matrix.shape
    x = builder.input("x", spec.shape, layout=spec.layout)
    pixels = builder.reshape(x, (-1, 1, 1, input_count) if spec.layout == "NHWC" else (-1, input_count, 1, 1))
    convolution = builder.conv(builder.convert(pixels, "NC4HW4"), matrix[..., None, None], bias)
    rows = builder.convert(convolution, spec.layout)
    if len(spec.shape or ()) == 2:
        result = builder.reshape(rows, (-1, output_count))
    else:
        leading_dims = builder.op("SliceTf", builder.op("Shape", x), [0], [len(spec.shape or ()) - 1])
        shape = builder.concat([leading_dims, [output_count]])
        result = builder.op("Reshape", rows, shape, params=s.Reshape())
    part = builder.build(result)
    renamed = {name: claim_name(f"{node.name}/{name}", names) for name in part.tensors()}
    renamed |= {x: node.inputs[0], result: node.outputs[0]}
    node_names = {each: f"{node.name}/{each.name}" for each in part.nodes if each.name != convolution}
    return [
        replace(each.rename_tensors(renamed), name=node_names.get(each, node.name)) for each in part.nodes
    ]
