import jax
import pytest
from oracle import assert_close, host_outputs, noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import merge
from mnnjax.lowering.inference import infer
from mnnjax.lowering.kernels.execution.handler import EMPTY_CONTEXT
from mnnjax.lowering.shape_constraints import infer_symbolic_shapes
from mnnjax.lowering.tracing import trace

FAR = 1 << 30


def size(b, axis):
    return b.op("GatherV2", b.op("Shape", "x"), axis)


def vector(b, *sizes):
    return b.op("Pack", *sizes, params=s.Pack())


def cast(b, x, target):
    return b.op("Cast", x, params=s.Cast(target=s.DataType(target)))


def reshape(b, x, *sizes):
    return b.op("Reshape", x, vector(b, *sizes), params=s.Reshape())


def cut(b, x, start, end, axis=1, step=1):
    bounds = (vector(b, bound) for bound in (start, end, axis, step))
    return b.op("StridedSlice", x, *bounds, params=s.StridedSlice(from_type=1))


def count_to(b, limit):
    return b.op("Range", 0, limit, 1)


def in_floats(b, operation, value, rounding="FLOOR"):
    scaled = b.binary(operation, cast(b, size(b, 1), "FLOAT"), value)
    return count_to(b, cast(b, b.unary(rounding, scaled), "INT32"))


def expand(b):
    """How ONNX exporters write `expand(n, -1, s)`."""
    sizes = vector(b, size(b, 0), -1, size(b, 1))
    return b.op("BroadcastTo", noise(3, 1), b.op("Select", b.binary("EQUAL", sizes, -1), 1, sizes))


def product(b):
    return b.op("Reduction", b.op("Shape", "x"), params=s.Reduction(operation=s.Reduce.PROD))


def with_positions(b):
    return b.binary("ADD", "x", cut(b, noise(1, 8, 6), 0, size(b, 1)))


def model_of(build, shape=(None, None, 6), layout="NCHW"):
    b = GraphBuilder()
    b.input("x", shape, layout=layout)
    return mnnjax.load(b.build(build(b)))


def exported(model, sizes):
    graph, options = model.runnable, model.options
    shapes, constraints = infer_symbolic_shapes(graph, {"x": sizes}, options)
    traced = trace(merge(graph, infer(graph, shapes, options).inferred), shapes, Options(kernels="xla"), {})
    assert traced.fallback_subgraph is None
    program = jax.export.export(jax.jit(traced.function))(
        traced.weights, EMPTY_CONTEXT, *traced.inputs.values()
    )
    return (lambda x: program.call(traced.weights, EMPTY_CONTEXT, x)), constraints


def assert_serves(model, sizes, *shapes):
    run, _ = exported(model, sizes)
    for shape in shapes:
        expected = host_outputs(model, {"x": noise(*shape)}).values()
        for got, reference in zip(run(noise(*shape)), expected, strict=True):
            assert_close(got, reference)


@pytest.mark.parametrize(
    "builds",
    [
        [
            lambda b: reshape(b, "x", b.binary("MUL", size(b, 0), size(b, 1)), 2, -1),
            lambda b: reshape(b, "x", 0, -1, b.binary("REALDIV", size(b, 2), 2)),
            lambda b: reshape(b, "x", product(b)),
            lambda b: reshape(b, "x", b.binary("FLOORDIV", b.op("Size", "x"), size(b, 0)), -1),
            lambda b: b.binary("REALDIV", "x", b.unary("SQRT", cast(b, size(b, 1), "FLOAT"))),
            lambda b: b.op("Fill", vector(b, size(b, 1), 2), size(b, 0)),
            lambda b: b.op("Tile", noise(1, 2), vector(b, size(b, 0), 2)),
            lambda b: b.op("Shape", "x"),
            expand,
        ],
        [
            with_positions,
            lambda b: cut(b, "x", 1, FAR),
            lambda b: cut(b, "x", -1, -FAR, step=-2),
            lambda b: cut(b, "x", 0, 3),
            lambda b: cut(b, "x", b.binary("SUB", size(b, 1), 1), size(b, 1)),
            lambda b: b.op("SliceTf", "x", [0, 1, 0], [-1, -1, 2]),
            lambda b: b.op("Padding", "x", vector(b, 0, 0, 0, b.binary("MOD", size(b, 1), 4), 1, 0)),
            lambda b: b.op("Concat", "x", "x", params=s.Axis(axis=1)),
            lambda b: b.op("Reduction", "x", params=s.Reduction(operation=s.Reduce.MEAN, axes=(1,))),
        ],
        [
            lambda b: count_to(b, b.binary("MINIMUM", size(b, 1), 3)),
            lambda b: b.op("Range", size(b, 1), 0, -2),
            lambda b: b.op("Range", 0.0, cast(b, size(b, 1), "FLOAT"), 1.0),
            lambda b: in_floats(b, "MUL", 1.5),
            lambda b: in_floats(b, "REALDIV", 3.0, "CEIL"),
        ],
    ],
    ids=["reshaping", "slicing", "ranges"],
)
def test_one_export_serves_several_sizes(builds):
    b = GraphBuilder()
    b.input("x", (None, None, 6))
    assert_serves(mnnjax.load(b.build(*(build(b) for build in builds))), ("n", "s", 6), (1, 1, 6), (3, 7, 6))


@pytest.mark.parametrize("sizes", [("n", 3, "h", "w"), ("n", 3, "2*h", "4*w")])
def test_image_sizes(sizes):
    def build(b):
        x = b.conv("x", noise(4, 3, 3, 3), stride=2, pad=1)
        x = b.conv(b.binary("ADD", x, noise(4, 1, 1)), noise(4, 1, 3, 3), group=4, pad_mode="SAME")
        return b.op("Pooling", x, params=s.Pool(is_global=True, type=s.PoolType.AVERAGE))

    assert_serves(model_of(build, (None, 3, None, None), "NC4HW4"), sizes, (1, 3, 2, 4), (2, 3, 6, 12))


def test_max_pool_window_in_the_padding_takes_the_edge():
    def build(b):
        return b.op("Pooling", "x", params=s.Pool(kernel_x=1, kernel_y=1, stride_x=2, stride_y=2))

    assert_serves(model_of(build, (1, 3, None, None), "NC4HW4"), (1, 3, "h", "w"), (1, 3, 4, 5), (1, 3, 7, 6))


def test_resizing():
    b, params = GraphBuilder(), s.Interp(resize_type=2)
    b.input("x", (None, 3, None, None), layout="NC4HW4")
    sizes = vector(b, size(b, 0), 3, b.binary("MUL", size(b, 2), 3), b.binary("ADD", size(b, 3), 1))
    outputs = [b.op("Interp", "x", target, params=params) for target in (sizes, [1.0, 1.0, 2.0, 1.5])]
    assert_serves(mnnjax.load(b.build(*outputs)), ("n", 3, "h", "w"), (1, 3, 2, 3), (2, 3, 5, 4))


def test_a_needed_bound_is_named_or_added_and_checked():
    model = model_of(with_positions)
    with pytest.raises(mnnjax.GraphError, match=r"StridedSlice .*'s <= 8'"):
        infer(model.runnable, {"x": jax.export.symbolic_shape("n, s, 6")}, model.options)
    run, constraints = exported(model, ("n", "s", 6))
    assert constraints == ("s <= 8",)
    with pytest.raises(ValueError, match="s <= 8"):
        run(noise(1, 9, 6))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: b.op("Squeeze", "x", params=s.Squeeze()), "Squeeze .*whether n equals 1"),
        (lambda b: count_to(b, b.binary("EQUAL", size(b, 0), size(b, 1))), "Range .*BinaryOp .*n equals s"),
        (lambda b: count_to(b, b.binary("GREATER", size(b, 1), 4)), "Range .*BinaryOp .*inconclusive"),
        (lambda b: in_floats(b, "MUL", 0.7), "Range .*BinaryOp .*rounds"),
        (lambda b: reshape(b, "x", -1, 4), "Reshape .*multiple of 4"),
        (lambda b: b.binary("ADD", "x", noise(5, 6)), "BinaryOp .*don't broadcast"),
    ],
)
def test_what_the_symbols_leave_open_names_the_op(build, message):
    with pytest.raises(mnnjax.GraphError, match=message):
        exported(model_of(build), ("n", "s", 6))
