import jax
import numpy as np
import pytest
from guarded_kernels import emulate_targets
from onnx_text import onnx_outputs, parsed
from oracle import assert_close, assert_matches_mnn, assert_outputs, converted, noise, noise_feeds
from scipy.special import expit

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.lowering.kernels import target as targets

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def onnx_layer(op, directions, attributes="", initial=False):
    """Four units over [batch, steps, 3]."""
    gates, states = 4 * GATES[op], ["h", "c"][: 1 + (op == "LSTM")]
    weights = {
        "w": noise(directions, gates, 3),
        "r": noise(directions, gates, 4) / 2,
        "b": noise(directions, 2 * gates),
    }
    weights |= {f"{name}0": noise(directions, 2, 4, seed=seed) for seed, name in enumerate(states) if initial}
    direction = "bidirectional" if directions == 2 else "forward"
    text = f"""(float[2,T,3] x) => (float y, {", ".join(f"float {name}" for name in states)}) {{
        steps = Transpose<perm=[1,0,2]>(x)
        y, {", ".join(states)} = {op}<hidden_size=4, direction="{direction}"{attributes}>
            (steps, w, r, b{"".join([', ""', *(f", {name}0" for name in states)]) if initial else ""}) }}"""
    return parsed(text, **weights)


ORIGINAL = ("--useOriginRNNImpl",)


@pytest.mark.parametrize(
    ("layer", "flags", "op"),
    [
        (("LSTM", 1), (), "While"),
        (("LSTM", 2, "", True), (), "While"),
        (("GRU", 2, ", linear_before_reset=1", True), (), "While"),
        (("LSTM", 1), ORIGINAL, "LSTM"),
        (("LSTM", 2, "", True), ORIGINAL, "LSTM"),
        (("GRU", 1), ORIGINAL, "RNNSequenceGRU"),
        (("GRU", 2, ", linear_before_reset=1", True), ORIGINAL, "RNNSequenceGRU"),
        (("RNN", 2, "", True), (), "RNN"),
    ],
)
def test_converted_layers_match_onnx_without_an_xla_loop(layer, flags, op, tmp_path):
    source, feeds = onnx_layer(*layer), {"x": noise(2, 5, 3)}
    path = converted(source, tmp_path, *flags)
    model = mnnjax.load(path)
    assert op in {node.op for node in model.graph.nodes}
    assert_outputs(path, feeds, onnx_outputs(source, feeds))
    for kernels, loop_count in (("auto", 0), ("xla", layer[1])):
        compiled = mnnjax.load(path, kernels=kernels).compile({"x": (2, 5, 3)})
        assert compiled.stablehlo().count("stablehlo.while") == loop_count
        for actual, expected in zip(compiled.run(feeds).values(), onnx_outputs(source, feeds), strict=True):
            assert_close(actual, expected)
    assert model.explain({"x": (2, 9, 3)})["program"] == "generic", model.explain({"x": (2, 9, 3)})["notes"]
    for other in ({"x": noise(2, step_count, 3)} for step_count in (1, 2, 9)):
        for actual, expected in zip(model.run(other).values(), onnx_outputs(source, other), strict=True):
            assert_close(actual, expected)
    assert "callback" not in jax.jit(model.to_jax()[0]).lower({}, feeds).as_text()  # the slices need no check


def test_a_loop_that_the_kernel_declines_slices_its_sequence_in_xla(tmp_path, monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.selection.recurrence._MAX_EQUATION_COUNT", 0)
    source, feeds = onnx_layer("LSTM", 2), {"x": noise(2, 6, 3)}
    compiled = mnnjax.load(converted(source, tmp_path)).compile({"x": (2, 6, 3)})
    assert compiled.stablehlo().count("stablehlo.while") == 2
    for actual, expected in zip(compiled.run(feeds).values(), onnx_outputs(source, feeds), strict=True):
        assert_close(actual, expected)


def test_compressed_weights_need_no_xla_loop(tmp_path):
    path = converted(onnx_layer("LSTM", 1), tmp_path, "--weightQuantBits", "8")
    assert "stablehlo.while" not in mnnjax.load(path).compile({"x": (2, 5, 3)}).stablehlo()
    feeds = {"x": noise(2, 5, 3)}
    assert_outputs(path, feeds, mnnjax.load(path, kernels="xla").run(feeds).values())


@pytest.mark.skipif(targets.AVX2 not in targets.find_host_targets(), reason="bfloat16 kernels are for x86-64")
def test_bfloat16_needs_no_xla_loop(tmp_path, monkeypatch):
    emulated = emulate_targets(targets.AVX512_BFLOAT16)
    monkeypatch.setattr(targets, "find_host_targets", lambda: emulated)
    monkeypatch.setattr("mnnjax.lowering.algorithms.bfloat16._MIN_CHANNEL_COUNT", 2)
    model = mnnjax.load(converted(onnx_layer("LSTM", 1), tmp_path), precision="bfloat16")
    assert "stablehlo.while" not in model.compile({"x": (2, 5, 3)}).stablehlo()


def test_a_converted_gru_loop_that_resets_before_its_product_matches_mnn(tmp_path):
    """The converter's loop differs from ONNX's definition."""
    assert_matches_mnn(converted(onnx_layer("GRU", 1), tmp_path), {"x": noise(2, 5, 3)})


def test_a_converted_loop_is_differentiable_and_its_program_does_not_grow(tmp_path):
    model = mnnjax.load(converted(onnx_layer("LSTM", 1), tmp_path))
    function, params = model.to_jax()

    def loss(x):
        return function(params, {"x": x})["y"].sum()

    x, direction = noise(2, 5, 3), noise(2, 5, 3, seed=1) / 100
    difference = (model(x + direction)[0].sum() - model(x - direction)[0].sum()) / 2
    assert_close((np.array(jax.jit(jax.grad(loss))(x)) * direction).sum(), difference, 1e-2)
    assert len({str(jax.make_jaxpr(loss)(noise(2, steps, 3))).count(" = ") for steps in (500, 5000)}) == 1


def blob(*shape):
    return s.Blob(dims=(int(np.prod(shape)),), float32s=noise(*shape).ravel())


@pytest.mark.parametrize(
    "weights",
    [
        {"weight_input": blob(16, 3), "weight_hidden": blob(16, 4), "bias": blob(16)},
        {"weight_input": blob(16, 3), "weight_hidden": blob(16, 4), "bias": blob(32)},
        {"weight_input": blob(16, 3 + 4 + 2)},
    ],
)
def test_caffe_lstm_matches_mnn(weights):
    b = GraphBuilder()
    x = b.input("x", (2, 5, 1, 3), layout="NC4HW4")
    assert_matches_mnn(b.build(b.op("LSTM", x, params=s.LSTM(output_count=4, **weights))))


def test_gru_that_keeps_only_its_last_state_matches_mnn():
    b = GraphBuilder()
    weights = noise(7, 8), noise(1, 8), noise(7, 4), noise(1, 4), noise(1, 12)
    assert_matches_mnn(
        b.build(b.op("RNNSequenceGRU", b.input("x", (5, 2, 3)), *weights, params=s.GRU(units=4)))
    )


def block_cell(**params):
    b = GraphBuilder()
    inputs = b.input("x", (2, 3)), b.input("c", (2, 4)), b.input("h", (2, 4))
    weights = noise(7, 16), *noise(3, 4), noise(16)
    return b.build(
        *b.multi_op("LSTMBlockCell", *inputs, *weights, outputs=7, params=s.LSTMBlockCell(**params))
    )


def test_block_cell_matches_mnn():
    assert_matches_mnn(block_cell(cell_clip=-1))


def test_block_cell_with_peepholes_and_clipping():
    """MNN crashes on this one."""
    graph = block_cell(cell_clip=0.5, use_peephole=True)
    feeds, peepholes = noise_feeds(graph), noise(3, 4)
    x, c, h = (array.astype(np.float64) for array in feeds.values())
    i, candidate, f, o = np.split(np.hstack([x, h]) @ noise(7, 16) + noise(16), 4, 1)
    i, f, candidate = expit(i + c * peepholes[0]), expit(f + 1 + c * peepholes[1]), np.tanh(candidate)
    c = (i * candidate + f * c).clip(-0.5, 0.5)
    o = expit(o + c * peepholes[2])
    assert_outputs(graph, feeds, [i, c, f, o, candidate, np.tanh(c), o * np.tanh(c)])


@pytest.mark.parametrize(
    ("op", "weights", "params"),
    [
        ("LSTM", [noise(1, 16, 2), noise(1, 16, 4), noise(1, 16)], s.LSTM(output_count=4)),
        ("RNNSequenceGRU", [noise(7, 8)] * 5, s.GRU(units=1 << 30)),
    ],
)
def test_weights_that_do_not_fit_are_rejected(op, weights, params):
    b = GraphBuilder()
    with pytest.raises(mnnjax.GraphError, match="expected weights for"):
        mnnjax.load(serialize(b.build(b.op(op, b.input("x", (5, 2, 3)), *weights, params=params)))).compile()
