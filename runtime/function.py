"""A graph as an ordinary JAX function, for any device and any transformation."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mnnjax.frontend.errors import GraphError, InputError
from mnnjax.frontend.graph import Graph, Weight
from mnnjax.frontend.graph.params import ParameterIndex, Params, with_weights
from mnnjax.frontend.options import Options
from mnnjax.lowering.control.checks import translate_callback_errors
from mnnjax.lowering.inference import Shapes, infer, input_tensors
from mnnjax.lowering.interpreter.core import Interpreter, check_supported, use_default_jax_config
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.runtime.compiler.batching import check_row_output, find_batch, find_per_row_batch, get_row_shapes
from mnnjax.runtime.compiler.isolation import isolate_jax_context
from mnnjax.runtime.compiler.pipeline import memoize_inference
from mnnjax.runtime.interface.candidate_shapes import generate_candidate_shapes
from mnnjax.runtime.interface.feeds import as_array, check_names, check_shapes
from mnnjax.runtime.interface.symbolic_shapes import substitute_symbols

_EXAMPLE_BATCH_SIZE = 3

Arrays = dict[str, Array]


def to_jax(
    graph: Graph, parameters: ParameterIndex, options: Options
) -> tuple[Callable[[Params, Mapping[str, Any]], Arrays], dict[str, Arrays]]:
    """Return `fn(params, feeds)` for `graph`, and the weights in `parameters` that it reads."""
    check_supported(graph)
    names = list(graph.inputs)

    def with_params(params: Params, feeds: Arrays) -> Arrays:
        traced = {
            weight: Weight.of(array.astype(weight.dtype)) for weight, array in parameters.match_params(params)
        }
        shapes = {name: array.shape for name, array in feeds.items()}
        return apply_graph(with_weights(graph, traced), options, feeds, runs_per_row(graph, options, shapes))

    @jax.jit
    def model(params: Params, feeds: Arrays) -> Arrays:
        return _call_on_mesh(with_params, params, feeds)

    def fn(params: Params, feeds: Mapping[str, Any]) -> Arrays:
        """Return the outputs by name. Weights omitted from `params` keep the file's values."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of arrays named {names}, got a {type(feeds).__name__}")
        check_names(feeds, names, names)
        with use_default_jax_config(), translate_callback_errors():
            outputs = model(params, {name: _convert_input(graph, name, feeds[name]) for name in names})
        return {name: outputs[name] for name in graph.outputs}

    read = {weight for node in graph.all_nodes() for weight in node.weights.values()}
    with jax.ensure_compile_time_eval():
        return fn, {
            key: {field: jnp.array(weight.load()) for field, weight in weights.items()}
            for key, weights in parameters.weights.items()
            if not read.isdisjoint(weights.values())
        }


def runs_per_row(graph: Graph, options: Options, shapes: Shapes) -> bool:
    """Return whether `Model.run` takes such inputs one row at a time. Symbols get example values."""
    check_shapes(shapes, graph.inputs)
    graph, sizes = graph.pruned(), {name: tuple(map(str, shape)) for name, shape in shapes.items()}
    infer_shapes = memoize_inference(graph, options)
    for example in generate_candidate_shapes(
        lambda _, size: substitute_symbols(sizes, _EXAMPLE_BATCH_SIZE, size)
    ):
        if not find_batch(graph, example):
            break
        with suppress(GraphError), isolate_jax_context():
            batch = find_per_row_batch(graph, example, options, infer_shapes)
            infer_shapes(batch.resize(example, 1) if batch else example)  # raises for an unsuitable example
            return batch is not None
    return False


def apply_graph(graph: Graph, options: Options, feeds: Arrays, is_per_row: bool) -> Arrays:
    """Return the outputs for traced `feeds`. With `is_per_row`, the graph is mapped over the batch."""
    shapes = {name: array.shape for name, array in feeds.items()}
    row_shapes = get_row_shapes(graph, shapes) if is_per_row else shapes
    if not (batched := [name for name in feeds if row_shapes[name] != shapes[name]]):
        return _evaluate(graph, options, feeds)
    outputs = jax.vmap(lambda row: _evaluate(graph, options, feeds | row))(
        {name: feeds[name][:, None] for name in batched}
    )
    for name, array in outputs.items():
        check_row_output(name, [array.shape[1:]])
    return {name: array[:, 0] for name, array in outputs.items()}


def _evaluate(graph: Graph, options: Options, feeds: Arrays) -> Arrays:
    interpreter = Interpreter(graph, options, traced_weights=True)
    with jax.default_matmul_precision("highest"):  # accelerators would otherwise round float32 operands
        evaluation = interpreter.evaluate(graph, input_tensors(graph, feeds))
    tensors = evaluation.tensors
    dynamic_nodes = [
        call.node
        for call in evaluation.calls
        if any(tensors[n].valid_row_count is not None for n in call.node.outputs)
    ]
    if blocked := dynamic_nodes or evaluation.fallback_nodes:
        shapes = {name: array.shape for name, array in feeds.items()}
        if static_inputs := sorted(infer(graph, shapes, options).pinnable):
            advice = f"fix the values of the inputs {static_inputs} with pinned={{name: value}}"
        else:
            computed = {name for node in graph.nodes if node.inputs for name in node.outputs}
            before = [name for name in blocked[0].inputs if name in computed]
            advice = "use model.run" + (f", or stop before it with outputs={before}" if before else "")
        raise GraphError(
            f"{blocked[0]}: its result's size depends on the data, so the graph is not one static "
            f"program; {advice}"
        )
    return {name: jnp.asarray(tensors[name].dense) for name in graph.outputs}


def _convert_input(graph: Graph, name: str, value: Any) -> Array:
    spec = graph.inputs[name]
    if not isinstance(value, jax.Array):
        return as_array(name, value, spec)
    may_overflow = not isinstance(value, jax.core.Tracer) and not np.can_cast(value.dtype, spec.dtype)
    as_array(name, value if may_overflow else np.zeros(1, value.dtype), spec)  # the same rules as in `run`
    return value.astype(spec.dtype)


def _call_on_mesh(function: Callable[[Params, Arrays], Arrays], params: Params, feeds: Arrays) -> Arrays:
    """On a mesh with explicit axes, leave the inside to XLA, and split outputs' batches like the inputs'."""
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((feeds, params))]
    mesh = next((each.mesh for each in shardings if AxisType.Explicit in each.mesh.axis_types), None)
    if mesh is None:
        return function(params, feeds)
    batches = {x.shape[:1]: jax.typeof(x).sharding.spec[:1] for x in reversed(feeds.values())}
    with jax.sharding.use_abstract_mesh(mesh):
        whole = partial(jax.sharding.auto_axes, function, out_sharding=NamedSharding(mesh, PartitionSpec()))
        types = jax.eval_shape(whole(), params, feeds)
        split = {
            n: NamedSharding(mesh, PartitionSpec(*batches.get(t.shape[:1], ()))) for n, t in types.items()
        }
        return whole(out_sharding=split)(params, feeds)
