"""Converts ONNX and TensorFlow Lite models with MNN's own converter, and verifies the result."""

import os
from pathlib import Path
from typing import Any

from mnnjax.frontend.errors import FormatError, InputError
from mnnjax.frontend.io.files import check_is_downloaded, read_file
from mnnjax.runtime.model import Model


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str] | None = None,
    *,
    verify: bool = True,
    feeds: Any = None,
    tolerance: float | None = None,
) -> Model:
    """Convert the ONNX or TensorFlow Lite file `source`. Return the model, and save it to `target` if given.

    With `verify`, raises an error if the converter changed the model. An ONNX model is run on `feeds`, by
    default seeded noise, and each output's relative error must be at most `tolerance`.
    """
    from mnnjax.runtime.converter.onnx_import import convert_onnx
    from mnnjax.runtime.converter.tflite_import import convert_tflite

    source = Path(source)
    data = read_file(source)
    check_is_downloaded(data, "the file")
    if target is not None and os.path.exists(target) and source.samefile(target):
        raise InputError(f"{os.fspath(target)!r} is the source model itself; choose another target")
    if data[4:8] == b"TFL3":
        if feeds is not None or tolerance is not None:
            raise InputError("feeds and tolerance apply to ONNX models only")
        model = convert_tflite(source, data, verify)
    elif data[:1] == b"\x08" or source.suffix.lower() == ".onnx":
        model = convert_onnx(source, verify, feeds, tolerance)
    else:
        raise FormatError(f"{str(source)!r} is neither an ONNX nor a TensorFlow Lite model")
    if target is not None:
        model.save(target)
    return model
