"""Latency and compile time."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Column, Figure, Table
from mnnjax.runtime.workbench.partial_inference import get_shapes, infer_partially, prepare_feeds
from mnnjax.runtime.workbench.report import Report

_MIN_CALLS = 3
_PERCENTILES = (0, 10, 50, 90, 99, 100)


def time_call(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def measure_latencies(call: Callable[[], Any], seconds: float) -> list[float]:
    """The duration of each call that fits in `seconds`, and of three at least."""
    times: list[float] = []
    end = perf_counter() + seconds
    while len(times) < _MIN_CALLS or perf_counter() < end:
        times.append(time_call(call))
    return times


def bench(model: BaseModel, feeds: Any = None, seconds: float = 1.0) -> Report:
    feeds = prepare_feeds(model, feeds)
    compile_time = time_call(lambda: model.compile(get_shapes(feeds)))
    first = time_call(lambda: model.run(feeds))
    times = measure_latencies(lambda: model.run(feeds), seconds)
    inference, median = infer_partially(model, get_shapes(feeds)), float(np.median(times))
    flops = sum(inference.inferred.flops.values()) * inference.repeats
    rows = [{"percentile": rank, "seconds": float(np.percentile(times, rank))} for rank in _PERCENTILES]
    columns = [Column("percentile", "Percentile"), Column("seconds", "Latency", formats.duration, bar=True)]
    inputs = [{"tensor": name, "shape": list(shape)} for name, shape in get_shapes(feeds).items()]
    return Report(
        "Benchmark",
        [
            Figure("median_seconds", "Median", median, formats.duration),
            Figure("gflops", "GFLOP/s", flops / median / 1e9, formats.number),
            Figure("calls", "Calls", len(times), formats.integer),
            Figure("compile_seconds", "Compile", compile_time, formats.duration),
            Figure("first_call_seconds", "First call", first, formats.duration),
        ],
        [
            Table("latency", "Latency", columns, rows),
            Table("inputs", "Inputs", [Column("tensor", "Tensor"), Column("shape", "Shape")], inputs),
        ],
        inference.notes,
    )
