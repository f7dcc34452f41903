import jax
import numpy as np
import pytest
from onnx_text import onnx_outputs, parsed
from oracle import assert_matches_mnn, assert_outputs, converted, noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.frontend.schema.codes import OP_CODES, params_code
from mnnjax.lowering.algorithms.indexing.regions import View, read, write
from mnnjax.lowering.interpreter.tensor import Tensor


def raster(input_shape, shape, regions):
    """Each region is (source offset, source strides, target offset, target strides, sizes)."""
    ints = tuple(int(n) for region in regions for n in np.hstack(region))
    lists = {"shape": shape, "region": ints}
    attributes = tuple(s.Attribute(key=key, values=s.AttributeList(ints=v)) for key, v in lists.items())
    b = GraphBuilder()
    x = b.input("x", input_shape)
    return b.build(b.op("Raster", *[x] * len(regions), params=s.Extra(attributes=attributes)))


REGIONS = {
    "transpose": ((4, 3, 2), [(0, (1, 4, 12), 0, (6, 2, 1), (4, 3, 2))]),
    "reverse": ((24,), [(23, (0, 0, -1), 0, (0, 0, 1), (1, 1, 24))]),
    "broadcast": ((5, 4), [(8, (0, 0, 1), 0, (0, 4, 1), (1, 5, 4))]),
    "padding": ((4, 6), [(0, (0, 12, 1), 7, (0, 6, 1), (1, 2, 4))]),
    "concatenation": (
        (2, 7),
        [(0, (0, 12, 1), 3, (0, 7, 1), (1, 2, 4)), (5, (0, 12, 2), 0, (0, 7, 1), (1, 2, 3))],
    ),
    "interleaving": ((24,), [(12 * i, (0, 0, 1), i, (0, 0, 2), (1, 1, 12)) for i in range(2)]),
    "uneven rows": ((3, 3), [(3, (0, 7, 2), 0, (0, 3, 1), (1, 3, 3))]),
}


@pytest.mark.parametrize("name", REGIONS)
def test_regions_match_mnn_and_need_no_gather(name):
    graph = raster((2, 3, 4), *REGIONS[name])
    assert_matches_mnn(graph)
    program = mnnjax.load(serialize(graph)).compile().stablehlo()
    assert "stablehlo.gather" not in program
    assert "stablehlo.scatter" not in program


def test_any_view_reads_and_writes_the_positions_it_names():
    random, x = np.random.default_rng(0), noise(4, 5, 6)
    views = []
    while len(views) < 40:
        strides = random.choice([0, 1, -1, 2, 3, 6, -6, 7, 12, 30, -30], 3).tolist()
        view = View(int(random.integers(120)), tuple(random.integers(1, 4, 3).tolist()), tuple(strides))
        views += [view] if 0 <= view.bounds[0] < view.bounds[1] <= x.size else []

    def apply(stored):
        tensor = Tensor(stored, order=(0, 2, 1))
        values = [read(tensor, view) for view in views]
        return [
            (v.dense, write(tensor, view, v.like(-v.data)).dense)
            for view, v in zip(views, values, strict=True)
        ]

    for results in (apply(x.swapaxes(1, 2)), jax.jit(apply)(x.swapaxes(1, 2))):
        for view, (values, written) in zip(views, results, strict=True):
            positions = view.offset + np.tensordot(view.strides, np.indices(view.sizes), 1)
            expected = x.copy()
            expected.flat[positions] = -x.flat[positions]
            np.testing.assert_array_equal(np.broadcast_to(values, view.sizes), x.flat[positions])
            np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize(
    ("shape", "region", "message"),
    [
        ((4,), (22, (0, 0, 1), 0, (0, 0, 1), (1, 1, 4)), "outside f32"),
        ((4,), (0, (0, 0, 1), 2, (0, 0, -1), (1, 1, 4)), "outside f32"),
        ((4,), (0, (0, 0, 1), 0, (0, 0, 1), (1, -1, 4)), "size >= 0"),
        ((4,), (0, (0, 0, 0), 0, (0, 0, 0), (1 << 20,) * 3), "tensor_bytes"),
        ((1 << 30, 1 << 30), (0, (0, 0, 1), 0, (0, 0, 1), (1, 1, 4)), "tensor_bytes"),
    ],
)
def test_bad_regions_are_rejected(shape, region, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(serialize(raster((2, 3, 4), shape, [region]))).compile()


STATIC = {
    "attention": """(float[2,5,3,4] x, float[5] bias) => (float[2,5,3,4] y) {
        q = Transpose<perm=[0,2,1,3]>(x)  k = Transpose<perm=[0,2,3,1]>(x)
        scores = MatMul(q, k)  biased = Add(scores, bias)  p = Softmax(biased)
        mixed = MatMul(p, q)  y = Transpose<perm=[0,2,1,3]>(mixed) }""",
    "gathers": """(float[3,4,2] x, int32[2,2] i) => (float[3,2,2,2] y, float[2,2] z) {
        y = Gather<axis=1>(x, i)  z = GatherND(x, i) }""",
    "scatter": """(float[3,4,2] x, int32[2,1] i, float[2,4,2] u) => (float[3,4,2] y) {
        y = ScatterND(x, i, u) }""",
    "running sum": """(float[2,5,3] x) => (float[2,5,3] y) <int32 axis={1}> { y = CumSum(x, axis) }""",
    "mean": """(float[2,5,3] x) => (float[2,3] y) { y = ReduceMean<axes=[1], keepdims=0>(x) }""",
    "LSTM": """(float[4,2,3] x, float[2,8,3] w, float[2,8,2] r, float[2,16] b)
        => (float[4,2,2,2] y, float[2,2,2] h, float[2,2,2] c) {
        y, h, c = LSTM<hidden_size=2, direction="bidirectional">(x, w, r, b) }""",
    "image moves": """(float[1,8,3,3] x) => (float[1,2,9,7] y) <int64[8] pads={0,0,1,0,0,0,2,1}> {
        spread = DepthToSpace<blocksize=2>(x)  y = Pad<mode="reflect">(spread, pads) }""",
}


@pytest.mark.parametrize("name", STATIC)
def test_static_conversions_match_their_source(name, tmp_path):
    source = parsed(STATIC[name])
    path = converted(source, tmp_path, "--saveStaticModel")
    graph = mnnjax.load(path).graph
    assert graph.static
    indices = np.array([[2, 0], [1, 2]], np.int32)
    feeds = {k: indices[:, : v.shape[1]] if k == "i" else noise(*v.shape) for k, v in graph.inputs.items()}
    assert_outputs(path, feeds, onnx_outputs(source, feeds))


def command_loop(op, params, count, shape, **fields):
    inner = s.Op(type=OP_CODES[op], params=params, params_type=params_code(op, params))
    views = (s.View(stride=(0, 0, 1)),) * 2
    loop = s.Loop(
        tensor_count=2,
        input_indexes=(0,),
        output_indexes=(1,),
        extra_tensors=(s.TensorDescribe(blob=s.Blob(dims=shape)),),
        loop_count=count,
        commands=(s.RegionCommand(op=inner, size=(1, 1, 3), indexes=(1, 0), views=views, **fields),),
    )
    b = GraphBuilder()
    return b.build(b.op("While", b.input("x", (4, 3)), params=loop))


def test_a_fused_command_accumulates():
    graph, x = (
        command_loop("UnaryOp", s.UnaryOp(operation=s.Unary.SQUARE), 4, (3,), steps=(0, 3), fuse=0),
        noise(4, 3),
    )
    assert_outputs(graph, {"x": x}, [(x.astype(np.float64) ** 2).sum(0)])


@pytest.mark.parametrize(
    ("count", "steps", "message"), [(5, (0, 3), "outside"), (1 << 30, (0, 0), "loop_iterations")]
)
def test_commands_that_run_too_far_are_rejected(count, steps, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(serialize(command_loop("UnaryOp", None, count, (3,), steps=steps))).compile()
