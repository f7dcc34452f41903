"""Time per op in the compiled program, with a custom call for each kernel call."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

from mnnjax.frontend.graph import Node
from mnnjax.lowering.inference import infer
from mnnjax.lowering.interpreter.core import scope_name
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.compiler.pipeline import merge_graph
from mnnjax.runtime.workbench import formats, hlo, nodes, timeline
from mnnjax.runtime.workbench.bench import measure_latencies
from mnnjax.runtime.workbench.columns import COUNT, FLOPS, INDEX, OP, TYPE, sum_by_group
from mnnjax.runtime.workbench.content import Chart, Column, Figure, Table
from mnnjax.runtime.workbench.partial_inference import (
    get_shapes,
    infer_partially,
    prepare_feeds,
    sum_flops_by_name,
)
from mnnjax.runtime.workbench.report import Report

_MAX_TRACED_CALLS = 30
_TIME = Column("seconds", "Time", formats.duration)
_COSTS = [
    _TIME,
    Column("share", "Share", formats.percent, bar=True),
    FLOPS,
    Column("gflops", "GFLOP/s", formats.number),
]
_KERNELS = Column("kernels", "Kernels", lambda names: str(len(names)), detail=True)
_FUSED = Column("fused", "Also works for", formats.join_values, detail=True)
_OP_COLUMNS = [INDEX, OP, TYPE, *_COSTS, _KERNELS, _FUSED]
_UNNAMED = {"index": None, "op": "(no op)", "type": "XLA's own"}


def profile(model: BaseModel, feeds: Any = None, seconds: float = 1.0) -> Report:
    feeds = prepare_feeds(model, feeds)
    call = partial(model.run, feeds)
    call()
    inference = infer_partially(model, get_shapes(feeds))
    graph = merge_graph(model.runnable, inference.inferred, model.options)
    flops = sum_flops_by_name(infer(graph, inference.shapes, model.options).inferred)
    by_rank = sorted(graph.nodes, key=lambda node: nodes.get_family(node.op) != "layout")
    ops = {scope_name(node): node for node in by_rank}  # an int8 op shares its name with its casts
    program = model._get_exact_program(get_shapes(feeds))
    module = hlo.Module(program.hlo(feeds), ops)

    times = measure_latencies(call, seconds / 2)
    traced = timeline.record(partial(program._unmerged.run, feeds), min(len(times), _MAX_TRACED_CALLS))
    names = {span.kernel for spans in traced for span in spans if span.kernel in module}
    kernels = {name: module.kernel(name) for name in sorted(names)}
    containers = {name for name, kernel in kernels.items() if kernel.is_container}
    calls = [
        timeline.exclusive_times([s for s in spans if s.kernel in names], containers) for spans in traced
    ]
    owned, producers = defaultdict(list), graph.find_producers()
    for name, kernel in kernels.items():
        owned[_find_owner(kernel, ops, producers)].append(name)

    def row(node: Node | None) -> dict[str, Any]:
        others = {ops[scope]: None for name in owned[node] for scope in kernels[name].scopes}
        return (nodes.get_identity_cells(node) if node else _UNNAMED) | {
            "seconds": median(sum(times[name] for name in owned[node]) for times in calls),
            "flops": flops[node.name] * inference.repeats if node else 0,
            "kernels": owned[node],
            "fused": [other.name for other in others if other is not node],
        }

    rows = [row(node) for node in (*graph.nodes, None) if node in owned]
    types = sum_by_group(rows, "type", "seconds", "flops")
    total, latency = sum(row["seconds"] for row in rows), median(times)
    for each in (*rows, *types):
        time = each["seconds"] or float("inf")
        each |= {"share": each["seconds"] / (total or 1), "gflops": each["flops"] / time / 1e9 or None}
    gflops = sum(flops.values()) * inference.repeats / latency / 1e9
    return Report(
        "Profile",
        [
            Figure("median_seconds", "Call, without the profiler", latency, formats.duration),
            Figure("kernel_seconds", "Sum of the rows", total, formats.duration),
            Figure("gflops", "GFLOP/s", gflops, formats.number),
            Figure("kernel_count", "Kernels", len(kernels), formats.integer),
        ],
        [
            Table("types", "By type", [TYPE, COUNT, *_COSTS], types),
            Table("ops", "By op", _OP_COLUMNS, sorted(rows, key=lambda row: -row["seconds"])),
        ],
        inference.notes,
        Chart(_TIME, rows),
    )


def _find_owner(kernel: hlo.Kernel, ops: Mapping[str, Node], producers: Mapping[str, Node]) -> Node | None:
    """The op that a kernel's time is charged to."""
    if not kernel.scopes:
        return None
    queue = [ops[kernel.scopes[0]]]
    for node in queue if kernel.is_unnamed_product else ():
        if nodes.get_family(node.op) == "product":
            return ops[scope_name(node)]
        queue += [producers[n] for n in node.inputs if n in producers and producers[n] not in queue]
    return queue[0]
