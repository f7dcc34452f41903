"""What reports say about a node."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.runtime.extensions import get_attributes
from mnnjax.runtime.workbench.formats import join_values, number

_FAMILIES = {  # the first match gives an op its color
    "layout": "ConvertTensor|Int8ToFloat|FloatToInt8|[qQ]uantize(Linear)?$",
    "product": "Conv|Deconv|MatMul|InnerProduct|LSTM|RNN|Attention",
    "window": "Pool|Interp|Resize|Reduction|ArgM|Sample",
    "normalization": "Norm|Scale|Softmax|LRN",
    "elementwise": "Binary|Unary|Eltwise|Re[Ll][Uu]|Sigmoid|TanH|ELU|Selu|Select|Cast",
}
_STORAGE_FIELDS = {"packed", "external", "info"}


@lru_cache(1024)
def get_family(op_type: str) -> str:
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, op_type)), "movement")


def format_type(node: Node) -> str:
    """The op's type, with the operation where one type stands for many."""
    params = node.params
    variant = params.type if isinstance(params, s.Extra | s.Plugin) else getattr(params, "operation", None)
    return f"{node.op} {variant}" if variant else node.op


def get_identity_cells(node: Node) -> dict[str, Any]:
    """The cells that every table of ops has."""
    return {"index": node.index, "op": node.name, "type": format_type(node)}


def format_attributes(node: Node) -> dict[str, str]:
    """The attributes that differ from their defaults, as text."""
    if isinstance(node.params, s.Extra | s.Plugin):
        return {key: _format_value(value) for key, value in get_attributes(node).items()}
    if node.has(Trait.CONSTANT) and node.weights["value"].size <= 8:
        return {"value": _format_value(node.weights["value"].load().ravel().tolist())}
    return {} if node.params is None or node.has(Trait.CONSTANT) else _flatten_table(node.params)


def _flatten_table(table: s.Table) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in table.changed().items():
        if key not in _STORAGE_FIELDS and key != "operation":
            found |= _flatten_table(value) if isinstance(value, s.Table) else {key: _format_value(value)}
    return found


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.size} values"
    if isinstance(value, tuple | list):
        return f"[{join_values([_format_value(item) for item in value], 8)}]"
    if isinstance(value, s.Table):
        return type(value).__name__
    return number(value) if isinstance(value, float) else str(value)


def list_computed_tensors(graph: Graph) -> list[str]:
    """The results of the ops that the outputs depend on, inner constants aside."""
    results = ((node, name) for node in graph.pruned().nodes for name in node.outputs)
    return [name for node, name in results if not node.has(Trait.CONSTANT) or name in graph.outputs]
