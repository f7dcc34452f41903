"""Runs of kernel calls: their arena, their custom calls, and programs that need no XLA."""

import gc
import resource
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
from oracle import assert_close, noise

import mnnjax
from mnnjax import schema as s
from mnnjax.lowering.kernels.execution import arenas
from mnnjax.lowering.kernels.expressions import Recorder
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.selection.arena_plan import plan_arena
from mnnjax.lowering.kernels.target import find_host_targets
from mnnjax.lowering.kernels.view import View
from mnnjax.runtime.xla import Executable

pytestmark = pytest.mark.skipif(not find_host_targets(), reason="this CPU has no kernel target")
X = noise(32, 32)


def multiply(builder, x, seed):
    return builder.op("MatMul", x, builder.constant(noise(32, 32, seed=seed) / 6), params=s.MatMul())


def build_chain(length, xla_op_indices=(), shape=X.shape):
    builder = mnnjax.GraphBuilder()
    x = builder.input("x", shape)
    for index in range(length):
        x = multiply(builder, x, index)
        x = builder.unary("SIN", x) if index in xla_op_indices else x
    return builder.build(x)


def trace(model):
    return model.compile().trace(merges_calls=True)


def assert_matches_xla(graph, *inputs):
    actual, expected = (
        mnnjax.load(graph, kernels=kernels).run(dict(zip(graph.inputs, inputs, strict=True)))
        for kernels in ("auto", "xla")
    )
    for name in expected:
        assert_close(actual[name], expected[name])
    assert not any(np.shares_memory(a, b) for a, b in combinations([*actual.values(), *inputs], 2))


def create_launches(uses, sizes):
    views = [View.of_buffer(name, (size,), np.dtype(np.int8)) for name, size in enumerate(sizes)]
    return [Launch(print, {"views": tuple(views[name] for name in names)}, 1, "") for names in uses]


def assert_disjoint_while_live(uses, sizes, offsets, byte_count):
    for index in range(len(uses)):
        live = set().union(*uses[: index + 1]) & set().union(*uses[index:])
        extents = sorted((offsets[name], offsets[name] + sizes[name]) for name in live)
        bounds = [0, *(bound for extent in extents for bound in extent), byte_count]
        assert bounds == sorted(bounds) and not any(start % 64 for start, _ in extents)


@pytest.mark.parametrize("seed", range(5))
def test_an_arena_plan_holds_for_other_sizes(seed):
    random, recorder = np.random.default_rng(seed), Recorder([10, 300])
    uses = [{index, *random.integers(max(index - 6, 0), index + 1, 2).tolist()} for index in range(40)]
    factors = random.integers(1, 50, (40, 2)).tolist()

    def get_sizes(a, b):
        return [a * x if index % 2 else b * y for index, (x, y) in enumerate(factors)]

    exact = plan_arena(create_launches(uses, get_sizes(10, 300)), lambda name: True)
    assert_disjoint_while_live(uses, get_sizes(10, 300), *exact)
    generic = plan_arena(create_launches(uses, get_sizes(*recorder.symbols)), lambda name: True)
    size_function = recorder.compile([*(generic.offsets[name] for name in range(40)), generic.byte_count])
    for symbols in (10, 300), (700, 3):
        *offsets, byte_count = size_function.evaluate(*symbols)
        assert_disjoint_while_live(uses, get_sizes(*symbols), offsets, byte_count)


def test_a_chain_reuses_two_buffers_and_needs_no_xla():
    model = mnnjax.load(build_chain(20))
    with mock.patch.object(Executable, "compile", side_effect=AssertionError):
        traced = trace(model)
    assert traced.is_direct and traced.custom_calls[0].arena_bytes == 2 * X.nbytes
    assert_matches_xla(build_chain(20), X)
    assert model.compile().hlo().count("custom-call(") == 20


def test_an_xla_op_ends_a_run():
    graph = build_chain(9, xla_op_indices=(3, 4))
    assert [len(each.calls) for each in trace(mnnjax.load(graph)).custom_calls] == [4, 1, 4]
    assert_matches_xla(graph, X)


def test_large_buffers_stay_in_xlas_memory_plan(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.selection.chains._MAX_STAGE_COUNT", 1)
    model = mnnjax.load(build_chain(4, xla_op_indices=(0,), shape=(1, 40_000, 32)))
    assert [len(each.calls) for each in trace(model).custom_calls] == [1] * 4


@pytest.mark.parametrize("has_xla_op", [False, True])
def test_more_inputs_and_outputs_than_the_context_holds(has_xla_op):
    """Each output is also read by the next product."""
    builder, outputs = mnnjax.GraphBuilder(), []
    for index in range(150):
        x = builder.input(f"x{index}", X.shape)
        outputs.append(multiply(builder, builder.binary("ADD", x, outputs[-1]) if index % 3 else x, 0))
        outputs += [builder.unary("SIN", outputs[-1])] if has_xla_op and index == 3 else []
    graph = builder.build(*outputs)
    assert trace(mnnjax.load(graph)).is_direct != has_xla_op
    assert_matches_xla(graph, *(noise(*X.shape, seed=seed) for seed in range(150)))


def test_outputs_that_reshape_one_result_or_an_input_are_separate_arrays():
    builder = mnnjax.GraphBuilder()
    y = multiply(builder, x := builder.input("x", X.shape), 0)
    flat = [builder.op("Reshape", each, np.int32([-1]), params=s.Reshape()) for each in (x, y)]
    assert_matches_xla(builder.build(y, *flat), X)


def test_direct_calls_take_any_memory_order():
    model, read_only = mnnjax.load(build_chain(2)), X.copy()
    read_only.flags.writeable = False
    for x in np.asfortranarray(X), read_only, X.repeat(2, 1)[:, ::2], X.astype(">f4"):
        np.testing.assert_array_equal(model(x), model(X))


def test_the_arena_stays_mapped_until_its_program_is_freed():
    builder = mnnjax.GraphBuilder()
    x = builder.conv(builder.input("x", (1, 1, 512, 512)), noise(48, 1, 1, 1))
    x = builder.op("Pooling", x, params=s.Pool(kernel_x=32, kernel_y=32, stride_x=32, stride_y=32))
    model, image = mnnjax.load(builder.build(x), threads=1), noise(1, 1, 512, 512)
    model(image)
    first_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        model(image)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - first_count < 100
    assert arenas._idle_arenas[-1].byte_count >= 48 << 20
    del model
    gc.collect()
    assert not arenas._idle_arenas


def test_kernels_take_embeddings_with_their_index_arithmetic():
    builder = mnnjax.GraphBuilder()
    ids = builder.input("ids", (3, 5), dtype=np.int32)
    ids = builder.multi_op("Slice", ids, outputs=2, params=s.Slice(axis=1, points=(1,)))[1]
    ids = builder.binary("MOD", builder.binary("ADD", ids, np.int32(3)), np.int32(40))
    graph = builder.build(ids, multiply(builder, builder.op("GatherV2", X, ids), 0))
    assert trace(mnnjax.load(graph)).is_direct
    assert_matches_xla(graph, np.arange(-20, 40, 4, np.int32).reshape(3, 5))
