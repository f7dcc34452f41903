"""Chooses thread counts, and splits a batch of provably independent rows into cache-sized micro-batches."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.io.background import submit_task
from mnnjax.frontend.options import Options
from mnnjax.runtime.compiler.batching import (
    Batch,
    Infer,
    Shapes,
    check_row_output,
    find_batch,
    find_per_row_batch,
)
from mnnjax.runtime.cores import get_core_count

type Arrays = dict[str, np.ndarray]

_MICRO_BATCH_BYTES = 8 << 20  # the largest tensor of a micro-batch should stay in the CPU's cache
_WORKER_FLOPS = 20_000_000  # the least work that repays handing it to another thread
_SHARED_CALL_FLOPS = 3_000_000  # a smaller call would lose more by moving its data between cores
_CACHED_WEIGHT_BYTES = 16 << 20
_FLOPS_PER_WEIGHT_BYTE = 32  # with fewer, a run waits for weights that are not cached
_BYTE_FLOPS = 4  # the cost of a byte that is only copied


@dataclass(frozen=True)
class BatchPlan:
    """How one call is divided into runs of one executable."""

    shapes: Shapes  # of the inputs of one run
    threads: int | None  # within one run; None means one per core
    batch: Batch | None = None  # None if the call is a single run
    row_count: int = 1  # in one run
    worker_count: int = 1  # concurrent runs
    is_per_row: bool = False  # the graph has a static batch size of 1
    max_worker_count: int = 1  # given enough cores

    def fit_cores(self, core_count: int) -> BatchPlan:
        """Return the plan for `core_count` cores, with the same executable. An export's had other cores."""
        worker_count = min(core_count // (self.threads or core_count), self.max_worker_count)
        return replace(self, worker_count=max(worker_count, 1))


def plan_batch(graph: Graph, shapes: Shapes, options: Options, infer: Infer) -> BatchPlan:
    """Return the plan for a call with these input `shapes`."""
    from mnnjax.lowering.batch_independence import analyze_batch

    def count_flops(shapes: Shapes) -> int:
        return sum(infer(shapes).inferred.flops.values())

    if batch := find_per_row_batch(graph, shapes, options, infer):
        return split_batch(shapes, batch, 1, count_flops(batch.resize(shapes, 1)), options, is_per_row=True)
    whole, batch = infer(shapes).inferred, find_batch(graph, shapes, (1, None))
    computed = (name for node in whole.flops if node.inputs for name in node.outputs)
    specs = (whole.specs[name] for name in computed if name in whole.specs)
    sizes = (math.prod(size or 1 for size in spec.shape or ()) * spec.dtype.itemsize for spec in specs)
    largest_bytes = max(sizes, default=1)
    if batch and batch.size > 1:
        row_count = choose_row_count(
            count_flops(shapes), largest_bytes, count_weight_bytes(graph), batch.size
        )
        if row_count < batch.size:
            with suppress(GraphError):
                micro = infer(micro_shapes := batch.resize(shapes, row_count)).inferred
                if analyze_batch(graph, batch.inputs, whole, micro).is_separable(graph.outputs):
                    return split_batch(shapes, batch, row_count, count_flops(micro_shapes), options)
    is_small = count_flops(shapes) + largest_bytes * _BYTE_FLOPS < _SHARED_CALL_FLOPS
    return BatchPlan(shapes, 1 if is_small else options.threads)


def count_cores(options: Options) -> int:
    """Return the number of cores that one call may use. An export may be for more than this machine has."""
    if options.cpu and options.threads:
        return options.threads
    return min(options.threads or get_core_count(), get_core_count())


def split_batch(
    shapes: Shapes, batch: Batch, row_count: int, run_flops: int, options: Options, is_per_row: bool = False
) -> BatchPlan:
    """Concurrent runs need no synchronization, so they get the cores first."""
    core_count, run_count = count_cores(options), -(-batch.size // row_count)
    max_worker_count = max(min(run_count, run_flops * run_count // _WORKER_FLOPS), 1)
    worker_count = min(core_count, max_worker_count)
    micro_shapes, threads = batch.resize(shapes, row_count), core_count // worker_count
    return BatchPlan(micro_shapes, threads, batch, row_count, worker_count, is_per_row, max_worker_count)


def count_weight_bytes(graph: Graph) -> int:
    """Return the size in float32 of the layers' weights, all of which each run reads."""
    return 4 * sum(weight.size for node in graph.nodes if node.inputs for weight in node.weights.values())


def choose_row_count(flops: int, largest_bytes: int, weight_bytes: int, batch_size: int) -> int:
    """Return the rows of one run, preferably a power of two, so that batch sizes share an executable.

    It doesn't depend on the number of threads, because it can change the rounding of a result.
    """
    if flops < 2 * _WORKER_FLOPS:
        return batch_size
    cached_row_count = max(_MICRO_BATCH_BYTES * batch_size // largest_bytes, 1)
    row_count = 1 << max(min(cached_row_count, batch_size // 2), 1).bit_length() - 1
    # An uneven last round leaves cores idle.
    while row_count > 1 and -batch_size % (2 * row_count) > batch_size // 8:
        row_count //= 2
    run_flops = flops * row_count // batch_size
    if weight_bytes <= _CACHED_WEIGHT_BYTES or run_flops >= _FLOPS_PER_WEIGHT_BYTE * weight_bytes:
        return row_count
    run_count = 1 if cached_row_count >= batch_size else 2 * math.ceil(batch_size / (2 * cached_row_count))
    return math.ceil(batch_size / run_count)


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_core_count(), "mnnjax")


def run_micro_batches(run: Callable[[Arrays], Arrays], arrays: Arrays, plan: BatchPlan) -> Arrays:
    """Call `run` on each micro-batch. The last one overlaps its predecessor, so that all have one shape."""
    assert plan.batch is not None
    (batch_size, batched_inputs), row_count = plan.batch, plan.row_count
    starts = [min(start, batch_size - row_count) for start in range(0, batch_size, row_count)]
    pending, results = starts[::-1], {}

    def run_pending() -> None:
        while True:
            try:
                start = pending.pop()
            except IndexError:
                return
            results[start] = run(
                arrays | {name: arrays[name][start : start + row_count] for name in batched_inputs}
            )

    def concatenate_output(name: str) -> np.ndarray:
        parts = [results[start][name] for start in starts]
        if plan.is_per_row:
            check_row_output(name, [part.shape for part in parts])
        overlap = -batch_size % row_count * len(parts[0]) // row_count
        return np.concatenate([*parts[:-1], parts[-1][overlap:]])

    workers = [submit_task(_get_thread_pool(), run_pending) for _ in range(plan.worker_count - 1)]
    try:
        run_pending()
    finally:
        pending.clear()
    for wait_for_worker in workers:
        wait_for_worker()
    return {name: concatenate_output(name) for name in results[0]}
