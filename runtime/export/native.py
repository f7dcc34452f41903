"""Exports for mnnjax itself: the model's bytes, and its programs for some kinds of CPU."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mnnjax.frontend.errors import Error, InputError
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.frontend.options import Options
from mnnjax.lowering.kernels.target import TARGETS, find_host_targets, select_target
from mnnjax.runtime import extensions
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.cache.embedded import Build
from mnnjax.runtime.cache.fingerprint import compute_fingerprint, list_host_cpus
from mnnjax.runtime.compiler.batching import get_row_shapes
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.cores import get_core_count
from mnnjax.runtime.export import container
from mnnjax.runtime.export.examples import generate_example_shapes
from mnnjax.runtime.interface.candidate_shapes import generate_candidate_shapes
from mnnjax.runtime.interface.options import serialize_options
from mnnjax.runtime.interface.symbolic_shapes import (
    Sizes,
    has_symbolic_length,
    is_concrete,
    parse_sizes,
    substitute_symbols,
)
from mnnjax.runtime.source import LazyGraph, Source


def write_export(
    source: Source,
    options: Options,
    path: str | os.PathLike[str],
    shape_sets: Sequence[Sizes],
    constraints: Sequence[str],
    pinned: Mapping[str, np.ndarray],
    cpus: Sequence[str],
) -> None:
    """Compile `source` for each of `shape_sets` and `cpus`, and write the file."""
    if len(shape_sets) > container.MAX_SHAPES:
        raise InputError(f"expected at most {container.MAX_SHAPES} sets of shapes, got {len(shape_sets)}")
    build = create_build(options, cpus)
    graph, blobs = LazyGraph.from_source(source, options.limits, None), dict[str, np.ndarray]()
    for cpu in build.cpus:
        cache = CompilationCache(get_cpu_options(options, cpu), source)
        cache.exported_blobs = blobs
        model = BaseModel(graph, cache.options, cache)
        for sizes in shape_sets:
            _compile_programs(model, sizes, constraints, pinned)
    if has_extensions := extensions.has_extensions():
        warnings.warn(
            "the export doesn't hold the ops or rules that this program has registered", stacklevel=3
        )
    if has_extensions or not blobs:
        build, blobs = Build({}), {}
    contents = container.Contents(source, serialize_options(options), shape_sets, constraints, build, blobs)
    with open_atomic(path) as file:
        container.write_container(file, contents)


def create_build(options: Options, cpus: Sequence[str]) -> Build:
    """Validate `cpus`. By default, the build is for this machine's instruction set."""
    architectures = {target.architecture for target in find_host_targets()}
    choices = [name for name, target in TARGETS.items() if target.architecture in architectures]
    if not {*cpus} <= {*choices}:
        raise InputError(f"expected cpus among {choices}, which this machine compiles for, got {list(cpus)}")
    default = target.name if (target := select_target(options)) else list_host_cpus()[0]
    names = tuple(dict.fromkeys(cpus or [default]))
    return Build(compute_fingerprint(options), names, options.threads or get_core_count())


def get_cpu_options(options: Options, cpu: str) -> Options:
    """Return the options that compile for `cpu`. A CPU without a kernel target needs none."""
    return replace(options, cpu=cpu if cpu in TARGETS else None)


def _compile_programs(
    model: BaseModel, sizes: Sizes, constraints: Sequence[str], pinned: Mapping[str, np.ndarray]
) -> None:
    if not is_concrete(sizes):
        _check_symbols_are_dynamic(model, sizes)
    if not has_symbolic_length(sizes):
        program = model.compile(substitute_symbols(sizes, 1, 1))
        if pinned:
            zeros = {
                name: np.zeros(shape, model.inputs[name].dtype) for name, shape in program.shapes.items()
            }
            program.specialize({**zeros, **pinned})
    elif reason := _compile_generic_programs(model, sizes, constraints):
        warnings.warn(
            f"the export holds no machine code for the shapes {dict(sizes)}: {reason}", stacklevel=4
        )


def _compile_generic_programs(model: BaseModel, sizes: Sizes, constraints: Sequence[str]) -> str | None:
    """Return why generic programs serve no example of `sizes`, or None if they serve some."""
    reason: str | None = "no size satisfies the constraints"
    for shapes in generate_example_shapes(sizes, constraints):
        try:
            model._dispatcher.create_generic_call(*model._create_program_key(shapes))
            reason = None
        except (ExactProgramNeeded, Error) as error:
            reason = reason and str(error)
    return reason


def _check_symbols_are_dynamic(model: BaseModel, sizes: Sizes) -> None:
    """Raise an error if `sizes` has a symbol for a static dimension: two substitutions must be valid."""
    parse_sizes(sizes)
    errors, valid_count = [], 0
    for shapes in generate_candidate_shapes(partial(substitute_symbols, sizes)):
        try:
            model.infer(get_row_shapes(model.graph, shapes))
            valid_count += 1
        except Error as error:
            errors.append(error)
        if valid_count == 2:
            return
    if errors:
        raise type(errors[0])(f"the shapes {dict(sizes)} can't be left open: {errors[0]}")
