"""Which tensors have int8 quantization info, once it has spread along the graph as it does in MNN."""

from dataclasses import replace

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.schema.op_types import Trait

Infos = dict[str, s.TensorQuantInfo]

INT8_CONVOLUTIONS = {"Convolution": "ConvInt8", "ConvolutionDepthwise": "DepthwiseConvInt8"}


def get_data_inputs(node: Node) -> tuple[str, ...]:
    """The inputs that are not sizes, axes or other settings."""
    if node.op == "StridedSlice" and len(node.inputs) == 5 and not getattr(node.params, "from_type", 0):
        return node.inputs[0], node.inputs[4]
    return node.inputs if node.has(Trait.ALL_DATA) else node.inputs[:1]


def get_declared_infos(graph: Graph) -> Infos:
    """The file's info, as one object per tensor: a shared object marks info that has spread."""
    quants = {name: described.quant for name, described in graph.described.items()}
    usable = (s.DataType.INVALID, s.DataType.INT8)
    return {name: replace(info) for name, info in quants.items() if info and info.dtype in usable}


def propagate_infos(graph: Graph, stated: Infos, types: dict[str, str]) -> Infos:
    """Missing info comes from the input of an op that keeps the range of values, or else from its output."""
    infos = {name: info for name, info in stated.items() if types.get(name) in ("float32", "int8")}
    links = [
        (get_data_inputs(node), [name for name in node.outputs if types[name] == "float32"])
        for node in graph.nodes
        if node.has(Trait.KEEPS_RANGE)
    ]
    forward = [(reads[0], name) for reads, writes in links if len(reads) == 1 for name in writes]
    backward = [(writes[0], name) for reads, writes in reversed(links) if len(writes) == 1 for name in reads]
    for pairs in (forward, backward, forward):
        for source, target in pairs:
            if source in infos:
                infos.setdefault(target, infos[source])
    return infos
