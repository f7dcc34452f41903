"""Serves a call from generic programs: its batch, and the ops whose sizes depend on data."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import numpy as np

from mnnjax.frontend.errors import Error, InputError, LimitError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.options import Options
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.batch_independence import analyze_batch
from mnnjax.lowering.generic.partition import can_partition
from mnnjax.lowering.generic.patterns import Pattern, generate_patterns
from mnnjax.lowering.kernels.target import find_host_targets, select_target
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler import isolation
from mnnjax.runtime.compiler.batching import Shapes, find_batch, find_per_row_batch
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.compiler.generic import GenericPrograms, GenericRun, find_generic_obstacle
from mnnjax.runtime.compiler.micro_batching import (
    Arrays,
    BatchPlan,
    choose_row_count,
    count_cores,
    count_weight_bytes,
    run_micro_batches,
    split_batch,
)
from mnnjax.runtime.interface.candidate_shapes import generate_candidate_shapes
from mnnjax.runtime.interface.symbolic_shapes import substitute_symbols
from mnnjax.runtime.source import LazyGraph

if TYPE_CHECKING:
    from mnnjax.runtime.compiler.partitioned import PartitionedGraph
    from mnnjax.runtime.compiler.program import CompiledProgram

type BatchKind = Literal["per row", "separable", "whole", "unknown"]

_EXAMPLE_BATCH_SIZE = 3


class GenericModel:
    """What all generic calls for one choice of a model's outputs share."""

    def __init__(self, graph: LazyGraph, outputs: tuple[str, ...], cache: CompilationCache) -> None:
        self.graph, self.outputs, self._cache, self.options = graph, outputs, cache, cache.options
        self._get_graph = get_graph = functools.cache(functools.partial(graph.extract_subgraph, outputs))
        self._batch_kinds: dict[Pattern, BatchKind] = {}
        self.partitioned: PartitionedGraph | None = None
        has_selection, self.weight_bytes = cache.get(
            ("graph facts", outputs), lambda: (_has_selection(get_graph()), count_weight_bytes(get_graph()))
        )
        if has_selection:
            from mnnjax.runtime.compiler import partitioned

            self.partitioned = partitioned.PartitionedGraph(get_graph(), outputs, cache)
            self.programs = self.partitioned.head
        else:
            self.programs = GenericPrograms(graph.inputs, outputs, get_graph, outputs, cache)

    def get_batch_kind(self, shapes: Shapes) -> BatchKind:
        pattern, _ = next(generate_patterns(self.graph.inputs, shapes))
        if pattern not in self._batch_kinds:
            with isolation.isolate_jax_context():
                self._batch_kinds[pattern] = self._cache.get(
                    ("batch kind", self.outputs, pattern),
                    lambda: _classify_batch(self._get_graph(), pattern, self.options),
                )
        return self._batch_kinds[pattern]

    def create_run(self, shapes: Shapes, thread_count: int) -> GenericRun:
        """Return the run of the graph, or of its head."""
        return GenericRun(self.programs, generate_patterns(self.graph.inputs, shapes), thread_count)


def _has_selection(graph: Graph) -> bool:
    return any(node.has(Trait.DYNAMIC_SIZE) for node in graph.nodes) and can_partition(graph)


def _classify_batch(graph: Graph, pattern: Pattern, options: Options) -> BatchKind:
    """Apply the rules of `batching.py` to example sizes, which depend on the pattern alone."""
    from mnnjax.runtime.compiler.pipeline import memoize_inference

    def create_example(_: int, size: int) -> dict[str, tuple[int, ...]]:
        return substitute_symbols(dict(pattern.shapes), _EXAMPLE_BATCH_SIZE - 1, max(size - 1, 1))

    infer = memoize_inference(graph, options)
    for shapes in generate_candidate_shapes(create_example):
        if batch := find_batch(graph, shapes, (1, None)):
            with suppress(Error):
                row = infer(batch.resize(shapes, 1)).inferred
                # Examples may lack a relation between sizes, so a failure here proves no static batch.
                if options.batch != "rows":
                    infer(shapes)
                try:
                    if find_per_row_batch(graph, shapes, options, infer):
                        return "per row"
                except InputError:
                    break
                analysis = analyze_batch(graph, batch.inputs, infer(shapes).inferred, row)
                return "separable" if analysis.is_separable(graph.outputs) else "whole"
    return "unknown"


class GenericCall:
    """How generic programs serve one set of input shapes. Raises ExactProgramNeeded if they can't."""

    def __init__(self, model: GenericModel, shapes: Shapes, get_exact: Callable[[], CompiledProgram]) -> None:
        """`get_exact` serves a call whose data-dependent sizes turn out not to fit."""
        options, thread_count = model.options, count_cores(model.options)
        if obstacle := find_generic_obstacle(options):
            raise ExactProgramNeeded(obstacle)
        self._get_exact, self._partitioned = get_exact, model.partitioned
        self.plan = BatchPlan(shapes, thread_count)
        batch = find_batch(model.graph, shapes, (1, None))
        kind = model.get_batch_kind(shapes) if batch else "whole"
        if kind == "per row" and (batch := find_batch(model.graph, shapes)) and batch.size:
            flops = model.create_run(batch.resize(shapes, 1), thread_count).first_stage.totals.flops
            self.plan = split_batch(shapes, batch, 1, flops, options, is_per_row=True)
        elif kind in ("per row", "unknown") or (batch and batch.size == 0):
            raise ExactProgramNeeded("the meaning of the first axis depends on the sizes")
        else:
            self.run = model.create_run(shapes, thread_count)
            stage = self.run.first_stage
            if batch and kind == "separable" and stage.schedule.is_last and not model.partitioned:
                row_count = choose_row_count(
                    stage.totals.flops, stage.totals.largest_bytes, model.weight_bytes, batch.size
                )
                if row_count < batch.size:
                    flops = stage.totals.flops * row_count // batch.size
                    self.plan = split_batch(shapes, batch, row_count, flops, options)
        if self.plan.batch:
            self.run = model.create_run(self.plan.shapes, self.plan.threads or thread_count)
        if (
            model.partitioned
            and model.programs.cache.is_exporting
            and select_target(options) in find_host_targets()
        ):
            # Only a run finds the counts that decide the later parts' programs.
            inputs = model.graph.inputs
            with suppress(ExactProgramNeeded, Error):
                self._execute_once(
                    {name: np.ones(x, inputs[name].dtype) for name, x in self.plan.shapes.items()}
                )

    def execute(self, arrays: Arrays) -> Arrays:
        """Run on `arrays` whose names, dtypes and shapes are already validated."""
        try:
            if self.plan.batch:
                return run_micro_batches(self._execute_once, arrays, self.plan)
            return self._execute_once(arrays)
        except ExactProgramNeeded:
            pass
        except MemoryError as error:
            raise LimitError(f"the model ran out of memory: {error}") from error
        return self._get_exact().execute(arrays)

    def _execute_once(self, arrays: Arrays) -> Arrays:
        if self._partitioned:
            return self._partitioned.execute(self.run, arrays)
        return self.run.execute_stages(arrays)[0]
