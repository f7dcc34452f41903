"""The stages from a graph to machine code. Each is a function from a value to a value.

    Graph -infer-> Inference -merge_graph-> Graph -trace-> Traced -select_kernels-> Traced
        -compile_trace-> Executable or DirectExecutable

A warm start runs none of them, and doesn't import this module.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from cachetools import cached

from mnnjax.frontend.graph import Graph, ShapeInferenceResult
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import Event, merge
from mnnjax.lowering.inference import Inference, Shapes, infer
from mnnjax.lowering.tracing import Traced, select_kernels, trace
from mnnjax.runtime.compiler.isolation import translate_xla_errors
from mnnjax.runtime.compiler.micro_batching import count_cores
from mnnjax.runtime.direct import DirectExecutable

if TYPE_CHECKING:
    from mnnjax.runtime.xla import Executable


def memoize_inference(graph: Graph, options: Options) -> Callable[[Shapes], Inference]:
    """Return a function that infers `graph` once for each set of input shapes."""
    return cached({}, key=lambda shapes: tuple(shapes.items()))(lambda shapes: infer(graph, shapes, options))


def merge_graph(
    graph: Graph,
    inferred: ShapeInferenceResult,
    options: Options,
    on_event: Callable[[Event], None] | None = None,
) -> Graph:
    """Apply the merge rules that `options` enables. The result is valid for the shapes in `inferred`."""
    return merge(graph, inferred, options.skipped_rules(), on_event)


def compile_trace(traced: Traced, options: Options) -> Executable | DirectExecutable:
    """Compile a traced function for `options.threads` threads: with XLA, unless it is all kernels."""
    if traced.is_direct:
        return DirectExecutable.compile(traced, options.threads, options.cpu)
    from mnnjax.runtime.xla import Executable

    with translate_xla_errors():
        return Executable.compile(traced, options.threads, options.cpu)


def infer_merge_and_trace(
    graph: Graph,
    shapes: Shapes,
    options: Options,
    pinned: Mapping[str, np.ndarray] | None = None,
    inference: Inference | None = None,
    merges_calls: bool = True,
) -> Traced:
    """Run every stage before XLA. `shapes` omits the `pinned` inputs; `inference` skips the first stage."""
    inference = inference or infer(graph, shapes, options, pinned)
    traced = trace(merge_graph(graph, inference.inferred, options), shapes, options, pinned or {})
    return select_kernels(traced, count_cores(options), merges_calls)
