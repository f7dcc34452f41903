"""Compressed matrices in the kernels' layout. Their codes and scales keep the width that the file stores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mnnjax.frontend.format.encodings import BlockCodes, read_block_codes
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.io.derivation import record_derivation
from mnnjax.frontend.io.memory import allocate_aligned
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.target import Target

WORD_BITS = 32
_PACKED_WORDS_PER_STEP = 1 << 16  # bounds the temporary arrays of `pack_codes`


@dataclass(frozen=True)
class CodeFormat:
    """A weight is `(code + code_offset) * scale + zero`. A code of 16 bits is a float16.

    A *group* is the shortest run of one column's codes that fills whole words. Its first code is in the most
    significant bits of its first word.
    """

    bits: int
    code_offset: int
    has_half_scales: bool

    def __str__(self) -> str:
        return "float16" if self.bits == 16 else f"int{self.bits}"

    @property
    def group_size(self) -> int:
        return WORD_BITS // math.gcd(self.bits, WORD_BITS)

    @property
    def group_words(self) -> int:
        return self.group_size * self.bits // WORD_BITS

    @property
    def scale_words(self) -> int:
        """The words that hold one scale and one zero."""
        return 1 if self.has_half_scales else 2

    @property
    def scale_dtype(self) -> type:
        return np.float16 if self.has_half_scales else np.float32


@dataclass(frozen=True, eq=False)
class PackedMatrices:
    """Matrices of [column, term]. As the `load` of a Weight, it decodes them to `shape`."""

    # [matrix, panel, block, word, lane]: each block's scales, then its zeros, then its codes.
    words: np.ndarray = field(repr=False)
    format: CodeFormat
    panel: Panel
    column_count: int
    shape: tuple[int, ...]

    @property
    def block_size(self) -> int:
        return (self.words.shape[3] - self.format.scale_words) * WORD_BITS // self.format.bits

    def __call__(self) -> np.ndarray:
        columns = np.arange(self.column_count)
        matrices = [self.decode_columns(columns, index) for index in range(len(self.words))]
        return np.stack(matrices).reshape(self.shape)

    def decode_columns(self, columns: np.ndarray, matrix_index: int = 0) -> np.ndarray:
        """Return the float32 weights of `columns`, as [column, term]."""
        format, panel, words = self.format, self.panel, self.words[matrix_index]
        panels = columns // panel.width
        lanes = columns - np.minimum(panels * panel.width, self.column_count - panel.width)
        if panel.width % panel.lanes:  # the last vector overlaps the one before it
            lanes = lanes + (lanes >= panel.width - panel.lanes) * (-panel.width % panel.lanes)
        pairs = _view_rows(words[:, :, : format.scale_words], format.scale_dtype)[panels, :, :, lanes]
        scale, zero = pairs.astype(np.float32).transpose(2, 0, 1)[..., None]
        code_words = words[:, :, format.scale_words :]
        if format.bits == 16:
            codes = _view_rows(code_words, np.float16)[panels, :, :, lanes].astype(np.float32)
        else:
            bits = np.unpackbits(code_words[panels, :, :, lanes].astype(">i4", order="C").view(np.uint8), -1)
            powers = np.exp2(np.arange(format.bits - 1, -1, -1, dtype=np.float32))
            codes = (bits.reshape(-1, format.bits) @ powers).reshape(*bits.shape[:2], -1)
        return ((codes + np.float32(format.code_offset)) * scale + zero).reshape(len(columns), -1)


@dataclass(frozen=True)
class WeightStack:
    """The `load` of a Weight of [matrix, column, term] whose matrices are stored separately."""

    matrices: tuple[Weight, ...]

    def __call__(self) -> np.ndarray:
        return np.stack([matrix.load().reshape(matrix.shape[0], -1) for matrix in self.matrices])


def _view_rows(words: np.ndarray, dtype: type) -> np.ndarray:
    """View [panel, block, word, lane] as rows of `dtype` with the same number of lanes."""
    panel_count, block_count, _, lane_count = words.shape
    flat = words.reshape(panel_count, block_count, -1, copy=False)
    return flat.view(dtype).reshape(panel_count, block_count, -1, lane_count, copy=False)


def find_format(codes: BlockCodes, column_count: int) -> CodeFormat | None:
    """Return None unless each block lies in one column and fills whole words."""
    block_count = column_count if codes.scale is None else len(codes.scale)
    if block_count % column_count or codes.count % block_count:
        return None
    if codes.count // block_count * codes.bits % WORD_BITS:
        return None
    return CodeFormat(codes.bits, codes.code_offset, codes.scale is None or codes.scale.itemsize == 2)


def list_codes(weight: Weight) -> list[BlockCodes] | None:
    """Return the codes of each matrix of `weight`, if they are compressed alike and can stay so."""
    matrices = weight.load.matrices if isinstance(weight.load, WeightStack) else (weight,)
    found, layouts = [], set()
    for matrix in matrices:
        codes = matrix.packed and read_block_codes(matrix.packed)
        if not codes or codes.count != matrix.size or not (format := find_format(codes, matrix.shape[0])):
            return None
        found.append(codes)
        layouts.add((format, None if codes.scale is None else len(codes.scale)))
    return found if len(layouts) == 1 else None


def can_pack(weight: Weight) -> bool:
    return isinstance(weight.load, PackedMatrices) or list_codes(weight) is not None


def pack_codes(
    matrices: Sequence[BlockCodes],
    column_count: int,
    shape: tuple[int, ...],
    target: Target,
    allocate: Callable[[int], np.ndarray] = allocate_aligned,
) -> PackedMatrices:
    """Interleave the words of each panel's columns. `allocate(byte_count)` returns aligned memory."""
    first, format = matrices[0], find_format(matrices[0], column_count)
    assert format is not None
    panel = Panel.fit(column_count, target.register_count // 8, target.lanes)
    columns = np.reshape(panel.list_channels(column_count), (ceil_div(column_count, panel.width), -1))
    columns = np.pad(columns, [(0, 0), (0, target.lanes - panel.lanes)], "edge")
    block_count = 1 if first.scale is None else len(first.scale) // column_count
    block_words = format.scale_words + first.count * format.bits // (WORD_BITS * block_count * column_count)
    word_shape = (len(matrices), len(columns), block_count, block_words, columns.shape[1])
    words = allocate(4 * math.prod(word_shape)).view(np.int32).reshape(word_shape)
    step = ceil_div(_PACKED_WORDS_PER_STEP, math.prod(word_shape[2:]))
    for codes, matrix in zip(matrices, words, strict=True):
        for start in range(0, len(columns), step):
            _pack_panels(codes, format, column_count, columns[start:][:step], matrix[start:][:step])
    return PackedMatrices(words, format, panel, column_count, shape)


def _pack_panels(
    codes: BlockCodes, format: CodeFormat, column_count: int, columns: np.ndarray, words: np.ndarray
) -> None:
    def gather(array: np.ndarray, dtype: str | np.dtype) -> np.ndarray:
        selected = array.reshape(column_count, words.shape[1], -1)[columns]
        return selected.view(dtype).transpose(0, 2, 3, 1)

    pairs = _view_rows(words[:, :, : format.scale_words], format.scale_dtype)
    pairs[:, :, :1] = 1 if codes.scale is None else gather(codes.scale, codes.scale.dtype)
    pairs[:, :, 1:] = 0 if codes.zero is None else gather(codes.zero, codes.zero.dtype)
    if format.bits == 16:
        _view_rows(words[:, :, format.scale_words :], np.float16)[...] = gather(codes.data, "<f2")
    else:
        words[:, :, format.scale_words :] = gather(codes.data, ">i4")


_packed: WeakKeyDictionary[Weight, dict[Target, PackedMatrices]] = WeakKeyDictionary()


def get_packed_matrices(weight: Weight, column_count: int, target: Target) -> PackedMatrices:
    """Return a weight that `can_pack` in the kernels' layout, which is computed once for all programs."""
    if isinstance(weight.load, PackedMatrices):
        return weight.load
    by_target = _packed.setdefault(weight, {})
    arguments = list_codes(weight) or (), column_count, weight.shape, target
    if target not in by_target:
        by_target[target] = pack_codes(*arguments)
    record_derivation(by_target[target].words, _pack_words, *arguments)
    return by_target[target]


def _pack_words(*arguments: Any) -> np.ndarray:
    return pack_codes(*arguments).words
