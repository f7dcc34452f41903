"""Compares mnnjax with the real MNN engine, which runs in a child process because it can crash."""

import functools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from mnn_engine import MnnEngine, convert_onnx

import mnnjax
from mnnjax.frontend.format.saving import serialize

_RESULT_DTYPES = {"float64": "float32", "int64": "int32", "bool": "int32"}


@functools.cache
def _child():
    return ProcessPoolExecutor(1, get_context("spawn"))


def run_in_child(function, *arguments):
    if not find_spec("MNN"):
        pytest.skip("needs the MNN wheel, which has no build for Python 3.15")
    try:
        return _child().submit(function, *arguments).result()
    except BrokenProcessPool:
        _child.cache_clear()
        raise RuntimeError("MNN crashed") from None


def _run_mnn(path, feeds):
    return MnnEngine(path, winograd=False).run(feeds)


def mnn_outputs(model, feeds):
    """MNN's results for a Graph or a path."""
    if not isinstance(model, mnnjax.Graph):
        return run_in_child(_run_mnn, model, feeds)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.mnn")
        path.write_bytes(serialize(model))
        return run_in_child(_run_mnn, path, feeds)


def converted(onnx_model, directory, *flags):
    """The path of an `onnx.ModelProto` after MNN's converter."""
    source, target = Path(directory, "model.onnx"), Path(directory, "model.mnn")
    source.write_bytes(onnx_model.SerializeToString())
    run_in_child(convert_onnx, source, target, *flags)
    return target


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def noise_feeds(graph):
    return {name: noise(*spec.shape, seed=seed) for seed, (name, spec) in enumerate(graph.inputs.items())}


def host_outputs(model, feeds):
    """The results of the same lowerings in NumPy, as used for folding and for data-dependent sizes."""
    from mnnjax.lowering.inference import input_tensors
    from mnnjax.lowering.interpreter.core import Interpreter

    graph = model.runnable
    arrays = {name: np.asarray(feeds[name], spec.dtype) for name, spec in graph.inputs.items()}
    evaluation = Interpreter(graph, model.options, on_host=True).evaluate(graph, input_tensors(graph, arrays))
    return {name: evaluation.tensors[name].dense for name in graph.outputs}


def assert_close(got, expected, tolerance=1e-5):
    """Assert equal shapes and dtypes, equal integers, and floats within `tolerance`.

    A float's error is relative to its own magnitude plus the median one, so that a few large elements don't
    hide errors in small ones. As in MNN, a 64-bit or boolean reference stands for a 32-bit result. A
    reference of Python numbers has no dtype to check.
    """
    if isinstance(expected, np.ndarray):
        dtypes = expected.dtype, _RESULT_DTYPES.get(expected.dtype.name, expected.dtype)
        assert got.dtype in dtypes, f"expected {dtypes[1]}, got {got.dtype}"
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    if magnitudes.size:
        floor = max(tolerance * np.median(magnitudes), np.finfo(np.float32).smallest_normal)  # XLA flushes
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=floor)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * magnitudes.max(initial=1e-3))


def assert_outputs(model, feeds, expected, tolerance=1e-5, **options):
    """Assert that a Graph or a path returns `expected`, one array per output, compiled and in NumPy."""
    loaded = mnnjax.load(serialize(model) if isinstance(model, mnnjax.Graph) else model, **options)
    for outputs in (loaded.run(feeds), host_outputs(loaded, feeds)):
        for got, reference in zip(outputs.values(), expected, strict=True):
            assert_close(got, reference, tolerance)


def assert_matches_mnn(model, feeds=None, tolerance=1e-5, **options):
    feeds = noise_feeds(model) if feeds is None else feeds
    assert_outputs(model, feeds, mnn_outputs(model, feeds).values(), tolerance, **options)
