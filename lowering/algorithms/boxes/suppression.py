"""Greedy non-maximum suppression, a block of candidates at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.algorithms.indexing.selection import top_k_indices
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, namespace

_BLOCK = 64


def _compute_box_features(boxes: Array, candidates: Array, class_size: int) -> Array:
    """[6, candidates]: the low corner, the high corner, the area and the class."""
    xp, corners = namespace(boxes, candidates), take_rows(boxes, candidates % boxes.shape[0]).T
    low, high = xp.minimum(corners[:2], corners[2:]), xp.maximum(corners[:2], corners[2:])
    area = (high[0] - low[0]) * (high[1] - low[1])
    return xp.stack([low[0], low[1], high[0], high[1], area, (candidates // class_size).astype(np.float32)])


def _find_overlaps(earlier: Array, later: Array, threshold: Any) -> Array:
    """[earlier, later]: whether the two are of one class, and their IoU is above the threshold."""
    xp, a, b = namespace(earlier, later), earlier[:, :, None], later[:, None, :]
    sides = [xp.maximum(xp.minimum(a[i + 2], b[i + 2]) - xp.maximum(a[i], b[i]), 0) for i in (0, 1)]
    shared = sides[0] * sides[1]
    return (shared / (a[4] + b[4] - shared) > xp.maximum(threshold, 0)) & (a[5] == b[5])


def _find_unsuppressed(block: Array, is_kept: Array, threshold: Any) -> Array:
    """Which candidates no better survivor overlaps. Each round settles at least one more, usually all."""
    xp = namespace(block)
    suppresses = xp.triu(_find_overlaps(block, block, threshold), 1)

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = is_kept & ~(suppresses & state[0][:, None]).any(0)
        return kept, (kept != state[0]).any()

    state = is_kept, np.True_
    if xp is not np:
        return jax.lax.while_loop(lambda state: state[1], advance, state)[0]
    while state[1]:
        state = advance(state)
    return state[0]


def suppress_in_numpy(boxes: Array, scores: Array, limit: Any, threshold: Any) -> Array:
    class_size, scores = scores.shape[-1], scores.ravel()
    candidates = np.flatnonzero(scores > -np.inf)
    candidates = candidates[top_k_indices(scores[candidates], len(candidates))]
    chosen, kept = candidates[:0], np.zeros((6, 0), np.float32)
    for start in range(0, len(candidates), _BLOCK):
        if len(chosen) >= limit:
            break
        indices = candidates[start : start + _BLOCK]
        block = _compute_box_features(boxes, indices, class_size)
        if start:
            free = ~_find_overlaps(kept, block, threshold).any(0)
            indices, block = indices[free], block[:, free]
        is_kept = _find_unsuppressed(block, np.ones(len(indices), bool), threshold)
        chosen, kept = np.append(chosen, indices[is_kept]), np.append(kept, block[:, is_kept], 1)
    return chosen[: max(limit, 0)]


def _suppress_in_xla(
    boxes: Array, scores: Array, limit: Any, threshold: Any, bound: int
) -> tuple[Array, Array]:
    class_size, scores = scores.shape[-1], scores.ravel()
    width = jax.core.min_dim(_BLOCK, scores.size)
    slots = bound + width

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        remaining, chosen, kept, count, _ = state
        indices = top_k_indices(remaining, width)
        block, real = (
            _compute_box_features(boxes, indices, class_size),
            take_rows(remaining, indices) > -np.inf,
        )

        def filter_block(part: Array, is_kept: Array) -> Array:
            earlier = jax.lax.dynamic_slice_in_dim(kept, part * width, width, 1)
            return is_kept & ~_find_overlaps(earlier, block, threshold).any(0)

        is_kept = jax.lax.fori_loop(0, ceil_div(count, width), filter_block, real)
        is_kept = _find_unsuppressed(block, is_kept, threshold)
        targets = jnp.where(is_kept, count + jnp.cumsum(is_kept) - 1, slots)
        return (
            remaining.at[indices].set(-np.inf),
            chosen.at[targets].set(indices, mode="drop"),
            kept.at[:, targets].set(block, mode="drop"),
            count + is_kept.sum(),
            real[-1],
        )

    empty = jnp.zeros(slots, np.int32), jnp.zeros((6, slots), np.float32), np.int32(0)
    start = (scores, *empty, scores.max() > -np.inf)
    _, chosen, _, count, _ = jax.lax.while_loop(lambda state: state[4] & (state[3] < limit), advance, start)
    return chosen[:bound], jnp.clip(limit, 0, count)


def suppress(
    call: Call,
    boxes: Array,
    scores: Array,
    bound: int,
    iou_threshold: Any,
    score_threshold: Any,
    limit: Any = None,
) -> tuple[Array, Array]:
    """The best boxes, as `bound` indices into the flattened scores, and how many of those are real.

    `scores` is [n] or [classes, n]. `boxes` [n, 4] or [classes * n, 4] holds two opposite corners each. A box
    suppresses only those of its class. Both thresholds are strict. `limit` is a bound known at run time.
    """
    xp = namespace(boxes, scores)
    if scores.size == 0 or bound == 0:
        return xp.zeros(bound, np.int32), xp.zeros((), np.int32)
    scores = xp.where(scores > score_threshold, scores, -np.inf).astype(np.float32)
    boxes = boxes.astype(np.float32)
    if xp is not np and (kernels := call.get_kernels(boxes)) and kernels.can_rank(scores.ravel(), bound):
        limit = jnp.int32(bound if limit is None else limit)
        return kernels.suppress_boxes(boxes, scores, jnp.float32(iou_threshold), limit, bound)
    limit = bound if limit is None else xp.minimum(limit, bound)
    if xp is not np:
        boxes, scores, iou_threshold = jax.lax.stop_gradient((boxes, scores, iou_threshold))
        return _suppress_in_xla(boxes, scores, limit, iou_threshold, bound)
    chosen, padded = suppress_in_numpy(boxes, scores, limit, iou_threshold), np.zeros(bound, np.int32)
    padded[: len(chosen)] = chosen
    return padded, np.int32(len(chosen))


def zero_padding_rows(array: Array, count: Array) -> Array:
    """The array with zeros after its first `count` rows."""
    xp = namespace(array, count)
    return xp.where((xp.arange(array.shape[0]) < count).reshape(-1, *[1] * (array.ndim - 1)), array, 0)
