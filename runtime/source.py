"""The bytes that a model was read from, and its graph, which is parsed only when something needs it."""

import copyreg
import functools
import io
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from cachetools import cached

from mnnjax.frontend.format.external import ExternalFiles
from mnnjax.frontend.format.loading import parse
from mnnjax.frontend.format.saving import needs_weight_file, serialize
from mnnjax.frontend.graph import Graph, TensorSpec, Weight
from mnnjax.frontend.graph.subgraphs import check_nesting
from mnnjax.frontend.graph.validation import validate_graph
from mnnjax.frontend.int8.decomposition import with_explicit_quantization
from mnnjax.frontend.limits import Limits
from mnnjax.runtime.interface.subgraph import extract_subgraph

type Bytes = bytes | memoryview


@dataclass(frozen=True)
class Source:
    """A `.mnn` file and its weight files. The graph's weights are views of these bytes."""

    data: Bytes = field(repr=False)
    external: Mapping[str, Bytes] = field(default_factory=dict, repr=False)  # by the name that ops give
    is_on_disk: bool = False  # read from a regular file, not from memory or a pipe

    @staticmethod
    def from_graph(graph: Graph) -> Source:
        weight_file = io.BytesIO() if needs_weight_file(graph) else None
        data = serialize(graph, weight_file)
        return Source(data, {"": weight_file.getbuffer().toreadonly()} if weight_file else {})

    def __reduce__(self) -> tuple[Any, ...]:
        files = [(names, bytes(data)) for names, data in self.list_weight_files()]
        external = {name: data for names, data in files for name in names}
        return Source, (bytes(self.data), external, self.is_on_disk)

    def parse_graph(self, limits: Limits) -> Graph:
        files = ExternalFiles(None)
        files.contents.update(self.external)
        return parse(self.data, files, limits)

    def list_weight_files(self) -> list[tuple[list[str], Bytes]]:
        """Return each weight file once, with all the names by which ops refer to it."""
        files: dict[int, tuple[list[str], Bytes]] = {}
        for name, data in sorted(self.external.items()):
            files.setdefault(id(data), ([], data))[0].append(name)
        return list(files.values())

    @functools.cached_property
    def digest(self) -> str:
        """A cryptographic hash, so that no crafted file can collide with another in the cache."""
        parts = [([], self.data), *self.list_weight_files()]
        digests = [(names, blake3(part, max_threads=2).digest()) for names, part in parts]
        return blake3(repr(digests).encode()).hexdigest()


class Signature(NamedTuple):
    """A graph's inputs and outputs, which are all that a cached program needs of it."""

    inputs: Mapping[str, TensorSpec]
    outputs: tuple[str, ...]


class ParsedGraph(NamedTuple):
    stored: Graph
    runnable: Graph  # with an explicit node for each int8 rounding

    @property
    def is_rewritable(self) -> bool:
        """False if a rewrite would lose a static model's regions, or move where int8 values are rounded."""
        return not self.stored.static and self.runnable is self.stored


class LazyGraph:
    """A signature, and a graph that `load` parses once, at its first call."""

    def __init__(self, signature: Signature, parse_graph: Callable[[], Graph]) -> None:
        @cached({}, condition=threading.Condition())
        def load() -> ParsedGraph:
            graph = validate_graph(parse_graph())
            return ParsedGraph(graph, with_explicit_quantization(graph))

        @functools.lru_cache
        def find_used_inputs(outputs: tuple[str, ...]) -> Collection[str]:
            use_counts = extract_subgraph(load().runnable, outputs).count_uses()
            return [name for name in signature.inputs if name in use_counts]

        self.signature, self.load, self._find_used_inputs = signature, load, find_used_inputs
        self.inputs, self.outputs = signature

    @staticmethod
    def from_graph(graph: Graph, limits: Limits) -> LazyGraph:
        lazy_graph = LazyGraph(Signature(graph.inputs, graph.outputs), lambda: graph)
        lazy_graph.load()  # raises now for an invalid graph
        check_nesting(graph, limits)
        return lazy_graph

    @staticmethod
    def from_source(source: Source, limits: Limits, signature: Signature | None) -> LazyGraph:
        """Parse `source` now, unless a cached `signature` shows that it has parsed before."""
        parse_graph = functools.partial(source.parse_graph, limits)
        return LazyGraph(signature, parse_graph) if signature else LazyGraph.from_graph(parse_graph(), limits)

    def find_required_inputs(self, outputs: tuple[str, ...]) -> Collection[str]:
        """Return the inputs that `outputs` depend on. The graph's own outputs require every input."""
        return self.inputs if outputs == self.outputs else self._find_used_inputs(outputs)

    def extract_subgraph(self, outputs: tuple[str, ...]) -> Graph:
        """Return the part of the runnable graph that computes `outputs`."""
        inputs = {name: self.inputs[name] for name in self.find_required_inputs(outputs)}
        return replace(extract_subgraph(self.load().runnable, outputs), inputs=inputs)


def _restore_weight(array: np.ndarray, encoding: str) -> Weight:
    return replace(Weight.of(array), encoding=encoding)


# A graph without a source pickles with its weights decoded.
copyreg.pickle(Weight, lambda weight: (_restore_weight, (weight.load(), weight.encoding)))
