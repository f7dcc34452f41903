"""Whole models on the kernels' threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_close, noise

import mnnjax
from mnnjax import schema as s
from mnnjax.lowering.kernels.target import AVX2, AVX512, find_host_targets
from mnnjax.runtime.cores import get_core_count

pytestmark = pytest.mark.skipif(not find_host_targets(), reason="this CPU has no kernel target")
X = noise(1, 16, 40, 40)


def build_network():
    b = mnnjax.GraphBuilder()
    x = b.conv(b.input("x", (None, 16, 40, 40)), noise(40, 16, 3, 3) / 12, noise(40), pad=1, relu=True)
    x = b.conv(x, noise(40, 1, 3, 3) / 3, pad=1, group=40)
    x = b.op("Pooling", x, params=s.Pool(kernel_x=2, kernel_y=2, stride_x=2, stride_y=2))
    return b.build(b.op("Softmax", b.conv(x, noise(33, 40, 1, 1) / 6), params=s.Axis(axis=1)))


@pytest.fixture
def _many_cores(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("mnnjax.") and hasattr(module, "get_core_count"):
            monkeypatch.setattr(module, "get_core_count", lambda: 7)


@pytest.mark.usefixtures("_many_cores")
@pytest.mark.parametrize("batch_size", [1, 6])
def test_results_have_the_same_bits_for_any_thread_count(batch_size):
    x = noise(batch_size, *X.shape[1:])
    x[0, :, :9] *= 1e-38  # every thread must treat subnormal numbers alike
    expected = mnnjax.load(build_network(), threads=1)(x)
    assert_close(expected, mnnjax.load(build_network(), kernels="xla")(x))
    for thread_count in (2, 3, 7):
        model = mnnjax.load(build_network(), threads=thread_count)
        for _ in range(20):
            np.testing.assert_array_equal(model(x), expected)


def test_concurrent_calls_get_their_own_results():
    model, inputs = mnnjax.load(build_network()), [noise(*X.shape, seed=seed) for seed in range(6)]
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal([*pool.map(model, inputs * 40)], expected * 40)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_independent_kernel_calls_do_not_share_the_pool(thread_count):
    """XLA hands some of many ready calls to another thread. The sines keep the calls separate."""
    b, x = mnnjax.GraphBuilder(), noise(128, 128) / 12
    weights, source = [noise(128, 128, seed=seed) for seed in range(24)], b.input("x", x.shape)
    products = (b.op("MatMul", source, b.constant(weight), params=s.MatMul()) for weight in weights)
    model = mnnjax.load(b.build(*(b.unary("SIN", product) for product in products)), threads=thread_count)
    for _ in range(30):
        assert_close(np.stack(model(x)), np.sin(x @ np.stack(weights)))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_idle_workers_exit_and_one_thread_starts_none(tmp_path):
    mnnjax.load(build_network()).save(tmp_path / "model.mnn")
    script = """if True:
        import os, sys, time, numpy, mnnjax
        list_threads = lambda: set(os.listdir("/proc/self/task"))
        for threads in (1, 2):
            model, x = mnnjax.load(sys.argv[1], threads=threads), numpy.ones((1, 16, 40, 40), "f4")
            model(x), time.sleep(0.2)
            before = list_threads()
            started = {thread for _ in range(50) if model(x).size for thread in list_threads() - before}
            deadline = time.monotonic() + 30
            while list_threads() & started and time.monotonic() < deadline:
                time.sleep(0.01)
            print(bool(started), bool(list_threads() & started))
        model(x)  # the interpreter exits while a worker polls
    """
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.mnn"], capture_output=True, check=True
    )
    assert result.stdout.split() == [b"False", b"False", str(get_core_count() > 1).encode(), b"False"]


def test_kernels_option_and_missing_target_use_the_reference(monkeypatch):
    def has_kernels(**options):
        return "mnnjax_kernel" in mnnjax.load(build_network(), **options).compile({"x": X.shape}).hlo()

    assert has_kernels() and not has_kernels(kernels="xla")
    monkeypatch.setattr("mnnjax.lowering.kernels.target.find_host_targets", tuple)
    assert not has_kernels()


def test_explain_shows_kernels_and_their_assembly():
    explanation = mnnjax.load(build_network()).explain({"x": X.shape})
    first, second, *_ = rows = explanation["forms"]
    assert [row["form"] for row in rows] == ["transpose, winograd", "window", "window", "matmul", "rowwise"]
    assert first["epilogue"] == "add lt select_n" and "depthwise" in second["schedule"]
    assert "run_task" in explanation.assembly(first["op"])
    with pytest.raises(mnnjax.InputError, match="expected an op that has a generated kernel"):
        explanation.assembly("absent")


@pytest.mark.skipif(AVX2 not in find_host_targets(), reason="LLVM is only set up for the host's architecture")
def test_kernels_compile_for_avx512_on_any_x86_host(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.target.find_host_targets", lambda: (AVX512,))
    explanation = mnnjax.load(build_network()).explain({"x": X.shape})
    assert all("%zmm" in explanation.assembly(row["op"]) for row in explanation["forms"])


def test_a_nan_pixel_reaches_only_its_windows():
    b = mnnjax.GraphBuilder()
    model, x = mnnjax.load(b.build(b.conv(b.input("x", X.shape), noise(32, 16, 3, 3), pad=1))), X.copy()
    x[0, 3, 20, 9] = np.nan
    is_in_window = np.zeros((1, 32, 40, 40), bool)
    is_in_window[..., 19:22, 8:11] = True
    np.testing.assert_array_equal(np.isnan(model(x)), is_in_window)
    expected = model(X)[~is_in_window]  # Winograd's rounding error scales with the largest values
    np.testing.assert_allclose(model(x)[~is_in_window], expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_kernels_read_any_input_array_and_return_new_ones():
    b, weight = mnnjax.GraphBuilder(), noise(24, 24)
    inputs = [b.input(f"x{index}", (6, 24)) for index in range(40)]  # more than the context has room for
    products = [b.op("MatMul", x, b.constant(weight), params=s.MatMul()) for x in inputs]
    model = mnnjax.load(b.build(*products, b.unary("SIN", products[0]), b.unary("SIN", inputs[1])))
    arrays = [noise(6, 24, seed=seed) for seed in range(40)]
    arrays[0] = np.asfortranarray(arrays[0])
    arrays[1] = arrays[1][::-1]
    arrays[2] = np.frombuffer(b"." + arrays[2].tobytes(), np.float32, offset=1).reshape(6, 24)
    arrays[3] = np.broadcast_to(arrays[3][0], (6, 24))
    first = model(*arrays)
    model(*(0 * array for array in arrays))
    expected = [*(array @ weight for array in arrays), np.sin(arrays[0] @ weight), np.sin(arrays[1])]
    assert_close(np.stack(first), np.stack(expected))
