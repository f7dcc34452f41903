"""Each kernel against float64, on generated shapes."""

import math
import re
from dataclasses import replace
from itertools import product
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded, select
from hypothesis import assume, given
from hypothesis import strategies as st
from kernel_cases import CHANNELS, convolve_in_float64, draw_window, list_taps, seeded
from oracle import noise

from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.indexing.sampling import interpolate, linear_taps
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels.codegen.compiler import compile_to_assembly
from mnnjax.lowering.kernels.library import winograd_plan
from mnnjax.lowering.kernels.library.tile import choose_tile
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.library.toom_cook import MAX_SPAN, Transform
from mnnjax.lowering.kernels.target import AVX2, AVX512

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@pytest.fixture(autouse=True)
def _split_small_launches(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.library.tiling._MIN_PARALLEL_CYCLES", 1)


def assert_accurate(actual, expected):
    """Non-finite values are equal, and the error norm of the others is small."""
    is_finite = np.isfinite(expected)
    assert actual.shape == expected.shape and actual.dtype == np.float32
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert np.linalg.norm(actual[is_finite] - expected[is_finite]) <= 2e-5 * np.linalg.norm(
        expected[is_finite]
    )


def draw_array(data, *shape):
    """Noise, with up to two elements that are not finite."""
    array = noise(*shape)
    for value in data.draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2)):
        array.flat[data.draw(st.integers(0, array.size - 1))] = value
    return array


def check_convolution(data, target, sizes, window, weight, channel_count):
    """With a bias and a residual, and a planar or a channels-last input."""
    x = draw_array(data, data.draw(st.integers(1, 2)), *sizes, channel_count)
    expected = convolve_in_float64(x, weight, window)
    bias, residual, is_planar = noise(len(weight)), noise(*expected.shape), data.draw(st.booleans())

    def convolve(kernels, x, residual):
        x = jnp.moveaxis(x, 1, -1) if is_planar else x
        return kernels.convolve(x, Weight.of(weight), window) + bias + residual

    actual = run_guarded(convolve, [np.moveaxis(x, -1, 1) if is_planar else x, residual], target)
    assert_accurate(actual, expected + bias + residual)


@seeded
@given(st.data())
def test_convolution(target, data):
    rank, group_count = data.draw(st.sampled_from([(2, 1), (2, 1), (2, 3), (3, 1), (3, 2)]))
    sizes, window = draw_window(data, rank, max_taps=8 if rank == 2 else 3)
    weight = noise(group_count * data.draw(CHANNELS), data.draw(CHANNELS), *window.kernel)
    check_convolution(data, target, sizes, window, weight, group_count * weight.shape[1])


@seeded
@given(st.data())
def test_depthwise_convolution(target, data):
    (sizes, window), channel_count = draw_window(data, max_step=2), data.draw(CHANNELS)
    check_convolution(data, target, sizes, window, noise(channel_count, 1, *window.kernel), channel_count)


@seeded
@given(st.data())
def test_winograd_convolution(target, data):
    sizes, window = draw_window(data)
    window = window if window.dilations == (1, 1) else replace(window, strides=(1, 1))
    filter_count, channel_count = data.draw(CHANNELS), data.draw(CHANNELS)
    axes = zip(window.kernel, window.strides, strict=True)
    phases = tuple(winograd_plan.Phases.create(*axis, data.draw(st.sampled_from([5, 4, 3]))) for axis in axes)
    transforms = [
        Transform(
            data.draw(st.integers(2, MAX_SPAN - axis.tap_count + 1)) if axis.tap_count > 1 else 1,
            axis.tap_count,
        )
        for axis in phases
    ]
    depth = channel_count * math.prod(axis.count for axis in phases)
    tile = choose_tile(data.draw(st.integers(1, 20)), filter_count, depth, target)
    panel, is_dilated = Panel.fit(channel_count, 1, target.lanes), window.dilations != (1, 1)
    plan = winograd_plan.Plan(*transforms, phases, tile, panel, is_dilated)
    group_count = data.draw(st.integers(1, 2))
    weight = noise(group_count * filter_count, channel_count, *window.kernel)
    with mock.patch.object(winograd_plan, "choose_plan", return_value=plan):
        check_convolution(data, target, sizes, window, weight, group_count * channel_count)


@seeded
@given(st.data())
def test_deconvolution(target, data):
    """It is the transpose of a convolution, whose inputs are its outputs."""
    output_sizes, forward = draw_window(data, max_taps=5)
    group_count, group_width, filter_count = data.draw(
        st.sampled_from([(1, 9, 17), (2, 8, 5), (1, 1, 3), (3, 2, 5), (11, 1, 1)])
    )
    weight = noise(group_count * group_width, filter_count, *forward.kernel)
    x = draw_array(data, 2, *forward.outputs, len(weight))
    margin = 64
    padded = np.zeros((2, *(size + 2 * margin for size in output_sizes), group_count, filter_count))
    for tap in product(*map(range, forward.kernel)):
        axes = zip(tap, forward.dilations, forward.padding_low, forward.strides, forward.outputs, strict=True)
        indices = [
            margin + k * dilation - pad + stride * np.arange(count)
            for k, dilation, pad, stride, count in axes
        ]
        filters = weight[:, :, *tap].reshape(group_count, group_width, -1).astype(float)
        with np.errstate(invalid="ignore"):
            padded[:, *np.ix_(*indices)] += np.einsum(
                "...gc,gcf->...gf", x.reshape(*x.shape[:-1], group_count, -1), filters
            )
    expected = padded[:, margin:-margin, margin:-margin].reshape(2, *output_sizes, -1)
    window = Window(forward.kernel, forward.strides, forward.dilations, forward.padding_low, output_sizes)
    bias = noise(expected.shape[-1])
    with mock.patch.object(
        winograd_plan, "_MIN_SAVED_CYCLES", data.draw(st.sampled_from([-math.inf, math.inf]))
    ):
        actual = run_guarded(
            lambda kernels, x: kernels.deconvolve(x, Weight.of(weight), window, group_count) + bias,
            [x],
            target,
        )
    assert_accurate(actual, expected + bias)


@seeded
@given(st.data())
def test_pooling(target, data):
    (sizes, window), reduction = draw_window(data), data.draw(st.sampled_from(["max", "sum"]))
    x = draw_array(data, 2, *sizes, data.draw(CHANNELS))
    with np.errstate(invalid="ignore"):
        expected = getattr(np, reduction)([*list_taps(x, window, -np.inf if reduction == "max" else 0)], 0)
    assert_accurate(run_guarded(lambda kernels, x: kernels.pool(x, window, reduction), [x], target), expected)


@seeded
@given(st.data())
def test_matmul(target, data):
    left_batch, right_batch = data.draw(
        st.sampled_from([((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,))])
    )
    row_count, term_count, column_count = (data.draw(CHANNELS | st.just(300)) for _ in range(3))
    a, b = draw_array(data, *left_batch, row_count, term_count), noise(*right_batch, term_count, column_count)
    is_constant, transposes_a, transposes_b = (data.draw(st.booleans()) for _ in range(3))

    def multiply(kernels, left, right):
        return kernels.matmul(
            left.mT if transposes_a else left, b if is_constant else right.mT if transposes_b else right
        )

    actual = run_guarded(multiply, [a.mT if transposes_a else a, b.mT if transposes_b else b], target)
    assert_accurate(actual, np.einsum("...mk,...kn->...mn", a.astype(float), b))


@seeded
@given(st.data())
def test_softmax_and_normalization(target, data):
    def softmax(xp, x):
        exponentials = xp.exp(x - xp.max(x, -1, keepdims=True))
        return exponentials / xp.sum(exponentials, -1, keepdims=True)

    def normalize(xp, x):
        centered = x - xp.sum(x, -1, keepdims=True) / x.shape[-1]
        return centered / xp.sqrt(xp.sum(centered * centered, -1, keepdims=True) + 0.5)

    function, x = (
        data.draw(st.sampled_from([softmax, normalize])),
        draw_array(data, 3, 4, 1 + data.draw(CHANNELS)),
    )
    actual = run_guarded(lambda kernels, x: function(jnp, x), [x], target)
    with np.errstate(invalid="ignore"):
        assert_accurate(actual, function(np, x.astype(float)))


@seeded
@given(st.data())
def test_transposes_and_concatenations(target, data):
    """They are kernels when they follow one; here, a pooling that changes nothing."""
    shape = (data.draw(st.integers(1, 3)), *(data.draw(CHANNELS) for _ in range(3)))
    assume(np.prod(shape) < 50_000)
    x, axes, axis = (
        draw_array(data, *shape),
        data.draw(st.permutations(range(4))),
        data.draw(st.integers(0, 3)),
    )
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), shape[1:3])

    def rearrange(xp, copy, x):
        first, second = copy(x), copy(x)
        joined = xp.concatenate(
            [first.transpose(axes), (second * second).transpose(axes), second.transpose(axes)], axis
        )
        return xp.pad(joined, [(1, 2) if index == axis else (0, 0) for index in range(4)]).transpose(axes)

    actual = run_guarded(
        lambda kernels, x: rearrange(jnp, lambda x: kernels.pool(x, window, "max"), x), [x], target
    )
    np.testing.assert_array_equal(actual, rearrange(np, np.copy, x))


@pytest.mark.parametrize("zeros_outside", [False, True])
@pytest.mark.parametrize(("height", "channel_count"), [(1, 1), (5, 3), (6, 19)])
def test_bilinear_sampling(target, height, channel_count, zeros_outside):
    x, (rows, columns) = noise(2, height, 7, channel_count), 2 + 3 * noise(2, 2, 9, 4)
    x[0, 0, 0], rows[0, 0], columns[1, 0] = np.nan, [np.nan, np.inf, -1e30, height - 1], [-1, 6, 7, 1e30]
    with np.errstate(all="ignore"):
        taps = [linear_taps(each.astype(float)) for each in (rows, columns)]
        expected = interpolate(x, np.arange(2)[:, None, None], taps, zeros_outside=zeros_outside)

    def sample(kernels, *arrays):
        return kernels.sample_bilinearly(*arrays, zeros_outside)

    assert_accurate(run_guarded(sample, [x, rows, columns], target), expected)


@seeded
@given(st.data())
def test_resampling(target, data):
    x, tap_count = draw_array(data, 3, 5, data.draw(CHANNELS)), data.draw(st.sampled_from([1, 2, 4]))
    axis, weights = data.draw(st.integers(0, 2)), noise(tap_count, 7) if tap_count > 1 else np.ones((1, 7))
    indices = np.random.default_rng(0).integers(0, x.shape[axis], (tap_count, 7), np.int32)
    with np.errstate(invalid="ignore"):
        terms = np.moveaxis(x, axis, -1)[..., indices] * weights.astype(float)
        expected = np.moveaxis(terms.sum(-2), -1, axis)
    taps = list(indices), list(weights) if tap_count > 1 else []
    assert_accurate(run_guarded(lambda kernels, x: kernels.resample(x, *taps, axis), [x], target), expected)


@pytest.mark.parametrize(("channel_count", "weight_shape"), [(3, (32, 3, 3, 3)), (96, (96, 1, 5, 5))])
def test_sums_stay_in_registers(target, channel_count, weight_shape):
    if target.architecture != "x86_64":
        pytest.skip("the pattern is for x86-64")
    target, weight = {16: AVX512}.get(target.lanes, AVX2), Weight.of(noise(*weight_shape))
    window, x = Window(weight_shape[2:], (1, 1), (1, 1), (1, 1), (14, 14)), noise(1, channel_count, 14, 14)
    _, calls = select(
        lambda kernels, x: kernels.convolve(jnp.moveaxis(x, 1, -1), weight, window), [x], target
    )
    assembly = compile_to_assembly(calls[-1].launches[-1][0].get_kernel(target).generate_module(), target)
    loops = [
        body for _, body in re.findall(r"(?s)(\.LBB\w+):((?:(?!\.LBB).)*)\1\n", assembly) if "vfmadd" in body
    ]
    assert loops and not re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", "".join(loops))
