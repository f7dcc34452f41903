"""Weights stored in a file beside the model."""

import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.io.files import check_is_downloaded, read_file


class ExternalFiles:
    """Reads each weight file once, whole, so that a later change to it can't reach a loaded model."""

    def __init__(self, model_path: Path | None) -> None:
        self.model_path = model_path
        self.contents: dict[str, bytes | memoryview] = {}  # by the name that ops give; "" is the default file
        self._by_path: dict[Path, memoryview] = {}  # several names can resolve to one path

    @property
    def size(self) -> int:
        """The bytes read so far."""
        return sum({id(data): len(data) for data in self.contents.values()}.values())

    def read_parts(self, name: str, extent: Sequence[int]) -> list[np.ndarray]:
        """Return the byte arrays that (offset, size, size, ...) describes."""
        if name not in self.contents:
            self.contents[name] = self._read(name)
        data = np.frombuffer(self.contents[name], np.uint8)
        bounds = list(accumulate(extent))
        if min(extent) < 0 or bounds[-1] > len(data):
            raise FormatError(
                f"the weight file has {len(data):,} bytes but needs {bounds[-1]:,}; "
                "it is truncated, or belongs to another model"
            )
        return [data[start:end] for start, end in pairwise(bounds)]

    def _read(self, name: str) -> memoryview:
        path = self._locate(name)
        if path not in self._by_path:
            try:
                self._by_path[path] = read_file(path)
            except FormatError as error:
                raise FormatError(f"{error}; the model's weight file must lie beside it") from None
            check_is_downloaded(self._by_path[path], "the weight file")
        return self._by_path[path]

    def _locate(self, name: str) -> Path:
        """Return the real path, which neither a name nor a link may lead out of the model's directory."""
        if self.model_path is None:
            raise FormatError("the model keeps its weights in a separate file; load it by path, not as bytes")
        directories = [_resolve_path(self.model_path.parent)]
        if not name:  # download caches link both files into one store
            name = self.model_path.name + ".weight"
            directories.append(_resolve_path(self.model_path).parent)
        if "\0" in name:
            raise FormatError(f"the weight file's name {name!r} is not a path")
        path = _resolve_path(directories[0] / name)
        if not any(map(path.is_relative_to, directories)):
            raise FormatError(
                f"the weight file {name!r} leads outside the model's directory; only files inside it are read"
            )
        return path


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it never raises on a loop of links
