"""MoE: a weighted sum of the few experts that each token chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.frontend.graph import Graph, Node, TensorSpec, Weight
from mnnjax.frontend.schema.fields import fingerprint
from mnnjax.lowering.control.iteration import map_rows
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import op
from mnnjax.lowering.interpreter.tensor import Tensor
from mnnjax.lowering.kernels.library.packed_weights import WeightStack, can_pack
from mnnjax.lowering.ops.convolution import apply_activation

_INDICES = "mnnjax/expert_indices"


def _get_attribute(params: Any, key: str) -> int:
    for attribute in getattr(params, "attributes", ()):
        if attribute.key == key:
            return attribute.integer
    raise FormatError(f"expected the MoE attribute {key!r}")


def get_stack_name(params: s.Extra) -> str:
    """Return the subgraph name for the result of `stack_experts`."""
    return f"/expert/{_get_attribute(params, 'layer_id')}"


def _describe_structure(expert: Graph) -> Any:
    """Return all that defines `expert`, except its names and the weights of its linear layers."""
    numbers = {name: number for number, name in enumerate(expert.tensors())}
    nodes = [
        (node.params.common, [(name, weight.shape) for name, weight in node.weights.items()])
        if _is_linear(node)
        else (node.op, node.layout, node.params, [weight.load() for weight in node.weights.values()])
        for node in expert.nodes
    ]
    reads = [
        [numbers[name] for name in names] for names in (*(n.inputs for n in expert.nodes), expert.outputs)
    ]
    return fingerprint([nodes, reads])


def _is_linear(node: Node) -> bool:
    if node.op != "Convolution" or len(node.inputs) != 1 or "weight" not in node.weights:
        return False
    return node.weights["weight"].shape[2:] == (1, 1) and node.params.common.group <= 1


def _stack_layers(layers: Sequence[Node]) -> Node:
    first, matrices = layers[0], tuple(layer.weights["weight"] for layer in layers)
    shape = (len(layers), *matrices[0].shape[:2])
    weights = {"weight": replace(matrices[0], shape=shape, load=WeightStack(matrices))}
    if "bias" in first.weights:
        weights["bias"] = Weight.of(np.stack([layer.weights["bias"].load() for layer in layers]))
    return Node(
        "ExpertLinear", first.name, (*first.inputs, _INDICES), first.outputs, first.params.common, weights
    )


def stack_experts(params: s.Extra, subgraphs: Mapping[str, Graph]) -> Graph:
    """Return one graph for all the experts of a layer. Its second input is the expert of each row."""
    prefix, experts = get_stack_name(params), []
    for index in range(max(_get_attribute(params, "num_experts"), 1)):
        if (name := f"{prefix}_{index}") not in subgraphs:
            raise FormatError(f"the subgraph {name!r} is missing from the file")
        experts.append(subgraphs[name].pruned())
    first, structure = experts[0], _describe_structure(experts[0])
    if len(first.inputs) != 1 or len(first.outputs) != 1:
        raise FormatError(f"expected one input and one output in the subgraph '{prefix}_0'")
    if any(_describe_structure(expert) != structure for expert in experts[1:]):
        raise UnsupportedError(f"the experts of {prefix!r} differ in more than their linear layers' weights")
    by_position = zip(*(expert.nodes for expert in experts), strict=True)
    nodes = tuple(_stack_layers(each) if _is_linear(each[0]) else each[0] for each in by_position)
    indices = TensorSpec((None,), np.dtype(np.int32), s.Layout.NCHW)
    return replace(first, inputs={**first.inputs, _INDICES: indices}, nodes=nodes)


@op("MoE", params=s.Extra)
def mixture_of_experts(call: Call[s.Extra], x: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """`x` is [token, channel]. `weights` and `indices` are [1, token, choice]."""
    subgraphs = call.interpreter.graph.subgraphs
    experts = subgraphs.get(get_stack_name(call.params)) or stack_experts(call.params, subgraphs)
    if x.ndim != 2 or weights.shape != indices.shape or indices.shape[-2:-1] != x.shape[:1]:
        raise GraphError(f"expected a row of weights and of indices per row of {x}, got {weights}, {indices}")
    token_count, choice_count = indices.shape[-2:]
    rows = Tensor(call.xp.repeat(x.dense, choice_count, 0), x.layout)
    feeds = dict(zip(experts.inputs, (rows, Tensor(indices.dense.reshape(-1))), strict=True))
    results = call.evaluate(experts, feeds)[0].dense
    results = results.reshape(token_count, choice_count, results.shape[-1])
    return Tensor((results * weights.dense.reshape(token_count, choice_count, 1)).sum(1), x.layout)


@op("ExpertLinear", params=s.ConvCommon)
def expert_linear(call: Call[s.ConvCommon], x: Tensor, indices: Tensor) -> Tensor:
    """Multiply each row of `x` [row, channel, 1, 1] by the matrix that `indices` chooses for it."""
    weight, row_count = call.node.weights["weight"], indices.size
    rows = x.channels_last.reshape(row_count, weight.shape[2])
    chosen = call.xp.clip(indices.dense, 0, weight.shape[0] - 1)
    call.flops = 2 * rows.size * weight.shape[1]
    if (kernels := call.get_kernels(rows)) and can_pack(weight):
        result = kernels.multiply_packed(rows, weight, weight.shape[1], chosen)
    else:
        matrices = call.xp.asarray(call.prepare_weight(weight))
        (result,) = map_rows(lambda row, index: (matrices[index] @ row,), rows, chosen)
    if (bias := call.optional_weight("bias")) is not None:
        result = result + call.xp.asarray(bias)[chosen]
    return x.from_channels_last(
        apply_activation(call.params, result).reshape(row_count, 1, 1, weight.shape[1])
    )
