"""Turns a `Graph` into the bytes of a `.mnn` file."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from flatbuffers.builder import BuilderSizeError

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.format.blobs import data_type_of
from mnnjax.frontend.format.external_writer import externalize_table
from mnnjax.frontend.format.weights import inline_weights
from mnnjax.frontend.format.writer import write
from mnnjax.frontend.graph import Graph, Node, TensorSpec
from mnnjax.frontend.graph.validation import validate_graph
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.frontend.schema.codes import OP_CODES, params_code

_MAX_INLINE_BYTES = 2_000_000_000  # leaves room for the ops below FlatBuffers' limit of 2 GiB


def save_graph(graph: Graph, path: str | os.PathLike[str], external_weights: bool | None = None) -> None:
    """Write `graph` to `path`, and its weights to `path.weight` on request or if they are too large."""
    if external_weights is None:
        external_weights = needs_weight_file(graph)
    with open_atomic(path) as file, ExitStack() as stack:
        weight_path = f"{os.fspath(path)}.weight"
        weight_file = stack.enter_context(open_atomic(weight_path)) if external_weights else None
        file.write(serialize(graph, weight_file))


def needs_weight_file(graph: Graph) -> bool:
    """Return whether the weights are too large for one `.mnn` file."""
    weights = (weight for node in graph.all_nodes() for weight in node.weights.values())
    return sum(weight.stored_bytes for weight in weights) > _MAX_INLINE_BYTES


def serialize(graph: Graph, weight_file: BinaryIO | None = None) -> bytes:
    """Return the bytes of a `.mnn` file. Large weights are written to `weight_file`, if given."""
    graph = validate_graph(graph)
    metadata = dict(graph.metadata)
    source, biz_code = s.Source(metadata.pop("source", "ONNX")), metadata.pop("biz_code", "mnnjax")
    info = s.ExtraInfo(version=metadata.pop("version", "3.6.1"))
    if metadata:
        extra = s.Extra(attributes=tuple(s.Attribute(key=k, string=v) for k, v in metadata.items()))
        info = replace(info, buffer=np.frombuffer(write(extra), np.int8))
    net = s.Net(
        biz_code=biz_code,
        source=source,
        extra_info=info,
        output_names=graph.outputs,
        usage=s.Usage.INFERENCE_STATIC if graph.static else s.Usage.INFERENCE,
        subgraphs=tuple(_serialize_subgraph(*item, weight_file) for item in graph.subgraphs.items()),
        **_serialize_body(graph, weight_file),
    )
    try:
        return write(net)
    except BuilderSizeError:
        raise UnsupportedError("the model exceeds 2 GB, the most that one .mnn file can hold") from None


def _serialize_subgraph(name: str, graph: Graph, weight_file: BinaryIO | None) -> s.SubGraph:
    index = _index_tensors(graph)
    inputs, outputs = tuple(index[n] for n in graph.inputs), tuple(index[n] for n in graph.outputs)
    return s.SubGraph(name=name, inputs=inputs, outputs=outputs, **_serialize_body(graph, weight_file))


def _index_tensors(graph: Graph) -> dict[str, int]:
    return {name: index for index, name in enumerate(graph.tensors())}


def _serialize_body(graph: Graph, weight_file: BinaryIO | None) -> dict[str, Any]:
    """Return the fields that a net and a subgraph have in common."""
    index = _index_tensors(graph)
    nodes = [*(_make_input_node(name, spec) for name, spec in graph.inputs.items()), *graph.nodes]
    return {
        "tensor_names": tuple(index),
        "ops": tuple(_serialize_op(node, index, weight_file) for node in nodes),
        "described": tuple(replace(d, index=index[n]) for n, d in graph.described.items() if n in index),
    }


def _make_input_node(name: str, spec: TensorSpec) -> Node:
    dims = None if spec.shape is None else tuple(-1 if size is None else size for size in spec.shape)
    params = s.Input(dims=dims, dtype=data_type_of(spec.dtype), layout=spec.layout)
    return Node("Input", name, (), (name,), params)


def _serialize_op(node: Node, index: dict[str, int], weight_file: BinaryIO | None) -> s.Op:
    if node.op not in OP_CODES:
        raise UnsupportedError(f"{node} can't be saved: MNN has no such op")
    table = _build_table(node)
    return s.Op(
        type=OP_CODES[node.op],
        name=node.name,
        inputs=tuple(index[name] for name in node.inputs),
        outputs=tuple(index[name] for name in node.outputs),
        params_type=params_code(node.op, node.params),
        params=table if weight_file is None else externalize_table(table, weight_file),
        layout=node.layout,
    )


def _build_table(node: Node) -> Any:
    fields = {"value"} if isinstance(node.params, s.Blob) else set(vars(node.params) if node.params else ())
    if unknown := sorted(node.weights.keys() - fields):
        raise UnsupportedError(
            f"{node} can't be saved: its attributes have no field for the weights {unknown}"
        )
    table = inline_weights(node.params, node.weights)
    if isinstance(table, s.Blob) and node.weights["value"].encoding == "float16":
        assert table.float32s is not None
        with np.errstate(over="ignore"):
            halves = table.float32s.astype("<f2")
        if np.array_equal(halves, table.float32s, equal_nan=True):  # otherwise the values were replaced
            return replace(table, dtype=s.DataType.HALF, float32s=None, uint8s=halves.view(np.uint8))
    return table
