"""What a first axis means, and when a batch is split into micro-batches."""

import os

import numpy as np
import pytest
from oracle import assert_close, host_outputs, noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.runtime.compiler import micro_batching
from mnnjax.runtime.compiler.micro_batching import choose_row_count


def build_graph(step, shape):
    b = GraphBuilder()
    return b.build(step(b, b.input("x", shape)))


def softmax(b, x, axis):
    return b.op("Softmax", x, params=s.Axis(axis=axis))


def reshape(b, x, *dims):
    return b.op("Reshape", x, params=s.Reshape(dims=dims))


def transpose(b, x, *axes):
    return b.op("Transpose", x, axes or [1, 0])


def concat(b, axis, *parts):
    return b.op("Concat", *parts, params=s.Axis(axis=axis))


def reduce(b, x, operation, *axes, keep_dims=True):
    return b.op(
        "Reduction", x, params=s.Reduction(operation=s.Reduce(operation), axes=axes, keep_dims=keep_dims)
    )


def strided_slice(b, x, begin, end, axis, step=1):
    return b.op("StridedSlice", x, begin, end, [axis], [step], params=s.StridedSlice(from_type=1))


def get_batch_size(b, x):
    return b.op("SliceTf", b.op("Shape", x), [0], [1])


def slice_from_batch_size(b, x):
    begin = b.binary("MOD", get_batch_size(b, x), 4)
    return strided_slice(b, x, begin, b.binary("ADD", begin, 1), axis=1)


def rnn(b, x):
    weights = noise(1, 3, 4), noise(1, 3, 3), noise(1, 3)
    return b.op("RNN", x, *weights, params=s.LSTM(output_count=3))


def layer_norm(b, x, *axes):
    return b.op("LayerNorm", x, params=s.LayerNorm(axis=axes, epsilon=1e-5))


def subtract_mean(b, x, axis):
    return b.binary("SUB", x, reduce(b, x, "MEAN", axis))


INDEPENDENT = {
    "softmax of each row": lambda b, x: softmax(b, x, 1),
    "matmul with weights": lambda b, x: b.op("MatMul", x, noise(4, 3)),
    "rows split in two": lambda b, x: reshape(b, x, -1, 2),
    "concatenated columns": lambda b, x: concat(b, -1, x, x),
    "gathered columns": lambda b, x: b.op("GatherV2", x, [3, 0], 1),
    "sliced columns": lambda b, x: strided_slice(b, x, [1], [3], axis=1),
    "sum of each row": lambda b, x: reduce(b, x, "SUM", 1, keep_dims=False),
    "cumulative sum of each row": lambda b, x: b.op("CumSum", x, 1),
    "layer norm of each row": lambda b, x: layer_norm(b, x, -1),
    "batch axis moved and restored": lambda b, x: transpose(b, softmax(b, transpose(b, x), 0)),
    "batch axis merged and restored": lambda b, x: transpose(
        b, reshape(b, reshape(b, transpose(b, x), -1), 4, -1)
    ),
    "batch as the second axis of an RNN": lambda b, x: reshape(b, rnn(b, reshape(b, x, 1, -1, 4)), -1, 3),
}
DEPENDENT = {
    "softmax across rows": lambda b, x: softmax(b, x, 0),
    "softmax across transposed rows": lambda b, x: transpose(b, softmax(b, transpose(b, x), 1)),
    "concatenated rows": lambda b, x: concat(b, 0, x, x),
    "tiled rows": lambda b, x: b.op("Tile", x, [2, 1]),
    "reversed rows": lambda b, x: strided_slice(b, x, [-1], [-99], axis=0, step=-1),
    "reverse op": lambda b, x: b.op("Reverse", x, [0]),
    "shifted rows": lambda b, x: b.op("Padding", x, [1, -1, 0, 0]),
    "cumulative sum across rows": lambda b, x: b.op("CumSum", x, 0),
    "transposed": transpose,
    "transposed and reshaped": lambda b, x: reshape(b, transpose(b, x), -1, 4),
    "scrambled by a reshape": lambda b, x: transpose(b, reshape(b, x, 4, -1)),
    "divided by the batch size": lambda b, x: b.binary("REALDIV", x, get_batch_size(b, x)),
    "slice from the batch size": slice_from_batch_size,
    "centered columns": lambda b, x: subtract_mean(b, x, 0),
    "product of rows": lambda b, x: b.op("MatMul", b.op("MatMul", x, transpose(b, x)), x),
    "layer norm of all axes": lambda b, x: layer_norm(b, x, 0, 1),
    "layer norm of the first axis": lambda b, x: layer_norm(b, x, 0),
    "batch as the sequence of an RNN": lambda b, x: rnn(b, reshape(b, x, -1, 1, 4)),
}


@pytest.fixture
def small_micro_batches(monkeypatch):
    monkeypatch.setattr(micro_batching, "_WORKER_FLOPS", 1)
    monkeypatch.setattr(micro_batching, "_MICRO_BATCH_BYTES", 64)
    monkeypatch.setattr(micro_batching, "get_core_count", lambda: 2)


def assert_runs_as_written(model, feeds):
    for actual, expected in zip(model.run(feeds).values(), host_outputs(model, feeds).values(), strict=True):
        assert actual.shape == expected.shape
        assert_close(actual, expected)


@pytest.mark.parametrize(("declared_size", "batch_size"), [(None, 4), (1, 37)])
@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_only_independent_rows_are_split(name, declared_size, batch_size, small_micro_batches):
    step = (INDEPENDENT | DEPENDENT)[name]
    model = mnnjax.load(build_graph(lambda b, x: step(b, b.unary("TANH", x)), (declared_size, 4)))
    assert (model.compile({"x": (batch_size, 4)}).plan.batch is not None) == (name in INDEPENDENT)
    assert_runs_as_written(model, {"x": noise(batch_size, 4)})


def test_overridden_op_does_not_inherit_independence(small_micro_batches):
    mnnjax.op("Sigmoid")(lambda x: x - x.mean(0))
    try:
        model, x = mnnjax.load(build_graph(lambda b, x: b.op("Sigmoid", x), (None, 4))), noise(64, 4)
        assert_close(model(x), x - x.mean(0))
    finally:
        mnnjax.unregister("Sigmoid")


def detector_head(b, x):
    boxes = [reshape(b, transpose(b, y, 0, 2, 3, 1), 1, -1, 2) for y in (x, b.unary("NEG", x))]
    return softmax(b, concat(b, 1, *boxes), 2)


IMAGE = (1, 2, 3, 3)
STATIC_BATCH = {
    "classifier": (lambda b, x: softmax(b, reshape(b, x, 1, -1), 1), IMAGE),
    "classifier with a linear layer": (
        lambda b, x: b.op("MatMul", reshape(b, x, 1, -1), noise(18, 5)),
        IMAGE,
    ),
    "normalized embedding": (
        lambda b, x: subtract_mean(b, reshape(b, reduce(b, x, "MEAN", 2, 3), 1, -1), 1),
        IMAGE,
    ),
    "embedding": (lambda b, x: reshape(b, x, 1, -1), IMAGE),
    "detector": (detector_head, IMAGE),
    "channels-first detector": (lambda b, x: softmax(b, reshape(b, x, 1, 2, -1), 2), IMAGE),
    "constant shape": (lambda b, x: reshape(b, x, 1, 4), (1, 4)),
}


@pytest.mark.parametrize("name", STATIC_BATCH)
def test_static_batch_runs_per_row(name):
    step, shape = STATIC_BATCH[name]
    model, x = mnnjax.load(build_graph(step, shape)), noise(3, *shape[1:])
    expected = np.concatenate([model(row[None]) for row in x])
    function, params = model.to_jax()
    for actual in (model(x), *function(params, {"x": x}).values()):
        assert actual.shape == expected.shape
        assert_close(actual, expected)
    with pytest.raises(mnnjax.InputError, match="empty batch"):
        model(x[:0])


AMBIGUOUS = {
    "video frames": (lambda b, x: subtract_mean(b, reshape(b, x, 1, -1, 18), 1), IMAGE),
    "patches of video frames": (lambda b, x: softmax(b, reshape(b, x, 1, -1, 2), 1), IMAGE),
    "scores of video frames": (
        lambda b, x: softmax(b, reshape(b, reduce(b, x, "SUM", 1, 2, 3), 1, -1), 1),
        IMAGE,
    ),
    "flattened video": (lambda b, x: subtract_mean(b, reshape(b, x, 1, -1), 1), IMAGE),
    "first frame": (lambda b, x: b.op("SliceTf", x, [0, 0, 0, 0], [1, 2, 2, 2]), IMAGE),
    "audio frames": (lambda b, x: softmax(b, reshape(b, x, 1, -1), 1), (1, 4)),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_first_axis_raises_error_whose_advice_works(name):
    step, shape = AMBIGUOUS[name]
    graph, x = build_graph(step, shape), noise(3, *shape[1:])
    with pytest.raises(mnnjax.InputError, match=r'combine the 3 entries.*batch="rows".*batch="whole"'):
        mnnjax.load(graph)(x)
    model = mnnjax.load(graph, batch="rows")
    assert_close(model(x), np.concatenate([model(row[None]) for row in x]))
    assert_runs_as_written(mnnjax.load(graph, batch="whole"), {"x": x})


def test_rows_that_interact_only_on_large_values_run_as_written():
    def clip_below_maximum(b, x):
        return b.binary("MAXIMUM", x, b.binary("SUB", reduce(b, x, "MAXIMUM", 0, 1), 80.0))

    model = mnnjax.load(build_graph(clip_below_maximum, (1, 2)))
    assert model([[0, 1], [100, 200]]).tolist() == [[120, 120], [120, 200]]


def test_sequence_longer_than_its_position_table_raises_error():
    def add_positions(b, x):
        return b.binary("ADD", x, b.op("SliceTf", noise(5, 4), [0, 0], b.op("Shape", x)))

    model = mnnjax.load(build_graph(add_positions, (1, 4)))
    assert_close(model(np.zeros((5, 4))), noise(5, 4))
    with pytest.raises(mnnjax.GraphError, match="SliceTf"):
        model(np.zeros((6, 4)))


def test_state_may_have_its_batch_on_the_second_axis():
    b = GraphBuilder()
    y = b.binary("ADD", b.input("x", (1, 4)), b.input("state", (1, None, 4)))
    assert_runs_as_written(mnnjax.load(b.build(y)), {"x": noise(3, 4), "state": noise(1, 3, 4)})


@pytest.mark.parametrize("query_count", [1, 3, 5])
def test_two_first_axes_are_not_one_batch(query_count):
    b = GraphBuilder()
    graph = b.build(
        b.op("MatMul", b.input("q", (1, 4)), b.input("k", (1, 4)), params=s.MatMul(transpose_b=True))
    )
    assert_runs_as_written(mnnjax.load(graph), {"q": noise(query_count, 4), "k": noise(5, 4)})


def test_output_without_batch_axis_raises_error():
    with pytest.raises(mnnjax.InputError, match="has no batch axis"):
        mnnjax.load(build_graph(lambda b, x: reshape(b, x, 4), (1, 4)))(noise(3, 4))


def test_error_names_empty_input():
    with pytest.raises(mnnjax.GraphError, match=r"\['x'\] are empty"):
        mnnjax.load(build_graph(lambda b, x: reshape(b, x, 1, 4), (1, None)))(np.zeros((1, 0)))


def test_thread_limit_holds_for_pool_and_micro_batches(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "7")
    graph = build_graph(lambda b, x: b.op("MatMul", x, noise(512, 512)), (None, 512))
    model, x = mnnjax.load(graph, threads=1), noise(8192, 512)
    plan = model.compile({"x": x.shape}).plan
    assert (plan.threads, plan.worker_count) == (1, 1) and plan.row_count < len(x)
    assert_close(model(x), x @ noise(512, 512))
    assert os.environ["PJRT_NPROC"] == "7"


def test_a_batch_stays_whole_where_each_run_would_wait_for_the_weights():
    def choose(row_flops, row_bytes, batch_size):
        return choose_row_count(row_flops * batch_size, row_bytes * batch_size, 50_000_000, batch_size)

    assert choose(3_000_000_000, 3 << 20, 10) == 1
    assert choose(300_000_000, 1 << 18, 10) == 10
    assert choose(100_000_000, 1 << 20, 18) == 5  # four runs, whose tensors stay in the cache
