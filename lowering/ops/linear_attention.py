"""LinearAttention: the gated delta rule, and the gated short convolution."""

from typing import NamedTuple

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.lowering.algorithms.formulas import sigmoid, silu
from mnnjax.lowering.algorithms.matmul import matmul
from mnnjax.lowering.control.iteration import scan_sequence
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import op
from mnnjax.lowering.interpreter.tensor import Array, Tensor

_L2_EPSILON = 1e-6
_MOST_TAPS = 256
_CHUNK = 32  # tokens per step of the recurrence; a power of two


class _State(NamedTuple):
    """What earlier tokens left. Only the first `token_count` new tokens change it; the others are padding."""

    token_count: Array
    history: Array  # [1, taps, channels]: the convolution's last inputs
    matrices: Array | None = None  # [1, heads, key size, value size], for the delta rule


@op("LinearAttention", params=s.LinearAttention)
def linear_attention(
    call: Call[s.LinearAttention], qkv: Tensor, gate: Tensor, beta: Tensor, kernel: Tensor
) -> Tensor:
    """`qkv` is [batch, channels, tokens], or packed as [tokens, channels, 1, 1]. The state starts at zero."""
    return _apply_layer(call, qkv, gate, beta, kernel, None)[0]


@op("CachedLinearAttention", params=s.LinearAttention)
def cached_linear_attention(
    call: Call[s.LinearAttention], qkv: Tensor, gate: Tensor, beta: Tensor, kernel: Tensor, *state: Tensor
) -> list[Tensor]:
    """What `load_llm` makes of LinearAttention. It takes the fields of `_State`, and returns its arrays.

    Kernels update the program's own inputs instead.
    """
    return _apply_layer(call, qkv, gate, beta, kernel, _State(*(each.dense for each in state)))


def _apply_layer(
    call: Call[s.LinearAttention],
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    kernel: Tensor,
    state: _State | None,
) -> list[Tensor]:
    params, packed = call.params, qkv.layout == s.Layout.NC4HW4
    x = (
        qkv.reshaped((1, *qkv.shape[:2])).dense
        if packed
        else qkv.reshaped(qkv.shape[:3]).dense.swapaxes(1, 2)
    )
    if kernel.ndim != 3 or not 0 < kernel.shape[2] <= _MOST_TAPS:
        raise GraphError(f"expected a short kernel per channel, got {kernel}")
    taps = kernel.reshaped((kernel.shape[0], kernel.shape[2])).dense.T
    if params.type == "short_conv":
        before, after, values = call.xp.split(x, 3, -1)
        convolved, *new_state = _causal_convolution(call, before * values, taps, state)
        result = after * convolved
    elif params.type == "gated_delta_rule":
        convolved, *new_state = _causal_convolution(call, x, taps, state)
        result, matrices = _delta_layer(call, silu(convolved), gate, beta, state)
        new_state.append(matrices)
    else:
        raise UnsupportedError(f"expected the type 'gated_delta_rule' or 'short_conv', got {params.type!r}")
    (batch, tokens), heads, size = x.shape[:2], params.value_heads, params.value_dim
    shape = (tokens * heads, size, 1, 1) if packed else (batch, tokens, heads, size)
    return [Tensor(result, qkv.layout).reshaped(shape), *map(Tensor, new_state)]


def _causal_convolution(call: Call, x: Array, taps: Array, state: _State | None) -> list[Array]:
    """Return the result and, if there is a `state`, its new history."""
    if state is None:
        padded, history = call.xp.pad(x, [(0, 0), (len(taps) - 1, 0), (0, 0)]), []
    elif kernels := call.get_kernels(x):
        return [kernels.convolve_in_place(x[0], taps, state.history, state.token_count)[None], state.history]
    else:
        inputs = call.xp.concatenate([state.history, x], 1)
        history = [jax.lax.dynamic_slice_in_dim(inputs, state.token_count[0], len(taps), 1)]
        padded = inputs[:, 1:]
    return [sum(padded[:, shift : shift + x.shape[1]] * tap for shift, tap in enumerate(taps)), *history]


def _delta_layer(
    call: Call[s.LinearAttention], x: Array, gate: Tensor, beta: Tensor, state: _State | None
) -> tuple[Array, Array]:
    xp, params, (batch, tokens, channels) = call.xp, call.params, x.shape
    heads, keyed = params.value_heads, params.key_heads * params.key_dim
    sizes = (params.key_heads, heads, params.key_dim, params.value_dim)
    if min(sizes) <= 0 or heads % params.key_heads or channels != 2 * keyed + heads * params.value_dim:
        raise GraphError(f"expected heads and sizes for {channels} channels, got {list(sizes)}")
    call.check_size((batch, heads, params.key_dim, max(params.value_dim, _CHUNK)), x.dtype)
    call.flops = 7 * batch * tokens * heads * params.key_dim * params.value_dim

    def per_head(part: Array) -> Array:
        part = part.reshape(batch, tokens, params.key_heads, params.key_dim)
        if params.qk_l2norm:
            part = part * (1 / xp.sqrt((part * part).sum(-1, keepdims=True) + _L2_EPSILON))
        return xp.repeat(part, heads // params.key_heads, 2)

    q, k, v = xp.split(x, [keyed, 2 * keyed], -1)
    log_decay, rate = (each.reshaped((batch, tokens, heads)).dense for each in (gate, beta))
    if params.gate_fold:
        if params.gate_bias is None or params.gate_coefficient is None:
            raise FormatError("its gate's weights are missing from the file")
        log_decay = params.gate_coefficient * xp.logaddexp(log_decay + params.gate_bias, 0)
        rate = sigmoid(rate)
    v = v.reshape(batch, tokens, heads, params.value_dim)
    if state is None:
        matrices = xp.zeros((batch, heads, params.key_dim, params.value_dim), np.float32)
    else:
        is_real = (xp.arange(tokens) < state.token_count)[:, None]
        matrices, log_decay, rate = (
            state.matrices,
            xp.where(is_real, log_decay, 0),
            xp.where(is_real, rate, 0),
        )
    q, k = per_head(q) * params.key_dim**-0.5, per_head(k)
    if state is not None and (kernels := call.get_kernels(x)):
        inputs = (each[0] for each in (q, k, v, xp.exp(log_decay), rate))
        return kernels.apply_delta_rule_in_place(*inputs, matrices)[None], matrices
    return _delta_rule(call, matrices, q, k, v, log_decay[..., None], rate[..., None])


def _delta_rule(call: Call, state: Array, *inputs: Array) -> tuple[Array, Array]:
    """Per token: `S *= exp(log_decay)`, then `S += outer(k, rate * (v - k @ S))`, and the result is `q @ S`.

    Within a chunk the corrections solve a triangular system, so that each step is a few matrix products.
    """
    xp, (batch, tokens, heads, _) = call.xp, inputs[0].shape
    chunks = ceil_div(tokens, _CHUNK)

    def chunked(x: Array) -> Array:
        x = xp.pad(x, [(0, 0), (0, chunks * _CHUNK - tokens), (0, 0), (0, 0)])
        return x.reshape(batch, chunks, _CHUNK, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    def step(
        state: Array, q: Array, k: Array, v: Array, log_decay: Array, rate: Array
    ) -> tuple[Array, Array]:
        total = xp.cumsum(log_decay, -2)
        between = xp.exp(xp.where(np.tri(_CHUNK, dtype=bool), total - total.mT, -np.inf))
        both = xp.concatenate([k, q], -2)
        overlap, scores = (part * between for part in xp.split(matmul(call, both, k.mT), 2, -2))
        predicted, recalled = (part * xp.exp(total) for part in xp.split(matmul(call, both, state), 2, -2))
        corrections = matmul(call, _inverse(call, rate * overlap), rate * (v - predicted))
        last = total[..., -1:, :]
        state = state * xp.exp(last) + matmul(call, (k * xp.exp(last - total)).mT, corrections)
        return state, recalled + matmul(call, scores, corrections)

    state, results = scan_sequence(call, step, state, [chunked(x) for x in inputs])
    by_token = results.transpose(1, 0, 3, 2, 4).reshape(batch, chunks * _CHUNK, heads, state.shape[-1])
    return by_token[:, :tokens], state


def _inverse(call: Call, lower: Array) -> Array:
    """Of the identity plus the part of `lower` below its diagonal, by doubling the diagonal blocks."""
    rows, columns = np.indices((_CHUNK, _CHUNK))
    inverse = np.eye(_CHUNK, dtype=np.float32)
    for level in range(_CHUNK.bit_length() - 1):
        coupling = call.xp.where(((rows ^ columns) >> level == 1) & (rows > columns), lower, 0)
        inverse = inverse - (inverse @ coupling @ inverse if level else coupling)
    return inverse
