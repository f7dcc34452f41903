"""`mnnjax.convert`, and `compare` against an ONNX file."""

import os
import struct
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from command_line import cli, report
from onnx_text import onnx_outputs, parsed
from oracle import assert_close, mnn_outputs, noise

import mnnjax
from mnnjax.frontend.format.writer import write
from mnnjax.frontend.schema.fields import Int8, Ints, Table, UInt8Array, UInt32

pytestmark = pytest.mark.skipif(not find_spec("MNN"), reason="needs the MNN wheel")

PERCEPTRON = parsed(
    """(float[N,4,6] x) => (float[N,4,3] y) {
        product = MatMul(x, w1)
        hidden = Add(product, bias)
        activation = Relu(hidden)
        y = MatMul(activation, w2)
    }""",
    w1=noise(6, 5),
    bias=noise(5),
    w2=noise(5, 3),
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(model, **options):
    onnx.save(model, "sourcé 1.onnx")
    return mnnjax.convert("sourcé 1.onnx", "model.mnn", **options)


def test_a_converted_model_matches_its_source():
    model, feeds = convert(PERCEPTRON), {"x": noise(2, 4, 6)}
    assert sorted(os.listdir()) == ["model.mnn", "sourcé 1.onnx"]
    assert_close(mnn_outputs(os.path.abspath("model.mnn"), feeds)["y"], *onnx_outputs(PERCEPTRON, feeds))
    assert model.compare("sourcé 1.onnx", [feeds, feeds]).first is None
    assert (
        model.replace_node(
            "activation", lambda b, x, shape: b.op("Reshape", b.unary("NEG", x), shape, layout="NCHW")
        )
        .compare("sourcé 1.onnx", feeds)
        .first["tensor"]
        == "activation"
    )


@pytest.mark.parametrize("length", ["5", "T"])
@pytest.mark.parametrize(("op", "gate_count"), [("GRU", 3), ("LSTM", 4), ("RNN", 1)])
def test_recurrent_ops(op, gate_count, length):
    weights = {
        "w": noise(1, 4 * gate_count, 3),
        "r": noise(1, 4 * gate_count, 4),
        "b": noise(1, 8 * gate_count),
    }
    text = f"(float[{length},2,3] x) => (float[{length},1,2,4] y) {{ y = {op}<hidden_size=4>(x, w, r, b) }}"
    source, feeds = parsed(text, **weights), {"x": noise(5, 2, 3)}
    assert_close(convert(source).run(feeds)["y"], *onnx_outputs(source, feeds), 1e-4)


def test_a_dilated_max_pool_is_rejected():
    text = "(float[1,1,6,6] x) => (float[1,1,4,4] y) { y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }"
    with pytest.raises(mnnjax.UnsupportedError, match=r"dilations .* of MaxPool 'y'"):
        convert(parsed(text))
    assert not os.path.exists("model.mnn")
    assert convert(parsed(text), verify=False)(noise(1, 1, 6, 6)).shape == (1, 1, 5, 5)


def test_verification_names_the_first_tensor_that_differs():
    text = """(float[1,4,4,4] x) => (float[1,4,4,4] y) {
        features = Conv(x, w)
        shifted = Add(features, per_column)
        y = Tanh(shifted)
    }"""
    with pytest.raises(mnnjax.UnsupportedError, match="differs is 'shifted', from Add"):
        convert(parsed(text, w=noise(4, 4, 1, 1), per_column=noise(4)))


def test_a_failure_or_crash_of_the_converter_is_an_error(monkeypatch):
    with pytest.raises(mnnjax.UnsupportedError, match=r"converter .*Novel"):
        convert(parsed("(float[2] x) => (float[2] y) { y = Novel(x) }"))
    monkeypatch.setattr("mnnjax.runtime.converter.process._SCRIPT", "import os; os._exit(139)")
    with pytest.raises(mnnjax.UnsupportedError, match="crashed with status 139"):
        convert(PERCEPTRON)


def test_the_command_line_converts_and_compares():
    onnx.save(PERCEPTRON, "a.onnx")
    np.savez("feeds.npz", x=noise(1, 4, 6))
    assert "mnnjax convert" in cli("run", "a.onnx", status=1).stderr
    assert report("convert", "a.onnx", "a.mnn", "--feeds", "feeds.npz")["bytes"] == os.path.getsize("a.mnn")
    assert report("compare", "a.mnn", "a.onnx")["first"] is None
    assert "neither an ONNX nor" in cli("convert", "a.mnn", "b.mnn", status=1).stderr
    assert "source model itself" in cli("convert", "a.onnx", "a.onnx", status=1).stderr


class Operator(Table):
    code_index: UInt32 = 0
    inputs: Ints = None
    outputs: Ints = None


class Tensor(Table):
    shape: Ints = None
    dtype: Int8 = 0
    buffer: UInt32 = 0
    name: str = ""


class Subgraph(Table):
    tensors: tuple[Tensor, ...] = ()
    inputs: Ints = None
    outputs: Ints = None
    operators: tuple[Operator, ...] = ()


class Code(Table):
    code: Int8 = 0


class Buffer(Table):
    data: UInt8Array = None


class TfliteModel(Table):
    version: UInt32 = 0
    codes: tuple[Code, ...] = ()
    subgraphs: tuple[Subgraph, ...] = ()
    description: str = ""
    buffers: tuple[Buffer, ...] = ()


def save_tflite(*codes):
    """Write a TensorFlow Lite model that applies the first of these operators to a vector."""
    tensors = tuple(Tensor(shape=(3,), name=name) for name in "xy")
    graph = Subgraph(
        tensors=tensors, inputs=(0,), outputs=(1,), operators=(Operator(inputs=(0,), outputs=(1,)),)
    )
    data = write(
        TfliteModel(
            version=3, codes=tuple(Code(code=c) for c in codes), subgraphs=(graph,), buffers=(Buffer(),)
        )
    )
    with open("model.tflite", "wb") as file:  # the identifier follows the root's offset
        file.write(struct.pack("<I", struct.unpack_from("<I", data)[0] + 4) + b"TFL3" + data[4:])
    return "model.tflite"


def test_tflite():
    relu, mirror_pad = 19, 100
    assert mnnjax.convert(save_tflite(relu))([-1, 0, 2]).tolist() == [0, 0, 2]
    with pytest.raises(mnnjax.UnsupportedError, match="MIRROR_PAD"):
        mnnjax.convert(save_tflite(relu, mirror_pad))
