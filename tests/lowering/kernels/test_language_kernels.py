"""The kernels for compressed weights, cached attention and recurrences, against float64, on guard pages."""

from dataclasses import replace

import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded
from hypothesis import given
from hypothesis import strategies as st
from oracle import noise
from test_kernel_library import _split_small_launches, assert_accurate, seeded  # noqa: F401

from mnnjax import GraphBuilder
from mnnjax.frontend.format.compression import compress_weight
from mnnjax.frontend.format.weights import read_packed_weight
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.schema import ScaleStorage
from mnnjax.lowering.kernels.library.attention import KEY_BLOCK
from mnnjax.lowering.kernels.library.packed_weights import WeightStack, can_pack, get_packed_matrices

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def create_weight(column_count, term_count, bits, block_size, symmetric=False, seed=0):
    b, values = GraphBuilder(), np.random.default_rng(seed).standard_normal((column_count, term_count, 1, 1))
    (node,) = b.build(b.conv(b.input("x", None), values)).nodes
    params = compress_weight(node, bits, block_size, symmetric=symmetric).params
    if bits != 16 and block_size == 64:  # these get float16 scales
        halves = params.packed.alpha.astype("<f2").view("<u2")
        params = replace(
            params, packed=replace(params.packed, alpha_fp16=halves, scale_storage=ScaleStorage.FP16)
        )
    return read_packed_weight("Convolution", params)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8, 16])
def test_every_width_stays_packed_and_decodes_again(target, bits):
    weight = create_weight(21, 128, bits, 64)
    matrices = get_packed_matrices(weight, 21, target)
    assert (
        matrices.words.shape[2] * (matrices.words.shape[3] - matrices.format.scale_words) * 32 == 128 * bits
    )
    np.testing.assert_allclose(matrices(), weight.load(), atol=1e-6)


def test_blocks_that_share_a_word_are_not_packed(target):
    assert not can_pack(create_weight(8, 12, 4, None))


@seeded
@given(data=st.data())
def test_packed_matmul(target, data):
    bits = data.draw(st.sampled_from([4, 3, 8, 16, 2, 5, 6, 7]))
    row_count, column_count = (data.draw(st.sampled_from(x)) for x in ([1, 7, 3, 4, 140], [70, 16, 2, 9, 33]))
    block_size, block_count = data.draw(st.sampled_from([64, 32, 160])), data.draw(st.integers(1, 3))
    weight = create_weight(column_count, block_size * block_count, bits, block_size, data.draw(st.booleans()))
    x = noise(row_count, block_size * block_count)
    actual = run_guarded(lambda kernels, x: kernels.multiply_packed(x, weight, column_count) + 1, [x], target)
    assert_accurate(actual, x.astype(float) @ weight.load()[:, :, 0, 0].T + 1)


@pytest.mark.parametrize("bits", [2, 4])
def test_one_row_keeps_float32_accuracy_at_every_magnitude(target, bits):
    """Inputs of one sign near a power of two, times the largest codes, give the largest integer sums."""
    values = np.ones((16, 64, 1, 1))
    values[:, 0] = 0
    b = GraphBuilder()
    (node,) = b.build(b.conv(b.input("x", None), values)).nodes
    weight = read_packed_weight("Convolution", compress_weight(node, bits, 64).params)
    stack = Weight((1, 16, 64), np.dtype(np.float32), WeightStack((weight,)))
    levels = [0, 1e-25, 1e30, 0x7F7F7F, -0x7F7F7F, 0x7EFFFF, -0x7EFFFF, 0x7E7F7F, -0x7E8080, np.inf, np.nan]
    x = np.float32([np.full(64, level) for level in levels] + [1 + noise(64) / 9])
    indices = np.zeros(len(x), np.int32)
    actual = run_guarded(lambda kernels, x, i: kernels.multiply_packed(x, stack, 16, i), [x, indices], target)
    is_finite = np.isfinite(x[:, 0])
    expected = x[is_finite].astype(float) @ weight.load()[:, :, 0, 0].T
    np.testing.assert_allclose(actual[is_finite], expected, rtol=2e-6)
    assert not np.isfinite(actual[~is_finite]).any()


def test_each_row_chooses_its_matrix_within_the_stack(target):
    load = WeightStack(tuple(create_weight(20, 64, 4, 32, seed=seed) for seed in range(3)))
    stack, x, indices = (
        Weight((3, 20, 64), np.dtype(np.float32), load),
        noise(5, 64),
        np.int32([2, 0, 1, 9, -9]),
    )
    actual = run_guarded(lambda kernels, x, i: kernels.multiply_packed(x, stack, 20, i), [x, indices], target)
    assert_accurate(actual, np.einsum("rck,rk->rc", load()[indices.clip(0, 2)], x.astype(float)))


@seeded
@given(data=st.data())
def test_cached_attention(target, data):
    choices = [1, 9, 2, 66], [2, 1, 3], [3, 1, 8], [16, 5, 40], [128, 1, 20], [60, 0, 31, 999]
    check_attention(target, *(data.draw(st.sampled_from(each)) for each in choices))


@pytest.mark.parametrize(("window", "past"), [(128, 0), (128, 1), (128, 100), (1, 70), (7, 66)])
def test_one_token_splits_the_keys_of_an_odd_head_count(target, window, past):
    check_attention(target, 1, 3, 2, 20, window, past)


def check_attention(target, count, head_count, group_size, size, window, declared_past):
    capacity, rng = 2 * KEY_BLOCK, np.random.default_rng(0)
    past = min(declared_past, capacity - count)
    queries = rng.standard_normal((count, head_count * group_size, size), np.float32)
    keys, values = stored = rng.standard_normal((2, head_count, capacity, size), np.float32)
    cache = np.where(np.arange(capacity)[:, None] < past, stored, np.nan)
    cache[0] = cache[0].reshape(head_count, -1, KEY_BLOCK, size).swapaxes(2, 3).reshape(keys.shape)
    added = [each[:, past : past + count].swapaxes(0, 1).copy() for each in stored]
    actual = run_guarded(
        lambda kernels, *inputs: kernels.attend_in_place(*inputs, scale=0.5, window=window),
        [queries, cache, np.int32([declared_past]), *added],
        target,
    )
    distance = (past + np.arange(count))[:, None, None] - np.arange(capacity)
    scores = np.einsum("thd,hkd->thk", queries.astype(float), keys.repeat(group_size, 0)) / 2
    weights = np.exp(scores) * ((distance >= 0) & (distance < window))
    expected = np.einsum(
        "thk,hkd->thd", weights / weights.sum(2, keepdims=True), values.repeat(group_size, 0)
    )
    assert_accurate(actual, expected)


@pytest.mark.parametrize(("token_count", "tap_count", "channel_count"), [(1, 4, 192), (7, 3, 20), (5, 1, 3)])
def test_causal_convolution_continues_its_history(target, token_count, tap_count, channel_count):
    inputs, taps = noise(tap_count + token_count, channel_count), noise(tap_count, channel_count)
    history, x = np.split(inputs, [tap_count])
    actual = run_guarded(
        lambda kernels, *arrays: kernels.convolve_in_place(*arrays),
        [x, taps, history[None], np.int32([token_count])],
        target,
    )
    windows = np.lib.stride_tricks.sliding_window_view(inputs[1:].astype(float), tap_count, 0)
    assert_accurate(actual, (windows * taps.T).sum(2))


@pytest.mark.parametrize(("head_count", "key_size", "value_size"), [(2, 16, 128), (3, 5, 12), (1, 8, 3)])
def test_delta_rule(target, head_count, key_size, value_size):
    rng, token_count = np.random.default_rng(0), 6
    queries, keys = rng.standard_normal((2, token_count, head_count, key_size), np.float32) / key_size**0.5
    values = rng.standard_normal((token_count, head_count, value_size), np.float32)
    decays, rates = rng.random((2, token_count, head_count), np.float32)
    matrices, expected = np.zeros((head_count, key_size, value_size)), []
    actual = run_guarded(
        lambda kernels, *arrays: kernels.apply_delta_rule_in_place(*arrays),
        [queries, keys, values, decays, rates, np.float32(matrices[None])],
        target,
    )
    for query, key, value, decay, rate in zip(queries, keys, values, decays, rates, strict=True):
        matrices *= decay[:, None, None]
        matrices += key[:, :, None] * (rate[:, None] * (value - np.vecmat(key, matrices)))[:, None]
        expected.append(np.vecmat(query, matrices))
    assert_accurate(actual, np.stack(expected))
