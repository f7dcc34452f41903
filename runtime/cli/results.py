"""Reports and saves what a run gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import format_tensor_type
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.runtime.cli.directories import InputDirectory
from mnnjax.runtime.cli.inputs import Inputs
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Column, Figure, Table
from mnnjax.runtime.workbench.report import Report

Arrays = Mapping[str, np.ndarray]

_RANKED_ROWS = 1000  # a longer first axis counts boxes or tokens, not images
_FILE = Column("file", "File")
_TENSOR_COLUMNS = [
    Column("tensor", "Tensor"),
    Column("type", "Type"),
    *(Column(key, key.title(), formats.number) for key in ("min", "max", "mean")),
    Column("not_finite", "NaN or inf", lambda count: formats.integer(count) if count else ""),
]
_TOP_COLUMNS = [
    _FILE,
    Column("row", "Row"),
    Column("class", "Class"),
    Column("label", "Label"),
    Column("score", "Score", "{:.4g}".format, bar=True),
]


def run_report(inputs: Inputs, outputs: Arrays, top: int, labels: Sequence[str] | None) -> Report:
    tables = [
        Table("inputs", "Inputs", _TENSOR_COLUMNS, _compute_statistics(inputs.feeds)),
        Table("outputs", "Outputs", _TENSOR_COLUMNS, _compute_statistics(outputs)),
        _build_top_table(top, _rank_classes(outputs, top, labels, inputs.files)),
    ]
    return Report("Run", tables=tables, notes=inputs.notes)


def report_directory(
    directory: InputDirectory,
    results: Iterable[tuple[str, Arrays]],
    top: int,
    labels: Sequence[str] | None,
    output_path: Path | None,
) -> Report:
    """Report each file's outputs. They are saved to `output_path`, if given, as `FILE/OUTPUT`."""
    statistics, ranked = [], []
    saved: dict[str, np.ndarray] = {}
    for file, outputs in results:
        statistics += [row | {"file": file} for row in _compute_statistics(outputs)]
        ranked += [row | {"file": file} for row in _rank_classes(outputs, top, labels, ())]
        if output_path:
            saved |= {f"{file}/{name}": array for name, array in outputs.items()}
    if output_path and saved:
        save_arrays(output_path, saved)
    figures = [Figure("file_count", "Files", len(directory.names), formats.integer)]
    tables = [
        Table("outputs", "Outputs", [_FILE, *_TENSOR_COLUMNS], statistics),
        _build_top_table(top, ranked),
        Table("failures", "Skipped", [_FILE, Column("error", "Error")], directory.failures),
    ]
    return Report("Run", figures, tables, directory.notes)


def _rank_classes(
    outputs: Arrays, top: int, labels: Sequence[str] | None, files: Sequence[str]
) -> list[dict[str, Any]]:
    scores = {name: rows for name, array in outputs.items() if (rows := _as_class_scores(array)) is not None}
    counts = {name: rows.shape[1] for name, rows in scores.items()}
    labels = None if labels is None else _fit_labels(labels, counts)
    return [
        {"tensor": name} | entry
        for name, rows in scores.items()
        for entry in _select_top_classes(rows, top, labels, files)
    ]


def _build_top_table(top: int, rows: list[dict[str, Any]]) -> Table:
    tensor = Column("tensor", "Tensor", detail=len({row["tensor"] for row in rows}) == 1)
    return Table("top", f"Top {top}", [tensor, *_TOP_COLUMNS], rows)


def _fit_labels(labels: Sequence[str], class_counts: Mapping[str, int]) -> Sequence[str]:
    """Drop trailing blank lines until the label count is an output's class count."""
    count = len(labels)
    while count not in class_counts.values():
        if not count or labels[count - 1].strip():
            raise InputError(f"the label file has {count} lines, but the outputs' classes are {class_counts}")
        count -= 1
    return labels[:count]


def _compute_statistics(arrays: Arrays) -> list[dict[str, Any]]:
    rows = []
    for name, array in arrays.items():
        finite = array[np.isfinite(array)]
        row = {"tensor": name, "type": format_tensor_type(array.shape, array.dtype), "shape": array.shape}
        if finite.size:
            row |= {"min": finite.min().item(), "max": finite.max().item(), "mean": finite.mean(dtype=float)}
        rows.append(row | {"not_finite": array.size - finite.size, "alert": finite.size < array.size})
    return rows


def _as_class_scores(array: np.ndarray) -> np.ndarray | None:
    """[rows, classes] for an output with one long axis after the batch, such as [1,1000,1,1]."""
    array = np.atleast_2d(array)
    classes = math.prod(array.shape[1:])
    if array.dtype == np.int32 or classes < 2 or classes not in array.shape[1:] or len(array) > _RANKED_ROWS:
        return None
    return array.reshape(len(array), classes).astype(float)


def _select_top_classes(
    scores: np.ndarray, count: int, labels: Sequence[str] | None, files: Sequence[str]
) -> list[dict[str, Any]]:
    return [
        {
            "file": files[row] if len(files) == len(scores) > 1 else None,
            "row": row,
            "class": index,
            "label": labels[index] if labels and len(labels) == len(values) else None,
            "score": values[index],
        }
        for row, values in enumerate(scores)
        for index in np.argsort(-values, kind="stable")[:count].tolist()
    ]


def save_arrays(path: Path, arrays: Arrays) -> None:
    suffix = path.suffix.lower()
    if suffix != ".npz" and (suffix != ".npy" or len(arrays) != 1):
        raise InputError(f"can't save {len(arrays)} arrays as {path.name!r}: use .npz, or .npy for one array")
    with open_atomic(path) as file:
        if suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with ZipFile(file, "w") as archive:  # `np.savez` would take a tensor called "file" for its argument
            for name, array in arrays.items():
                with archive.open(f"{_escape_member_name(name)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _escape_member_name(name: str) -> str:
    """Escape `..` components, so that extracting the archive can't write outside its directory."""
    return formats.escape_controls(name).replace("../", "%2E%2E/").replace("..\\", "%2E%2E\\")
