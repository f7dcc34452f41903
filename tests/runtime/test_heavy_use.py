import gc
import itertools
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from oracle import noise
from samples import (
    classifier,
    no_compiling,
    record_compiles,
    run_in_new_process,
    sized_by_data,
    wide,
    with_external_weights,
)

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.runtime.device import intern_weight
from mnnjax.runtime.xla import Executable


def negation():
    b = GraphBuilder()
    x = b.input("x", (1, None))
    return b.build(b.unary("NEG", x), x, b.constant(noise(400)))


@pytest.mark.parametrize(("kernels", "compile_count"), [("xla", 3), ("auto", 0)])
def test_eight_threads_get_the_bits_of_one_and_compile_each_shape_once(cache, kernels, compile_count):
    inputs = [noise(1, 3, 5, 5 + seed % 3, seed=seed) for seed in range(96)]
    model = mnnjax.load(serialize(classifier()), kernels=kernels)
    with record_compiles() as compiles, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model, inputs))
    assert compiles.call_count == compile_count
    np.testing.assert_array_equal(results, [model(x) for x in inputs])


def test_several_writers_leave_a_sound_cache(cache, tmp_path):
    path, x = tmp_path / "wide.mnn", noise(1, 160)
    path.write_bytes(serialize(wide()))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: mnnjax.load(path)(x), range(4)))
    with no_compiling():
        np.testing.assert_array_equal(results, [mnnjax.load(path)(x)] * 4)


def test_results_are_the_callers_own():
    model, x = mnnjax.load(negation()), noise(1, 64)
    first = model(x)
    kept = [array.copy() for array in first]
    for array in model(x):
        array[...] = 7
    for _ in range(3):
        model(x + 1)
    for array, again, copy in zip(first, model(x), kept, strict=True):
        np.testing.assert_array_equal([array, again], [copy, copy])
        assert not np.shares_memory(array, x)


@pytest.mark.parametrize("size", [8, 20_000])
def test_equal_results_share_no_memory(size):
    b, ones = GraphBuilder(), np.ones(size, np.float32)
    x = b.input("x", (size,))
    model = mnnjax.load(b.build(x, b.op("Identity", x), b.constant(ones), b.constant(ones)))
    given = intern_weight(ones)  # aligned, so that XLA reads it where it lies
    arrays = [*model(given), *model(given), given, ones]
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2)))
    np.testing.assert_array_equal(arrays, np.ones((10, size)))


def test_a_forked_worker_runs_or_is_told_to_spawn():
    code = """
        import multiprocessing, numpy as np, mnnjax, samples
        model = mnnjax.load(samples.wide())
        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    print(pool.apply_async(model, [np.ones((1, 160))]).get(60).shape)
                except mnnjax.Error as error:
                    print(error)
            model.compile({"x": (1, 160)})
    """
    before_compiling, after = run_in_new_process(code).splitlines()
    assert before_compiling == "(1, 160)"
    assert 'get_context("spawn")' in after


def test_stored_numerical_ops_run_in_a_process_that_compiled_nothing(tmp_path):
    """Any that called a library, such as LAPACK, would need it initialised."""
    b = GraphBuilder()
    x = b.input("x", (8, 8))
    spectrum = b.op("Stft", x, 2, noise(4), params=s.Stft())
    results = (
        *b.multi_op("Svd", x, outputs=3),
        b.op("Det", x),
        spectrum,
        *b.multi_op("TopKV2", x, 3, outputs=2),
    )
    model = mnnjax.load(b.build(*results))
    model.export(tmp_path / "m")
    code = """
        import sys, mnnjax, oracle, samples
        with samples.no_compiling():
            print([y.tolist() for y in mnnjax.load(sys.argv[1], trust=True)(oracle.noise(8, 8))])
    """
    assert run_in_new_process(code, tmp_path / "m").strip() == str([y.tolist() for y in model(noise(8, 8))])


def test_old_programs_are_dropped(monkeypatch):
    monkeypatch.setattr("mnnjax.runtime.compiler.dispatch.MAX_PROGRAMS", 3)
    model = mnnjax.load(negation())
    programs = [weakref.ref(model.compile({"x": (1, size)})._default[0].executable) for size in range(1, 9)]
    gc.collect()
    assert [program() is not None for program in programs] == [False] * 5 + [True] * 3


def test_dropped_models_leave_nothing_in_jaxs_caches():
    def objects_after_runs(count):
        for _ in range(count):
            mnnjax.load(wide())(noise(1, 160))
        gc.collect()
        return sum(type(each).__name__ == "Jaxpr" for each in gc.get_objects())

    assert objects_after_runs(1) >= objects_after_runs(3)


def test_an_unused_input_is_taken_and_ignored():
    b = GraphBuilder()
    b.input("unused", (3,))
    assert mnnjax.load(b.build(b.unary("NEG", b.input("x", (1,)))))([1, 2, 3], [4]).tolist() == [-4]


@pytest.mark.parametrize("trust", [False, True])
def test_dropped_models_leave_no_arrays_and_no_open_files(tmp_path, cache, trust):
    def held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays()), len(os.listdir("/dev/fd"))

    mnnjax.load(wide()).export(tmp_path / "m", {"x": (1, 160)})
    before = held()
    for _ in range(10):
        mnnjax.load(tmp_path / "m", trust=trust)(noise(1, 160))
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_overwriting_the_files_changes_no_loaded_model(tmp_path):
    path = with_external_weights(tmp_path, 3)
    mnnjax.load(path).export(tmp_path / "m")
    models = [mnnjax.load(path), mnnjax.load(tmp_path / "m", trust=True)]
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert [model(np.ones((1, 4))).tolist() for model in models] == [[[3] * 4]] * 2


def test_models_pickle(tmp_path):
    for source, x in (
        (with_external_weights(tmp_path, 3), noise(1, 4)),
        (sized_by_data(), np.arange(100) % 2),
    ):
        model = mnnjax.load(source, layout="literal")
        expected, copy = model(x), pickle.loads(pickle.dumps(model))
        assert copy.options == model.options
        np.testing.assert_array_equal(copy(x), expected)


@pytest.mark.parametrize("step", ["compile", "__call__"])
def test_running_out_of_memory_is_our_error_and_leaves_a_usable_model(step):
    model, x = mnnjax.load(negation()), noise(1, 4)
    failure = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")
    with mock.patch.object(Executable, step, side_effect=failure), pytest.raises(mnnjax.LimitError):
        model(x)
    np.testing.assert_array_equal(model(x)[0], -x)


def test_scratch_memory_counts_against_the_limit():
    b = GraphBuilder()
    x = b.input("x", (64, 64))
    squares = [b.op("MatMul", x, b.unary(operation, x)) for operation in ("SIN", "COS", "EXP")]
    graph = b.build(b.op("MatMul", b.op("MatMul", *squares[:2]), b.op("MatMul", *squares[1:])))
    with pytest.raises(mnnjax.LimitError, match="scratch memory"):
        mnnjax.load(graph, limits=mnnjax.Limits(tensor_bytes=64 * 64 * 4)).compile()


def test_ctrl_c_during_a_compile_leaves_a_usable_model():
    model, x = mnnjax.load(negation()), noise(1, 4)
    with (
        mock.patch.object(Executable, "compile", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(x)
    np.testing.assert_array_equal(model(x)[0], -x)
