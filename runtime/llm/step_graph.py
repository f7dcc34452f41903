"""Turns an export's graph into one step of generation, whose state is explicit inputs and outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.format.weights import extract_weights
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult, TensorSpec, Weight
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.frontend.options import Options
from mnnjax.runtime.llm.config import Config

EMBEDDINGS, MASK, POSITIONS, LOGITS_INDEX = "input_ids", "attention_mask", "position_ids", "logits_index"
DEEPSTACK, LOGITS = "deepstack_embeds", "logits"
PAST_LENGTH, TOKEN_COUNT, LAST_INDEX = "mnnjax/past_length", "mnnjax/token_count", "mnnjax/last_index"

_PROBE_TOKEN_COUNT = 2
_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class StepLayout:
    """What shape inference finds in the file's graph. A state is named by the tensor that feeds it."""

    vocabulary_size: int
    caches: dict[str, tuple[int, int]]  # the head count and head size of each Attention that stores keys
    recurrent_states: dict[str, Shape]
    uses_window: frozenset[str]  # the mask tensors that are the sliding plane
    token_axis: int  # of the slice that `logits_index` starts


@dataclass(frozen=True)
class ModelSettings:
    """The values in the config that change the program."""

    hidden_size: int
    position_axis_count: int
    attention_type: str
    window: int
    attention_scale: float

    @staticmethod
    def from_config(config: Config, graph: Graph) -> ModelSettings:
        hidden_size = config.get("hidden_size", (graph.inputs[EMBEDDINGS].shape or [0])[-1] or 0)
        axis_count = config.get("mrope_axes", 3) if config.get("is_mrope", False) else 1
        if not (0 < hidden_size < 1 << 20 and 0 < axis_count < 16):
            raise GraphError(f"invalid hidden_size {hidden_size} or mrope_axes {axis_count} in the config")
        window, scale = max(config.get("sliding_window", 0), 0), max(config.get("attn_scale", 0.0), 0.0)
        return ModelSettings(hidden_size, axis_count, config.get("attention_type", "full"), window, scale)

    def get_input_shapes(self, token_count: int) -> dict[str, Shape]:
        return {
            EMBEDDINGS: (token_count, 1, self.hidden_size),
            POSITIONS: (self.position_axis_count, token_count),
        }


def extract_logits_graph(graph: Graph) -> Graph:
    """Return the part of the file's graph that computes the logits, with one node per linear layer."""
    if LOGITS not in graph.outputs:
        raise UnsupportedError(
            f"expected a text generator with the output 'logits', got {list(graph.outputs)}"
        )
    graph = graph.pruned([LOGITS])
    if not any(LOGITS_INDEX in node.inputs for node in graph.nodes):
        graph = _add_logits_index(graph)
    used = {name for node in graph.nodes for name in node.inputs}
    inputs = {name: spec for name, spec in graph.inputs.items() if name in used or name == POSITIONS}
    if "past_key_values" in inputs:
        raise UnsupportedError(
            "the export passes its cache as past_key_values (attention_fused is false); export it again"
        )
    if unknown := inputs.keys() - {EMBEDDINGS, MASK, POSITIONS, LOGITS_INDEX, DEEPSTACK}:
        raise UnsupportedError(f"the export has inputs that mnnjax can't feed: {sorted(unknown)}")
    if missing := {EMBEDDINGS, POSITIONS} - inputs.keys():
        raise UnsupportedError(f"the export lacks the inputs {sorted(missing)}")
    nodes = [part for node in graph.nodes for part in _split_fused_linear(node)]
    if spec := inputs.pop(DEEPSTACK, None):  # features of images, which are 0 for text
        zeros = np.zeros(((spec.shape or [1])[0] or 1, 1, 1), _FLOAT32)
        nodes.insert(0, constant_node(DEEPSTACK, Weight.of(zeros)))
    return replace(graph, inputs=inputs, nodes=tuple(nodes))


def _add_logits_index(graph: Graph) -> Graph:
    """Before MNN 3.1, the last norm reads `rows[-1].reshape(1, 1, -1)`. Make that `rows[logits_index:]`."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    chain = [node for node in graph.nodes if node.op == "LayerNorm"][-1:]
    while 0 < len(chain) < 4 and chain[-1].inputs and chain[-1].inputs[0] in producers:
        chain.append(producers[chain[-1].inputs[0]])
    if [node.op for node in chain] != ["LayerNorm", "Reshape", "GatherV2", "Reshape"]:
        raise UnsupportedError(
            "expected the input logits_index, or a gather of the last token before the last norm, "
            f"got {[node.op for node in chain]}; export the model again"
        )
    norm, _, _, rows = chain
    bounds = {"mnnjax/logits_stop": 1 << 30, "mnnjax/logits_axis": 0, "mnnjax/logits_step": 1}
    inputs, kept = (rows.outputs[0], LOGITS_INDEX, *bounds), "mnnjax/kept_tokens"
    replacement = [
        *(constant_node(name, Weight.of(np.array([value], _INT32))) for name, value in bounds.items()),
        Node("StridedSlice", kept, inputs, (kept,), s.StridedSlice(from_type=1)),
        replace(norm, inputs=(kept, *norm.inputs[1:])),
    ]
    nodes = tuple(each for node in graph.nodes for each in (replacement if node is norm else [node]))
    index = TensorSpec((1,), _INT32, s.Layout.NCHW)
    return replace(graph, inputs={**graph.inputs, LOGITS_INDEX: index}, nodes=nodes).pruned([LOGITS])


def _split_fused_linear(node: Node) -> Iterator[Node]:
    """Any node that isn't a well-formed FusedLinear stays, and its lowering reports the cause."""
    params = node.params
    if not isinstance(params, s.FusedLinear) or (params.has_norm and params.norm is None):
        yield node
        return
    layer_count, has_norm = len(params.convolutions), params.has_norm
    output_count = (1 if layer_count == 2 else -2) if params.silu_mul else layer_count
    if (len(node.inputs), len(node.outputs)) != (1 + has_norm, output_count + has_norm):
        yield node
        return

    def create_node(op: str, table: Any, inputs: tuple[str, ...], *outputs: str) -> Node:
        table, weights = extract_weights(op, table, lambda _: [])
        return replace(node, op=op, inputs=inputs, outputs=outputs, params=table, weights=weights)

    x, prefix = node.inputs[0], f"mnnjax/{node.outputs[0]}"
    if has_norm:
        yield create_node("LayerNorm", params.norm, node.inputs, node.outputs[-1], x := f"{prefix}/norm")
    outputs = (f"{prefix}/gate", f"{prefix}/up") if params.silu_mul else node.outputs
    for table, output in zip(params.convolutions, outputs, strict=False):
        yield create_node("Convolution", table, (x,), output)
    if params.silu_mul:
        yield create_node("BinaryOp", s.BinaryOp(operation=s.Binary.MUL_SILU), outputs[::-1], node.outputs[0])


def _get_state_name(node: Node, index: int = 0) -> str:
    return f"mnnjax/state{index}/{node.outputs[0]}"


def _get_updated_name(state_name: str) -> str:
    return f"{state_name}/updated"


def _shares_cache(node: Node) -> bool:
    return node.op == "Attention" and node.params is not None and node.params.kv_shared_layer_index >= 0


def _find_logits_slice(graph: Graph) -> Node:
    readers = [node for node in graph.nodes if LOGITS_INDEX in node.inputs]
    if [(node.op, node.inputs.index(LOGITS_INDEX)) for node in readers] != [("StridedSlice", 1)]:
        raise UnsupportedError(f"expected logits_index to start one slice, got {list(map(str, readers))}")
    return readers[0]


def infer_layout(graph: Graph, settings: ModelSettings, options: Options) -> StepLayout:
    """Infer the shapes for two tokens, under a mask whose values are the numbers of its planes."""
    from mnnjax.lowering.inference import infer

    count, logits_slice = _PROBE_TOKEN_COUNT, _find_logits_slice(graph)
    mask = np.zeros((1, 1, count, count), _FLOAT32)
    mask = np.stack([mask, mask + 1]) if settings.attention_type == "mix" else mask
    pinned = {LOGITS_INDEX: np.array([-1], _INT32)} | ({MASK: mask} if MASK in graph.inputs else {})
    nodes = (  # for shapes, a layer that shares a cache is its own queries' keys
        replace(node, inputs=node.inputs[:1] * 3, params=s.Attention(output_c4=node.params.output_c4))
        if _shares_cache(node)
        else node
        for node in graph.nodes
    )
    inference = infer(replace(graph, nodes=tuple(nodes)), settings.get_input_shapes(count), options, pinned)
    if inference.fallback_nodes:
        raise UnsupportedError(f"{inference.fallback_nodes[0]}: its output shape depends on data")
    inferred = inference.inferred
    before, after = (_get_shape(inferred, names[0]) for names in (logits_slice.inputs, logits_slice.outputs))
    axes = [axis for axis, size in enumerate(before) if size != after[axis]]
    if len(axes) != 1:
        raise GraphError(f"{logits_slice}: expected a slice of the token axis, got {before} to {after}")
    caches, recurrent_states = {}, dict[str, Shape]()
    for node in graph.nodes:
        if node.op == "Attention" and not _shares_cache(node):
            caches[_get_state_name(node)] = _get_shape(inferred, node.inputs[1])[2:]
        elif node.op == "LinearAttention":
            (channel_count, _, tap_count), params = _get_shape(inferred, node.inputs[3]), node.params
            recurrent_states[_get_state_name(node)] = (1, tap_count, channel_count)
            if params.type == "gated_delta_rule":
                shape = (1, params.value_heads, params.key_dim, params.value_dim)
                recurrent_states[_get_state_name(node, 1)] = shape
    masks = {node.inputs[3] for node in graph.nodes if node.op == "Attention" and len(node.inputs) > 3}
    uses_window = frozenset(
        name for name in masks if name in inferred.values and inferred.values[name].load().all()
    )
    return StepLayout(_get_shape(inferred, LOGITS)[-1], caches, recurrent_states, uses_window, axes[0])


def _get_shape(inferred: ShapeInferenceResult, name: str) -> Any:
    return inferred.specs[name].shape


def build_step_graph(
    graph: Graph, settings: ModelSettings, layout: StepLayout, keeps_all_logits: bool, returns_states: bool
) -> Graph:
    """The outputs are the logits and, if `returns_states`, each recurrent state and each cache."""
    logits_slice = _find_logits_slice(graph)
    nodes = [constant_node(LOGITS_INDEX, Weight.of(np.zeros(1, _INT32)))]
    caches_by_layer: dict[int, str] = {}
    for node in graph.nodes:
        if node is logits_slice and not keeps_all_logits:
            axis, last = "mnnjax/token_axis", "mnnjax/last_token"
            nodes.append(constant_node(axis, Weight.of(np.array(layout.token_axis, _INT32))))
            nodes.append(Node("GatherV2", last, (node.inputs[0], LAST_INDEX, axis), (last,)))
            node = replace(node, inputs=(last, *node.inputs[1:]))
        elif node.op == "Attention":
            node = _cache_attention(node, settings, layout, caches_by_layer)
        elif node.op == "LinearAttention":
            states = [name for i in range(2) if (name := _get_state_name(node, i)) in layout.recurrent_states]
            outputs = (node.outputs[0], *map(_get_updated_name, states))
            node = replace(
                node, op="CachedLinearAttention", inputs=(*node.inputs, TOKEN_COUNT, *states), outputs=outputs
            )
        nodes.append(node)
    inputs = {name: graph.inputs[name] for name in (EMBEDDINGS, POSITIONS)}
    inputs |= dict.fromkeys((PAST_LENGTH, TOKEN_COUNT, LAST_INDEX), TensorSpec((1,), _INT32, s.Layout.NCHW))
    inputs |= dict.fromkeys(
        (*layout.recurrent_states, *layout.caches), TensorSpec(None, _FLOAT32, s.Layout.NCHW)
    )
    returned = (*layout.recurrent_states, *layout.caches) if returns_states else ()
    step = replace(graph, inputs=inputs, nodes=tuple(nodes)).pruned(
        [LOGITS, *map(_get_updated_name, returned)]
    )
    if readers := [node for node in step.nodes if MASK in node.inputs]:
        raise UnsupportedError(
            f"{readers[0]} reads attention_mask, so attention isn't fused; export it again"
        )
    return step


def _cache_attention(
    node: Node, settings: ModelSettings, layout: StepLayout, caches_by_layer: dict[int, str]
) -> Node:
    from mnnjax.lowering.ops.attention import CachedAttention

    params, (q, k, v, *others) = node.params or s.Attention(), node.inputs
    if len(others) > 1 or not params.kv_cache:
        raise UnsupportedError(f"{node}: attention with sinks or without kv_cache can't generate text")
    is_sliding = settings.attention_type == "sliding" or not layout.uses_window.isdisjoint(others)
    cached = CachedAttention(settings.attention_scale, settings.window * is_sliding, params.output_c4)
    node = replace(node, op="CachedAttention", params=cached)
    if params.kv_shared_layer_index >= 0:
        if params.kv_shared_layer_index not in caches_by_layer:
            raise GraphError(f"{node}: no earlier layer has the index {params.kv_shared_layer_index}")
        return replace(node, inputs=(q, caches_by_layer[params.kv_shared_layer_index], PAST_LENGTH))
    cache = _get_state_name(node)
    caches_by_layer[params.layer_index] = _get_updated_name(cache)
    return replace(
        node, inputs=(q, cache, PAST_LENGTH, k, v), outputs=(node.outputs[0], _get_updated_name(cache))
    )
