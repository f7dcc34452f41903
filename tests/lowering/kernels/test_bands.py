"""Chains of kernels that run in bands of rows give the same bits as the kernels one after another."""

from unittest import mock

import jax
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import CHANNELS, draw_window, seeded
from oracle import assert_close, noise

import mnnjax
from mnnjax import schema as s
from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels.selection import chains
from mnnjax.lowering.kernels.selection.calls import list_launches

pytestmark = pytest.mark.skipif(not TARGETS, reason="this CPU has no kernel target")
on_each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def assert_bands_change_nothing(function, arrays, target, band_size):
    with mock.patch.object(chains, "_find_links", return_value=[]):
        expected = run_guarded(function, arrays, target)
    plan_chain = chains._plan_chain

    def plan_small_bands(calls, thread_count):
        chain = plan_chain(calls, thread_count)
        return chain and chain._replace(band_rows=band_size, task_count=thread_count)

    with (
        mock.patch.multiple(chains, _MIN_BYTES=0, _MIN_MATRIX_BYTES=0, _MIN_ROWS_PER_REPEATED_ROW=0),
        mock.patch.object(chains, "_plan_chain", plan_small_bands),
        mock.patch.object(chains, "schedule_bands", wraps=chains.schedule_bands) as schedule_bands,
    ):
        np.testing.assert_array_equal(run_guarded(function, arrays, target), expected)
    assert schedule_bands.called


def convolve_pointwise(kernels, x, filter_count):
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), x.shape[1:3])
    return kernels.convolve(x, Weight.of(noise(filter_count, x.shape[-1], 1, 1)), window)


@on_each_target
@seeded
@given(st.data())
def test_window_between_pointwise_convolutions(target, data):
    (sizes, window), is_pooling = draw_window(data), data.draw(st.booleans())
    x, channel_count = noise(data.draw(st.integers(2, 3)), *sizes, 5), 1 + data.draw(CHANNELS)
    residual = noise(len(x), *window.outputs, 12)

    def compute_block(kernels, x, residual):
        x = jax.nn.relu(convolve_pointwise(kernels, x, channel_count))
        if is_pooling:
            x = kernels.pool(x, window, "sum")
        else:
            x = kernels.convolve(x, Weight.of(noise(channel_count, 1, *window.kernel)), window)
        return convolve_pointwise(kernels, x, 12) + residual

    assert_bands_change_nothing(compute_block, [x, residual], target, data.draw(st.integers(1, 4)))


@on_each_target
@pytest.mark.parametrize(("batch_shape", "band_size"), [((), 7), ((2, 3), 7), ((3,), 100)])
def test_attention(target, batch_shape, band_size):
    def attend(kernels, queries, keys, values, mask):
        scores = kernels.matmul(queries, keys.mT) + mask
        exponentials = jax.numpy.exp(scores - scores.max(-1, keepdims=True))
        return kernels.matmul(exponentials / exponentials.sum(-1, keepdims=True), values)

    arrays = [noise(*batch_shape, length, 9, seed=index) for index, length in enumerate((20, 33, 33))]
    assert_bands_change_nothing(attend, [*arrays, noise(20, 33)], target, band_size)


def build_inverted_residuals(size):
    builder = mnnjax.GraphBuilder()
    x = builder.input("x", (1, 8, size, size))
    for index in range(3):
        x = builder.conv(x, noise(48, 8, 1, 1, seed=index) / 3)
        x = builder.conv(x, noise(48, 1, 3, 3, seed=index) / 3, pad=1, group=48)
        x = builder.conv(x, noise(8, 48, 1, 1, seed=index) / 7)
    return builder.build(x)


@pytest.mark.parametrize("declared_size", [150, -1], ids=["exact", "generic"])
def test_large_images_run_in_bands(declared_size):
    """The arena must not put a chain's result over its input."""
    graph, x = build_inverted_residuals(declared_size), noise(1, 8, 150, 150)
    with mock.patch.object(chains, "schedule_bands", wraps=chains.schedule_bands) as schedule_bands:
        assert_close(mnnjax.load(graph, threads=2)(x), mnnjax.load(graph, kernels="xla")(x))
    assert [len(each.args[0]) for each in schedule_bands.call_args_list] == [3, 3, 3]


def test_long_attention_holds_no_matrix_of_scores():
    builder = mnnjax.GraphBuilder()
    queries, keys, values = (builder.input(name, (2, 2048, 8)) for name in ("queries", "keys", "values"))
    scores = builder.op("MatMul", queries, keys, params=s.MatMul(transpose_b=True))
    weights = builder.op("Softmax", scores, params=s.Axis(axis=-1))
    graph = builder.build(builder.op("MatMul", weights, values, params=s.MatMul()))
    traced = mnnjax.load(graph, threads=2).compile().trace(merges_calls=True)
    arena_bytes = sum(call.arena_bytes for call in traced.custom_calls)
    scratch_bytes = max(launch.scratch_bytes for launch in list_launches(traced.kernel_calls))
    assert arena_bytes + 2 * scratch_bytes < 4 << 20
