"""Reads a directory of images or arrays as one input per file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mnnjax.frontend.errors import Error, InputError
from mnnjax.runtime.cli.console import print_diagnostic
from mnnjax.runtime.cli.images import Preprocessing
from mnnjax.runtime.cli.inputs import Inputs, read_inputs
from mnnjax.runtime.model import Model
from mnnjax.runtime.progress import track_progress


class InputDirectory:
    """The images, .npy and .npz files under `directory`, sorted by path. Hidden files are skipped."""

    def __init__(
        self, directory: Path, model: Model, shapes: list[str] | None, images: Preprocessing
    ) -> None:
        self._directory, self._arguments = directory, (shapes, images)
        self._model = model
        suffixes = {".npy", ".npz", ".heic", *Image.registered_extensions()}
        self.names = sorted(
            name.as_posix()
            for path in directory.rglob("*")
            if (name := path.relative_to(directory)).suffix.lower() in suffixes
            and not any(part.startswith(".") for part in name.parts)
            and not path.is_dir()
        )
        if not self.names:
            raise InputError(f"{str(directory)!r} is not a directory with images, .npy or .npz files")
        self.failures: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def map_files[T](self, function: Callable[[Inputs], T], description: str) -> Iterator[tuple[str, T]]:
        """Yield each file's name and result. A file that raises an error is added to `failures` instead."""
        for name in track_progress(self.names, description):
            try:
                inputs = read_inputs(self._model, [str(self._directory / name)], *self._arguments)
                result = function(inputs)
            except Error as error:
                print_diagnostic("warning", f"skipped {name}: {error}")
                self.failures.append({"file": name, "error": str(error), "alert": True})
            else:
                self.notes = inputs.notes
                yield name, result

    def read_feeds(self) -> list[dict[str, np.ndarray]]:
        return [feeds for _, feeds in self.map_files(lambda inputs: inputs.feeds, "Reading")]
