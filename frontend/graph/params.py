"""A graph's trainable weights, as a dict of dicts under the file's op names."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mnnjax.frontend.errors import InputError, check_name
from mnnjax.frontend.format.compression import copy_encoding
from mnnjax.frontend.graph import Graph, Node, Weight, format_tensor_type
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.schema.op_types import Trait

Params = Mapping[str, Mapping[str, Any]]


class ParameterIndex:
    """The trainable weights by op name: floats that are used in float arithmetic and determine no shape."""

    def __init__(self, graph: Graph, runnable: Graph) -> None:
        unchanged = {(node.op, weight) for node in runnable.all_nodes() for weight in node.weights.values()}
        self.nodes: dict[str, Node] = {}
        keys: set[str] = set()
        self.weights: dict[str, dict[str, Weight]] = {}
        subgraphs = {f"{name}/": subgraph for name, subgraph in graph.subgraphs.items()}
        for prefix, subgraph in ({"": graph} | subgraphs).items():
            for node in _find_trainable_nodes(subgraph):
                floats = {name: weight for name, weight in node.weights.items() if weight.dtype.kind == "f"}
                if weights := {name: w for name, w in floats.items() if (node.op, w) in unchanged}:
                    key = claim_name(prefix + node.name, keys)
                    self.nodes[key], self.weights[key] = node, weights

    def match_params(self, params: Params) -> Iterator[tuple[Weight, Any]]:
        """Validate `params`, and yield each array with the weight that it replaces."""
        if not isinstance(params, Mapping):
            raise InputError(f"expected params as a dict of dicts, got a {type(params).__name__}")
        for key, arrays in params.items():
            check_name(key, self.weights, "the model has no params under")
            weights = self.weights[key]
            if not isinstance(arrays, Mapping) or arrays.keys() - weights.keys():
                raise InputError(f"params[{key!r}] must be a dict with keys among {list(weights)}")
            for field, array in arrays.items():
                if np.shape(array) != weights[field].shape:
                    expected = format_tensor_type(weights[field].shape, np.float32)
                    raise InputError(
                        f"expected params[{key!r}][{field!r}] to be {expected}, "
                        f"got the shape {list(np.shape(array))}"
                    )
                yield weights[field], array


def with_weights(graph: Graph, new: Mapping[Weight, Weight], keep_encoding: bool = False) -> Graph:
    """Return the graph with each weight in `new` replaced."""

    def update_node(node: Node) -> Node:
        if not any(weight in new for weight in node.weights.values()):
            return node
        result = replace(node, weights={key: new.get(weight, weight) for key, weight in node.weights.items()})
        return copy_encoding(result, node) if keep_encoding else result

    return graph.map_nodes(update_node)


def with_params(graph: Graph, index: ParameterIndex, params: Params, keep_encoding: bool) -> Graph:
    """Unchanged weights keep their encoding. With `keep_encoding`, changed weights do too."""
    copies = ((weight, np.array(array, np.float32)) for weight, array in index.match_params(params))
    changed = {w: Weight.of(a) for w, a in copies if not np.array_equal(a, w.load(), equal_nan=True)}
    return with_weights(graph, changed, keep_encoding)


def _find_trainable_nodes(graph: Graph) -> Iterator[Node]:
    settings = _find_setting_tensors(graph)
    for node in graph.nodes:
        if node.has(Trait.CONSTANT):
            value = node.weights["value"]
            # Scalars are epsilons and exponents, and infinities are masks.
            is_weight = node.op == "TrainableParam" or (value.size > 1 and np.isfinite(value.load()).all())
            if is_weight and settings.isdisjoint(node.outputs):
                yield node
        elif not _computes_in_integers(node):
            yield node


def _computes_in_integers(node: Node) -> bool:
    packed = getattr(node.params, "packed", None)
    return "Int8" in node.op or "Quantized" in node.op or bool(packed and packed.has_scale_int)


def _find_setting_tensors(graph: Graph) -> set[str]:
    """Return the tensors that ops take sizes, axes or thresholds from, and the constants behind them."""
    varying = graph.find_dependents(graph.inputs, ignored=Trait.SHAPE)
    settings: set[str] = set()
    for node in reversed(graph.nodes):
        if node.has(Trait.SHAPE):
            continue
        if node.has(Trait.NO_DATA) or not settings.isdisjoint(node.outputs):
            settings.update(name for name in node.inputs if name not in varying)
        elif not node.has(Trait.ALL_DATA):
            settings.update(name for name in node.inputs[1:] if name not in varying)
    return settings
