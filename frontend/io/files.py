"""Reads files from disk, and recognizes the ones that are mistaken for models."""

import os
import re
import stat
from pathlib import Path

from mnnjax.frontend.errors import FormatError, LimitError
from mnnjax.frontend.io.memory import allocate_aligned

_CONVERT = "convert it first: mnnjax convert model.{} model.mnn"
_NO_GRAPH = "which holds weights but no graph; export the model as ONNX, and convert that"

# What a failed download leaves in place of a model or of its weights.
_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer; fetch the real file with `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|\?xml)": "a web page; download the raw file instead",
}
_OTHER_FORMATS = {
    rb"\Z": "empty; download or copy it again",
    rb"(?s).{4}TFL3": f"a TFLite model; {_CONVERT.format('tflite')}",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"an ONNX model; {_CONVERT.format('onnx')}",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz; pass the .mnn file itself",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    rb"(?s)BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar": "an archive; unpack it first",
    rb'(?s).{4}\0{4}\{\s*"': f"a safetensors file, {_NO_GRAPH}",
    rb"GGUF": f"a GGUF file, {_NO_GRAPH}",
    rb"\x80[\x02-\x05][^\0]": f"a Python pickle, {_NO_GRAPH}",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; export it as TFLite or ONNX, and convert that",
    rb"ML\xefR|(#loc.*\n)*module @": "StableHLO or other MLIR; pass the .mnn file that it was exported from",
    rb"\x89PNG|\xff\xd8\xff|\x93NUMPY": "an image or an array; pass the .mnn file itself",
    rb"[\t\n\r -~]{8}": "text, not a model; pass the binary .mnn file",
}


def read_file(path: Path) -> memoryview:
    """Return the contents of a regular file. A device or a pipe might never end."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise FormatError(f"{str(path)!r} is a directory; name the file inside it")
        if not stat.S_ISREG(mode):
            raise FormatError(f"{str(path)!r} is a device or a pipe, not a file")
        with path.open("rb") as file:
            data = allocate_aligned(os.fstat(file.fileno()).st_size).data
            return data[: file.readinto(data)].toreadonly()
    except (OSError, ValueError) as error:
        raise FormatError(f"can't read {str(path)!r}: {getattr(error, 'strerror', error)}") from None
    except MemoryError:
        raise LimitError(f"{str(path)!r} doesn't fit in memory") from None


def check_is_model(data: bytes | memoryview) -> None:
    """Raise FormatError, naming the format, if `data` starts like a file of another kind."""
    _reject_signatures(data, "the file", _PLACEHOLDERS | _OTHER_FORMATS)
    if len(data) >= 4 and int.from_bytes(data[:4], "little") > max(len(data), 1 << 16):
        raise FormatError("the file is not an MNN model: it may be encrypted, or a model's .weight file")


def check_is_not_jax_export(data: bytes | memoryview) -> None:
    """A `jax.export` artifact is a FlatBuffer too, without an identifier, that contains MLIR bytecode."""
    if re.search(rb"(?s)ML\xefR.{1,8}StableHLO", data):
        raise FormatError("the file is a jax.export artifact; open it with jax.export.deserialize") from None


def check_is_downloaded(data: memoryview, what: str) -> None:
    _reject_signatures(data, what, _PLACEHOLDERS)


def _reject_signatures(data: bytes | memoryview, what: str, signatures: dict[bytes, str]) -> None:
    for pattern, explanation in signatures.items():
        if re.match(pattern, data[:512]):
            raise FormatError(f"{what} is {explanation}")
