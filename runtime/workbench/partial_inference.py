"""Shape inference that skips the ops that fail, and the feeds that the workbench's tools use."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnjax.frontend.errors import Error, InputError
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult, format_tensor_type
from mnnjax.frontend.options import Options
from mnnjax.lowering.inference import infer
from mnnjax.lowering.interpreter.registry import is_supported
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.compiler.batching import find_per_row_batch, get_row_shapes
from mnnjax.runtime.compiler.pipeline import memoize_inference
from mnnjax.runtime.interface.candidate_shapes import fill_dynamic_dimensions, generate_candidate_shapes
from mnnjax.runtime.interface.feeds import as_array, as_dict, check_names
from mnnjax.runtime.workbench import Shapes
from mnnjax.runtime.workbench.nodes import format_type

_MAX_FAILURES = 4  # ops that may fail before inference is given up


@dataclass(frozen=True)
class PartialInference:
    shapes: dict[str, tuple[int, ...]]  # of the inputs, for one run of the program
    repeats: int  # runs per call, where a file saved for one row gets a batch
    guessed: bool  # whether dynamic dimensions were filled in
    inferred: ShapeInferenceResult
    faulty: frozenset[str]  # the names of ops that are unsupported or that failed
    notes: list[str]


def sum_flops_by_name(inferred: ShapeInferenceResult) -> Counter[str]:
    """One op of a quantized file runs as several nodes with its name."""
    flops: Counter[str] = Counter()
    for node, count in inferred.flops.items():
        flops[node.name] += count
    return flops


def infer_partially(model: BaseModel, shapes: Shapes | None = None) -> PartialInference:
    """Infer as many tensors as possible. Dynamic dimensions that `shapes` omits are guessed."""
    unsupported = [node for node in model.runnable.all_nodes() if not is_supported(node)]
    graph = _remove_nodes(model.runnable, set(unsupported))
    call_shapes, guessed = _complete_shapes(model, graph, shapes)
    repeats, run_shapes = 1, call_shapes
    with suppress(Error):
        pruned = graph.pruned()
        infer_shapes = memoize_inference(pruned, model.options)
        if batch := find_per_row_batch(pruned, call_shapes, model.options, infer_shapes):
            repeats, run_shapes = batch.size, batch.resize(call_shapes, 1)
    inferred, failures = _infer_around_failures(graph, run_shapes, model.options)

    notes = list(failures.values())
    if unsupported:
        counts = ", ".join(f"{op} ({n})" for op, n in Counter(map(format_type, unsupported)).items())
        notes.append(f"Not implemented: {counts}. The shapes that follow these ops are unknown.")
    if guessed:
        assumed = ", ".join(
            f"{name} = {format_tensor_type(run_shapes[name], graph.inputs[name].dtype)}" for name in guessed
        )
        notes.append(f"The file leaves sizes open. Assuming {assumed}; give shapes to change that.")
    if repeats > 1:
        notes.append(f"The file was saved for a batch of 1, so its graph runs {repeats} times per call.")
    faulty = frozenset([*failures, *(node.name for node in unsupported)])
    return PartialInference(run_shapes, repeats, bool(guessed), inferred, faulty, notes)


def _complete_shapes(
    model: BaseModel, graph: Graph, given: Shapes | None
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """Return every input's shape, and the inputs whose shape is the first guess that the ops accept."""
    given = as_dict(given, model.inputs, "shapes")
    with suppress(InputError):
        return model.input_shapes(given), []
    candidates = generate_candidate_shapes(
        lambda *sizes: model.input_shapes({**fill_dynamic_dimensions(graph, *sizes), **given})
    )
    guessed = [name for name, x in graph.inputs.items() if name not in given and None in (x.shape or ())]
    for shapes in candidates:
        with suppress(Error):
            infer(graph, get_row_shapes(graph, shapes), model.options)
            return shapes, guessed
    return candidates[0], guessed


def _remove_nodes(graph: Graph, nodes: set[Node]) -> Graph:
    """Inference skips the nodes that read the results of the removed `nodes`."""
    return graph.map_nodes(lambda node: None if node in nodes else node)


def _infer_around_failures(
    graph: Graph, shapes: dict[str, tuple[int, ...]], options: Options
) -> tuple[ShapeInferenceResult, dict[str, str]]:
    failures: dict[str, str] = {}
    for _ in range(_MAX_FAILURES):
        try:
            return infer(graph, shapes, options).inferred, failures
        except Error as error:
            failed_nodes = [node for node in graph.nodes if str(error).startswith(f"{node}:")]
            failures[failed_nodes[0].name if failed_nodes else ""] = str(error)
            graph = _remove_nodes(graph, set(failed_nodes))
    return ShapeInferenceResult(), failures


def sample_feeds(model: BaseModel, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
    random, feeds = np.random.default_rng(0), {}
    for name, shape in _complete_shapes(model, model.runnable, shapes)[0].items():
        dtype = model.inputs[name].dtype
        if dtype.kind == "f":
            feeds[name] = random.random(shape, np.float32).astype(dtype, copy=False)
        elif dtype.itemsize == 1:
            feeds[name] = random.integers(0, 128, shape, dtype)
        else:  # wider integers are ids, masks or lengths, for which 1 is nearly always valid
            feeds[name] = np.ones(shape, dtype)
    return feeds


def prepare_feeds(model: BaseModel, feeds: Any) -> dict[str, np.ndarray]:
    """Return validated arrays from a dict, from one array for a single input, or from None for noise."""
    if feeds is None:
        return sample_feeds(model)
    if not isinstance(feeds, Mapping):
        if len(model.inputs) != 1:
            raise InputError(f"expected a dict of arrays named {list(model.inputs)}, got one array")
        feeds = dict.fromkeys(model.inputs, feeds)
    check_names(feeds, model.inputs, ())
    return {name: as_array(name, value, model.inputs[name]) for name, value in feeds.items()}


def iterate_feeds(model: BaseModel, data: Any) -> Iterator[dict[str, np.ndarray]]:
    """Yield checked feeds from an iterable of what `prepare_feeds` takes, or from one such value."""
    is_iterable = isinstance(data, Iterable) and not isinstance(data, Mapping) and not hasattr(data, "shape")
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        rank = len(next((spec.shape for spec in model.inputs.values()), None) or ())
        is_iterable = hasattr(data[0], "shape") and len(data[0].shape) == rank  # otherwise it is one array
    batch_count = 0
    for feeds in data if is_iterable else [data]:
        batch_count += 1
        yield prepare_feeds(model, feeds)
    if not batch_count:
        raise InputError("expected at least one set of feeds, got an empty iterable")


def get_shapes(feeds: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}
