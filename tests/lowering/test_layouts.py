import re

import numpy as np
import pytest
from oracle import assert_close, assert_matches_mnn, noise, noise_feeds, run_in_child

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s


def network(shape, layout):
    b = GraphBuilder()
    x = b.convert(b.input("x", shape, layout=layout), "NC4HW4")
    first = b.conv(x, noise(6, 5, 3, 3), noise(6), pad=1, relu=True)
    second = b.conv(b.convert(b.convert(first, "NCHW"), "NC4HW4"), noise(6, 1, 3, 3), pad=1, group=6)
    joined = b.op("Concat", b.binary("ADD", first, second), x, params=s.Axis(axis=1))
    pooled = b.op("Pooling", joined, params=s.Pool(kernel_x=2, kernel_y=2, stride_x=2, stride_y=2))
    last = b.op("Softmax", b.conv(pooled, noise(7, 11, 1, 1) / 20), params=s.Axis(axis=1))
    return b.build(b.convert(last, layout))


@pytest.mark.parametrize(("shape", "layout"), [((3, 5, 6, 8), "NCHW"), ((3, 6, 8, 5), "NHWC")])
def test_literal_mode_holds_packed_tensors_and_gives_the_same_results(shape, layout):
    graph = network(shape, layout)
    assert_matches_mnn(graph, layout="literal")
    fast, literal = (mnnjax.load(graph, layout=mode, kernels="xla").compile() for mode in ("fast", "literal"))
    feeds = noise_feeds(graph)
    assert_close(literal(*feeds.values()), fast(*feeds.values()))

    held = set(re.findall(r"optimization_barrier.*tensor<(\w+)xf32>", literal.stablehlo()))
    assert held >= {"3x2x6x8x4", "3x3x6x8x4", "3x3x3x4x4", "3x2x3x4x4"}
    assert "x4xf32>" not in re.sub(r"tensor<(\d+x){0,3}4xf32>", "", fast.stablehlo())
    # NCHW moves only at the ends: the input for each of its two readers, and the output.
    orders = re.findall(r"stablehlo.transpose.*dims = \[(\d, \d, \d, \d[^\]]*)", fast.stablehlo())
    assert len(orders) == (3 if layout == "NCHW" else 0)


def raw_buffer(dense):
    """What MNN's `read()` gives for an NC4HW4 variable, padding included."""
    import ctypes

    from MNN import expr

    packed = expr.convert(expr.const(dense, list(dense.shape), expr.NCHW), expr.NC4HW4)
    count = dense.size // dense.shape[1] * -(-dense.shape[1] // 4) * 4
    view = packed.read()
    return np.array((ctypes.c_float * count).from_address(view.ctypes.data))


@pytest.mark.parametrize("shape", [(3, 5, 2, 3), (2, 8, 3, 1), (2, 6, 2, 2, 3)])
def test_packing_matches_the_buffers_of_mnn(shape):
    dense = noise(*shape)
    buffer = run_in_child(raw_buffer, dense)
    np.testing.assert_array_equal(mnnjax.unpack(buffer, shape, batch_first=False), dense)
    real = mnnjax.pack(np.ones(shape), batch_first=False).ravel() == 1
    np.testing.assert_array_equal(mnnjax.pack(dense, batch_first=False).ravel()[real], buffer[real])

    # Old releases packed each image alone, one after the other.
    images = np.concatenate([run_in_child(raw_buffer, image[None]) for image in dense])
    np.testing.assert_array_equal(mnnjax.unpack(images, shape), dense)
    np.testing.assert_array_equal(mnnjax.unpack(mnnjax.pack(dense), shape), dense)


def test_packing_pads_with_zeros():
    packed = mnnjax.pack(np.ones((2, 5, 3)), lanes=8)
    assert packed.shape == (2, 1, 3, 8)
    assert not packed[..., 5:].any()


def test_a_buffer_of_the_wrong_size_is_rejected():
    with pytest.raises(mnnjax.InputError, match="30 values"):
        mnnjax.unpack(np.zeros(30), (2, 5, 3))
