"""Reads a weight file once, layer by layer, so that each layer can be freed as soon as it is repacked."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, override

import numpy as np
from blake3 import blake3

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.format.external import ExternalFiles
from mnnjax.frontend.graph import Node
from mnnjax.frontend.io.files import check_is_downloaded
from mnnjax.frontend.io.memory import ALIGNMENT
from mnnjax.lowering.kernels.library.packed_weights import PackedMatrices, list_codes, pack_codes
from mnnjax.lowering.kernels.target import Target

_MAPPED_BYTES = 1 << 16  # a larger part gets pages of its own, which return to the system when it is freed
_ARENA_BYTES = 64 << 20
_MAX_READ_FACTOR = 4  # bounds the memory of a graph whose layers all name one range


class WeightFile(ExternalFiles):
    """Copies each requested range, so that a later change to the file can't reach a loaded model."""

    def __init__(self, file: BinaryIO | None) -> None:
        super().__init__(None)
        self._file, self._size = file, os.fstat(file.fileno()).st_size if file else 0
        self._read_byte_count, self._hash = 0, blake3()
        self._ranges: list[tuple[int, range]] = []  # the file offset and the addresses of each copy

    @property
    def size(self) -> int:
        return self._size

    @property
    def digest(self) -> bytes:
        """A cryptographic hash of all that has been read."""
        return self._hash.digest()

    @override
    def read_parts(self, name: str, extent: Sequence[int]) -> list[np.ndarray]:
        if name:
            raise UnsupportedError(f"expected weights in the export's llm_weight, got the file {name!r}")
        bounds = list(accumulate(extent))
        if self._file is None:
            raise FormatError("the export's weight file (llm_weight) is missing")
        if min(extent) < 0 or bounds[-1] > self._size:
            raise FormatError(
                f"expected at least {bounds[-1]:,} bytes in {self._file.name!r}, got {self._size:,}; "
                "it is truncated, or belongs to another model"
            )
        self._read_byte_count += bounds[-1] - bounds[0]
        if self._read_byte_count > _MAX_READ_FACTOR * self._size:
            raise FormatError(f"the layers' ranges in {self._file.name!r} overlap")
        return [self._read_range(self._file, start, stop - start) for start, stop in pairwise(bounds)]

    def _read_range(self, file: BinaryIO, offset: int, size: int) -> np.ndarray:
        array = np.frombuffer(
            mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size > _MAPPED_BYTES else bytearray(size),
            np.uint8,
        )
        file.seek(offset)
        if file.readinto(array.data) != size:  # type: ignore[attr-defined]
            raise FormatError(f"{file.name!r} changed while it was being read")
        self._hash.update(array.data)
        self._ranges.append((offset, range(array.ctypes.data, array.ctypes.data + size)))
        return array

    def find_offset(self, view: np.ndarray) -> int | None:
        """Return the position in the file of a view of a result of `read_parts`."""
        address = view.ctypes.data
        return next(
            (offset + address - each.start for offset, each in self._ranges[::-1] if address in each), None
        )


@contextmanager
def open_weight_file(path: Path) -> Iterator[WeightFile]:
    """A missing file is an error only when a range is requested."""
    if not path.is_file():
        yield WeightFile(None)
        return
    try:
        with path.open("rb") as file:
            check_is_downloaded(memoryview(file.read(512)), repr(str(path)))
            yield WeightFile(file)
    except OSError as error:
        raise FormatError(f"can't read {str(path)!r}: {error.strerror}") from None


class WeightPacker:
    """Packs layers into consecutive memory, so that prefetching runs on from one into the next."""

    def __init__(self, target: Target) -> None:
        self._target, self._free = target, np.empty(0, np.uint8)
        self.matrices: list[PackedMatrices] = []

    def _allocate(self, size: int) -> np.ndarray:
        if len(self._free) < size + ALIGNMENT:
            self._free = np.empty(max(size + ALIGNMENT, _ARENA_BYTES), np.uint8)
        array, self._free = np.split(self._free[-self._free.ctypes.data % ALIGNMENT :], [size])
        return array

    def pack_layer(self, node: Node) -> Node:
        """Return `node` without any reference to the file's codes, if the kernels can read them."""
        weight = node.weights.get("weight")
        is_stack = node.op == "ExpertLinear"
        is_linear = node.op == "Convolution" and weight is not None and weight.shape[2:] == (1, 1)
        if weight is None or not (is_stack or is_linear) or not (codes := list_codes(weight)):
            return node
        matrices = pack_codes(codes, weight.shape[is_stack], weight.shape, self._target, self._allocate)
        self.matrices.append(matrices)
        params = node.params if is_stack else replace(node.params, packed=None)
        return replace(
            node, params=params, weights={**node.weights, "weight": replace(weight, load=matrices)}
        )
