"""The formats that `Model.export` writes."""

import os
from enum import StrEnum, auto
from pathlib import Path

from mnnjax.frontend.errors import InputError


class Format(StrEnum):
    MNNJAX = auto()
    JAX = auto()
    STABLEHLO = auto()
    MNN = auto()


_SUFFIXES = {f".{each}": each for each in Format} | {".mlir": Format.STABLEHLO}


def select_format(path: str | os.PathLike[str], format: str | None) -> Format:
    """Return `format`, or if it is None, the format that the suffix of `path` names."""
    if format is None:
        return _SUFFIXES.get(Path(path).suffix.lower(), Format.MNNJAX)
    if format not in list(Format):
        raise InputError(f"format must be one of {tuple(map(str, Format))}, got {format!r}")
    return Format(format)
