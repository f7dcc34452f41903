"""The builder's layers and the edits of a model. Each result is saved, and run in MNN too."""

import numpy as np
import pytest
from int8_graphs import small_network
from loop_graphs import doubling, onnx_loop
from oracle import assert_close, mnn_outputs, noise
from samples import classifier

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend.format.saving import serialize

X = noise(2, 3, 6, 6)
WEIGHT, BIAS = noise(5, 6), noise(5)
BLOCKS = X.reshape(2, 3, 3, 2, 3, 2)


def assert_computes(model, feeds, expected, tolerance=1e-5):
    """Check the only output of a model or a graph after saving, in mnnjax and in MNN."""
    graph = getattr(model, "graph", model)
    assert_close(*mnnjax.load(serialize(graph)).run(feeds).values(), expected, tolerance)
    assert_close(*mnn_outputs(graph, feeds).values(), expected, tolerance)


@pytest.fixture(scope="module")
def model():
    return mnnjax.load(classifier())


LAYERS = {
    "linear": (lambda b, x: b.linear(x, WEIGHT, BIAS), X @ WEIGHT.T + BIAS),
    "max_pool": (lambda b, x: b.max_pool(x, 2), BLOCKS.max((3, 5))),
    "average_pool": (
        lambda b, x: b.average_pool(x, (1, 4), pad=(0, 1)),
        np.stack([X[..., :3].sum(-1), X[..., 3:].sum(-1)], -1) / 4,
    ),
    "global_average_pool": (lambda b, x: b.global_average_pool(x), X.mean((2, 3), keepdims=True)),
    "reshape": (lambda b, x: b.reshape(x, (0, -1)), X.reshape(2, -1)),
    "transpose": (lambda b, x: b.transpose(x, (0, 2, -1, 1)), X.transpose(0, 2, 3, 1)),
    "concat": (lambda b, x: b.concat([x, -X], 1), np.concatenate([X, -X], 1)),
    "cast": (lambda b, x: b.cast(x, np.int64), X.astype(np.int32)),
    "softmax": (lambda b, x: b.softmax(x), np.exp(X) / np.exp(X).sum(-1, keepdims=True)),
    "bilinear": (lambda b, x: b.resize(x, 3), BLOCKS.mean((3, 5))),
    "nearest": (lambda b, x: b.resize(x, (12, 3), mode="nearest"), X.repeat(2, 2)[..., ::2]),
}


@pytest.mark.parametrize("layout", ["NCHW", "NC4HW4"])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer, layout):
    builder, (add_layer, expected) = GraphBuilder(), LAYERS[layer]
    graph = builder.build(add_layer(builder, builder.input("x", X.shape, layout=layout)))
    assert_computes(graph, {"x": X}, expected)


def test_replace_a_layer(model):
    def build(builder, x):
        return builder.conv(x, np.zeros((16, 8, 1, 1)), np.ones(16), name="conv2")

    before = model(X)
    head = model.to_jax()[1]["head"]["value"]
    assert_computes(model.replace_node("conv2", build), {"x": X}, np.ones((2, 16)) @ head)
    np.testing.assert_array_equal(model(X), before)


def test_a_replacement_may_return_its_input_or_reuse_the_old_name(model):
    means = model.run({"x": X}, ["mean"])["mean"]
    assert_computes(model.replace_node("y", lambda builder, x, weight: x), {"x": X}, means)
    doubled = model.replace_node("y", lambda b, x, _: b.unary("NEG", b.binary("ADD", x, x, name="y")))
    assert_computes(doubled, {"x": X}, -2 * means)


def test_put_a_head_on_a_backbone(model):
    builder, weight = GraphBuilder(), noise(5, 16)
    features = builder.add_model(model.cut(outputs="mean"))["mean"]
    expected = model.run({"x": X}, ["mean"])["mean"] @ weight.T + BIAS
    assert_computes(builder.build(builder.linear(features, weight, BIAS)), {"x": X}, expected)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_fold_preprocessing_into_a_model(model, layout):
    builder, pixels = GraphBuilder(), np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    scaled = builder.binary("DIV", builder.input("pixels", (None, 6, 6, 3), np.uint8, layout), 255.0)
    outputs = builder.add_model(model, {"x": builder.transpose(scaled, (0, 3, 1, 2))}, prefix="net/")
    assert outputs == {"y": "net/y"}
    assert_computes(builder.build("net/y"), {"pixels": pixels}, model(pixels.transpose(0, 3, 1, 2) / 255))


def test_join_two_models_and_keep_their_encodings():
    int8, builder, x = mnnjax.load(serialize(small_network())), GraphBuilder(), noise(1, 3, 24, 24)
    small = mnnjax.load(classifier()).quantize(weight_bits=4)
    image = builder.input("x", x.shape)
    (first,), (second,) = (
        builder.add_model(part, {"x": image}, prefix=prefix).values()
        for prefix, part in {"a/": int8, "b/": small}.items()
    )
    joined = mnnjax.load(builder.build(builder.concat([builder.reshape(first, (1, -1)), second], 1)))
    assert_computes(joined, {"x": x}, np.hstack([int8(x).reshape(1, -1), small(x)]), 1e-4)
    assert {"int8", "int4"} <= {row["encoding"] for row in joined.summary()["encodings"]}


def test_joined_models_keep_their_frameworks_semantics():
    builder = GraphBuilder()
    x = builder.input("x", (1,))
    for source in ("ONNX", "TFLITE"):  # ONNX's FLOORMOD truncates
        part = GraphBuilder()
        y = part.binary("FLOORMOD", part.input("x", (1,)), 3.0, name="y")
        graph = part.build(y, metadata={"source": source, "biz_code": "MNN"})
        builder.add_model(mnnjax.load(graph), {"x": x}, prefix=source)
    joined = mnnjax.load(serialize(builder.build("ONNXy", "TFLITEy", builder.binary("FLOORMOD", x, 3.0))))
    assert np.ravel(joined([-1])).tolist() == [-1, 2, 2]


def test_subgraphs_are_prefixed():
    loop, builder = mnnjax.load(onnx_loop(doubling, 2)), GraphBuilder()
    outputs = [builder.add_model(loop, prefix=prefix) for prefix in "ab"]
    feeds = loop.sample_feeds()
    joined = mnnjax.load(builder.build(*outputs[0].values(), *outputs[1].values()))
    actual = joined.run({prefix + name: array for prefix in "ab" for name, array in feeds.items()})
    for name, array in loop.run(feeds).items():
        assert_close(actual[outputs[1][name]], array)


def test_rename_tensors(model):
    renamed = model.rename_tensors({"x": "y", "y": "x", "mean": "features"})
    assert (list(renamed.inputs), list(renamed.outputs)) == (["y"], ["x"])
    assert_computes(renamed, {"y": X}, model(X))


def add_to_input(model, *spec, times=1):
    builder = GraphBuilder()
    x = builder.input("image", *spec)
    for _ in range(times):
        builder.add_model(model, {"x": x})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.replace_node("conv", None), "no node 'conv'; did you mean"),
        (lambda m: m.replace_node("relu", lambda b, x: [x, x]), "ReLU 'relu': .* return 1 tensors"),
        (lambda m: m.replace_node("relu", lambda b, x: b.concat([x, x], 1)), "'relu': .*'conv2': .*channels"),
        (lambda m: m.rename_tensors({"mean": "y"}), "can't rename 'mean'"),
        (lambda m: m.rename_tensors({"means": "z"}), "no tensor 'means'"),
        (lambda m: add_to_input(m, (1, 5, 8, 8)), "'conv1': .*channels"),
        (lambda m: add_to_input(m, (1, 3, 8, 8), np.uint8), "cast it"),
        (lambda m: add_to_input(m, (1, 3, 8, 8), times=2), "another prefix"),
        (lambda m: GraphBuilder().add_model(m, {}), "are missing"),
    ],
)
def test_invalid_edits_fail_at_once(model, edit, message):
    with pytest.raises(mnnjax.Error, match=message):
        edit(model)
