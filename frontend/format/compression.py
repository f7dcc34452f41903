"""Encoders for MNN's compressed weights. `encodings` has the decoders."""

import math
from dataclasses import replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import InputError
from mnnjax.frontend.format import encodings
from mnnjax.frontend.format.weights import read_packed_weight
from mnnjax.frontend.graph import Node, Weight

FLOAT16_BITS = 16
_REFINEMENT_COUNT = 3


def compress_weight(node: Node, bits: int, block_size: int | None = None, *, symmetric: bool = False) -> Node:
    """Return the convolution `node` with its weight in `bits` bits, and one scale per channel and block.

    As in MNN's converter, a block is `block_size` input channels, if that divides their count.
    """
    weight, group_count = node.weights["weight"], node.params.common.output_count
    if bits == FLOAT16_BITS:
        if (halves := _round_to_float16(weight.load())) is None:
            return node
        return _replace_packed(
            node, s.PackedWeights(type=encodings.HALF, buffer=halves.ravel().view(np.int8))
        )
    if block_size and node.op == "Convolution" and weight.shape[1] % block_size == 0:
        group_count *= weight.shape[1] // block_size
    return _replace_packed(node, _encode_integers(node, group_count, bits, symmetric))


def compress_constant(weight: Weight) -> Weight:
    """Return `weight` rounded to float16, or unchanged if a value is out of that range."""
    halves = _round_to_float16(weight.load())
    if halves is None:
        return weight
    return Weight(weight.shape, weight.dtype, lambda: halves.astype(np.float32), "float16")


def copy_encoding(node: Node, original: Node) -> Node:
    """Return `node` with the weights that differ from those of `original` in the latter's encodings."""
    changed = {name: old for name, old in original.weights.items() if node.weights[name] is not old}
    if "value" in changed and changed["value"].encoding == "float16":
        return replace(node, weights={"value": compress_constant(node.weights["value"])})
    packed = changed["weight"].packed if "weight" in changed else None
    if packed is None or packed.index is not None:
        return node
    if not encodings.is_integer(packed):
        return compress_weight(node, FLOAT16_BITS)
    values, scale, offset = encodings.decode_integers(packed)
    width = changed["weight"].encoding.removeprefix("int")
    bits = int(width) if width.isdecimal() else int(max(values.max(), ~values.min())).bit_length() + 1
    return _replace_packed(node, _encode_integers(node, len(scale), max(bits, 2), not offset.any()))


def _replace_packed(node: Node, packed: s.PackedWeights) -> Node:
    params = replace(node.params, packed=packed, sparse=None)
    weight = read_packed_weight(node.op, params)
    return replace(node, params=params, weights={**node.weights, "weight": weight})


def _round_to_float16(array: np.ndarray) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        halves = array.astype("<f2")
    return halves if np.array_equal(np.isinf(halves), np.isinf(array)) else None


def _encode_integers(node: Node, group_count: int, bits: int, symmetric: bool) -> s.PackedWeights:
    weight = node.weights["weight"]
    groups, tap_count = weight.load().reshape(group_count, -1), math.prod(weight.shape[2:])
    if not np.isfinite(groups).all():
        raise InputError(f"{node} can't be quantized: its weight has NaN or infinite values")
    lowest = -(1 << (bits - 1))
    if symmetric:
        alpha = np.abs(groups).max(1) / (-lowest - 1)
        codes = _round_kernels(_divide(groups, alpha[:, None]) - lowest, tap_count, 1, -2 * lowest - 1)
    else:
        codes, base, scale = _fit_affine(groups, tap_count, -2 * lowest - 1)
        alpha = np.hstack([base, scale])
    has_wide_dims = max(groups.shape) > np.iinfo(np.uint16).max
    index_bits = np.unpackbits(codes.astype(np.uint8).reshape(-1, 1), axis=1)[:, 8 - bits :]
    parts = (
        np.uint8([groups.ndim]),
        np.array(groups.shape, "<u4" if has_wide_dims else "<u2"),
        np.uint8([(1 << bits) % 256]),
        np.arange(lowest, -lowest).astype(np.int8),
        np.packbits(index_bits),
    )
    return s.PackedWeights(
        type=encodings.DENSE,
        buffer=np.concatenate([part.view(np.int8) for part in parts]),
        alpha=alpha.astype(np.float32).ravel(),
        quant_scale=1.0,
        a_max_or_bits=bits,
        a_min=0 if symmetric else lowest,
        read_type=0 if symmetric else group_count,
        shape_int32=has_wide_dims,
    )


def _fit_affine(
    groups: np.ndarray, tap_count: int, highest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return codes from 0 to `highest`, and each row's base and scale: `groups ≈ base + codes * scale`.

    Starts from each row's range, then alternates rounding and least squares. The base leaves each row's
    errors with a sum of 0, which matters for inputs with a non-zero mean, as after a ReLU.
    """
    mean = groups.mean(1, keepdims=True)
    base, scale = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / highest
    for _ in range(_REFINEMENT_COUNT):
        codes = _divide(groups - base, scale).round().clip(0, highest)
        code_mean = codes.mean(1, keepdims=True)
        centered = codes - code_mean
        scale = _divide(np.vecdot(centered, groups - mean), np.vecdot(centered, centered))[:, None]
        base = mean - scale * code_mean
    codes = _round_kernels(_divide(groups - base, scale), tap_count, 0, highest)
    return codes, mean - scale * codes.mean(1, keepdims=True), scale


def _round_kernels(values: np.ndarray, tap_count: int, lowest: int, highest: int) -> np.ndarray:
    """Round so that the errors of each kernel's `tap_count` values nearly cancel, since pixels correlate."""
    codes = values.round().clip(lowest, highest)
    if tap_count == 1 or values.shape[1] % tap_count:
        return codes
    codes = codes.reshape(-1, tap_count)
    errors = codes - values.reshape(codes.shape)
    excess = errors.sum(1, keepdims=True).round()
    direction = np.sign(excess)
    is_movable = (lowest <= codes - direction) & (codes - direction <= highest)
    ranks = np.where(is_movable, -errors * direction, np.inf).argsort(1).argsort(1)
    return (codes - direction * (is_movable & (ranks < np.abs(excess)))).reshape(values.shape)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return dividend / np.where(divisor > 0, divisor, math.inf)
