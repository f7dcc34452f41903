"""The exported file: an uncompressed zip archive with a JSON manifest first. See docs/export.md.

Nothing is extracted, and no name from the file is used as a path.
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.io.memory import BlockAllocator
from mnnjax.runtime.cache.embedded import Build, EmbeddedEntries
from mnnjax.runtime.interface.symbolic_shapes import Sizes
from mnnjax.runtime.source import Source

FORMAT_VERSION = 2

_MANIFEST = "mnnjax.json"
_MODEL = "model.mnn"
_WEIGHTS = "weights/"
_NATIVE = "native/"
_HEADER = struct.Struct("<26xHH")  # a member's header ends with the lengths of its name and its extra field
_MANIFEST_BYTES = 1 << 20
MAX_SHAPES = 256

# What zipfile and json raise on corrupt input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Contents:
    source: Source
    options: Mapping[str, Any]  # those that differ from the defaults
    shapes: Sequence[Sizes]
    constraints: Sequence[str]
    build: Build
    blobs: Mapping[str, np.ndarray]  # the native part, which is read only with trust

    def get_embedded(self, allow_compile: bool = True) -> EmbeddedEntries | None:
        return EmbeddedEntries(self.build, self.blobs, allow_compile) if self.build.fingerprint else None


def write_container(file: BinaryIO, contents: Contents) -> None:
    files = contents.source.list_weight_files()
    portable = {_MODEL: contents.source.data}
    portable |= {f"{_WEIGHTS}{number}": data for number, (_, data) in enumerate(files)}
    manifest = {
        "format": FORMAT_VERSION,
        "options": contents.options,
        "shapes": contents.shapes,
        "constraints": contents.constraints,
        "weight_files": [names for names, _ in files],
        "checksums": {name: xxhash.xxh3_128_hexdigest(data) for name, data in portable.items()},
        "native": contents.build.fingerprint,
        "cpus": contents.build.cpus,
        "threads": contents.build.thread_count,
    }
    members: dict[str, Any] = {_MANIFEST: json.dumps(manifest, indent=1), **portable}
    members |= {_NATIVE + name: blob.data for name, blob in contents.blobs.items()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)


def is_export(file: Path | bytes) -> bool:
    try:
        if isinstance(file, Path) and not file.is_file():
            return False
        with _open_stream(file) as stream:
            start = stream.read(_HEADER.size + len(_MANIFEST))
    except OSError, ValueError:
        return False
    return start.startswith(b"PK\x03\x04") and start[_HEADER.size :] == _MANIFEST.encode()


def read_container(file: Path | bytes, *, trust: bool) -> Contents:
    """Without `trust`, the native members are not even read. Nor are those of format 1."""
    with _report_corruption(), _open_stream(file) as stream:
        members = _Members(stream)
        manifest = _read_manifest(members)
        checksums = manifest["checksums"]
        external: dict[str, memoryview] = {}
        for number, names in enumerate(manifest["weight_files"]):
            external |= dict.fromkeys(names, members.read_checked(f"{_WEIGHTS}{number}", checksums))
        return Contents(
            Source(members.read_checked(_MODEL, checksums), external),
            manifest["options"],
            manifest["shapes"],
            manifest["constraints"],
            Build(manifest["native"], tuple(manifest["cpus"]), manifest["threads"]),
            members.read_native() if trust and manifest["cpus"] else {},
        )


@contextmanager
def _report_corruption() -> Iterator[None]:
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        raise FormatError(f"the exported file is corrupt or truncated ({error}); copy it again") from None


def _open_stream(file: Path | bytes) -> BinaryIO:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


class _Members:
    """Reads members straight into their final buffers, which `zipfile` can't."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._allocator = stream, BlockAllocator()
        self.infos = {info.filename: info for info in zipfile.ZipFile(stream).infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in self.infos.values()):
            raise FormatError("the exported file has compressed members, so it was changed after export")
        if sum(info.file_size for info in self.infos.values()) > stream.seek(0, io.SEEK_END):
            raise ValueError("its members are larger than the file")

    def read(self, name: str) -> np.ndarray:
        self._stream.seek(self.infos[name].header_offset)
        self._stream.seek(sum(_HEADER.unpack(self._stream.read(_HEADER.size))), io.SEEK_CUR)
        return self._allocator.read(self._stream, self.infos[name].file_size)

    def read_native(self) -> dict[str, np.ndarray]:
        """These have checksums of their own, and corruption costs only a compile."""
        names = [name for name in self.infos if name.startswith(_NATIVE)]
        self._allocator = BlockAllocator(self.infos[name].file_size for name in names)
        return {name.removeprefix(_NATIVE): self.read(name) for name in names}

    def read_checked(self, name: str, checksums: Mapping[str, str]) -> memoryview:
        """A member that has none of the `checksums` is checked by the archive's CRC, which is slower."""
        data = self.read(name).data.toreadonly()
        if name in checksums:
            is_intact = xxhash.xxh3_128_hexdigest(data) == checksums[name]
        else:
            is_intact = zlib.crc32(data) == self.infos[name].CRC
        if not is_intact:
            raise ValueError(f"{name} fails its checksum")
        return data


def _read_manifest(members: _Members) -> dict[str, Any]:
    if members.infos[_MANIFEST].file_size > _MANIFEST_BYTES:
        raise ValueError("its manifest is too large")
    manifest = json.loads(bytes(members.read_checked(_MANIFEST, {})))
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int or manifest["format"] < 1:
        raise ValueError("its manifest has no format version")
    if manifest["format"] > FORMAT_VERSION:
        raise UnsupportedError(
            f"the export has format version {manifest['format']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade mnnjax"
        )
    schemas = {
        "options": {str: (str, int, float, [str])},
        "shapes": [{str: [(int, str)]}],
        "weight_files": [[str]],
        "native": {str: str},
        "constraints": [str],
        "checksums": {str: str},
        "cpus": [str],
        "threads": (int, type(None)),
    }
    if manifest["format"] == 1:
        manifest |= {"constraints": [], "checksums": {}, "cpus": [], "threads": None}
    manifest.setdefault("threads", None)
    for key, schema in schemas.items():
        if not _matches_schema(manifest.get(key), schema):
            raise ValueError(f"its manifest has no valid {key!r}")
    if len(manifest["shapes"]) > MAX_SHAPES:
        raise ValueError("its manifest lists too many shapes")
    return manifest


def _matches_schema(value: Any, schema: Any) -> bool:
    """`schema` is a type, a tuple of alternatives, or a list or dict of one schema."""
    if isinstance(schema, tuple):
        return any(_matches_schema(value, alternative) for alternative in schema)
    if isinstance(schema, list):
        return isinstance(value, list) and all(_matches_schema(item, schema[0]) for item in value)
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(_matches_schema(item, schema[str]) for item in value.values())
    return isinstance(value, schema)
