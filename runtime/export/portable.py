"""Exports that need no mnnjax: a `jax.export` artifact, or StableHLO text."""

from collections.abc import Sequence
from functools import partial

import jax
from jax.interpreters.mlir import make_ir_context

from mnnjax.frontend.errors import InputError, UnsupportedError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.options import Options
from mnnjax.lowering.inference import abstract_feeds, infer
from mnnjax.lowering.interpreter.core import use_default_jax_config
from mnnjax.lowering.interpreter.sizes import is_symbolic
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.shape_constraints import infer_symbolic_shapes
from mnnjax.runtime.compiler.batching import get_row_shapes
from mnnjax.runtime.compiler.isolation import isolate_jax_context
from mnnjax.runtime.compiler.pipeline import merge_graph
from mnnjax.runtime.function import apply_graph, runs_per_row
from mnnjax.runtime.interface.symbolic_shapes import Sizes, parse_sizes
from mnnjax.runtime.xla import lower_for_export, omit_source_paths

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialize_program(
    graph: Graph,
    options: Options,
    sizes: Sizes,
    format: str,
    platforms: Sequence[str],
    constraints: Sequence[str],
) -> tuple[bytes, tuple[str, ...]]:
    """Return the file's contents, and the constraints on its symbolic sizes."""
    if not platforms or not set(platforms) <= set(_PLATFORMS):
        raise InputError(f"platforms must be among {_PLATFORMS}, not {platforms}")
    if format == "stablehlo" and len(platforms) > 1:
        raise InputError("a StableHLO file is for one platform")
    shapes = parse_sizes({name: sizes[name] for name in graph.inputs}, constraints)
    is_per_row = runs_per_row(graph, options, shapes)
    rows, constraints = infer_symbolic_shapes(
        graph, get_row_shapes(graph, shapes) if is_per_row else shapes, options, constraints
    )
    merged = merge_graph(graph, infer(graph, rows, options).inferred, options)
    feeds = abstract_feeds(graph, parse_sizes(shapes, constraints))

    def call_by_name(feeds: dict[str, Array]) -> dict[str, Array]:
        return apply_graph(merged, options, feeds, is_per_row)

    def call_by_position(*arrays: Array) -> tuple[Array, ...]:
        outputs = call_by_name(dict(zip(feeds, arrays, strict=True)))
        return tuple(outputs[name] for name in graph.outputs)

    export = partial(jax.export.export, platforms=platforms)
    try:
        with use_default_jax_config(), omit_source_paths():
            if format == "jax":
                return bytes(export(jax.jit(call_by_name))(feeds).serialize()), constraints
            main = jax.jit(call_by_position, keep_unused=True)
            if not any(is_symbolic(*feed.shape) for feed in feeds.values()):
                # Unlike `jax.export`, this doesn't initialize the host program's JAX backends.
                with isolate_jax_context():
                    lowered = lower_for_export(main.trace(*feeds.values()), platforms[0])
                return lowered.as_text().encode(), constraints
            exported = export(main)(*feeds.values())
    except (NotImplementedError, ValueError) as error:
        raise UnsupportedError(f"JAX can't export this graph for {list(platforms)}: {error}") from error
    with make_ir_context():  # printed without locations, which hold the paths of this installation
        return str(exported.mlir_module(serialized=False)).encode(), constraints
