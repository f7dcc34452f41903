"""bfloat16 convolutions against float64 on the rounded operands."""

import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from guarded_kernels import emulate_targets, run_guarded, select
from kernel_cases import convolve_in_float64
from oracle import noise

import mnnjax
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.options import Options
from mnnjax.lowering.algorithms.bfloat16 import convolve_bfloat16
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels import target as targets
from mnnjax.lowering.kernels.codegen.compiler import compile_to_assembly
from mnnjax.lowering.kernels.target import AVX2, AVX512_BFLOAT16, AVX512_VNNI, find_host_targets

pytestmark = pytest.mark.skipif(AVX2 not in find_host_targets(), reason="the targets are for x86-64")
POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0), (9, 9))


def round_to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("window", [POINTWISE, Window((3, 3), (2, 2), (1, 1), (1, 1), (5, 5))])
@pytest.mark.parametrize("group_count", [1, 2])
def test_sums_of_rounded_operands(window, group_count):
    x, weight = noise(2, 9, 9, 34 * group_count), noise(group_count * 37, 34, *window.kernel)
    ties, nan_with_full_mantissa = [1 + 2**-8, 1 + 3 * 2**-8], np.int32(0x7FFFFFFF).view(np.float32)
    x[0, 0, 0, :2], x[1, 0, 0, 0], x[1, 8, 8, 0] = ties, nan_with_full_mantissa, -np.inf
    (target,) = emulate_targets(AVX512_BFLOAT16)
    actual = run_guarded(
        lambda kernels, x: convolve_bfloat16(kernels, x, Weight.of(weight), window), [x], target
    )
    expected = convolve_in_float64(round_to_bfloat16(x), round_to_bfloat16(weight), window)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def test_target_compiles_to_its_dot_product():
    weight, target = Weight.of(noise(64, 32, 1, 1)), AVX512_BFLOAT16
    _, calls = select(
        lambda kernels, x: convolve_bfloat16(kernels, x, weight, POINTWISE), [noise(1, 9, 9, 32)], target
    )
    launch, _ = calls[-1].launches[-1]
    assert re.search(
        r"vdpbf16ps\s.*%zmm", compile_to_assembly(launch.get_kernel(target).generate_module(), target)
    )


@pytest.mark.parametrize(("precision", "expected"), [("float32", AVX512_VNNI), ("bfloat16", AVX512_BFLOAT16)])
def test_only_bfloat16_requires_the_instruction(precision, expected):
    with mock.patch.object(targets, "find_host_targets", return_value=(AVX512_VNNI, AVX512_BFLOAT16, AVX2)):
        assert targets.select_target(Options(precision=precision)) is expected


@pytest.mark.parametrize("size", [9, -1], ids=["exact", "generic"])
@pytest.mark.parametrize("is_matmul", [False, True])
def test_precision_option_selects_the_rounded_products(size, is_matmul):
    builder, x, weight = mnnjax.GraphBuilder(), noise(1, 32, 9, 9), noise(48, 32, 1, 1)
    result = builder.input("x", (1, 32, size, size))
    if is_matmul:
        result = builder.op("MatMul", builder.op("Permute", result, dims=[0, 2, 3, 1]), weight[..., 0, 0].T)
        result = builder.op("Permute", result, dims=[0, 3, 1, 2])
    graph = builder.build(result if is_matmul else builder.conv(result, weight))
    with mock.patch.object(targets, "find_host_targets", return_value=emulate_targets(AVX512_BFLOAT16)):
        rounded, exact = (mnnjax.load(graph, precision=each)(x) for each in ("bfloat16", "float32"))
    for actual, convert in (rounded, round_to_bfloat16), (exact, np.asarray):
        expected = np.einsum("nchw,fc->nfhw", convert(x).astype(float), convert(weight[..., 0, 0]))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)
