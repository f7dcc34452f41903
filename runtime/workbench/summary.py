"""What is in a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mnnjax.frontend import schema
from mnnjax.frontend.graph import Graph, Node, TensorSpec
from mnnjax.frontend.graph.sources import NODE_SOURCE_PREFIX
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.workbench import Shapes, formats, nodes
from mnnjax.runtime.workbench.columns import COUNT, FLOPS, INDEX, OP, TENSOR, TYPE, sum_by_group
from mnnjax.runtime.workbench.content import Chart, Column, Figure, Table
from mnnjax.runtime.workbench.partial_inference import infer_partially, sum_flops_by_name
from mnnjax.runtime.workbench.report import Report

_END_COLUMNS = [TENSOR, Column("spec", "Shape and layout")]
_PARAMETERS = Column("parameters", "Parameters", lambda count: formats.count(count) if count else "")
_OP_COLUMNS = [
    INDEX,
    OP,
    TYPE,
    Column("subgraph", "Subgraph"),
    Column("results", "Result", lambda specs: formats.join_values(specs, 1)),
    _PARAMETERS,
    FLOPS,
    Column("encoding", "Encoding", detail=True),
    Column("attributes", "Attributes", lambda found: "  ".join(map("=".join, found.items())), detail=True),
]


def summary(model: BaseModel, shapes: Shapes | None = None) -> Report:
    graph, found = model.graph, infer_partially(model, shapes)
    specs = found.inferred.specs
    flops = sum_flops_by_name(found.inferred)

    def row(node: Node, subgraph: str | None) -> dict[str, Any]:
        weights = sum_by_group(list(_list_weights(node)), "encoding", "parameters")
        return nodes.get_identity_cells(node) | {
            "subgraph": subgraph,
            "inputs": node.inputs,
            "outputs": node.outputs,
            "results": [specs[name] for name in node.outputs if name in specs and subgraph is None],
            "parameters": sum(each["parameters"] for each in weights),
            "encoding": weights[0]["encoding"] if weights else None,
            "flops": flops.get(node.name) if subgraph is None else None,
            "attributes": nodes.format_attributes(node),
            "alert": node.name in found.faulty,
        }

    parts = [(None, graph), *graph.subgraphs.items()]
    ops = [row(node, name) for name, part in parts for node in part.nodes]
    encodings = sum_by_group(
        [row for node in graph.all_nodes() for row in _list_weights(node)], "encoding", "parameters", "bytes"
    )
    weightless = any(_lacks_weights(node) for node in graph.nodes)
    figures = [
        Figure("op_count", "Ops", len(ops), formats.integer),
        Figure("parameters", "Parameters", sum(row["parameters"] for row in encodings), formats.count),
        Figure("weight_bytes", "Stored weights", sum(row["bytes"] for row in encodings), formats.size),
        Figure("flops", "FLOPs", sum(found.inferred.flops.values()), formats.count),
        Figure("peak_memory_bytes", "Peak memory", _estimate_peak_memory(graph, specs), formats.size),
    ]
    if quantized := sum(1 for described in graph.described.values() if described.quant):
        figures.append(Figure("quantised_tensors", "Quantized tensors", quantized, formats.integer))
    outputs = dict(specs)
    if found.guessed and not found.faulty:  # show which sizes are dynamic
        typed = model.outputs.items()
        outputs |= {name: TensorSpec(x.shape, x.dtype, x.layout) for name, x in typed if x.dtype and x.layout}
    weight_columns = [Column("encoding", "Encoding"), _PARAMETERS, Column("bytes", "Stored", formats.size)]
    keys = (key for key in graph.metadata if not key.startswith(NODE_SOURCE_PREFIX))
    metadata = [{"key": key, "value": graph.metadata[key]} for key in keys]
    output_rows = [{"tensor": name, "spec": outputs.get(name)} for name in graph.outputs]
    type_rows = sum_by_group(ops, "type", "flops", "parameters")
    tables = [
        Table("inputs", "Inputs", _END_COLUMNS, [{"tensor": n, "spec": s} for n, s in graph.inputs.items()]),
        Table("outputs", "Outputs", _END_COLUMNS, output_rows),
        Table("encodings", "Weights", weight_columns, encodings),
        Table("metadata", "Metadata", [Column("key", "Key"), Column("value", "Value")], metadata),
        Table("types", "Op types", [TYPE, COUNT, _PARAMETERS, replace(FLOPS, bar=True)], type_rows),
        Table("ops", "Ops", _OP_COLUMNS, ops),
    ]
    notes = found.notes + ["The file holds no weights: it can be inspected, but not run."] * weightless
    largest = max(flops.values(), default=0)
    costly = [row for row in ops if (row["flops"] or 0) > largest / 1000]
    return Report("MNN model", figures, tables, notes, Chart(FLOPS, costly))


def _estimate_peak_memory(graph: Graph, specs: Mapping[str, TensorSpec]) -> int | None:
    """Return the bytes of the decoded weights plus the most that is live when ops run in the file's order."""
    steps = [node for node in graph.pruned().nodes if not node.has(Trait.CONSTANT)]
    first_use = dict.fromkeys(graph.inputs, 0) | {n: i for i, node in enumerate(steps) for n in node.outputs}
    last_use = {name: index for index, node in enumerate(steps) for name in node.inputs}
    last_use |= dict.fromkeys(graph.outputs, len(steps))
    changes = np.zeros(len(steps) + 2, object)
    for name, start in first_use.items():
        if name not in specs or (shape := specs[name].shape) is None or None in shape:
            return None
        size = math.prod(shape) * specs[name].dtype.itemsize
        changes[start] += size
        changes[last_use.get(name, start) + 1] -= size
    weights = (weight for node in graph.all_nodes() for weight in node.weights.values())
    return sum(weight.size * weight.dtype.itemsize for weight in weights) + changes.cumsum().max()


def _list_weights(node: Node) -> Iterator[dict[str, Any]]:
    """The node's weights as the file stores them, with the integer ones that stay in its table."""
    for weight in node.weights.values():
        yield {"encoding": weight.encoding, "parameters": weight.size, "bytes": weight.stored_bytes}
    for array in _list_table_arrays(node.params):
        yield {"encoding": array.dtype.name, "parameters": array.size, "bytes": array.nbytes}


def _list_table_arrays(table: Any) -> Iterator[np.ndarray]:
    for name, value in table.changed().items() if isinstance(table, schema.Table) else ():
        if isinstance(value, np.ndarray) and value.size:
            yield value
        elif name != "packed":
            yield from _list_table_arrays(value)


def _lacks_weights(node: Node) -> bool:
    return node.has(Trait.CONVOLUTION) and len(node.inputs) == 1 and "weight" not in node.weights
