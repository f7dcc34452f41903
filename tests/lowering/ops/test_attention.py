from dataclasses import replace

import numpy as np
import pytest
from oracle import assert_matches_mnn, assert_outputs, mnn_outputs, noise, noise_feeds

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize


def attention(queries, keys, *extra, batch=1, kv_cache=True, **params):
    """Four heads of size 8, which share two."""
    b = GraphBuilder()
    q, k, v = b.input("q", (batch, queries, 4, 8)), *(b.input(name, (batch, keys, 2, 8)) for name in "kv")
    return b.build(b.op("Attention", q, k, v, *extra, params=s.Attention(kv_cache=kv_cache, **params)))


@pytest.mark.parametrize(
    "graph",
    [
        attention(150, 150, np.float32(0), kv_cache=False),
        attention(5, 5, np.float32(0), kv_cache=False),
        attention(5, 5, noise(1, 1, 5, 5), kv_cache=False),
        attention(5, 5, noise(1, 1, 5, 5), noise(4), kv_cache=False),
        attention(5, 5, np.float32(0), kv_cache=False, output_c4=True),
    ],
    ids=["in blocks", "scalar mask", "additive mask", "sinks", "packed"],
)
def test_attention_matches_mnn(graph):
    assert_matches_mnn(graph)


PADDING = np.arange(6) < np.reshape([4, 6], (2, 1, 1, 1))


@pytest.mark.parametrize(
    ("queries", "given", "additive"),
    [
        (3, (), np.where(np.tri(3, 6, 3), 0, -np.inf)),
        (3, (noise(3, 3),), np.pad(noise(3, 3), [(0, 0), (3, 0)])),
        (3, (noise(2, 4, 3, 6),), noise(2, 4, 3, 6)),
        (3, (PADDING,), np.where(PADDING, 0, -np.inf)),
        (2, (PADDING,), np.where(PADDING, 0, -np.inf)),
    ],
    ids=["causal", "on the new keys", "per head", "integers", "as many rows as queries"],
)
def test_attention_over_a_batch_with_earlier_keys(queries, given, additive):
    assert_matches_formula(attention(queries, 6, *given, batch=2), additive)


def test_attention_without_cache_or_mask_is_bidirectional():
    assert_matches_formula(attention(3, 6, batch=2, kv_cache=False), 0)


def test_attention_applies_its_scale():
    assert_matches_formula(attention(3, 6, batch=2, kv_cache=False, scale=0.7), 0, scale=0.7)


def assert_matches_formula(graph, additive, scale=8**-0.5):
    feeds = noise_feeds(graph)
    q, k, v = (x.astype(np.float64).repeat(4 // x.shape[2], 2) for x in feeds.values())
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) * scale + additive)
    mixed = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    assert_outputs(graph, feeds, [mixed.reshape(2, -1, 32)])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (attention(3, 6, noise(4, 5)), "mask"),
        (attention(2, 6, noise(2, 1, 6), batch=2), "mask"),
        (attention(3, 3, kv_shared_layer_index=0), "another layer"),
    ],
)
def test_attention_rejections(graph, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(serialize(graph)).compile()


NORM = s.LayerNorm(axis=(-1,), epsilon=1e-6, gamma=noise(8), beta=noise(8, seed=1), rms=True)


@pytest.mark.parametrize(
    "fields", [{}, {"rotated_dim": 4, "q_norm": NORM, "k_norm": replace(NORM, rms=False)}]
)
def test_rope_matches_mnn(fields):
    b, width = GraphBuilder(), fields.get("rotated_dim", 8)
    q, k = b.input("q", (5, 32, 1, 1), layout="NC4HW4"), b.input("k", (5, 16, 1, 1), layout="NC4HW4")
    angles = b.input("cos", (1, 5, width)), b.input("sin", (1, 5, width))
    params = s.RoPE(heads=4, kv_heads=2, head_dim=8, **fields)
    assert_matches_mnn(b.build(*b.multi_op("RoPE", q, k, *angles, outputs=2, params=params)))


DELTA = s.LinearAttention(
    type="gated_delta_rule", key_heads=1, value_heads=2, key_dim=8, value_dim=4, qk_l2norm=True
)
SHORT = s.LinearAttention(type="short_conv", key_heads=1, value_heads=1, key_dim=8, value_dim=8)


def linear_attention(params, shape, gate, beta, layout="NCHW"):
    b = GraphBuilder()
    x, kernel = b.input("x", shape, layout=layout), noise(8 if params is SHORT else 24, 1, 3)
    return b.build(b.op("LinearAttention", x, gate, beta, kernel, params=params))


@pytest.mark.parametrize("params", [DELTA, SHORT])
@pytest.mark.parametrize(
    ("shape", "layout", "tokens"), [((2, 24, 70), "NCHW", (2, 70)), ((5, 24, 1, 1), "NC4HW4", (1, 5))]
)
def test_linear_attention_matches_mnn(params, shape, layout, tokens):
    gate, beta = -np.abs(noise(*tokens, 2)) / 4, np.abs(np.tanh(noise(*tokens, 2, seed=1)))
    assert_matches_mnn(linear_attention(params, shape, gate, beta, layout), tolerance=1e-4)


def test_folded_gates_equal_the_plain_ones():
    a, b, coefficient, bias = noise(1, 5, 2), noise(1, 5, 2, seed=1), np.float32([-1, -0.5]), noise(2)
    plain = linear_attention(
        DELTA, (1, 24, 5), coefficient * np.log1p(np.exp(a + bias)), 1 / (1 + np.exp(-b))
    )
    folded = replace(DELTA, gate_fold=True, gate_coefficient=coefficient, gate_bias=bias)
    feeds = noise_feeds(plain)
    assert_outputs(
        linear_attention(folded, (1, 24, 5), a, b), feeds, mnn_outputs(plain, feeds).values(), 1e-4
    )


def rms_norm(x):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 1e-6) * NORM.gamma + NORM.beta


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(("count", "has_norm"), [(3, False), (2, True)])
def test_fused_linear_equals_its_parts(count, has_norm):
    weights, biases, x = noise(count, 6, 8), noise(count, 6), noise(1 + has_norm, 5, 8)
    common = s.ConvCommon(input_count=8, output_count=6)
    tables = tuple(
        s.Convolution2D(common=common, weight=w.ravel(), bias=c) for w, c in zip(weights, biases, strict=True)
    )
    params = s.FusedLinear(convolutions=tables, silu_mul=count == 2, has_norm=has_norm, norm=NORM)
    parts = (rms_norm(x.sum(0)) if has_norm else x[0]) @ weights.mT.astype(np.float64) + biases[:, None]
    expected = [silu(parts[0]) * parts[1], x.sum(0)] if has_norm else parts
    b, feeds = GraphBuilder(), {f"x{index}": each[..., None, None] for index, each in enumerate(x)}
    inputs = [b.input(name, (5, 8, 1, 1), layout="NC4HW4") for name in feeds]
    graph = b.build(*b.multi_op("FusedLinear", *inputs, outputs=len(expected), params=params))
    assert_outputs(graph, feeds, [each[..., None, None] for each in expected])


def test_gated_norm_takes_the_shape_of_its_gate():
    b = GraphBuilder()
    x, z = b.input("x", (3, 8, 1, 1), layout="NC4HW4"), b.input("z", (1, 24, 1, 1), layout="NC4HW4")
    graph = b.build(b.op("GatedRMSNorm", x, z, params=NORM, gamma=NORM.gamma, beta=NORM.beta))
    feeds = noise_feeds(graph)
    assert_outputs(graph, feeds, [rms_norm(feeds["x"][..., 0, 0]).reshape(1, 24, 1, 1) * silu(feeds["z"])])
