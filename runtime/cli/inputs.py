"""Turns the files named on the command line into a model's inputs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from mnnjax.frontend.errors import InputError
from mnnjax.runtime.cli.images import Preprocessing
from mnnjax.runtime.cli.options import Shapes, parse_shapes
from mnnjax.runtime.interface.feeds import as_array, check_names
from mnnjax.runtime.model import Model

_Files = Annotated[
    list[str] | None,
    Argument(metavar="[NAME=]FILE", help="Inputs: .npy, .npz or images. Without any, seeded noise."),
]


@dataclass
class Inputs:
    feeds: dict[str, np.ndarray] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # the images, in the order of the batch
    notes: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class InputOptions:
    files: _Files = None
    shapes: Shapes = None
    images: Preprocessing

    def read(self, model: Model) -> Inputs:
        return read_inputs(model, self.files, self.shapes, self.images)

    @property
    def directory(self) -> Path | None:
        """The directory, if one is given instead of files."""
        return (
            Path(self.files[0])
            if self.files and len(self.files) == 1 and os.path.isdir(self.files[0])
            else None
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in any error. NumPy and Pillow raise many kinds for a corrupt one."""
    try:
        yield
    except Exception as error:
        raise InputError(f"can't use {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None


def read_inputs(
    model: Model, files: list[str] | None, shape_texts: list[str] | None, preprocessing: Preprocessing
) -> Inputs:
    """Files without a name go to the inputs in order. Several files for one input make a batch."""
    shapes = parse_shapes(model, shape_texts)
    check_names(shapes, model.inputs, ())
    named = sorted((_parse_file_argument(model, text) for text in files or ()), key=lambda file: not file[0])
    if preprocessing != Preprocessing() and all(path.suffix.lower() in (".npy", ".npz") for _, path in named):
        raise InputError("options such as --mean, --std and --resize apply to images, and no input is one")
    if not named:
        return Inputs(model.sample_feeds(shapes), notes=["No input was given, so this is seeded noise."])
    inputs = Inputs()
    parts: dict[str, list[np.ndarray]] = {}
    for name, path in named:
        with reading(path):
            if path.suffix.lower() == ".npz":
                arrays = _read_named_arrays(model, path, name)
            else:
                name = name or _find_unfilled_input(model, parts)
                if path.suffix.lower() == ".npy":
                    arrays = {name: np.load(path)}
                else:
                    spec = replace(model.inputs[name], shape=shapes.get(name, model.inputs[name].shape))
                    model.options.limits.check_tensor(spec.shape or (), spec.dtype.itemsize, "resizing it")
                    arrays = {name: preprocessing.read_image(path, spec)}
                    inputs.files.append(str(path))
                    inputs.notes = [preprocessing.describe()] if spec.dtype.kind == "f" else []
            for key, array in arrays.items():
                parts.setdefault(key, []).append(as_array(key, array, model.inputs[key]))
    inputs.feeds = {name: _concatenate_batch(name, arrays) for name, arrays in parts.items()}
    for name in shapes.keys() & inputs.feeds:
        if (found := inputs.feeds[name].shape)[1:] != shapes[name][1:]:
            raise InputError(
                f"--shape gives {name!r} as {list(shapes[name])}, but its file has {list(found)}"
            )
    return inputs


def _parse_file_argument(model: Model, text: str) -> tuple[str, Path]:
    """The input and the path in NAME=FILE, either of which may hold an equals sign; "" for no name."""
    if "=" not in text or os.path.exists(text):
        return "", Path(text)
    names = [name for name in model.inputs if text.startswith(f"{name}=")] or [text.partition("=")[0]]
    check_names(names, model.inputs, ())
    name = max(names, key=len)
    return name, Path(text[len(name) + 1 :]).expanduser()


def _find_unfilled_input(model: Model, filled: dict[str, list[np.ndarray]]) -> str:
    free = [name for name in model.inputs if name not in filled or len(model.inputs) == 1]
    if not free:
        raise InputError(
            f"the inputs {list(model.inputs)} all have a file; write NAME=FILE to add to a batch"
        )
    return free[0]


def _read_named_arrays(model: Model, path: Path, name: str) -> dict[str, np.ndarray]:
    """The arrays named after inputs, with or without "in:"; or the only array, for the only input."""
    input_names = [name] if name else list(model.inputs)
    with np.load(path) as archive:
        keys = {name: key for name in input_names for key in (f"in:{name}", name) if key in archive.files}
        if not keys and len(input_names) == len(archive.files) == 1:
            keys = {input_names[0]: archive.files[0]}
        if not keys:
            raise InputError(f"it holds the arrays {archive.files}, but the model takes {input_names}")
        return {name: archive[key] for name, key in keys.items()}


def read_archive(path: Path) -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as archive:
        return dict(archive)


def _concatenate_batch(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    if len({array.shape[1:] for array in arrays}) > 1 or not all(array.ndim for array in arrays):
        shapes = [list(array.shape) for array in arrays]
        raise InputError(f"the files for {name!r} have the shapes {shapes}, which don't make a batch")
    return np.concatenate(arrays)


def read_labels(path: Path) -> list[str]:
    """Return one label per line. Whitespace can be a label, and only CR and LF end a line."""
    with reading(path):
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text; save it with that encoding") from None
    return [line.strip(" \t") or line for line in text.removesuffix("\n").split("\n")]
