"""The part of `Model` that compiles and runs. JAX is imported at the first compilation."""

import functools
from collections.abc import Mapping, Sequence
from operator import index
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import Graph, ShapeInferenceResult
from mnnjax.frontend.options import Options
from mnnjax.runtime import extensions
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.cache.embedded import EmbeddedEntries
from mnnjax.runtime.compiler.dispatch import MAX_PROGRAMS, Dispatcher, Outputs, ShapeList
from mnnjax.runtime.interface.feeds import as_dict, as_names, call_by_position, check_shapes, convert_feeds
from mnnjax.runtime.interface.outputs import describe_outputs
from mnnjax.runtime.interface.symbolic_shapes import Sizes, is_concrete
from mnnjax.runtime.source import LazyGraph, Source

if TYPE_CHECKING:
    from mnnjax.runtime.compiler.program import CompiledProgram


class BaseModel:
    def __init__(
        self, graph: Graph | LazyGraph, options: Options | None = None, cache: CompilationCache | None = None
    ) -> None:
        """Wrap `graph`. `mnnjax.load` is the usual way to make a model."""
        self.options = options or Options()
        limits = self.options.limits
        self._graph = graph if isinstance(graph, LazyGraph) else LazyGraph.from_graph(graph, limits)
        self._cache = cache or CompilationCache(self.options)
        self._dispatcher = Dispatcher(self._graph, self.options, self._cache)
        self._find_program = functools.lru_cache(MAX_PROGRAMS)(self._dispatcher.find_program)
        self.inputs = dict(self._graph.inputs)
        self.outputs = describe_outputs(self._graph, self.options)

    @classmethod
    def _from_source(cls, source: Source, options: Options, embedded: EmbeddedEntries | None = None) -> Self:
        """Return the model in `source`. If its signature is cached, its ops are parsed only on demand."""
        cache = CompilationCache(options, source, embedded)
        return cls(LazyGraph.from_source(source, options.limits, cache.read_signature()), options, cache)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the file's bytes; the receiving process compiles or loads the programs itself."""
        state = None, {"exported_shapes": self.exported_shapes}  # pickle assigns these as attributes
        if source := self._cache.source:
            return self._from_source, (source, self.options, self._cache.embedded), state
        return type(self), (self.graph, self.options), state

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={list(self.outputs)}, ops={len(self.graph.nodes)})"

    @property
    def exported_shapes(self) -> tuple[Sizes, ...]:
        """The shapes of the export that the model was loaded from, if any."""
        return self._dispatcher.exported_shapes

    @exported_shapes.setter
    def exported_shapes(self, shape_sets: tuple[Sizes, ...]) -> None:
        self._dispatcher.exported_shapes = shape_sets

    @property
    def graph(self) -> Graph:
        """The graph as the file stores it."""
        return self._graph.load().stored

    @property
    def runnable(self) -> Graph:
        """The graph with an explicit node for each int8 rounding."""
        return self._graph.load().runnable

    def __call__(self, *inputs: Any) -> Any:
        """Run on inputs in the file's order. Return one array, or a tuple for several outputs."""
        return call_by_position(self.run, self.inputs, inputs)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Run the model, compiling it first if no program serves the input shapes yet.

        Args:
            feeds: An array for each input, by name, in logical axis order.
            outputs: Names of tensors or ops to return. By default, the model's outputs.

        Returns:
            A new NumPy array for each output, by name.

        Raises:
            InputError: A name, dtype or rank doesn't match the model.
            GraphError: An op doesn't accept the shapes.
            UnsupportedError: The model uses an op or attribute that mnnjax doesn't implement.
            LimitError: The call exceeds one of the model's `Limits`.
        """
        names = self._graph.outputs if outputs is None else as_names(outputs)
        arrays = convert_feeds(feeds, self.inputs, self._graph.find_required_inputs(names))
        shapes = tuple([array.shape for array in arrays.values()])
        return self._find_program(names, shapes, extensions.version).execute(arrays)

    def compile(
        self, shapes: Mapping[str, Sequence[int]] | None = None, outputs: Sequence[str] | None = None
    ) -> CompiledProgram:
        """Compile an exact program now. Later calls of the model with these shapes use it too.

        Args:
            shapes: Input shapes by name. An omitted input has the file's shape.
            outputs: As for `run`.

        Returns:
            A program that is called like the model, on inputs of these shapes.

        Raises:
            Error: As `run` does.
        """
        names, shape_list, version = self._create_program_key(shapes, outputs)
        program = self._dispatcher.get_exact_program(names, shape_list, version)
        self._dispatcher.compiled_shapes.add((names, shape_list))
        self._find_program.cache_clear()
        return program

    def _create_program_key(
        self, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None = None
    ) -> tuple[Outputs, ShapeList, int]:
        names = self._graph.outputs if outputs is None else as_names(outputs)
        return names, tuple(self.input_shapes(shapes, names).values()), extensions.version

    def _get_exact_program(self, shapes: Mapping[str, Sequence[int]]) -> CompiledProgram:
        """Like `compile`, but without changing which program serves later calls."""
        return self._dispatcher.get_exact_program(*self._create_program_key(shapes))

    def infer(self, shapes: Mapping[str, Sequence[int]] | None = None) -> ShapeInferenceResult:
        """Return tensor `specs` and node `flops` for `shapes`, without a run. Raises as `compile` does."""
        from mnnjax.lowering.inference import infer

        return infer(self.runnable, self.input_shapes(shapes), self.options).inferred

    def input_shapes(
        self, shapes: Mapping[str, Sequence[int]] | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, tuple[int, ...]]:
        """Return `shapes`, validated and completed for the inputs that `outputs` require.

        An omitted input has an export's first concrete shape, or else the file's. Raises InputError if that
        shape has a dynamic dimension.
        """
        shapes, completed = as_dict(shapes, self.inputs, "shapes"), {}
        exported: Any = next(filter(is_concrete, self.exported_shapes), {})
        for name in self.inputs if outputs is None else self._graph.find_required_inputs(as_names(outputs)):
            spec = self.inputs[name]
            shape = shapes.get(name, exported.get(name, spec.shape or ()))
            try:
                completed[name] = tuple(map(index, shape))
            except TypeError:
                raise InputError(
                    f"the input {name!r} is {spec}; expected a shape of integers for it, got {shape}"
                ) from None
            if min(completed[name], default=0) < 0:
                raise InputError(f"expected no negative size for the input {name!r}, got {shape}")
        check_shapes(completed, self.inputs, self.options.limits)
        return completed
