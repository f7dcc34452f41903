"""Converts a TensorFlow Lite model."""

from pathlib import Path

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.schema.fields import Int8, Table, UInt32
from mnnjax.runtime.converter.process import run_converter
from mnnjax.runtime.model import Model

_MIRROR_PAD = 100


class _OperatorCode(Table):
    narrow_code: Int8 = 0
    custom_name: str = ""
    version: int = 1
    code: int = 0


class _Header(Table):
    """The leading fields of a TensorFlow Lite file's root table."""

    version: UInt32 = 0
    operators: tuple[_OperatorCode, ...] = ()


def convert_tflite(source: Path, data: memoryview, verify: bool) -> Model:
    codes = {max(operator.narrow_code, operator.code) for operator in read(data, _Header).operators}
    model = run_converter(source, "TFLITE")
    has_mode = any(node.op == "Padding" and node.params for node in model.graph.nodes)
    if verify and _MIRROR_PAD in codes and not has_mode:
        raise UnsupportedError("MNN's converter turns MIRROR_PAD into zero padding; convert from ONNX")
    return model
