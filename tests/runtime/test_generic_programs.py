"""Generic programs, which serve many input sizes. MNNJAX_SEEDS sets the number of random graphs."""

import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from oracle import assert_close, host_outputs, noise
from random_chains import drawn
from samples import classifier, no_compiling, record_compiles, run_in_new_process

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.lowering.generic.patterns import generate_patterns
from mnnjax.runtime import extensions
from mnnjax.runtime.compiler.fallback import FallbackSubgraph

SEED_COUNT = int(os.environ.get("MNNJAX_SEEDS", "12"))


def get_size(b, x, axis):
    return b.op("Gather", b.op("Shape", x), axis)


def build_encoder():
    """Embeddings with 100 positions, and one head of masked attention."""
    b = GraphBuilder()
    ids, mask = b.input("ids", (1, None), np.int32), b.input("mask", (1, None))
    positions = b.op("SliceTf", noise(100, 24), [0, 0], b.op("Pack", get_size(b, ids, 1), 24, axis=0))
    x = b.binary("ADD", b.op("Gather", noise(50, 24), ids), positions)
    scores = b.op("MatMul", b.linear(x, noise(24, 24) / 24), x, transpose_b=True)
    scores = b.binary("ADD", scores, b.reshape(mask, (0, 1, -1)))
    return b.build(b.linear(b.op("MatMul", b.softmax(scores), x), noise(8, 24), noise(8), name="y"))


def create_tokens(batch_size, length):
    rng = np.random.default_rng(length)
    return {"ids": rng.integers(0, 50, (batch_size, length)), "mask": rng.normal(size=(batch_size, length))}


def build_decoder():
    """New tokens attend to the past and to themselves."""
    b = GraphBuilder()
    x, mask, past = b.input("x", (1, None, 8)), b.input("mask", (1, None)), b.input("past", (1, None, 8))
    keys = b.concat([past, b.linear(x, noise(8, 8))], 1, name="present")
    scores = b.binary("ADD", b.op("MatMul", x, keys, transpose_b=True), mask)
    return b.build(b.op("MatMul", b.softmax(scores), keys, name="y"), keys)


def build_length_regulator():
    """The sum of the input "durations" is the length of the output."""
    b = GraphBuilder()
    x, durations = b.input("x", (None, 8)), b.input("durations", (None,), np.int32)
    frames = b.op("Range", 0, b.op("Reduction", durations, operation="SUM"), 1)
    x = b.op("Gather", b.linear(x, noise(16, 8)), b.binary("MOD", frames, get_size(b, x, 0)))
    return b.build(b.linear(x, noise(4, 16), name="y"))


def assert_matches_numpy(model, feeds):
    outputs = model.run(feeds)
    for name, expected in host_outputs(model, feeds).items():
        assert outputs[name].shape == expected.shape
        assert_close(outputs[name], expected)


def count_schedules(model):
    (generic_model,) = model._dispatcher._generic_models.values()
    programs = generic_model.programs._programs.values()
    return sum(len(each) for program in programs for each in program._schedules.values())


def test_image_sizes_share_few_schedules():
    model = mnnjax.load(classifier())
    with record_compiles() as compiles:
        for height, width in np.random.default_rng(0).integers(8, 120, (25, 2)):
            assert_matches_numpy(model, {"x": noise(1, 3, height, width)})
    assert compiles.call_count == 0
    assert count_schedules(model) <= 4


def test_lengths_share_few_schedules():
    model = mnnjax.load(build_encoder())
    with record_compiles() as compiles:
        for length in range(1, 101):
            assert_matches_numpy(model, create_tokens(1, length))
        assert count_schedules(model) <= 8
        for batch_size, length in (2, 2), (3, 40), (7, 1), (40, 40):
            assert_matches_numpy(model, create_tokens(batch_size, length))
    assert compiles.call_count == 0


def test_mask_length_is_related_to_past_and_new_tokens():
    model = mnnjax.load(build_decoder())
    with record_compiles() as compiles:
        for new_count, past_count in (5, 0), (1, 1), (1, 5), (1, 6), (1, 40), (3, 7), (7, 3), (4, 4):
            feeds = {"x": noise(1, new_count, 8), "mask": noise(1, new_count + past_count)}
            assert_matches_numpy(model, feeds | {"past": noise(1, past_count, 8)})
    assert compiles.call_count == 0


def test_state_with_its_batch_on_another_axis_runs_as_written():
    b = GraphBuilder()
    x, state = b.input("x", (1, 6)), b.input("state", (1, None, 4))
    y = b.concat([b.op("Unsqueeze", b.linear(x, noise(4, 6)), axes=[0]), state], 0)
    assert_matches_numpy(mnnjax.load(b.build(y)), {"x": noise(8, 6), "state": noise(1, 8, 4)})


def test_image_batch_with_a_constant_reshape_runs_per_row():
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 3, 8, 8), layout="NC4HW4"), noise(4, 3, 3, 3), pad=1)
    model, images = mnnjax.load(b.build(b.reshape(x, (1, 4, -1)))), noise(3, 3, 11, 9)
    with record_compiles() as compiles:
        np.testing.assert_array_equal(model(images), np.concatenate([model(x[None]) for x in images]))
    assert compiles.call_count == 0


def test_pattern_does_not_depend_on_which_side_is_longer():
    inputs = classifier().inputs
    patterns = {
        next(generate_patterns(inputs, {"x": (1, 3, *sides)}))[0] for sides in ((9, 7), (7, 9), (7, 7))
    }
    assert len(patterns) == 1


def test_upsampled_branch_is_generic_for_multiples_of_its_stride():
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 3, None, None), layout="NC4HW4"), noise(4, 3, 3, 3), pad=1)
    upsampled = b.op("Interp", b.max_pool(x, 2), width_scale=2.0, height_scale=2.0, resize_type=1)
    model = mnnjax.load(b.build(b.binary("ADD", x, upsampled)))
    with record_compiles() as compiles:
        for height, width in (32, 64), (96, 32), (24, 40):
            assert_matches_numpy(model, {"x": noise(1, 3, height, width)})
    assert compiles.call_count == 0
    with pytest.raises(mnnjax.GraphError, match="33,64"):
        model(noise(1, 3, 33, 64))


@pytest.mark.parametrize("resize_type", [1, 2, 3, 4])
@pytest.mark.parametrize("channel_count", [1, 19])
def test_resize_matches_the_exact_program(resize_type, channel_count):
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 3, None, None), layout="NC4HW4"), noise(channel_count, 3, 1, 1))
    y = b.op("Interp", x, width_scale=2.5, height_scale=0.5, resize_type=resize_type)
    graph = b.build(b.concat([y, b.unary("NEG", y)], 1))
    model = mnnjax.load(graph)
    for x in noise(1, 3, 9, 6), noise(1, 3, 40, 33):
        with record_compiles() as compiles:
            y = model(x)
        assert compiles.call_count == 0
        assert_close(y, mnnjax.load(graph).compile({"x": x.shape})(x))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_with_indices_out_of_bounds(axis):
    b = GraphBuilder()
    x = b.linear(b.input("x", (3, None, 4)), noise(21, 4))
    model = mnnjax.load(b.build(b.op("Gather", x, b.input("indices", (None,), np.int32), axis)))
    with record_compiles() as compiles:
        for indices in [1], [2, -1, 2**31 - 1, 0, 3, 21, -(2**31)]:
            assert_matches_numpy(model, {"x": noise(3, 7, 4), "indices": np.int32(indices)})
    assert compiles.call_count == 0


def test_window_that_lies_in_the_padding_at_some_sizes():
    b = GraphBuilder()
    x = b.input("x", (1, 4, None, None), layout="NC4HW4")
    params = s.Pool(type=s.PoolType.MAX, kernel_x=2, kernel_y=2, stride_x=3, stride_y=3, ceil=True)
    model = mnnjax.load(b.build(b.op("Pooling", x, params=params)))
    for width in 8, 9, 10:
        assert_matches_numpy(model, {"x": noise(1, 4, 5, width)})


def test_squeeze_drops_an_axis_whose_symbolic_size_is_one():
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 3, None, None), layout="NC4HW4"), noise(4, 3, 1, 1), stride=2)
    model = mnnjax.load(b.build(b.op("Squeeze", b.convert(x, "NCHW"), params=s.Squeeze())))
    assert [model(noise(1, 3, height, 6)).shape for height in (4, 2)] == [(4, 2, 3), (4, 3)]


def test_length_that_depends_on_data_needs_no_compile():
    model = mnnjax.load(build_length_regulator())
    with record_compiles() as compiles:
        for durations in [1, 2, 3], [9, 9, 9], [5, 0, 70, 2]:
            assert_matches_numpy(model, {"x": noise(len(durations), 8), "durations": np.int32(durations)})
    assert compiles.call_count == 0
    for durations in [0, 0, 0], [0, 1, 0], [0, -5, 0]:
        assert_matches_numpy(model, {"x": noise(3, 8), "durations": np.int32(durations)})


@pytest.mark.parametrize("has_tail", [False, True])
def test_ops_around_a_selection_need_no_compile(has_tail):
    b = GraphBuilder()
    x, scores = b.input("x", (None, 8)), b.input("scores", (None,))
    features = b.linear(x, noise(12, 8), name="features")
    y = b.op("GatherND", features, b.op("Where", b.binary("GREATER", scores, 0.0)), name="selected")
    if has_tail:  # its shape arithmetic reads the sizes of both earlier parts
        attention = b.op("MatMul", b.linear(y, noise(12, 12)), features, transpose_b=True)
        y = b.op("Reshape", attention, b.op("Pack", get_size(b, y, 0), get_size(b, x, 0), axis=0), name="y")
    model = mnnjax.load(b.build(features, y, b.op("Shape", x)))
    with record_compiles() as compiles:
        for row_count, selected_count in (9, 4), (20, 17), (12, 5), (20, 12), (5, 1), (5, 0):
            scores = np.float32(np.arange(row_count) < selected_count)[::-1]
            assert_matches_numpy(model, {"x": noise(row_count, 8), "scores": scores})
    assert compiles.call_count == 0


def build_masked_assignment(length=None):
    """`x[x[:, 0] > 0] = softmax(x[x[:, 0] > 0])` twice, with a product before each, as PyTorch exports it."""
    b = GraphBuilder()
    x = b.reshape(b.input("x", (1, length, 8)), (-1, 8))
    for seed in range(2):
        x = b.linear(x, noise(8, 8, seed=seed))
        mask = b.binary("GREATER", b.op("Gather", x, 0, 1), 0.0)
        rows = b.softmax(b.op("GatherND", x, b.op("Where", mask)))
        rows = b.binary("MUL", rows, b.op("Cast", get_size(b, rows, 0), target="FLOAT"))
        x = b.op("ScatterNd", b.op("Where", b.binary("MUL", mask, 2)), rows, b.op("Shape", x), x)
    return b.build(b.linear(x, noise(4, 8), name="y"))


@pytest.mark.parametrize("length", [None, 12])
def test_only_selections_run_in_the_interpreter(length):
    model, rng = mnnjax.load(build_masked_assignment(length)), np.random.default_rng(0)
    interpreted_ops, evaluate = set(), FallbackSubgraph.evaluate

    def record_ops(subgraph, arrays):
        interpreted_ops.update(node.op for node in subgraph._graph.nodes)
        return evaluate(subgraph, arrays)

    inputs = [rng.normal(size=(1, length or size, 8)) for size in (12, 30, 2, 3, 4, 4, 4, 70)]
    with mock.patch.object(FallbackSubgraph, "evaluate", record_ops):
        for x in *inputs, np.zeros_like(inputs[0]), np.ones_like(inputs[0]), -np.ones_like(inputs[0]):
            assert_matches_numpy(model, {"x": x})
    assert interpreted_ops == {"Where"}


def test_part_without_a_generic_program_runs_in_numpy_between_others():
    b = GraphBuilder()
    x = b.linear(b.reshape(b.input("x", (1, None, 8)), (-1, 8)), noise(8, 8))
    for is_sorted in True, False:
        x = b.op("GatherND", x, b.op("Where", b.binary("GREATER", b.op("Gather", x, 7, 1), -4.0)))
        x = b.multi_op("TopKV2", x, 8, outputs=2)[0] if is_sorted else b.linear(x, noise(8, 8))
    model = mnnjax.load(b.build(x))
    with record_compiles() as compiles:
        for length in 40, 8, 41:
            assert_matches_numpy(model, {"x": noise(1, length, 8)})
    assert compiles.call_count == 0


def test_text_recognizer_is_generic_in_the_width():
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 3, None, None), layout="NC4HW4"), noise(8, 3, 4, 3), stride_y=4)
    x = b.convert(b.conv(x, noise(8, 8, 3, 1), stride_y=3), "NCHW")
    model = mnnjax.load(b.build(b.op("Reshape", x, b.op("Pack", 1, 8, get_size(b, x, 3), axis=0))))
    with record_compiles() as compiles:
        for width in 96, 131, 320:
            assert_matches_numpy(model, {"x": noise(1, 3, 12, width)})
    assert compiles.call_count == 0
    assert count_schedules(model) == 2  # one records that the height can't be symbolic


@pytest.mark.parametrize("divisor", [7, -7, 0, -1])
def test_integer_remainder_in_a_kernel(divisor):
    b = GraphBuilder()
    x, indices = b.input("x", (None, 4)), b.input("indices", (None,), np.int32)
    operations = "MOD", "FLOORMOD", "DIV"
    model = mnnjax.load(
        b.build(b.linear(x, noise(4, 4)), *(b.binary(each, indices, divisor) for each in operations))
    )
    values = np.int32([-(2**31), 2**31 - 1, *range(-9, 10)])
    assert_matches_numpy(model, {"x": noise(3, 4), "indices": values})


def test_noise_of_symbolic_size_equals_that_of_the_exact_program():
    b = GraphBuilder()
    x = b.linear(b.input("x", (1, None, 4)), np.eye(4, dtype=np.float32))
    graph = b.build(b.binary("ADD", x, b.op("RandomNormal", b.op("Shape", x), low=0.0, high=1.0)))
    model = mnnjax.load(graph)
    for length in 3, 64, 700:
        x = np.zeros((1, length, 4), np.float32)
        with record_compiles() as compiles:
            y = model(x)
        assert compiles.call_count == 0
        np.testing.assert_array_equal(y, mnnjax.load(graph).compile({"x": x.shape})(x))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_graph_matches_numpy_and_the_exact_program_at_other_sizes(seed):
    graph, rng = drawn(seed), np.random.default_rng(seed)
    spec = graph.inputs["x"]
    spatial_axes = (1, 2) if spec.layout == "NHWC" else (2, 3)
    declared = tuple(None if axis in (0, *spatial_axes) else size for axis, size in enumerate(spec.shape))
    model = mnnjax.load(replace(graph, inputs={"x": replace(spec, shape=declared)}))
    for growth in 0, 3, 12, 70:
        shape = [
            size + rng.integers(growth + 1) * (axis in spatial_axes) for axis, size in enumerate(spec.shape)
        ]
        feeds = {"x": noise(*shape)}
        try:
            model.infer({"x": shape})
        except mnnjax.GraphError:
            with pytest.raises(mnnjax.GraphError):
                model.run(feeds)
        else:
            assert_matches_numpy(model, feeds)
            if growth == 3:
                outputs = model.run(feeds)
                for name, expected in model.compile({"x": shape}).run(feeds).items():
                    assert_close(outputs[name], expected)


@pytest.mark.parametrize("thread_count", [1, None])
def test_bits_do_not_depend_on_earlier_sizes_or_stale_memory(thread_count):
    rng = np.random.default_rng(0)
    b = GraphBuilder()
    x = b.input("x", (1, 32, None, None), layout="NC4HW4")
    x = b.conv(b.conv(x, noise(32, 32, 3, 3) / 17, pad=1), noise(32, 1, 3, 3), group=32, pad=1)
    graph = b.build(b.global_average_pool(x), b.softmax(b.convert(x, "NCHW")))
    images = [rng.normal(size=(1, 32, *sides)) for sides in ((3, 3), (70, 65), (9, 20), (40, 63), (100, 5))]
    forward, backward = mnnjax.load(graph), mnnjax.load(graph, threads=thread_count)
    expected = [forward(image) for image in images]
    for image, outputs in zip(images[::-1], expected[::-1], strict=True):
        backward(np.full((1, 32, 101, 66), np.nan))
        for actual, each in zip(backward(image), outputs, strict=True):
            np.testing.assert_array_equal(actual, each)


def test_outputs_own_their_memory():
    b = GraphBuilder()
    x = b.input("x", (1, None, 4))
    y = b.linear(x, noise(4, 4))
    model, array = mnnjax.load(b.build(y, b.reshape(y, (-1,)), b.reshape(x, (-1,)))), noise(1, 5, 4)
    arrays = [array, *model(array), *model(array)]
    assert all(each.flags.writeable and each.flags.c_contiguous for each in arrays)
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


def test_dropping_a_model_frees_its_schedules_without_garbage_collection():
    model = mnnjax.load(build_masked_assignment())
    model(noise(1, 12, 8))
    schedule = weakref.ref(
        model._find_program(("y",), ((1, 12, 8),), extensions.version).run.first_stage.schedule
    )
    gc.disable()
    try:
        del model
        assert schedule() is None
    finally:
        gc.enable()


def test_concurrent_calls_at_different_sizes():
    model, lengths = mnnjax.load(build_encoder()), [*range(30, 70)] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda length: model.run(create_tokens(1, length))["y"], lengths))
    for length, y in zip(lengths, results, strict=True):
        np.testing.assert_array_equal(y, model.run(create_tokens(1, length))["y"])


def test_error_names_the_callers_sizes():
    model = mnnjax.load(build_encoder())
    model.run(create_tokens(1, 100))
    with pytest.raises(mnnjax.GraphError, match="101 elements"):
        model.run(create_tokens(1, 101))


def test_limit_applies_to_each_size():
    model = mnnjax.load(classifier(), limits=mnnjax.Limits(tensor_bytes=1 << 20))
    model(noise(1, 3, 70, 70))
    with pytest.raises(mnnjax.LimitError, match="tensor_bytes"):
        model(noise(1, 3, 200, 200))


def test_compile_gives_an_exact_program_that_later_calls_use():
    model, x = mnnjax.load(classifier()), noise(1, 3, 9, 9)
    assert model.explain({"x": x.shape})["program"] == "generic"
    with record_compiles() as compiles:
        program = model.compile({"x": x.shape})
    assert compiles.call_count == 1
    with no_compiling():
        np.testing.assert_array_equal(model(x), program(x))
    assert model.explain({"x": x.shape})["program"] == "exact"


def test_explain_names_the_op_that_needs_an_exact_program():
    b = GraphBuilder()
    x = b.linear(b.input("x", (1, None, 8)), noise(8, 8))
    model = mnnjax.load(b.build(*b.multi_op("TopKV2", x, 3, outputs=2, name="best")))
    explanation = model.explain({"x": (1, 5, 8)})
    assert explanation["program"] == "exact"
    assert "the op 'best' needs the primitive" in " ".join(explanation.notes)
    assert_matches_numpy(model, {"x": noise(1, 5, 8)})


def test_many_concatenated_strided_maps_use_an_exact_program():
    b = GraphBuilder()
    x, heads = b.input("x", (1, 4, None, None), layout="NC4HW4"), []
    for _ in range(6):
        x = b.conv(x, noise(4, 4, 3, 3) / 6, pad=1, stride=2)
        heads.append(b.reshape(b.transpose(x, (0, 2, 3, 1)), (1, -1, 2)))
    model = mnnjax.load(b.build(b.concat(heads, 1)))
    assert "rounded symbolic sizes" in " ".join(model.explain({"x": (1, 4, 99, 99)}).notes)
    assert model.explain({"x": (1, 4, 128, 96)})["program"] == "generic"
    assert_matches_numpy(model, {"x": noise(1, 4, 128, 96)})


def test_cache_serves_unseen_sizes(cache, tmp_path):
    mnnjax.load(build_encoder()).save(path := tmp_path / "encoder.mnn")
    first = mnnjax.load(path)
    first.run(create_tokens(1, 40))
    with no_compiling():
        y = mnnjax.load(path).run(create_tokens(1, 77))["y"]
    np.testing.assert_array_equal(y, first.run(create_tokens(1, 77))["y"])


def test_symbolic_export_needs_no_compile(tmp_path):
    model, path = mnnjax.load(build_encoder()), tmp_path / "encoder.mnnjax"
    model.export(path, {"ids": ("n", "s"), "mask": ("n", "s")}, constraints=["s <= 100"])
    code = """
        import sys, numpy as np, mnnjax
        model = mnnjax.load(sys.argv[1], trust=True)
        for batch_size in 1, 2, 5, 33:
            for length in range(1, 101):
                y = model(np.ones((batch_size, length), np.int32), np.ones((batch_size, length)))
        print("mnnjax.lowering.generic.scheduling" in sys.modules, "mnnjax.lowering.inference" in sys.modules)
        np.save(sys.argv[2], y)
    """
    assert run_in_new_process(code, path, tmp_path / "y.npy").split() == ["False", "False"]
    np.testing.assert_array_equal(
        np.load(tmp_path / "y.npy"), model(np.ones((33, 100), np.int32), np.ones((33, 100)))
    )


def test_export_holds_the_stages_after_a_length_that_depends_on_data(tmp_path):
    model, path = mnnjax.load(build_length_regulator()), tmp_path / "regulator.mnnjax"
    model.export(path, {"x": ("s", 8), "durations": ("s",)}, constraints=["s <= 8"])
    exported = mnnjax.load(path, trust=True, allow_compile=False)
    for durations in [1, 2], [9, 9, 9], [500, 0, 70, 2]:
        inputs = noise(len(durations), 8), np.int32(durations)
        np.testing.assert_array_equal(exported(*inputs), model(*inputs))


def test_export_with_selections_serves_every_count_without_compiling(tmp_path):
    b = GraphBuilder()
    x, scores = b.input("x", (None, 8)), b.input("scores", (None,))
    graph = b.build(b.linear(b.op("GatherND", x, b.op("Where", scores)), noise(4, 8), name="y"))
    mnnjax.load(graph).export(
        path := tmp_path / "model.mnnjax", {"x": ("s", 8), "scores": ("s",)}, constraints=["s <= 8"]
    )
    model = mnnjax.load(path, trust=True, allow_compile=False)
    with mock.patch.object(
        FallbackSubgraph, "evaluate", autospec=True, side_effect=FallbackSubgraph.evaluate
    ) as evaluate:
        assert_matches_numpy(model, {"x": noise(6, 8), "scores": np.ones(6)})
    assert evaluate.call_count == 1  # the Where
    for count in 0, 1, 4:
        assert_matches_numpy(model, {"x": noise(6, 8), "scores": np.float32(np.arange(6) < count)})


def test_concrete_export_keeps_its_exact_program_when_pickled(tmp_path):
    mnnjax.load(classifier()).export(path := tmp_path / "model.mnnjax", {"x": (1, 3, 9, 9)})
    model = pickle.loads(pickle.dumps(mnnjax.load(path, trust=True)))
    with no_compiling():
        assert model(noise(1, 3, 9, 9)).shape == (1, 4)


def test_export_warns_where_it_holds_no_machine_code(tmp_path):
    with pytest.warns(UserWarning, match="holds no machine code"):
        mnnjax.load(classifier(), kernels="xla").export(tmp_path / "model.mnnjax", {"x": (1, 3, "h", "w")})


def test_rows_shorter_than_a_strip_need_no_compile():
    builder = mnnjax.GraphBuilder()
    x = builder.conv(builder.input("x", (1, 16, -1, -1)), noise(16, 1, 1, 1), stride=16, group=16)
    model = mnnjax.load(graph := builder.build(builder.conv(x, noise(16, 1, 3, 3), pad=1, group=16)))
    model(noise(1, 16, 224, 224))
    with mock.patch("mnnjax.lowering.generic.scheduling._schedule_stage", side_effect=AssertionError):
        actual = model(image := noise(1, 16, 70, 70))
    assert_close(actual, mnnjax.load(graph, kernels="xla")(image))
