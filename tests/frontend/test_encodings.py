"""Every way that a file can store weights, against MNN."""

import numpy as np
import onnx
import pytest
from oracle import assert_matches_mnn, assert_outputs, converted, noise
from raw_files import convolution, input_op, net, op, quantized_buffer

import mnnjax
from mnnjax import schema as s

STEPS = np.random.default_rng(0).integers(-100, 100, (4, 8)).astype(np.int8)
MOSTLY_ZERO = STEPS * (STEPS > 30)
SCALES, PAIRS = np.linspace(0.01, 0.04, 4), np.stack([noise(4), np.linspace(0.01, 0.04, 4)], 1)
BLOCKS = {"NNZElement": 4, "blockNumber": 4, "sparseBlockKernel": 1, "sparseBlockOC": 1}
SPARSE_HINT = s.SparseHint(arguments=tuple(s.Attribute(key=key, integer=n) for key, n in BLOCKS.items()))


def onnx_network():
    """Two convolutions, a BatchNorm that becomes a Scale, a LayerNorm and a large constant."""
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        network (float[1,64,6,6] x) => (float[1,32,6,6] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, dense, bias)
            b = Conv <pads = [1, 1, 1, 1], group = 32> (a, depthwise)
            c = Add(b, constant)
            d = BatchNormalization(c, bias, bias, bias, variance)
            y = LayerNormalization(d, gamma, beta)
        }""")
    arrays = {
        "dense": noise(32, 64, 3, 3),
        "depthwise": noise(32, 1, 3, 3),
        "constant": noise(1, 32, 6, 6),
        "bias": noise(32),
        "variance": noise(32, seed=1) ** 2 + 1,
        "gamma": noise(6),
        "beta": noise(6, seed=1),
    }
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in arrays.items())
    return graph


def encodings_of(model):
    return {weight.encoding for node in mnnjax.load(model).graph.nodes for weight in node.weights.values()}


@pytest.mark.parametrize(
    ("flags", "encoding"),
    [
        ("--fp16", "float16"),
        *((f"--weightQuantBits={bits}", f"int{bits}") for bits in (2, 3, 5, 7, 8)),
        ("--weightQuantBits=8 --weightQuantAsymmetric=0", "int8"),
        ("--weightQuantBits=4 --weightQuantBlock=32", "int4"),
        ("--weightQuantBits=4 --weightQuantScaleBit=16", "int4"),
        ("--saveExternalData", "float32"),
        ("--saveExternalData --weightQuantBits=4 --weightQuantScaleBit=16", "int4"),
        ("--saveExternalData --weightQuantBits=8", "int8"),
    ],
)
def test_what_the_converter_writes(tmp_path, flags, encoding):
    path = converted(onnx_network(), tmp_path, *flags.split())
    assert encoding in encodings_of(path)
    assert path.with_suffix(".mnn.weight").exists() == ("External" in flags)
    assert_matches_mnn(path, {"x": noise(1, 64, 6, 6)})


def packed(buffer=None, alpha=SCALES, **fields):
    return s.PackedWeights(buffer=buffer, alpha=alpha, **{"type": 1, "quant_scale": 1.0} | fields)


@pytest.mark.parametrize(
    ("weights", "encoding"),
    [
        (packed(quantized_buffer(STEPS), quant_scale=0.5), "int5"),
        (packed(quantized_buffer(np.full((4, 8), 3))), "int1"),
        (packed(quantized_buffer(STEPS, dim_type="<u4"), shape_int32=True), "int5"),
        *((packed(quantized_buffer(STEPS), PAIRS, read_type=4, a_min=low), "int5") for low in (-16, 0, 1)),
        (packed(quantized_buffer(MOSTLY_ZERO, sparse=True), type=2), "sparse int"),
        (packed(quantized_buffer(MOSTLY_ZERO, sparse=True), PAIRS, type=2, read_type=4), "sparse int"),
        (packed(STEPS, type=4), "int8"),
        (packed(STEPS, PAIRS, type=4, quant_scale=0.0), "int8"),
        (packed(type=0, index=np.array([1, 9, 10, 31]), weight_size=32), "sparse float32"),
    ],
)
def test_what_older_tools_wrote(tmp_path, weights, encoding):
    path = tmp_path / "model.mnn"
    path.write_bytes(convolution(8, 4, packed=weights, sparse=None if weights.index is None else SPARSE_HINT))
    assert encoding in encodings_of(path)
    assert_matches_mnn(path, {"x": noise(1, 8, 2, 2)})


@pytest.mark.parametrize(
    "data",
    [
        convolution(5, 3, weight=noise(16)),
        convolution(5, 5, "ConvolutionDepthwise", common={"group": 5}, weight=noise(8), bias=noise(8)),
    ],
    ids=["dense", "depthwise"],
)
def test_padding_after_the_weights_is_ignored(tmp_path, data):
    (tmp_path / "model.mnn").write_bytes(data)
    assert_matches_mnn(tmp_path / "model.mnn", {"x": noise(1, 5, 2, 2)})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (packed(STEPS, type=9), "encoding 9 is newer"),
        (packed(quantized_buffer(STEPS)[:-3]), "more bytes"),
        (packed(quantized_buffer(STEPS), None), "no scales"),
        (packed(quantized_buffer(STEPS), SCALES[:3]), "don't divide among 3 scales"),
        (packed(np.append(quantized_buffer(STEPS % 3)[:-1], np.int8(-1))), "indices below 3"),
        (packed(np.full(64, 9)), "1 to 4 axes, got 9"),
        (packed(type=0, index=np.array([1, 2, 3, 32]), weight_size=32), "weight indices below 32"),
        (packed(STEPS[0, :3], type=4), "3 weights don't fill a kernel"),
    ],
)
def test_corrupt_weights_are_rejected(weights, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(convolution(8, 4, packed=weights))(noise(1, 8, 2, 2))


def constant_file(**blob):
    return net(op("Const", None, (0,), s.Blob(**blob)), op("Identity", (0,), (1,)))


VALUES = np.arange(12, dtype=np.float32).reshape(2, 3, 1, 2)


@pytest.mark.parametrize(
    "blob",
    [
        {"dtype": "HALF", "uint8s": VALUES.astype("<f2").view(np.uint8)},
        {"dtype": "BFLOAT16", "uint8s": (VALUES.view("<u4") >> 16).astype("<u2").view(np.uint8)},
        {"dtype": "DOUBLE", "float32s": VALUES},
        {"dtype": "INT64", "int64s": VALUES},
        {"dtype": "INT64", "int32s": VALUES},
        {"dtype": "QUINT8", "uint8s": VALUES},
        {"layout": "NC4HW4", "float32s": mnnjax.pack(VALUES, batch_first=False)},
        {"layout": "NC4HW4", "float32s": VALUES},
    ],
)
def test_constants(blob):
    dtype = {"INT64": np.int32, "QUINT8": np.uint8}.get(blob.get("dtype"), np.float32)
    assert_outputs(constant_file(dims=VALUES.shape, **blob), {}, [VALUES.astype(dtype)])


def test_a_packed_constant_has_mnns_order(tmp_path):
    blob = s.Blob(dims=(2, 5, 1, 3), layout=s.Layout.NC4HW4, float32s=noise(48))
    add = op("Eltwise", (0, 1), (2,), s.Eltwise(operation=s.Fold.SUM))
    data = net(input_op(2, 5, 1, 3, layout="NC4HW4"), op("Const", None, (1,), blob), add, names="xcy")
    (tmp_path / "model.mnn").write_bytes(data)
    assert_matches_mnn(tmp_path / "model.mnn", {"x": noise(2, 5, 1, 3)})


def test_external_weights_of_a_layer_inside_an_op(tmp_path):
    layer = s.Convolution2D(common=s.ConvCommon(output_count=2), external=(4, 16, 8))
    fused = s.FusedLinear(convolutions=(layer,), norm=s.LayerNorm(external=(0, 8, 8)))
    (tmp_path / "m.mnn").write_bytes(net(input_op(1, 2), op("FusedLinear", (0,), (1,), fused)))
    (tmp_path / "m.mnn.weight").write_bytes(np.arange(7, dtype="<f4").tobytes())
    params = mnnjax.load(tmp_path / "m.mnn").graph.nodes[0].params
    assert params.convolutions[0].weight.tolist() == [1, 2, 3, 4]
    assert params.norm.beta.tolist() == [2, 3]
