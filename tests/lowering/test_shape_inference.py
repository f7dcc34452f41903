from dataclasses import replace

import numpy as np
import pytest
from oracle import noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s


def classifier():
    b = GraphBuilder()
    x = b.convert(b.input("x", (None, 9, 8, 3), layout="NHWC"), "NC4HW4", name="packed")
    x = b.conv(x, noise(6, 3, 3, 3), stride=2, pad=1, name="conv")
    x = b.conv(x, noise(6, 1, 3, 3), pad=1, group=6, name="depthwise")
    x = b.op("Pooling", x, params=s.Pool(kernel_x=2, kernel_y=2, stride_x=2, stride_y=2), name="pool")
    batch = b.op("SliceTf", b.op("Shape", x, name="shape"), [0], [1])
    target = b.op("Concat", batch, [-1], params=s.Axis(), name="target")
    x = b.op("Reshape", b.convert(x, "NCHW"), target, params=s.Reshape(), name="flat")
    x = b.op("MatMul", x, noise(36, 10), params=s.MatMul(), name="logits")
    return b.build(b.binary("GREATER", x, 0.0, name="positive"))


@pytest.fixture(scope="module")
def inferred():
    return mnnjax.load(classifier()).infer({"x": (2, 9, 8, 3)})


@pytest.mark.parametrize(
    ("name", "spec", "flops"),
    [
        ("packed", "f32[2,3,9,8] NC4HW4", 0),
        ("conv", "f32[2,6,5,4] NC4HW4", 2 * (2 * 6 * 5 * 4) * (3 * 3 * 3)),
        ("depthwise", "f32[2,6,5,4] NC4HW4", 2 * (2 * 6 * 5 * 4) * (3 * 3)),
        ("pool", "f32[2,6,3,2] NC4HW4", (2 * 6 * 3 * 2) * (2 * 2)),
        ("shape", "i32[4] NCHW", 0),
        ("flat", "f32[2,36] NCHW", 0),
        ("logits", "f32[2,10] NCHW", 2 * 2 * 36 * 10),
        ("positive", "i32[2,10] NCHW", 2 * 10),
    ],
)
def test_types_and_flops(inferred, name, spec, flops):
    assert repr(inferred.specs[name]) == spec
    assert {node.name: count for node, count in inferred.flops.items()}[name] == flops


def test_shape_arithmetic_is_folded(inferred):
    np.testing.assert_array_equal(inferred.values["target"].load(), [2, -1])
    assert "flat" not in inferred.values


def test_inference_neither_runs_the_model_nor_decodes_convolution_weights():
    def unread(node):
        weights = {name: replace(w, load=lambda: pytest.fail("decoded")) for name, w in node.weights.items()}
        return replace(node, weights=weights) if node.op.startswith("Convolution") else node

    graph = classifier()
    model = mnnjax.load(replace(graph, nodes=tuple(map(unread, graph.nodes))))
    assert model.infer({"x": (4_000_000, 9, 8, 3)}).specs["logits"].shape == (4_000_000, 10)


def test_a_static_size_names_the_op_and_both_sizes():
    with pytest.raises(mnnjax.GraphError, match=r"MatMul 'logits'.*\[1,72\].*\[36,10\]"):
        mnnjax.load(classifier()).infer({"x": (1, 9, 16, 3)})
