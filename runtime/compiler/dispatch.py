"""Chooses between an exact and a generic program for a call. JAX is imported when the first one is needed."""

import functools
from contextlib import suppress
from typing import TYPE_CHECKING

from mnnjax.frontend.io.memory import defer_garbage_collection
from mnnjax.frontend.options import Options
from mnnjax.lowering.generic.patterns import Shapes, has_dynamic_size
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.interface.feeds import check_shapes
from mnnjax.runtime.interface.symbolic_shapes import Sizes, has_symbolic_length
from mnnjax.runtime.source import LazyGraph

if TYPE_CHECKING:
    from mnnjax.runtime.compiler.generic_call import GenericCall, GenericModel
    from mnnjax.runtime.compiler.program import CompiledProgram

type Outputs = tuple[str, ...]
type ShapeList = tuple[tuple[int, ...], ...]  # of the inputs that the outputs require

MAX_PROGRAMS = 32  # per model


class Dispatcher:
    """One model's programs. The choice never depends on the shapes of earlier calls.

    `extensions_version` is only a cache key, so that registering an op invalidates the programs.
    """

    def __init__(self, graph: LazyGraph, options: Options, cache: CompilationCache) -> None:
        self._graph, self._options, self._cache = graph, options, cache
        self.get_exact_program = functools.lru_cache(MAX_PROGRAMS)(
            functools.partial(_compile_program, graph, options, cache)
        )
        self._generic_models: dict[Outputs, GenericModel] = {}
        self.compiled_shapes: set[tuple[Outputs, ShapeList]] = set()  # that the caller gave to `compile`
        self.exported_shapes: tuple[Sizes, ...] = ()

    @defer_garbage_collection()
    def find_program(
        self, outputs: Outputs, shapes: ShapeList, extensions_version: int
    ) -> CompiledProgram | GenericCall:
        with suppress(ExactProgramNeeded):
            return self.create_generic_call(outputs, shapes, extensions_version)
        return self.get_exact_program(outputs, shapes, extensions_version)

    def create_generic_call(
        self, outputs: Outputs, shapes: ShapeList, extensions_version: int
    ) -> GenericCall:
        """Raises ExactProgramNeeded."""
        named_shapes = _name_shapes(self._graph, self._options, outputs, shapes)
        if not has_dynamic_size(self._graph.inputs, named_shapes):
            raise ExactProgramNeeded("the sizes are the file's own, except for any batch size")
        if (outputs, shapes) in self.compiled_shapes or any(
            not has_symbolic_length(sizes) and _matches(sizes, named_shapes) for sizes in self.exported_shapes
        ):
            raise ExactProgramNeeded("these shapes were given to compile or export")
        from mnnjax.runtime.compiler.generic_call import GenericCall

        get_exact = functools.partial(self.get_exact_program, outputs, shapes, extensions_version)
        call = GenericCall(self._get_generic_model(outputs), named_shapes, get_exact)
        self._cache.write_signature(self._graph.signature)
        return call

    def _get_generic_model(self, outputs: Outputs) -> GenericModel:
        from mnnjax.runtime.compiler.generic_call import GenericModel

        return self._generic_models.get(outputs) or self._generic_models.setdefault(
            outputs, GenericModel(self._graph, outputs, self._cache)
        )


def _matches(sizes: Sizes, shapes: Shapes) -> bool:
    return all(
        len(shape) == len(sizes[name])
        and all(isinstance(a, str) or a == b for a, b in zip(sizes[name], shape, strict=True))
        for name, shape in shapes.items()
    )


def _name_shapes(graph: LazyGraph, options: Options, outputs: Outputs, shapes: ShapeList) -> Shapes:
    named_shapes = dict(zip(graph.find_required_inputs(outputs), shapes, strict=True))
    check_shapes(named_shapes, graph.inputs, options.limits)
    return named_shapes


@defer_garbage_collection()
def _compile_program(
    graph: LazyGraph,
    options: Options,
    cache: CompilationCache,
    outputs: Outputs,
    shapes: ShapeList,
    extensions_version: int,
) -> CompiledProgram:
    from mnnjax.runtime.compiler.program import CompiledProgram

    program = CompiledProgram(graph, outputs, _name_shapes(graph, options, outputs, shapes), options, cache)
    cache.write_signature(graph.signature)
    return program
