"""Decoders for MNN's compressed weights."""

import math
from typing import NamedTuple

import numpy as np

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.io.derivation import derive
from mnnjax.frontend.schema import PackedWeights, ScaleStorage

DENSE, SPARSE, HALF, RAW = 1, 2, 3, 4


class IntegerWeights(NamedTuple):
    """`values * scale + offset`, with one row of int8 values per group."""

    values: np.ndarray
    scale: np.ndarray
    offset: np.ndarray


class BlockCodes(NamedTuple):
    """Views of stored weights: `(code + code_offset) * scale + zero`, with a scale and a zero per block."""

    data: np.ndarray  # the bytes of the codes, most significant bit first
    count: int  # type: ignore[assignment]
    bits: int  # 16 means float16 values, without scales
    code_offset: int = 0
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None


def read_block_codes(packed: PackedWeights) -> BlockCodes | None:
    """Return dense weights without decoding them, or None for the encodings that need more than that."""
    stream = _Stream(packed)
    if packed.index is None and packed.type == HALF:
        return BlockCodes(stream.data[: len(stream.data) // 2 * 2], len(stream.data) // 2, 16)
    is_half = packed.scale_storage == ScaleStorage.FP16
    alpha = packed.alpha_fp16 if is_half else packed.alpha
    if packed.index is not None or packed.type != DENSE or packed.quant_scale != 1 or alpha is None:
        return None
    count, table = math.prod(stream.read_dims()), stream.read_table().astype(int)
    bits, alpha = _count_index_bits(table), alpha.view("<f2") if is_half else alpha
    if not np.array_equal(table, table[0] + np.arange(1 << bits)) or len(alpha) < 2:
        return None
    data, code_offset = stream.take((count * bits + 7) // 8), int(table[0])
    if not packed.read_type:
        return BlockCodes(data, count, bits, code_offset, alpha)
    zero, scale = alpha[: len(alpha) // 2 * 2].reshape(-1, 2).T
    code_offset -= (packed.a_min or -128) if packed.a_min <= 0 else 0
    return BlockCodes(data, count, bits, code_offset, scale, zero)


def read_weight_header(packed: PackedWeights) -> tuple[int, str]:
    """Return the number of weights and the encoding's name, read without decoding."""
    stream = _Stream(packed)
    if packed.index is not None:
        return packed.weight_size, "sparse float32"
    if packed.type == HALF:
        return len(stream.data) // 2, "float16"
    if packed.type == RAW:
        return len(stream.data), "int8"
    if packed.type == SPARSE:
        return math.prod(stream.read_dims()), "sparse int"
    if packed.type == DENSE:
        count, bits = math.prod(stream.read_dims()), _count_index_bits(stream.read_table())
        stream.take((count * bits + 7) // 8)
        return count, f"int{bits}"
    raise UnsupportedError(f"weight encoding {packed.type} is newer than mnnjax knows; upgrade mnnjax")


def is_integer(packed: PackedWeights) -> bool:
    return packed.index is None and packed.type != HALF


@np.errstate(all="ignore")
def decode(packed: PackedWeights) -> np.ndarray:
    """Return the flat float32 weights."""
    if packed.index is not None:
        values = _read_scales(packed)
        if len(values) != len(packed.index) or np.any(packed.index >= packed.weight_size):
            raise FormatError(f"expected {len(values)} sparse weight indices below {packed.weight_size}")
        weights = np.zeros(packed.weight_size, np.float32)
        weights[packed.index] = values
        return weights
    if packed.type == HALF:
        data = _Stream(packed).data
        return data[: len(data) // 2 * 2].view("<f2").astype(np.float32)
    values, scale, offset = decode_integers(packed)
    weights = values * scale[:, None]
    weights += offset[:, None]
    return weights.ravel()


@np.errstate(all="ignore")
def decode_integers(packed: PackedWeights) -> IntegerWeights:
    values, alpha = derive(_decode_values, packed), _read_scales(packed)

    old_raw = packed.type == RAW and packed.a_min == 0 and abs(packed.quant_scale) < 1e-6
    if packed.read_type or old_raw:
        offset, scale = alpha[: len(alpha) // 2 * 2].reshape(-1, 2).T
        if packed.a_min <= 0:
            offset = offset - np.float32(packed.a_min or -128) * scale
    else:
        offset, scale = np.zeros_like(alpha), alpha
    if not (packed.has_scale_int or old_raw):
        offset, scale = offset * np.float32(packed.quant_scale), scale * np.float32(packed.quant_scale)
    if not 0 < len(scale) <= len(values) or len(values) % len(scale):
        raise FormatError(f"{len(values)} quantized weights don't divide among {len(scale)} scales")
    return IntegerWeights(values.reshape(len(scale), -1), scale, offset)


@np.errstate(all="ignore")
def _decode_values(packed: PackedWeights) -> np.ndarray:
    stream = _Stream(packed)
    if packed.type == RAW:
        return stream.data.view(np.int8)
    if packed.type == DENSE:
        return stream.read_indexed(math.prod(stream.read_dims()))[0]
    return _decode_sparse(stream, _read_scales(packed))


def _read_scales(packed: PackedWeights) -> np.ndarray:
    half = packed.scale_storage == ScaleStorage.FP16
    stored = packed.alpha_fp16 if half else packed.alpha
    if stored is None:
        raise FormatError("quantized weights have no scales")
    return stored.view("<f2").astype(np.float32) if half else stored


def _decode_sparse(stream: _Stream, alpha: np.ndarray) -> np.ndarray:
    dims = stream.read_dims()
    entry_count, step_bits = stream.read_number("<u4"), stream.read_number("u1")
    positions = np.cumsum(stream.read_bits(entry_count, step_bits), dtype=np.int64)
    entries, bits = stream.read_indexed(entry_count)
    values = np.zeros(math.prod(dims), np.int8)
    if len(alpha) == 2 * dims[0] > 0:  # asymmetric: gaps hold the step nearest to zero
        base, scale = alpha.reshape(-1, 2).T
        steps = np.divide(-base, scale, out=np.zeros_like(base), where=scale > 1e-6)
        gap = np.trunc(steps + np.copysign(0.5, steps)).astype(np.int64) - (1 << (bits - 1))
        values.reshape(dims[0], -1)[:] = gap.astype(np.int8)[:, None]
    if entry_count and positions[-1] >= len(values):
        raise FormatError(f"expected sparse weight indices below {len(values)}, got {positions[-1]}")
    values[positions] = entries
    return values


def _count_index_bits(table: np.ndarray) -> int:
    return max(1, (len(table) - 1).bit_length())


class _Stream:
    """A cursor over the packed buffer."""

    def __init__(self, packed: PackedWeights) -> None:
        self.data = np.zeros(0, np.uint8) if packed.buffer is None else packed.buffer.view(np.uint8)
        self.dim_type = "<u4" if packed.shape_int32 else "<u2"

    def take(self, size: int) -> np.ndarray:
        if size > len(self.data):
            raise FormatError(f"quantized weights need {size:,} more bytes but have {len(self.data):,}")
        taken, self.data = self.data[:size], self.data[size:]
        return taken

    def read_number(self, dtype: str) -> int:
        return int(self.take(np.dtype(dtype).itemsize).view(dtype)[0])

    def read_dims(self) -> list[int]:
        rank = self.read_number("u1")
        if not 1 <= rank <= 4:
            raise FormatError(f"expected quantized weights of 1 to 4 axes, got {rank}")
        return [self.read_number(self.dim_type) for _ in range(rank)]

    def read_table(self) -> np.ndarray:
        return np.sort(self.take(self.read_number("u1") or 256).view(np.int8))

    def read_bits(self, count: int, bits: int) -> np.ndarray:
        """Read `count` numbers of `bits` bits each, most significant bit first."""
        if not 1 <= bits <= 8:
            raise FormatError(f"expected quantized weights of 1 to 8 bits, got {bits}")
        data = self.take((count * bits + 7) // 8)
        if bits == 8:
            return data
        # Every `bits` bytes hold eight numbers; each lies within two neighboring bytes.
        blocks = np.pad(data, (0, -len(data) % bits)).reshape(-1, bits)
        numbers = np.empty((len(blocks), 8), np.uint8)
        for index in range(8):
            byte, skipped = divmod(index * bits, 8)
            pair = blocks[:, byte].astype(np.uint16) << 8 | blocks[:, min(byte + 1, bits - 1)]
            numbers[:, index] = pair >> (16 - skipped - bits) & (1 << bits) - 1
        return numbers.ravel()[:count]

    def read_indexed(self, count: int) -> tuple[np.ndarray, int]:
        """Read a table and `count` indices into it. Return the indexed values, and the bits per index."""
        table = self.read_table()
        indices = self.read_bits(count, _count_index_bits(table))
        if count and indices.max() >= len(table):
            raise FormatError(
                f"expected indices below {len(table)} in quantized weights, got {indices.max()}"
            )
        values = bytearray(indices.data).translate(table.tobytes().ljust(256))  # faster than indexing
        return np.frombuffer(values, table.dtype), _count_index_bits(table)
