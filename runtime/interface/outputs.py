"""The types of a model's outputs, inferred at first use so that loading needs no JAX."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from mnnjax.frontend.errors import Error
from mnnjax.frontend.graph import Graph, TensorSpec
from mnnjax.frontend.options import Options
from mnnjax.frontend.schema import Layout
from mnnjax.runtime.interface.candidate_shapes import fill_dynamic_dimensions, generate_candidate_shapes
from mnnjax.runtime.source import LazyGraph

_INFERENCE_COUNT = 3  # a dimension that differs between these inferences is dynamic


class OutputSpec:
    """Like a `TensorSpec`. Every field is None for an output whose type depends on data."""

    def __init__(self, name: str, get_specs: Callable[[], Mapping[str, TensorSpec]]) -> None:
        self._name, self._get_specs = name, get_specs

    @property
    def _spec(self) -> TensorSpec | None:
        return self._get_specs().get(self._name)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self._spec.shape if self._spec else None

    @property
    def dtype(self) -> np.dtype | None:
        return self._spec.dtype if self._spec else None

    @property
    def layout(self) -> Layout | None:
        return self._spec.layout if self._spec else None

    def __repr__(self) -> str:
        return repr(self._spec) if self._spec else "depends on the data"


def describe_outputs(graph: LazyGraph, options: Options) -> dict[str, OutputSpec]:
    """Return a lazy spec for each output, by name."""
    get_specs = functools.cache(lambda: _infer_output_specs(graph.load().runnable.pruned(), options))
    return {name: OutputSpec(name, get_specs) for name in graph.outputs}


def _infer_output_specs(graph: Graph, options: Options) -> dict[str, TensorSpec]:
    from mnnjax.lowering.inference import infer
    from mnnjax.lowering.interpreter.core import check_supported

    check_supported(graph)
    results: list[Mapping[str, TensorSpec]] = []
    for shapes in generate_candidate_shapes(functools.partial(fill_dynamic_dimensions, graph)):
        if len(results) < _INFERENCE_COUNT:
            with suppress(Error):
                results.append(infer(graph, shapes, options).inferred.specs)
    return {
        name: _generalize_specs([specs[name] for specs in results if name in specs])
        for name in graph.outputs
        if results and name in results[0]
    }


def _generalize_specs(specs: list[TensorSpec]) -> TensorSpec:
    shapes = [spec.shape or () for spec in specs]
    same_rank = len({len(shape) for shape in shapes}) == 1
    dims = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False))
    return TensorSpec(dims if same_rank else None, specs[0].dtype, specs[0].layout)
