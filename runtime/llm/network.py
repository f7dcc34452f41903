"""Reads an export's graph, weights and embeddings."""

from dataclasses import dataclass, replace

from mnnjax.frontend.format.loading import parse
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.io.files import read_file
from mnnjax.frontend.limits import Limits
from mnnjax.lowering.kernels.library.packed_weights import PackedMatrices, list_codes
from mnnjax.lowering.kernels.target import Target
from mnnjax.runtime.llm.config import Config
from mnnjax.runtime.llm.embeddings import (
    Embeddings,
    TableLocation,
    find_table,
    read_embedding_file,
    read_table,
)
from mnnjax.runtime.llm.step_graph import ModelSettings, extract_logits_graph
from mnnjax.runtime.llm.weight_file import WeightFile, WeightPacker, open_weight_file
from mnnjax.runtime.source import Source


@dataclass(frozen=True)
class Network:
    graph: Graph
    settings: ModelSettings
    embeddings: Embeddings
    matrices: list[PackedMatrices]
    source: Source  # identifies the files in the compile cache; it holds only a digest of the weights


def read_network(config: Config, target: Target | None, limits: Limits) -> Network:
    """With a `target`, the linear layers are packed for its kernels, and no other copy of them remains."""
    data, location = read_file(config.resolve_file("llm_model", "llm.mnn")), find_table(config)
    with open_weight_file(config.resolve_file("llm_weight", "llm.mnn.weight")) as file:
        graph = _stack_all_experts(extract_logits_graph(parse(data, file, limits)))
        settings = ModelSettings.from_config(config, graph)
        layers = [node for node in graph.nodes if node.op == "Convolution" and "weight" in node.weights]
        output_shape, embeddings = layers[-1].weights["weight"].shape if layers else (0, 0), None
        if not (location and location.weight_offset):
            embeddings = read_embedding_file(config, settings.hidden_size)
        elif not (
            target
            and output_shape[1] == settings.hidden_size
            and _is_output_layer(file, location, layers[-1])
        ):
            embeddings = read_table(file, location, settings.hidden_size, output_shape[0])
        source = Source(data, {"": file.digest}, is_on_disk=True)
    del layers
    if not target:
        assert embeddings is not None
        return Network(graph, settings, embeddings, [], source)

    # Only these lists refer to the file's codes, so each layer's are freed as soon as it is packed.
    packer, parts = WeightPacker(target), dict[str | None, Graph]([(None, graph), *graph.subgraphs.items()])
    node_lists = {name: list(part.nodes) for name, part in parts.items()}
    parts = {name: replace(part, nodes=(), subgraphs={}) for name, part in parts.items()}
    del graph
    for name, nodes in node_lists.items():
        for index, node in enumerate(nodes):
            nodes[index] = packer.pack_layer(node)
        parts[name] = replace(parts[name], nodes=tuple(nodes))
    graph = replace(parts[None], subgraphs={name: part for name, part in parts.items() if name is not None})
    if embeddings is None:
        output_layer = next(
            n for n in reversed(graph.nodes) if n.op == "Convolution" and "weight" in n.weights
        )
        matrices = output_layer.weights["weight"].load
        assert isinstance(matrices, PackedMatrices)
        embeddings = Embeddings.from_matrices(matrices)
    return Network(graph, settings, embeddings, packer.matrices, source)


def _is_output_layer(file: WeightFile, location: TableLocation, layer: Node) -> bool:
    """Return whether the table at `location` is the codes of `layer`, and those can be packed."""
    weight = layer.weights["weight"]
    codes = list_codes(weight) if weight.shape[2:] == (1, 1) else None
    return codes is not None and file.find_offset(codes[0].data) == location.weight_offset


def _stack_all_experts(graph: Graph) -> Graph:
    layers = [node.params for node in graph.nodes if node.op == "MoE"]
    if not layers:
        return graph
    from mnnjax.lowering.ops.experts import get_stack_name, stack_experts

    stacks = {get_stack_name(params): stack_experts(params, graph.subgraphs) for params in layers}
    others = {name: part for name, part in graph.subgraphs.items() if name.rpartition("_")[0] not in stacks}
    return replace(graph, subgraphs=others | stacks)
