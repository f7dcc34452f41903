"""Turns the bytes of a `.mnn` file into a `Graph`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import Error, FormatError, UnsupportedError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.frontend.format.external import ExternalFiles
from mnnjax.frontend.format.in_place import remove_in_place_updates
from mnnjax.frontend.format.legacy_ops import check_op_version
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.format.weights import extract_weights
from mnnjax.frontend.graph import Graph, Node, TensorSpec, Weight
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.frontend.graph.naming import TensorNamer
from mnnjax.frontend.graph.subgraphs import check_nesting
from mnnjax.frontend.io.files import check_is_model, check_is_not_jax_export
from mnnjax.frontend.io.memory import defer_garbage_collection
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.schema.codes import OP_NAMES

_OMITTED = -1  # the index of an optional input that the source model left out
_SMALL_FILE = 4 << 20  # a smaller file may decode to as many weights as one of this size
_UNDECLARED = TensorSpec(None, np.dtype(np.float32), s.Layout.NCHW)


@defer_garbage_collection()
def parse(data: bytes | memoryview, external: ExternalFiles, limits: Limits) -> Graph:
    """Return the graph in `data`. Weights stay views of `data` or of the `external` files."""
    check_is_model(data)
    try:
        net = remove_in_place_updates(read(data, s.Net, limits))
        if not net.ops:
            raise FormatError("the file holds no ops, so it is not an MNN model")
    except FormatError, UnsupportedError:
        check_is_not_jax_export(data)
        raise
    limits.check("ops", len(net.ops) + sum(len(part.ops) for part in net.subgraphs), "the model")
    metadata = _read_metadata(net)
    loader = _Loader(external, limits, zero_is_dynamic="version" not in metadata)
    graph = replace(
        loader.build_graph(net),
        subgraphs={part.name: loader.build_graph(part) for part in net.subgraphs},
        static=net.usage == s.Usage.INFERENCE_STATIC,
        metadata=metadata,
    )
    check_nesting(graph, limits)
    growth = -(-loader.weight_bytes // max(len(data) + external.size, _SMALL_FILE))
    limits.check("weight_growth", growth, f"decoding {loader.weight_bytes:,} bytes of weights")
    return graph


def _read_metadata(net: s.Net) -> dict[str, str]:
    info = net.extra_info or s.ExtraInfo()
    entries = {}
    if info.buffer is not None:
        with suppress(Error):  # until MNN 1.2.5 this slot held GPU programs
            entries = {item.key: item.string for item in read(info.buffer.tobytes(), s.Extra).attributes}
    entries |= {"source": str(net.source), "biz_code": net.biz_code, "version": info.version}
    return {key: value for key, value in entries.items() if value}


@dataclass
class _Loader:
    external: ExternalFiles
    limits: Limits
    zero_is_dynamic: bool  # early converters wrote 0 for a dynamic dimension
    weight_bytes: int = 0

    def build_graph(self, part: s.Net | s.SubGraph) -> Graph:
        names = TensorNamer(part)
        nodes: list[Node] = []
        inputs: dict[str, TensorSpec] = {}
        unreadable: dict[str, Error] = {}  # constants, such as strings, that matter only if they are used
        for op_index, op in enumerate(part.ops):
            reads = _resolve_inputs(op, names, nodes)
            writes = names.write(op_index, op)
            kind = OP_NAMES.get(op.type, f"op type {op.type}")
            node = Node(kind, op.name or "".join(writes[:1]), reads, writes, layout=op.layout, index=op_index)
            try:
                if kind == "Input":
                    inputs |= dict.fromkeys(writes, self._read_input_spec(op.params))
                else:
                    nodes.append(self._attach_weights(node, op))
            except Error as error:
                annotated = type(error)(f"{node}: {error}")
                if kind != "Const" or getattr(op.params, "external", None):
                    raise annotated from None
                unreadable |= dict.fromkeys(writes, annotated)

        consumed = {name for node in nodes for name in node.inputs}
        declared: tuple[str, ...] = ()
        if isinstance(part, s.SubGraph):
            declared, outputs = (tuple(map(names.read, ends or ())) for ends in (part.inputs, part.outputs))
        else:
            tensors = [name for _, name in sorted(names.current.items())]
            if unknown := set(part.output_names).difference(tensors, inputs):
                raise FormatError(f"the file lists outputs that no op produces: {sorted(unknown)}")
            inner = consumed.union(inputs, unreadable)
            outputs = tuple(dict.fromkeys(part.output_names or (n for n in tensors if n not in inner)))
        if used := unreadable.keys() & consumed.union(outputs):
            raise unreadable[min(used)]
        described = {names.current[d.index]: d for d in part.described if d.index in names.current}
        if any(described[name].regions for name in names.unwritten if name in described):
            raise UnsupportedError(
                "the file is a static model in MNN's early form, with regions on the inputs of Raster; "
                "today's MNN can't run it either, so convert it again from its source"
            )
        graph = Graph(
            inputs={name: inputs.get(name, _UNDECLARED) for name in (*declared, *inputs, *names.unwritten)},
            nodes=_sort_topologically(nodes),
            outputs=outputs,
            described=described,
        )
        return graph if isinstance(part, s.SubGraph) else _drop_dead_reads(graph, names.unwritten)

    def _read_input_spec(self, params: s.Table | None) -> TensorSpec:
        if not isinstance(params, s.Input):
            raise FormatError(f"expected an Input table, got {params}")
        dtype = runtime_dtype(params.dtype)
        if params.dims is None:
            return TensorSpec(None, dtype, params.layout)
        shape = tuple(size if size >= self.zero_is_dynamic else None for size in params.dims)
        self.limits.check_tensor(shape, dtype.itemsize, "its shape")
        return TensorSpec(shape, dtype, params.layout)

    def _attach_weights(self, node: Node, op: s.Op) -> Node:
        check_op_version(node.op, op)
        params, weights = extract_weights(
            node.op, op.params, partial(self.external.read_parts, op.external_path)
        )
        for name, weight in weights.items():
            self.limits.check_tensor(weight.shape, weight.dtype.itemsize, f"its {name}")
            self.weight_bytes += weight.size * weight.dtype.itemsize
        return replace(node, params=params, weights=weights)


def _drop_dead_reads(graph: Graph, unwritten: Sequence[str]) -> Graph:
    """Drop the tensors in `unwritten` that no output depends on, and the dead ops that read them."""
    if not unwritten:
        return graph
    dropped = graph.find_dependents(set(unwritten) - graph.pruned().count_uses().keys())
    nodes = (node for node in graph.nodes if dropped.isdisjoint(node.inputs))
    inputs = {name: spec for name, spec in graph.inputs.items() if name not in dropped}
    return replace(graph, inputs=inputs, nodes=tuple(nodes))


def _resolve_inputs(op: s.Op, names: TensorNamer, nodes: list[Node]) -> tuple[str, ...]:
    """Return the op's inputs. One that is omitted before another becomes an empty constant in `nodes`."""
    indexes = list(op.inputs or ())
    while indexes and indexes[-1] == _OMITTED:
        indexes.pop()
    if _OMITTED not in indexes:
        return tuple(map(names.read, indexes))
    empty = names.claim_name("omitted")
    nodes.append(constant_node(empty, Weight.of(np.zeros(0, np.float32))))
    return tuple(empty if index == _OMITTED else names.read(index) for index in indexes)


def _sort_topologically(nodes: Sequence[Node]) -> tuple[Node, ...]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    sources = {i: [producers[n] for n in node.inputs if n in producers] for i, node in enumerate(nodes)}
    if all(source < op_index for op_index, before in sources.items() for source in before):
        return tuple(nodes)
    try:
        return tuple(nodes[op_index] for op_index in TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise FormatError(f"{nodes[error.args[1][0]]} depends on its own output") from None
