"""The token embeddings. MNN keeps them outside the graph, whose input is their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.format.encodings import BlockCodes
from mnnjax.frontend.io.files import check_is_downloaded, read_file
from mnnjax.lowering.kernels.library.packed_weights import PackedMatrices, find_format, pack_codes
from mnnjax.lowering.kernels.target import AVX2
from mnnjax.runtime.llm.config import Config
from mnnjax.runtime.llm.weight_file import WeightFile, open_weight_file

_LOCATION_KEYS = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block", "alpha_dtype")


@dataclass(frozen=True)
class Embeddings:
    row_count: int
    look_up: Callable[[np.ndarray], np.ndarray]  # token ids to float32 rows

    @staticmethod
    def from_matrices(matrices: PackedMatrices) -> Embeddings:
        return Embeddings(matrices.column_count, matrices.decode_columns)


class TableLocation(NamedTuple):
    """A quantized table is in the weight file, or in a file of its own if `weight_offset` is 0."""

    weight_offset: int
    alpha_offset: int
    alpha_size: int
    bits: int
    block_size: int
    has_half_scales: bool


def find_table(config: Config) -> TableLocation | None:
    """Return None for a bfloat16 table."""
    if not (entry := config.values.get("tie_embeddings")):
        return None
    values = [entry.get(key) for key in _LOCATION_KEYS] if isinstance(entry, dict) else entry
    if (
        not isinstance(values, list)
        or len(values) < 5
        or any(type(x) is not int or x < 0 for x in values[:5])
    ):
        raise FormatError(f"expected the integers {_LOCATION_KEYS[:5]} in tie_embeddings, got {entry!r}")
    if not (1 <= values[3] <= 8 or values[3] == 16):
        raise UnsupportedError(f"expected embeddings of 1 to 8 or 16 bits, got {values[3]}")
    return TableLocation._make([*values[:5], values[5:6] in (["fp16"], [1])])


def read_table(file: WeightFile, location: TableLocation, width: int, row_count: int) -> Embeddings:
    """`row_count` is used only for float16, whose extent the location doesn't give."""
    bits, offset = location.bits, location.weight_offset
    if bits == 16:
        row_count = row_count if offset else file.size // (2 * width)
        table = file.read_parts("", (offset, 2 * row_count * width))[0].view("<f2").reshape(row_count, width)
        return Embeddings(row_count, lambda ids: table[ids].astype(np.float32))
    scale_dtype = np.dtype("<f2" if location.has_half_scales else "<f4")
    data, alpha = file.read_parts("", (offset, location.alpha_offset - offset, location.alpha_size))
    count, alpha = (
        len(data) * 8 // bits,
        alpha[: len(alpha) - len(alpha) % scale_dtype.itemsize].view(scale_dtype),
    )
    block_size = location.block_size or width
    while width % block_size:  # as the exporter does
        block_size //= 2
    if not count or count % width or len(alpha) not in (count // block_size, 2 * count // block_size):
        raise FormatError(f"{count} embedding codes and {len(alpha)} scales don't form rows of {width}")
    scales = (alpha,) if len(alpha) == count // block_size else (alpha[1::2], alpha[::2])
    codes = BlockCodes(data, count, bits, -(1 << bits - 1), *scales)
    if not find_format(codes, count // width):
        raise UnsupportedError(f"embedding blocks of {block_size} {bits}-bit codes don't fill 32-bit words")
    return Embeddings.from_matrices(pack_codes([codes], count // width, (count // width, width), AVX2))


def read_embedding_file(config: Config, width: int) -> Embeddings:
    """Read a table that isn't tied to the output layer."""
    if location := find_table(config):
        path = config.resolve_file("embedding_file", f"embeddings_int{location.bits}.bin")
        if not path.is_file():
            raise FormatError(f"the embedding file {str(path)!r} is missing")
        with open_weight_file(path) as file:
            return read_table(file, location, width, 0)
    path = config.resolve_file("embedding_file", "embeddings_bf16.bin")
    data = read_file(path)
    check_is_downloaded(data, repr(str(path)))
    if not data or len(data) % (2 * width):
        raise FormatError(f"expected rows of {width} bfloat16 values in {str(path)!r}, got {len(data)} bytes")
    table = np.frombuffer(data, ml_dtypes.bfloat16).reshape(-1, width)
    return Embeddings(len(table), lambda ids: table[ids].astype(np.float32))
