"""A model's tensors against another model's, or against saved ones."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import Node
from mnnjax.frontend.graph.sources import get_source
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.interpreter.registry import get_lowering, is_supported
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.compiler.pipeline import merge_graph
from mnnjax.runtime.interface.subgraph import index_tensors
from mnnjax.runtime.workbench import formats, nodes
from mnnjax.runtime.workbench.columns import INDEX, TENSOR, TYPE
from mnnjax.runtime.workbench.content import Chart, Column, Figure, Row, Table
from mnnjax.runtime.workbench.counterparts import apply_fused_activations, find_reused_names
from mnnjax.runtime.workbench.metrics import ErrorSums
from mnnjax.runtime.workbench.onnx_reference import OnnxReference
from mnnjax.runtime.workbench.partial_inference import (
    get_shapes,
    infer_partially,
    iterate_feeds,
    prepare_feeds,
)
from mnnjax.runtime.workbench.probe import read_tensors
from mnnjax.runtime.workbench.report import Report

Arrays = Mapping[str, np.ndarray]

_FITTED_VALUES = 16  # fewer would fit anything
_RELATIVE = Column("relative", "Relative error", formats.error)
_COLUMNS = [
    INDEX,
    TENSOR,
    TYPE,
    _RELATIVE,
    Column("added", "Added here", formats.error, bar=True),
    Column("largest", "Max abs error", formats.error),
    Column("cosine", "Cosine", "{:.6f}".format, detail=True),
    Column("mismatch", "Mismatch"),
]


class Comparison(Report):
    """`first` is the row of the first tensor past the tolerance, or None. `worst` adds the most error."""

    def __init__(
        self, rows: list[dict[str, Any]], outputs: tuple[str, ...], tolerance: float, notes: list[str]
    ) -> None:
        self.first = next((row for row in rows if row["relative"] > tolerance), None)
        self.worst = max(rows, key=lambda row: row["added"]) if self.first else None
        if self.first and self.worst:
            self.first["alert"] = True
            notes = [f"First to diverge: {_describe_divergence(self.first)}", *notes]
            if self.worst is not self.first:
                notes.insert(1, f"Adds the most error: {_describe_divergence(self.worst)}")
        ends = [row for row in rows if row["tensor"] in outputs]
        output_error = max((row["relative"] for row in ends), default=None)
        figures = [
            Figure("first", "First to diverge", self.first and self.first["op"], absent="none"),
            Figure("output_error", "Output error", output_error, formats.error),
            Figure("tolerance", "Tolerance", tolerance, formats.error),
            Figure("tensor_count", "Tensors compared", len(rows), formats.integer),
        ]
        tables = [
            Table("outputs", "Outputs", [replace(c, bar=False) for c in _COLUMNS], ends),
            Table("tensors", "Tensors", _COLUMNS, rows),
        ]
        super().__init__("Comparison", figures, tables, notes, Chart(_RELATIVE, rows, logarithmic=True))


def _describe_divergence(row: Row) -> str:
    unseen = f" It may stem from {formats.join_values(row['unseen'])}, which had no counterpart to compare."
    cause = row["mismatch"] or f"relative error {formats.error(row['relative'])}"
    return f"{row['type']} {row['op']!r}, with {cause}." + (unseen if row["unseen"] else "")


def compare(model: BaseModel, reference: Any, feeds: Any = None, tolerance: float = 1e-3) -> Comparison:
    if isinstance(reference, BaseModel):
        return _compare_models(model, reference, feeds, tolerance)
    if isinstance(reference, str | os.PathLike) and Path(reference).suffix.lower() == ".onnx":
        source = OnnxReference(reference)
        batches = ((batch, source.evaluate(batch)) for batch in iterate_feeds(model, feeds))
        return compare_source_tensors(model, batches, tolerance)
    saved = _load_reference(reference)
    if feeds is None and not saved.keys() >= model.inputs.keys():
        raise InputError(
            f"expected the inputs {list(model.inputs)} as feeds or in the reference, got neither"
        )
    feeds = prepare_feeds(model, {name: saved[name] for name in model.inputs} if feeds is None else feeds)
    known = index_tensors(model.graph)
    expected = {known[name]: np.asarray(array) for name, array in saved.items() if name in known}
    errors, notes = _measure_errors(model, [(feeds, apply_fused_activations(model.graph, expected))])
    if unknown := [name for name in saved if name not in known]:
        notes.insert(0, f"Not in the model: {formats.join_values(unknown)}.")
    is_converted = get_source(model.graph.metadata) is not None
    reshaped = {name for name, error in errors.items() if is_converted and error.is_reshaped}
    return _build_comparison(model, errors, reshaped, tolerance, notes)


def compare_source_tensors(
    model: BaseModel, batches: Iterable[tuple[Arrays, Arrays]], tolerance: float
) -> Comparison:
    """Compare with pairs of feeds and the tensors that the model's source computed from them."""
    activated = ((feeds, apply_fused_activations(model.graph, tensors)) for feeds, tensors in batches)
    errors, notes = _measure_errors(model, activated)
    errors = {name: error for name, error in errors.items() if not error.is_reshaped or name in model.outputs}
    differing = {name for name, error in errors.items() if error.summarize()["relative"] > tolerance}
    return _build_comparison(model, errors, differing, tolerance, notes)


def _compare_models(model: BaseModel, reference: BaseModel, data: Any, tolerance: float) -> Comparison:
    reference_names = set(nodes.list_computed_tensors(reference.graph))
    names = [name for name in nodes.list_computed_tensors(model.graph) if name in reference_names]

    def evaluate_reference(feeds: Arrays) -> Arrays:
        shared = set(names)
        if model.options.skipped_rules() != reference.options.skipped_rules():
            shared &= _list_unmerged_tensors(model, feeds) & _list_unmerged_tensors(reference, feeds)
        return _compute_tensors(reference, feeds, [name for name in names if name in shared])

    batches = ((feeds, evaluate_reference(feeds)) for feeds in iterate_feeds(model, data))
    errors, notes = _measure_errors(model, batches)
    return _build_comparison(model, errors, set(), tolerance, notes)


def _measure_errors(
    model: BaseModel, batches: Iterable[tuple[Arrays, Arrays]]
) -> tuple[dict[str, ErrorSums], list[str]]:
    """Return the errors over pairs of feeds and expected tensors, and notes on them."""
    names, coded = nodes.list_computed_tensors(model.graph), {}
    errors = defaultdict[str, ErrorSums](ErrorSums)
    for feeds, expected in batches:
        compared = [name for name in names if name in expected]
        for name, actual in _compute_tensors(model, feeds, compared).items():
            other = expected[name]
            errors[name].add(_dequantize_by_fit(actual, other), _dequantize_by_fit(other, actual))
            if _is_code(actual, other) or _is_code(other, actual):
                coded[name] = True
    note = f"8-bit codes, with scales fitted to the other side's floats: {formats.join_values(list(coded))}."
    return errors, [note] if coded else []


def _build_comparison(
    model: BaseModel, sums: Mapping[str, ErrorSums], suspects: set[str], tolerance: float, notes: list[str]
) -> Comparison:
    """`suspects` are differing tensors whose name the converter may have given to another value."""
    if reused := find_reused_names(model.graph, sums, suspects):
        notes = [*notes, f"Not compared, as the converter reused their names: {formats.join_values(reused)}."]
    errors = {name: each.summarize() for name, each in sums.items() if name not in reused}
    if not errors:
        raise InputError(f"the reference shares no tensor with the model's, such as {list(model.outputs)}")
    if missing := [name for name in model.outputs if name not in errors]:
        notes = [*notes, f"Outputs with no counterpart: {formats.join_values(missing)}."]
    return Comparison(_build_rows(model.graph.nodes, errors), model.graph.outputs, tolerance, notes)


def _load_reference(reference: Any) -> Arrays:
    if isinstance(reference, Mapping):
        return reference
    if not isinstance(reference, str | os.PathLike):
        raise InputError(f"expected a model, a dict or an .npz or .onnx path, got {type(reference).__name__}")
    try:
        with np.load(reference) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(f"can't read {os.fspath(reference)!r} as an .npz file: {error}") from None


def _list_unmerged_tensors(model: BaseModel, feeds: Arrays) -> set[str]:
    """The tensors that the merges leave. Asking for any other would stop the merge that removes it."""
    inferred = infer_partially(model, get_shapes(feeds)).inferred
    return set(merge_graph(model.runnable, inferred, model.options).tensors())


def _compute_tensors(model: BaseModel, feeds: Arrays, names: list[str]) -> Arrays:
    """The outputs come from the model's usual program, so their errors are those that its users get."""
    inner = [name for name in names if name not in model.outputs]
    arrays = read_tensors(model, feeds, inner) | (model.run(feeds) if inner != names else {})
    return {name: arrays[name] for name in names}


def _is_code(array: np.ndarray, other: np.ndarray) -> bool:
    fits = array.shape == other.shape and array.size > 0
    return fits and array.dtype.name in ("int8", "uint8") and other.dtype.kind == "f"


def _dequantize_by_fit(array: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Older files hold codes without scales, so fit a line: per channel where there are values enough."""
    if not _is_code(array, floats):
        return array
    by_channel = array.ndim > 1 and array.size >= _FITTED_VALUES * array.shape[1]
    mean = partial(np.mean, axis=(0, *range(2, array.ndim)) if by_channel else None, keepdims=True)
    centered = array - mean(array)
    return centered * mean(centered * floats) / np.maximum(mean(centered**2), 1e-30) + mean(floats)


def _build_rows(order: tuple[Node, ...], errors: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each error beside what it adds to the largest error that reached its op."""
    carried: dict[str, float] = {}
    unseen: dict[str, list[str]] = {}  # the ops since the last compared tensors, nearest first
    rows = []
    for node in order:
        before = max((carried.get(name, 0.0) for name in node.inputs), default=0.0)
        earlier = list(dict.fromkeys(op for name in node.inputs for op in unseen.get(name, ())))
        lowering = get_lowering(node) if is_supported(node) else None
        passes_on = before and not earlier and lowering and not lowering.arithmetic  # a slice adds no error
        for name in node.outputs:
            if name not in errors:
                carried[name], unseen[name] = (
                    before,
                    [] if node.has(Trait.CONSTANT) else [node.name, *earlier],
                )
                continue
            carried[name] = relative = errors[name]["relative"]
            added = relative - before if relative > before and not passes_on else 0.0
            cells = {"tensor": name, "added": added, "unseen": earlier}
            rows.append(nodes.get_identity_cells(node) | cells | errors[name])
    return rows
