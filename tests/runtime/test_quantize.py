"""`Model.quantize`, and saving compressed and external weights, against MNN and its converter."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_text import parsed
from oracle import assert_close, converted, mnn_outputs, noise
from saved_models import assert_mnn_agrees, encodings

import mnnjax
from mnnjax import GraphBuilder

BATCHES = [noise(4, 3, 12, 12, seed=seed) for seed in range(4)]
FEEDS = {"x": noise(4, 3, 12, 12, seed=9)}


def build_network(outlier=1.0):
    """A residual network whose layer "middle" has a column of weights scaled by `outlier`."""
    builder, weight = GraphBuilder(), noise(32, 32, 3, 3) / 17
    weight[:, 0] *= outlier
    stem_weight = noise(32, 3, 3, 3) / 5
    stem_weight[0] /= outlier
    x = builder.convert(builder.input("x", (None, 3, 12, 12)), "NC4HW4")
    stem = builder.op("ReLU", builder.conv(x, stem_weight, name="stem"))
    pooled = builder.max_pool(stem, 2)
    middle = builder.conv(pooled, weight, noise(32), pad=1, name="middle")
    total = builder.op("BinaryOp", middle, pooled, operation="ADD", activation=1)
    depthwise = builder.conv(total, noise(32, 1, 3, 3) / 3, group=32, relu6=True, name="depthwise")
    features = builder.reshape(builder.global_average_pool(depthwise), (-1, 2, 16))
    return mnnjax.load(builder.build(builder.linear(features, noise(40, 16), noise(40), name="y")))


@pytest.fixture(scope="module")
def model():
    return build_network()


def measure_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def list_weight_encodings(model):
    return {name: encoding for (name, field), encoding in encodings(model).items() if field == "weight"}


@pytest.mark.parametrize(
    ("bits", "block_size", "max_error"),
    [(2, None, 0.6), (3, 16, 0.3), (4, 16, 0.15), (7, 32, 0.02), (8, None, 0.01)],
)
def test_integer_weights(model, tmp_path, bits, block_size, max_error):
    saved = assert_mnn_agrees(model.quantize(weight_bits=bits, block_size=block_size), tmp_path, FEEDS)
    assert list_weight_encodings(saved) == dict.fromkeys(["stem", "middle", "depthwise", "y"], f"int{bits}")
    assert 0 < measure_error(saved(FEEDS["x"]), model(FEEDS["x"])) < max_error


def test_float16_weights(model, tmp_path):
    saved = assert_mnn_agrees(model.quantize(weight_bits=16, nodes_to_exclude="stem"), tmp_path, FEEDS)
    found = encodings(saved)
    assert [found[key] for key in [("middle", "weight"), ("y/weight", "value")]] == ["float16"] * 2
    assert found["stem", "weight"] == "float32"
    assert measure_error(saved(FEEDS["x"]), model(FEEDS["x"])) < 1e-3


def test_weights_are_as_small_and_as_accurate_as_the_converters(tmp_path):
    source = parsed("(float[1,64,3,3] x) => (float[1,8,1,1] y) { y = Conv(x, w) }", w=noise(8, 64, 3, 3))
    theirs = mnnjax.load(converted(source, tmp_path, "--weightQuantBits", "4", "--weightQuantBlock", "32"))
    ours = mnnjax.load(converted(source, tmp_path)).quantize(weight_bits=4, block_size=32)
    actual, expected = (next(n.weights["weight"] for n in m.graph.nodes if n.weights) for m in (ours, theirs))
    assert actual.stored_bytes <= expected.stored_bytes
    images = noise(50, 64, 1, 1) + noise(50, 64, 3, 3) / 4  # neighboring pixels correlate
    exact = np.tensordot(images, noise(8, 64, 3, 3), ([1, 2, 3], [1, 2, 3]))[..., None, None]
    assert measure_error(ours(images), exact) < 0.7 * measure_error(theirs(images), exact)


@pytest.mark.parametrize("method", ["mse", "minmax"])
def test_calibrated_model_computes_in_int8_and_runs_in_mnn(model, tmp_path, method):
    int8 = model.quantize(calibration_data=iter(BATCHES), calibration_method=method)
    assert sum(node.op.endswith("ConvInt8") for node in int8.runnable.nodes) == 4
    assert int8.compare(model, iter([FEEDS, FEEDS]))["output_error"] < 0.03
    int8.save(tmp_path / "int8.mnn")
    assert measure_error(mnn_outputs(tmp_path / "int8.mnn", FEEDS)["y"], int8(FEEDS["x"])) < 0.01


def test_mse_calibration_clips_an_outlier(model):
    batch = noise(2000, 3, 12, 12)
    batch[0, 0, 0, 0] = 12
    stem = model.cut(outputs="stem")
    mse, minmax = (
        stem.quantize(calibration_data=[batch], calibration_method=method).graph.described["x"].quant.scale
        for method in ("mse", "minmax")
    )
    assert minmax == pytest.approx(np.ptp(batch) / 255) and mse < 0.9 * minmax


def test_an_error_budget_raises_the_precision_of_the_sensitive_layer():
    model = build_network(outlier=300)
    options = {"weight_bits": 6, "nodes_to_exclude": ["depthwise", "y"]}
    assert model.quantize(**options).compare(model, BATCHES)["output_error"] > 0.02
    small = model.quantize(**options, max_error=0.02, validation_data=BATCHES)
    assert small.compare(model, BATCHES)["output_error"] <= 0.02
    assert list_weight_encodings(small) == {"stem": "int6", "middle": "float32", "depthwise": "float32"}


def test_an_error_budget_with_int8_activations(model):
    int8 = model.quantize(calibration_data=BATCHES, max_error=0.006)
    assert int8.compare(model, BATCHES)["output_error"] <= 0.006
    assert set(list_weight_encodings(int8).values()) == {"int8", "float32"}


@pytest.mark.parametrize("options", [{"weight_bits": 4, "block_size": 16}, {"weight_bits": 16}])
def test_changed_weights_keep_their_encoding_on_request(model, tmp_path, options):
    small = model.quantize(**options)
    params = {"middle": {"weight": -small.to_jax()[1]["middle"]["weight"]}}
    saved = assert_mnn_agrees(small.with_params(params, keep_encoding=True), tmp_path, FEEDS)
    assert saved.summary()["encodings"] == small.summary()["encodings"]
    assert_close(saved(FEEDS["x"]), small.with_params(params)(FEEDS["x"]), 0.01)


@pytest.mark.parametrize("options", [None, {"weight_bits": 4}, {"calibration_data": BATCHES}])
def test_weights_past_the_size_limit_are_external(model, tmp_path, monkeypatch, options):
    model = model.quantize(**options) if options else model
    model.save(tmp_path / "inline.mnn")
    monkeypatch.setattr("mnnjax.frontend.format.saving._MAX_INLINE_BYTES", 1000)
    model.save(path := tmp_path / "model.mnn")
    assert path.stat().st_size + 4000 < (tmp_path / "inline.mnn").stat().st_size
    np.testing.assert_array_equal(mnnjax.load(path)(FEEDS["x"]), model(FEEDS["x"]))
    assert_close(mnn_outputs(path, FEEDS)["y"], mnn_outputs(tmp_path / "inline.mnn", FEEDS)["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 9}, "2 to 8"),
        ({"block_size": 10}, "multiple of 16"),
        ({"weight_bits": 4, "calibration_data": BATCHES}, "weight_bits=8"),
        ({"calibration_data": []}, "empty iterable"),
        ({"calibration_data": [BATCHES[0] * np.nan]}, "NaN or infinite"),
        ({"calibration_method": "kl"}, "must be one of"),
        ({"nodes_to_exclude": ["stems"]}, "did you mean 'stem'"),
        ({"max_error": 0.1}, "needs validation_data"),
    ],
)
def test_invalid_arguments(model, options, message):
    with pytest.raises(mnnjax.InputError, match=message):
        model.quantize(**options)


def test_a_static_model_is_rejected(model):
    with pytest.raises(mnnjax.UnsupportedError, match="static"):
        mnnjax.load(replace(model.graph, static=True)).quantize()
