"""A model compiled for one set of input shapes: a batch plan, and the executables that it runs."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax.frontend.errors import GraphError, InputError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.options import Options
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler import isolation
from mnnjax.runtime.compiler.batching import Infer, Shapes
from mnnjax.runtime.compiler.micro_batching import (
    Arrays,
    BatchPlan,
    count_cores,
    plan_batch,
    run_micro_batches,
)
from mnnjax.runtime.interface.feeds import call_by_position, convert_feeds
from mnnjax.runtime.source import LazyGraph

if TYPE_CHECKING:
    from mnnjax.lowering.inference import Inference
    from mnnjax.lowering.tracing import Traced
    from mnnjax.runtime.direct import DirectExecutable
    from mnnjax.runtime.xla import Executable

type Fallback = Callable[[Arrays], Arrays]  # runs the nodes that follow an executable

_MAX_SPECIALIZATIONS = 8  # further values of static inputs share an executable that depends on none


@dataclass(frozen=True)
class Artifact:
    """The result of one compilation, as the cache and exports store it."""

    executable: Executable | DirectExecutable
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    dynamic_results: dict[str, int]  # axes; the executable returns their valid sizes after the results
    fallback: Graph | None  # the nodes that run on the results
    limits: Limits  # those that were checked during compilation
    has_dynamic_loop: bool  # the executable stops such a loop at `limits.loop_iterations`
    is_long_running: bool


class CompiledProgram:
    """What `Model.compile` returns. It is called like the model, on inputs of the given `shapes`."""

    def __init__(
        self,
        graph: LazyGraph,
        outputs: tuple[str, ...],
        shapes: Shapes,
        options: Options,
        cache: CompilationCache,
        merges_calls: bool = True,
    ) -> None:
        """Load the plan and the executable from `cache`, or else compile them."""
        self._graph, self._merges_calls = graph, merges_calls
        self.inputs, self.shapes = graph.inputs, dict(shapes)
        self._outputs, self._options, self._cache = outputs, options, cache
        self._get_graph = functools.cache(functools.partial(graph.extract_subgraph, outputs))
        self._static_inputs: tuple[str, ...] | None = None
        self._specializations: dict[tuple[bytes, ...], tuple[Artifact, Fallback | None]] = {}
        self._specialization_lock = threading.Lock()

        inferences: list[Inference] = []

        @isolation.isolate_jax_context()
        def make_plan() -> tuple[BatchPlan, bool]:
            from mnnjax.runtime.compiler.pipeline import memoize_inference

            infer = memoize_inference(self._get_graph(), options)
            plan = _plan_call(self._get_graph(), self.shapes, options, infer)
            inferences.append(infer(plan.shapes))
            return plan, bool(inferences[0].pinnable)

        isolation.forbid_later_forks()
        plan, has_static_inputs = cache.get(("plan", outputs, *shapes.items()), make_plan)
        self.plan = plan.fit_cores(count_cores(options))
        # Where the values of inputs determine shapes, compilation waits for the first call.
        self._default = None if has_static_inputs else self._load_artifact({}, *inferences)

    def __call__(self, *inputs: Any) -> Any:
        """Run on inputs in the file's order. Return one array, or a tuple for several outputs."""
        return call_by_position(self.run, self.inputs, inputs)

    def run(self, feeds: Mapping[str, Any]) -> Arrays:
        """Return the outputs by name. Raises InputError unless `feeds` have the compiled shapes."""
        return self.execute(self._convert_feeds(feeds))

    def _convert_feeds(self, feeds: Mapping[str, Any]) -> Arrays:
        arrays = convert_feeds(feeds, self.inputs, self.shapes)
        for name, shape in self.shapes.items():
            if arrays[name].shape != shape:
                raise InputError(
                    f"the input {name!r} was compiled as {list(shape)}, but got {list(arrays[name].shape)}"
                )
        return arrays

    def execute(self, arrays: Arrays) -> Arrays:
        """Run on `arrays` whose names, dtypes and shapes are already validated."""
        if self.plan.batch:
            return run_micro_batches(self._execute_once, arrays, self.plan)
        return self._execute_once(arrays)

    def specialize(self, feeds: Mapping[str, Any]) -> None:
        """Compile for the values of the static inputs in `feeds`, without running."""

        def specialize_once(arrays: Arrays) -> Arrays:
            if not self._default:
                self._specialize(arrays)
            return {}

        arrays = self._convert_feeds(feeds)
        if self.plan.batch:
            run_micro_batches(specialize_once, arrays, self.plan)
        else:
            specialize_once(arrays)

    def trace(
        self, pinned: Arrays | None = None, inference: Inference | None = None, merges_calls: bool = False
    ) -> Traced:
        """Return the JAX function of one run of the plan. The `pinned` inputs become constants."""
        from mnnjax.runtime.compiler.pipeline import infer_merge_and_trace

        shapes = {name: shape for name, shape in self.plan.shapes.items() if name not in (pinned or ())}
        options = replace(self._options, threads=self.plan.threads)
        return infer_merge_and_trace(self._get_graph(), shapes, options, pinned, inference, merges_calls)

    @functools.cached_property
    def _unmerged(self) -> CompiledProgram:
        """This program with one custom call per kernel call, so that listings and profiles name its ops."""
        cache = CompilationCache(self._options)
        return CompiledProgram(
            self._graph, self._outputs, self.shapes, self._options, cache, merges_calls=False
        )

    def stablehlo(self) -> str:
        """Return the program before XLA's optimizations, with the file's op names as locations."""
        from mnnjax.runtime.xla import lower

        with isolation.isolate_jax_context():
            return lower(self.trace()).as_text(debug_info=True)

    def hlo(self, feeds: Mapping[str, Any] | None = None) -> str:
        """Return the program after XLA's optimizations; if values determine shapes, the one for `feeds`."""
        from mnnjax.runtime.xla import Executable

        arrays = None if feeds is None else convert_feeds(feeds, self.inputs, self.shapes)
        artifact, _ = self._unmerged._default or self._unmerged._specialize(arrays)
        assert isinstance(artifact.executable, Executable)
        return artifact.executable.as_text()

    def _execute_once(self, arrays: Arrays) -> Arrays:
        isolation.check_not_forked()
        artifact, fallback = self._default or self._specialize(arrays)
        executable, arguments = artifact.executable, [arrays[name] for name in artifact.inputs]
        if artifact.is_long_running:
            values = isolation.call_interruptibly(functools.partial(_call_guarded, executable), arguments)
        else:
            try:
                values = executable(arguments)
            except MemoryError, RuntimeError:  # possibly the caller's transfer guard, which is costly to lift
                values = _call_guarded(executable, arguments)
        results = {name: values[index] for index, name in enumerate(artifact.results)}
        if artifact.dynamic_results:
            for index, (name, axis) in enumerate(artifact.dynamic_results.items(), len(results)):
                results[name] = results[name][*[slice(None)] * axis, : int(values[index])]
        return fallback(results) if fallback else results

    def _specialize(self, arrays: Arrays | None) -> tuple[Artifact, Fallback | None]:
        """Return the artifact for the values of the static inputs, or the generic one, whose key is ()."""
        pinned = {name: arrays[name] for name in self._get_static_inputs(arrays)} if arrays else {}
        key = tuple(value.tobytes() for value in pinned.values())
        if key not in self._specializations:
            with self._specialization_lock:
                if key not in self._specializations and len(self._specializations) >= _MAX_SPECIALIZATIONS:
                    key, pinned = (), {}
                if key not in self._specializations:
                    copies = {name: value.copy() for name, value in pinned.items()}
                    self._specializations[key] = self._load_artifact(copies)
        return self._specializations[key]

    def _get_static_inputs(self, arrays: Arrays) -> tuple[str, ...]:
        """Return the small inputs whose values determine shapes, as the first call's `arrays` show them."""

        @isolation.isolate_jax_context()
        def find_static_inputs() -> tuple[str, ...]:
            from mnnjax.lowering.inference import find_static_inputs

            return find_static_inputs(self._get_graph(), self._options, arrays)

        if self._static_inputs is None:
            key = ("static inputs", self._outputs, *self.plan.shapes.items())
            self._static_inputs = self._cache.get(key, find_static_inputs)
        return self._static_inputs

    def _load_artifact(
        self, pinned: Arrays, inference: Inference | None = None
    ) -> tuple[Artifact, Fallback | None]:
        """Return the artifact from the cache or the compiler, checked against this model's limits."""
        threads = min(filter(None, (self.plan.threads, self._options.threads)), default=None)
        limits, options = self._options.limits, replace(self._options, threads=threads)
        shapes = {name: shape for name, shape in self.plan.shapes.items() if name not in pinned}

        @isolation.isolate_jax_context()
        def infer_shapes() -> Inference:
            from mnnjax.lowering.inference import infer

            return inference or infer(self._get_graph(), shapes, options, pinned)

        @isolation.isolate_jax_context()
        def compile_artifact() -> Artifact:
            from mnnjax.runtime.compiler.pipeline import compile_trace

            inferred = infer_shapes()
            traced = self.trace(pinned, inferred, self._merges_calls)
            executable = compile_trace(traced, options)
            has_loop = traced.fallback_subgraph is not None and any(
                node.op == "While" for node in traced.fallback_subgraph.nodes
            )
            return Artifact(
                executable,
                inputs=tuple(traced.inputs),
                results=tuple(traced.results),
                dynamic_results=traced.dynamic_outputs,
                fallback=traced.fallback_subgraph,
                limits=limits,
                has_dynamic_loop=has_loop,
                is_long_running=has_loop or sum(inferred.inferred.flops.values()) > isolation.LONG_CALL_FLOPS,
            )

        values = [(name, value.shape, value.tobytes()) for name, value in pinned.items()]
        key = ("artifact", self._outputs, self.plan.threads, *shapes.items(), *values)
        artifact = self._cache.get_shared(key, compile_artifact, is_private=bool(pinned))
        if artifact.has_dynamic_loop and artifact.limits.loop_iterations != limits.loop_iterations:
            key += (limits.loop_iterations,)
            artifact = self._cache.get_shared(key, compile_artifact, is_private=bool(pinned))
        if artifact.limits != limits:
            infer_shapes()  # raises the LimitError that a compilation would
        if not self._cache.is_exporting:
            artifact.executable.load(self._options.threads)
            limits.check("tensor_bytes", artifact.executable.scratch_bytes, "the program's scratch memory")
        if artifact.fallback is None:
            return artifact, None
        from mnnjax.runtime.compiler import fallback, partitioned

        if pinned:  # the nodes hold the caller's data, so no program of them may reach the cache
            return artifact, fallback.FallbackSubgraph(artifact.fallback, options).run
        counted_axes = artifact.dynamic_results
        return artifact, partitioned.create_fallback(
            artifact.fallback, counted_axes, key, self._cache, options
        )


def _plan_call(graph: Graph, shapes: Shapes, options: Options, infer: Infer) -> BatchPlan:
    """Plan the call, and name the empty inputs if the graph rejects their shapes."""
    try:
        return plan_batch(graph, shapes, options, infer)
    except GraphError as error:
        if empty_inputs := [name for name, shape in shapes.items() if 0 in shape]:
            raise GraphError(f"{error}; the inputs {empty_inputs} are empty") from error
        raise


def _call_guarded(executable: Executable | DirectExecutable, arguments: list[np.ndarray]) -> list[np.ndarray]:
    import jax

    with isolation.translate_xla_errors(), jax.transfer_guard("allow"):
        return executable(arguments)
