"""int8 convolutions against float64, which holds their sums exactly."""

import re
from dataclasses import replace
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from guarded_kernels import INTEGER_TARGETS, emulate_targets, run_guarded, select
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import CHANNELS, convolve_in_float64, draw_window, seeded

from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.quantized.arithmetic import round_to_int8
from mnnjax.lowering.algorithms.quantized.kernel_convolution import convolve_int8
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels.codegen.compiler import compile_to_assembly
from mnnjax.lowering.kernels.library import winograd_plan
from mnnjax.lowering.kernels.library.integer_transform import list_exact_transforms
from mnnjax.lowering.kernels.library.tile import choose_tile
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.library.toom_cook import Transform
from mnnjax.lowering.kernels.target import AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, find_host_targets

on_each_target = pytest.mark.parametrize("target", INTEGER_TARGETS, ids=lambda target: target.name)
FILLS = st.sampled_from([-128, 0, 127, 5])


@pytest.fixture(autouse=True)
def _split_small_launches(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.library.tiling._MIN_PARALLEL_CYCLES", 1)


def generate_integers(*shape, limit=128):
    dtype = np.int8 if limit <= 128 else np.int16
    return np.random.default_rng(shape).integers(-limit, limit, shape, dtype)


def create_window(size, taps=3):
    return Window((taps, taps), (1, 1), (1, 1), (taps // 2,) * 2, (size, size))


def compute_sums(x, weight, window, fill):
    centered = convolve_in_float64(x.astype(float) - fill, weight, window)
    return (centered + fill * weight.sum((1, 2, 3))).astype(np.int32)


def check_sums(target, x, weight, window, fill):
    def convolve(kernels, x):
        return convolve_int8(kernels, x, Weight.of(weight), window, fill).astype(np.int32)

    np.testing.assert_array_equal(run_guarded(convolve, [x], target), compute_sums(x, weight, window, fill))


@on_each_target
@seeded
@given(st.data())
def test_sums_are_exact(target, data):
    """Weights above 8 bits are those of a uint8 model, less their zero point."""
    sizes, window = draw_window(data, max_taps=3)
    group_count, group_width = data.draw(
        st.sampled_from([(1, 8), (1, 4), (1, 6), (1, 3), (3, 4), (2, 2), (1, 28)])
    )
    limit = data.draw(st.sampled_from([128, 128, 256]))
    weight = generate_integers(group_count * data.draw(CHANNELS), group_width, *window.kernel, limit=limit)
    x = generate_integers(data.draw(st.integers(1, 2)), *sizes, group_count * group_width)
    check_sums(target, x, weight, window, data.draw(FILLS))


@on_each_target
@pytest.mark.parametrize("channel_count", [1, 3, 7])
def test_channels_that_fill_no_whole_word(target, channel_count):
    x, weight = generate_integers(1, 6, 6, channel_count), generate_integers(9, channel_count, 3, 3)
    check_sums(target, x, weight, create_window(6), fill=-7)


@on_each_target
@pytest.mark.parametrize("group_width", [1, 2, 4])
def test_one_filter_per_group(target, group_width):
    x, weight = generate_integers(1, 6, 6, 9 * group_width), generate_integers(9, group_width, 3, 3)
    check_sums(target, x, weight, create_window(6), fill=-7)


@pytest.mark.parametrize(
    "target", [each for each in INTEGER_TARGETS if each.dot_products], ids=lambda each: each.name
)
@pytest.mark.parametrize("value", [-128, 127])
def test_extreme_sums_neither_saturate_nor_round(target, value):
    weight = np.full((16, 512, 3, 3), -128, np.int8)
    weight[::2], weight[0, 0, 0, 0] = 127, 2
    check_sums(target, np.full((1, 8, 8, 512), value, np.int8), weight, create_window(8), fill=-value - 1)


@on_each_target
@pytest.mark.parametrize("first_channel", [0, 1, 4])
def test_two_layers_with_requantization_and_a_sliced_input(target, first_channel):
    x, window, scale = generate_integers(1, 12, 12, 28), create_window(12), np.float32(1 / 1024)
    weights = generate_integers(20, 24, 3, 3), generate_integers(9, 20, 3, 3)

    def apply_layers(convolve, x):
        x = x[..., first_channel : first_channel + 24]
        for weight in weights:
            x = round_to_int8(convolve(x, weight).astype(np.float32) * scale)
        return x

    def run_kernels(kernels, x):
        return apply_layers(lambda x, weight: convolve_int8(kernels, x, Weight.of(weight), window, 3), x)

    expected = apply_layers(lambda x, weight: compute_sums(x, weight, window, 3), x)
    np.testing.assert_array_equal(run_guarded(run_kernels, [x], target), expected)


@on_each_target
def test_int8_transposes_and_concatenations(target):
    x = generate_integers(1, 3, 40, 41)

    def rearrange(x, xp=jnp):
        x = xp.moveaxis(x, 1, -1).astype(np.int16) * np.int16(3)
        return xp.concatenate([x, x], -1)

    np.testing.assert_array_equal(run_guarded(lambda kernels, x: rearrange(x), [x], target), rearrange(x, np))


@pytest.mark.skipif(AVX2 not in find_host_targets(), reason="LLVM is only set up for the host's architecture")
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (AVX2, r"vpmaddwd\s.*%ymm"),
        (AVX512, r"vpmaddwd\s.*%zmm"),
        (AVX2_VNNI, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        (AVX512_VNNI, r"vpdpbusd\s.*%zmm"),
    ],
)
def test_x86_targets_compile_to_their_dot_product(target, instruction):
    weight, window = Weight.of(generate_integers(32, 32, 1, 1)), create_window(6, taps=1)
    x = generate_integers(1, 6, 6, 32)
    _, calls = select(lambda kernels, x: convolve_int8(kernels, x, weight, window, 0), [x], target)
    launch, _ = calls[-1].launches[-1]
    assert re.search(instruction, compile_to_assembly(launch.get_kernel(target).generate_module(), target))


@pytest.mark.parametrize("target", emulate_targets(AVX512, AVX2), ids=lambda target: target.name)
@seeded
@given(st.data())
def test_winograd_sums_are_exact(target, data):
    sizes, window = draw_window(data, max_step=2, max_taps=4)
    window, channel_count = replace(window, strides=(1, 1)), 2 * data.draw(CHANNELS)
    weight = generate_integers(data.draw(CHANNELS), channel_count, *window.kernel)
    pair = [Transform(data.draw(st.integers(2, 7 - taps)) if taps > 1 else 1, taps) for taps in window.kernel]
    tile = choose_tile(9, len(weight), channel_count // 2, target, target.dot_products[0])
    panel = Panel.fit(channel_count // 2, 1, target.lanes)
    (pair,) = list_exact_transforms(weight, [pair])
    plan = winograd_plan.Plan(
        *pair, tuple(winograd_plan.Phases(1, 1, taps) for taps in window.kernel), tile, panel, True
    )
    with mock.patch.object(winograd_plan, "choose_plan", return_value=plan):
        check_sums(target, generate_integers(2, *sizes, channel_count), weight, window, data.draw(FILLS))


@pytest.mark.parametrize(("channel_count", "patch"), [(226, "4x4"), (228, "3x3")])
def test_winograd_patches_shrink_before_their_sums_overflow(channel_count, patch):
    """4x4 patches leave 26 bits for a sum, and 228 * 9 * 128 * 128 is above 2 ** 25."""
    (target,), window = emulate_targets(AVX2), create_window(24)
    x, weight = (
        np.full((1, 24, 24, channel_count), -128, np.int8),
        np.full((64, channel_count, 3, 3), -128, np.int8),
    )
    _, calls = select(
        lambda kernels, x: convolve_int8(kernels, x, Weight.of(weight), window, 127), [x], target
    )
    assert calls[-1].launches[-1][0].description.startswith(f"{patch} patches")
    check_sums(target, x, weight, window, fill=127)
