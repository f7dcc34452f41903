"""Runs a graph whose sizes depend on data: selections in NumPy, and generic programs between them.

Each tensor carries its shape in terms of symbols, and each count that a selection finds is one more symbol.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.graph import Graph, TensorSpec
from mnnjax.frontend.options import Options
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.generic.partition import can_partition, partition_graph
from mnnjax.lowering.generic.patterns import SymbolicShape, Symbols, renumber_symbols
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.compiler.fallback import FallbackSubgraph
from mnnjax.runtime.compiler.generic import GenericPrograms, GenericRun, find_generic_obstacle
from mnnjax.runtime.compiler.micro_batching import Arrays, count_cores

type Types = tuple[tuple[np.dtype, Layout], ...]  # of a part's inputs

_MIN_COMPILED_NODES = 16  # fewer take about a millisecond in NumPy, which does not repay a compile


class _Value(NamedTuple):
    array: np.ndarray
    layout: Layout
    shape: SymbolicShape


class PartitionedGraph:
    def __init__(self, graph: Graph, key: Hashable, cache: CompilationCache) -> None:
        """`key` tells `graph` from all others in `cache`."""
        parts = partition_graph(graph)
        self._graph, self._parts = graph, parts

        def extract_part(index: int, types: Types) -> Graph:
            specs = (TensorSpec(None, *pair) for pair in types)
            return parts[index].to_graph(graph, dict(zip(parts[index].inputs, specs, strict=True)))

        def create_programs(part: Graph, part_key: Hashable) -> GenericPrograms:
            return GenericPrograms(part.inputs, part.outputs, lambda: part, part_key, cache, is_part=True)

        self._get_programs = functools.cache(lambda *part: create_programs(extract_part(*part), (key, *part)))
        self._get_interpreter = functools.cache(
            lambda *part: FallbackSubgraph(extract_part(*part), cache.options)
        )
        self.head = create_programs(self._parts[0].to_graph(graph, graph.inputs), (key, "head"))

    def execute(self, head: GenericRun, arrays: Arrays) -> Arrays:
        """`head` is the run of the first part, whose pattern names the sizes of `arrays`."""
        pattern = head.program.pattern
        symbols = Symbols(head.sizes, pattern.divisors)
        values = {
            name: _Value(arrays[name], self._graph.inputs[name].layout, shape)
            for name, shape in pattern.shapes
        }
        values |= _run_program(head, arrays, symbols, [*range(len(head.sizes))])
        return self._run_parts(1, values, symbols, head.thread_count)

    def execute_with_counts(self, arrays: Arrays, counted_axes: dict[str, int], thread_count: int) -> Arrays:
        """Run on `arrays` whose sizes are fixed, except for the `counted_axes`."""
        symbols, values = Symbols(), {}
        for name, array in arrays.items():
            axis = counted_axes.get(name)
            shape = tuple(
                symbols.name_size(size) if index == axis else size for index, size in enumerate(array.shape)
            )
            values[name] = _Value(array, self._graph.inputs[name].layout, shape)
        return self._run_parts(0, values, symbols, thread_count)

    def _run_parts(
        self, start: int, values: dict[str, _Value], symbols: Symbols, thread_count: int
    ) -> Arrays:
        for index, part in enumerate(self._parts[start:], start):
            if part.outputs:
                values |= self._run_part(
                    index, {name: values[name] for name in part.inputs}, symbols, thread_count
                )
        return {name: np.array(values[name].array, order="C") for name in self._graph.outputs}

    def _run_part(
        self, index: int, inputs: Mapping[str, _Value], symbols: Symbols, thread_count: int
    ) -> dict[str, _Value]:
        types = tuple((value.array.dtype, value.layout) for value in inputs.values())
        arrays, is_selection = {name: x.array for name, x in inputs.items()}, self._parts[index].is_selection
        if not is_selection:
            with suppress(ExactProgramNeeded, UnsupportedError):  # the latter if compiling is not allowed
                pattern, sizes, indices = symbols.create_pattern(
                    {name: x.shape for name, x in inputs.items()}
                )
                run = GenericRun(self._get_programs(index, types), [(pattern, sizes)], thread_count)
                return _run_program(run, arrays, symbols, indices)
        known_sizes = {
            size: name
            for value in (() if is_selection else inputs.values())
            for size, name in zip(value.array.shape, value.shape, strict=True)
        }
        results = {}
        for name, tensor in self._get_interpreter(index, types).evaluate(arrays).items():
            has_fixed_rows = is_selection and tensor.ndim > 1
            sizes = tensor.shape[: tensor.ndim - has_fixed_rows]
            shape = (
                *(known_sizes.get(x) or symbols.name_size(x) for x in sizes),
                *tensor.shape[len(sizes) :],
            )
            results[name] = _Value(tensor.dense, tensor.layout, shape)
        return results


def create_fallback(
    graph: Graph, counted_axes: dict[str, int], key: Hashable, cache: CompilationCache, options: Options
) -> Callable[[Arrays], Arrays]:
    """Return the function that runs `graph` on the results of an exact program's executable."""
    is_large = sum(bool(node.inputs) for node in graph.nodes) >= _MIN_COMPILED_NODES
    if not is_large or graph.static or not can_partition(graph) or find_generic_obstacle(options):
        return FallbackSubgraph(graph, options).run
    execute = PartitionedGraph(graph, key, cache).execute_with_counts
    return functools.partial(execute, counted_axes=counted_axes, thread_count=count_cores(options))


def _run_program(
    run: GenericRun, arrays: Arrays, symbols: Symbols, indices: Sequence[int]
) -> dict[str, _Value]:
    """`indices` holds the index in `symbols` of each symbol of the pattern of `run`."""
    results, schedule, sizes = run.execute_stages(arrays)
    indices = [*indices, *map(symbols.add, sizes[len(indices) :])]
    return {
        name: _Value(array, layout, renumber_symbols(shape, indices))
        for (name, array), (layout, shape) in zip(results.items(), schedule.result_types, strict=True)
    }
