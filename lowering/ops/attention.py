"""Attention, over a whole sequence or over a cache, and rotary position embedding."""

from dataclasses import dataclass

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.matmul import matmul
from mnnjax.lowering.algorithms.reductions import normalize
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import batch_rules
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import op
from mnnjax.lowering.interpreter.sizes import is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, Tensor

_LOWEST = np.finfo(np.float32).min
_CAUSAL_BELOW = 1e-6  # a scalar mask under this asks for the causal mask
_BLOCK_QUERIES = 128
_MOST_BLOCKS = 8


def _causal(call: Call, queries: int, keys: int) -> Array:
    """The queries are the last positions, so earlier keys, such as a cache's, are seen by all."""
    xp = call.xp
    seen = xp.arange(keys) <= xp.arange(queries)[:, None] + (keys - queries)
    return xp.where(seen, 0, -np.inf).astype(np.float32)


def _additive(call: Call, mask: Tensor, shape: tuple[int, ...]) -> Array:
    """The mask, to broadcast against scores of this shape, which is [batch, heads, queries, keys]."""
    xp, values, (queries, keys) = call.xp, mask.dense, shape[2:]
    if mask.ndim == 0:
        return xp.where(values < _CAUSAL_BELOW, _causal(call, queries, keys), 0)[None, None]
    if mask.dtype.kind != "f":
        values = xp.where(values != 0, 0, -np.inf).astype(np.float32)
    if mask.ndim == 4 and mask.shape[3] == keys and all(mask.shape[a] in (1, shape[a]) for a in range(3)):
        return values
    shared = shape[0] == 1 or mask.shape[-2:-1] == (queries,)  # MNN goes by its size alone, for one batch row
    if shared and mask.size == queries * keys:
        return values.reshape(1, 1, queries, keys)
    if shared and mask.size == queries * queries and mask.shape[-1] != keys:
        return xp.pad(values.reshape(queries, queries), [(0, 0), (keys - queries, 0)])[None, None]
    raise GraphError(f"expected a mask for {queries} queries and {keys} keys, got {mask}")


def attend(call: Call, q: Array, k: Array, v: Array, mask: Array, sinks: Array | None) -> Array:
    """All are [batch, heads, positions, size]. Consecutive heads of `q` share one of `k` and `v`.

    A cache is explicit state: join its keys and values before the new ones. A sink is a further score
    per head, which takes its share of the softmax and adds nothing.
    """
    xp, (batch, heads, queries, size), (shared, keys) = call.xp, q.shape, k.shape[1:3]
    call.check_size((batch, heads, queries, keys), q.dtype)
    rows = (batch, shared, heads // shared * queries)
    scores = matmul(call, q.reshape(*rows, size), k.mT).reshape(batch, heads, queries, keys) + mask
    top = scores.max(-1, keepdims=True, initial=_LOWEST)
    top = top if sinks is None else xp.maximum(top, sinks)
    weights = xp.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else xp.exp(sinks - top))
    mixed = matmul(call, weights.reshape(*rows, keys), v).reshape(batch, heads, queries, v.shape[-1])
    return mixed / xp.where(total == 0, 1, total)


@op("Attention", params=s.Attention, batch_rule=batch_rules.attention)
def attention(
    call: Call[s.Attention],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Inputs are [batch, positions, heads, size]. Without a mask it is causal only if `kv_cache` is set."""
    if call.params.kv_shared_layer or call.params.kv_shared_layer_index >= 0:
        raise UnsupportedError("it reads another layer's keys and values from MNN's cache; use load_llm")
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], q.shape[3], v.size) != (k.shape[0], k.shape[3], k.size):
        raise GraphError(f"expected queries, keys and values of matching sizes, got {q}, {k} and {v}")
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    if not k.shape[2] or heads % k.shape[2]:
        raise GraphError(f"{heads} heads can't share the {k.shape[2]} heads of the keys")
    call.flops = 4 * q.size * keys
    scale = call.params.scale or size**-0.5
    query, key, value = (x.swapaxes(1, 2) for x in (q.dense * scale, k.dense, v.reshaped(k.shape).dense))
    sink = None if sinks is None else sinks.dense.reshape(heads, 1, 1)
    if mask is None and not call.params.kv_cache:  # the converter's fusion of an encoder's attention
        mixed = attend(call, query, key, value, np.float32(0), sink)
    elif mask is not None and not (mask.ndim == 0 and mask.is_constant and mask.item() < _CAUSAL_BELOW):
        mixed = attend(call, query, key, value, _additive(call, mask, (batch, heads, queries, keys)), sink)
    else:
        blocks = []
        for start, stop in _blocks(queries, keys):
            seen = keys - queries + stop
            causal = _causal(call, stop - start, seen)
            blocks.append(
                attend(call, query[:, :, start:stop], key[:, :, :seen], value[:, :, :seen], causal, sink)
            )
        mixed = call.xp.concatenate(blocks, 2)
    return _merge_heads(mixed.swapaxes(1, 2), q, call.params.output_c4)


def _merge_heads(mixed: Array, q: Tensor, output_c4: bool) -> Tensor:
    batch, queries, heads, size = q.shape
    result = Tensor(mixed.reshape(batch, queries, heads * size), q.layout)
    if output_c4:
        return result.reshaped((batch * queries, heads * size, 1, 1)).with_layout(s.Layout.NC4HW4)
    return result


@dataclass(frozen=True)
class CachedAttention:
    scale: float = 0.0  # by default, 1 / sqrt(size)
    window: int = 0  # the positions that a query sees, with its own; by default, all
    output_c4: bool = False


@op("CachedAttention", params=CachedAttention)
def cached_attention(
    call: Call[CachedAttention],
    q: Tensor,
    cache: Tensor,
    past_length: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
) -> list[Tensor]:
    """What `load_llm` makes of Attention. `cache` is [2, heads, capacity, size].

    `k` and `v` are stored from `past_length` on; a layer that shares another's cache has neither. The second
    result is the new cache. Kernels update the program's own input instead, in a layout of their own.
    """
    (_, query_count, head_count, size), (_, key_head_count, capacity, _) = q.shape, cache.shape
    if q.shape[0] != 1 or size != cache.shape[3] or head_count % key_head_count:
        raise GraphError(f"expected queries that match the cache {cache}, got {q}")
    scale, window = call.params.scale or size**-0.5, min(call.params.window or capacity, capacity)
    added = [x.reshaped((query_count, key_head_count, size)).dense for x in (k, v) if x is not None]
    queries, stored, past = q.dense[0], cache.dense, past_length.dense
    if kernels := call.get_kernels(queries):
        mixed = kernels.attend_in_place(queries, stored, past, *added, scale=scale, window=window)
    else:
        xp = call.xp
        if added:
            stored = jax.lax.dynamic_update_slice_in_dim(stored, xp.stack(added).swapaxes(1, 2), past[0], 2)
        distance = (past + xp.arange(query_count))[:, None] - xp.arange(capacity)
        mask = xp.where((distance >= 0) & (distance < window), 0, -np.inf)
        mixed = attend(call, queries.swapaxes(0, 1)[None] * scale, stored[:1], stored[1:], mask, None)
        mixed = mixed.swapaxes(1, 2)
    return [_merge_heads(mixed, q, call.params.output_c4), Tensor(stored, cache.layout)]


def _blocks(queries: int, keys: int) -> list[tuple[int, int]]:
    """Runs of queries. Each skips the keys that the causal mask hides from all of it."""
    if is_symbolic(queries, keys) or not 0 < queries <= keys:
        return [(0, queries)]
    step = max(_BLOCK_QUERIES, ceil_div(queries, _MOST_BLOCKS))
    return [(start, min(start + step, queries)) for start in range(0, queries, step)]


@op("RoPE", params=s.RoPE)
def rotary(call: Call[s.RoPE], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Turns each head's first half against its second. Inputs are [tokens, heads * size, 1, 1]."""
    params, tokens, size = call.params, q.shape[0], call.params.head_dim
    half = (params.rotated_dim if 0 < params.rotated_dim <= size else size) // 2
    if min(size, params.heads, params.kv_heads) <= 0:
        raise GraphError(f"expected positive head counts and size, got {params.heads, params.kv_heads, size}")
    cosines, sines = (
        x.dense.reshape(-1)[: tokens * 2 * half].reshape(tokens, 1, 2, half) for x in (cos, sin)
    )

    def turned(x: Tensor, heads: int, norm: s.LayerNorm | None) -> Tensor:
        data = x.reshaped((tokens, heads, size)).dense
        if norm is not None and norm.gamma is not None and norm.gamma.size:
            data = normalize(call, data, (2,), norm.epsilon, norm.rms) * norm.gamma
            data = data + norm.beta if norm.beta is not None and norm.beta.size == size else data
        low, high, rest = call.xp.split(data, [half, 2 * half], -1)
        parts = [
            low * cosines[:, :, 0] - high * sines[:, :, 0],
            high * cosines[:, :, 1] + low * sines[:, :, 1],
            *([rest] if 2 * half < size else []),
        ]
        return Tensor(call.xp.concatenate(parts, -1)[None], s.Layout.NHWC)

    return [turned(q, params.heads, params.q_norm), turned(k, params.kv_heads, params.k_norm)]
