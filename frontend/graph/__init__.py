"""The typed graph: immutable nodes that name their tensors."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mnnjax.frontend.schema import Layout, PackedWeights, TensorDescribe
from mnnjax.frontend.schema.op_types import OP_TYPES, OpType, Trait

_UNKNOWN_OP_TYPE = OpType()


def format_tensor_type(shape: Iterable[Any] | None, dtype: Any) -> str:
    """Return a tensor's type as messages show it: `f32[1,3,?,?]`."""
    dtype = np.dtype(dtype)
    dims = "..." if shape is None else ",".join("?" if size is None else str(size) for size in shape)
    return f"{dtype.kind}{dtype.itemsize * 8}[{dims}]"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's logical shape (None for a dynamic dimension), dtype and MNN layout."""

    shape: tuple[Any, ...] | None
    dtype: np.dtype
    layout: Layout

    def __repr__(self) -> str:
        return f"{format_tensor_type(self.shape, self.dtype)} {self.layout}"


@dataclass(frozen=True, eq=False)
class Weight:
    """A lazy array. `load()` decodes or computes it on each call, so the graph holds no decoded copy."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray] = field(repr=False)
    encoding: str = "float32"

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        return Weight(array.shape, array.dtype, lambda: array, array.dtype.name)

    @property
    def packed(self) -> PackedWeights | None:
        """The compressed form that `load` decodes, if any."""
        return getattr(self.load, "packed", None)

    @property
    def stored_bytes(self) -> int:
        """The bytes that it takes in a file."""
        if self.packed:
            return sum(value.nbytes for value in vars(self.packed).values() if isinstance(value, np.ndarray))
        return self.size * (2 if self.encoding.endswith("float16") else self.dtype.itemsize)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    """One op. Arrays that MNN keeps in the parameter table are in `weights`, in their usual shapes."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: Any = None
    weights: Mapping[str, Weight] = field(default_factory=dict)
    layout: Layout = Layout.NCHW  # MNN's `defaultDimentionFormat`
    index: int | None = None  # position in the file

    @property
    def op_type(self) -> OpType:
        return OP_TYPES.get(self.op, _UNKNOWN_OP_TYPE)

    def has(self, traits: Trait) -> bool:
        """Return whether the node's op type has any of `traits`."""
        return bool(self.op_type.traits.value & traits.value)

    def rename_tensors(self, names: Mapping[str, str]) -> Node:
        """Return the node with each input and output that is a key of `names` renamed."""
        inputs, outputs = (tuple(names.get(name, name) for name in x) for x in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" + ("" if self.index is None else f" (node {self.index})")


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. Every tensor has one producer: a node, or an entry in `inputs`."""

    inputs: Mapping[str, TensorSpec]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    subgraphs: Mapping[str, Graph] = field(default_factory=dict)  # all on the top graph, however nested
    described: Mapping[str, TensorDescribe] = field(default_factory=dict)  # quantization, static shapes
    static: bool = False  # saved with fixed shapes and its ops already lowered
    metadata: Mapping[str, str] = field(default_factory=dict)

    def tensors(self) -> list[str]:
        """Return the names of the inputs and of the nodes' outputs, in execution order."""
        return [*self.inputs, *(name for node in self.nodes for name in node.outputs)]

    def all_nodes(self) -> list[Node]:
        """Return this graph's nodes and its subgraphs'."""
        return [node for graph in (self, *self.subgraphs.values()) for node in graph.nodes]

    def find_producers(self) -> dict[str, Node]:
        """Return the node that produces each tensor, by the tensor's name."""
        return {name: node for node in self.nodes for name in node.outputs}

    def count_uses(self) -> Counter[str]:
        """Return how often each tensor is read. A graph output counts as a read."""
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])

    def find_dependents(self, tensors: Iterable[str], ignored: Trait | None = None) -> set[str]:
        """Return `tensors` and all that are computed from them, except by ops with an `ignored` trait."""
        dependents = set(tensors)
        for node in self.nodes:
            if not dependents.isdisjoint(node.inputs) and not (ignored and node.has(ignored)):
                dependents.update(node.outputs)
        return dependents

    def map_nodes(self, function: Callable[[Node], Node | None]) -> Graph:
        """Return the graph with `function` applied to each node, also in subgraphs. None drops a node."""
        subgraphs = {name: subgraph.map_nodes(function) for name, subgraph in self.subgraphs.items()}
        return replace(self, nodes=tuple(filter(None, map(function, self.nodes))), subgraphs=subgraphs)

    def pruned(self, outputs: Iterable[str] | None = None) -> Graph:
        """Return the graph of the nodes that `outputs`, by default its own, depend on."""
        outputs = self.outputs if outputs is None else tuple(outputs)
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)), outputs=outputs)


@dataclass(frozen=True)
class ShapeInferenceResult:
    """Tensor types, constants and FLOPs for one set of input shapes. It omits data-dependent tensors."""

    specs: Mapping[str, TensorSpec] = field(default_factory=dict)
    values: Mapping[str, Weight] = field(default_factory=dict)  # tensors known at compile time
    flops: Mapping[Node, int] = field(default_factory=dict)

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of tensor `name`, or () if it is unknown."""
        return (self.specs[name].shape or ()) if name in self.specs else ()
