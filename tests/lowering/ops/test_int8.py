"""The int8 ops and graphs with quantization info, against MNN."""

from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest
from int8_graphs import (
    SHAPE,
    common_of,
    described,
    integers,
    nearest,
    packed_conv,
    pool,
    small_network,
    start,
)
from oracle import assert_outputs, host_outputs, mnn_outputs, noise, noise_feeds

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.lowering.algorithms.quantized.arithmetic import round_to_int8


def floats(*values):
    return np.array(values, np.float32)


def assert_within_steps(graph, step, share=0.0, feeds=None):
    """At most `share` of the elements differ from MNN's, each by one step."""
    feeds = feeds or noise_feeds(graph)
    model, expected = mnnjax.load(serialize(graph)), mnn_outputs(graph, feeds)
    for outputs in (model.run(feeds), host_outputs(model, feeds)):
        for name, reference in expected.items():
            assert outputs[name].shape == reference.shape and len(np.unique(reference)) > 2
            steps = np.abs(outputs[name] - reference) / step
            assert steps.max() < 1.01 and (steps > 0.01).mean() <= share


def to_int8(b, x, *scale, **fields):
    return b.op("FloatToInt8", x, params=s.Int8Params(tensor_scale=floats(*scale), **fields))


def to_float(b, x, *scale, **fields):
    return b.op("Int8ToFloat", x, params=s.Int8Params(tensor_scale=floats(*scale), **fields))


@pytest.mark.parametrize("function", [round_to_int8, jax.jit(round_to_int8)])
def test_rounding_at_and_beside_every_tie(function):
    ties = np.arange(-131, 131, 0.5, np.float32)
    x = np.concatenate(
        [ties, np.nextafter(ties, 999), np.nextafter(ties, -999), floats(np.inf, -np.inf, 3e38)]
    )
    np.testing.assert_array_equal(function(x), nearest(x).clip(-128, 127))


@pytest.mark.parametrize(
    ("scale", "fields"),
    [
        ((32,), {}),
        ((10, 20, 30, 40, 50, 60), {"zero_point": -7, "clamp_min": -100, "clamp_max": 90}),
        ((16,), {"zero_point": 5, "float_zeros": floats(-3)}),
    ],
)
def test_casts(scale, fields):
    b, x = start((1, *SHAPE[1:]))
    graph = b.build(to_float(b, to_int8(b, x, *scale, **fields), *1 / floats(*scale), **fields))
    assert_within_steps(graph, 1 / 60, feeds={"x": np.round(noise(1, *SHAPE[1:]) * 64) / 64})


@pytest.mark.parametrize(
    ("op", "shape", "common", "fields"),
    [
        ("ConvInt8", (7, 6, 3, 3), {"pad_x": 1, "pad_y": 1, "relu": True}, {}),
        ("ConvInt8", (5, 6, 1, 1), {"stride_x": 2}, {"clamp_min": -20, "clamp_max": 30}),
        ("ConvInt8", (5, 6, 2, 3), {"dilate_x": 2, "pad_mode": "SAME"}, {"zero_point": 9}),
        ("DepthwiseConvInt8", (6, 1, 3, 3), {"group": 6, "pad_x": 1, "stride_y": 2}, {"zero_point": -4}),
        ("DepthwiseConvInt8", (6, 1, 5, 5), {"group": 6, "relu6": True}, {"output_zero_point": -9}),
    ],
)
def test_old_convolutions(op, shape, common, fields):
    b, x = start()
    weight, bias = integers(*shape), integers(shape[0]).astype(np.int32) * 20
    table = s.Int8Params(weight=weight, bias=bias, scale=(1 + abs(noise(shape[0]))) / 1000, **fields)
    conv = b.op(op, to_int8(b, x, 40), params=s.Convolution2D(common=common_of(weight, **common), int8=table))
    assert_within_steps(b.build(to_float(b, conv, 1)), 1)


def test_sums_beyond_float32_are_exact():
    b, x = start((1, 2400, 1, 1))
    weight, bias = np.full((1, 2400, 1, 1), 127, np.int8), np.int32([5 - 2400 * 127 * 127])
    table = s.Int8Params(weight=weight, bias=bias, scale=floats(1))
    conv = b.op("ConvInt8", to_int8(b, x, 127), params=s.Convolution2D(common=common_of(weight), int8=table))
    assert_outputs(b.build(conv), {"x": np.ones((1, 2400, 1, 1))}, [np.full((1, 1, 1, 1), 5, np.int8)])


def test_eltwise_adds_rescaled_values():
    b = GraphBuilder()
    x, y = (b.input(name, SHAPE, np.int8, "NC4HW4") for name in "xy")
    scales = [(1 + abs(noise(6, seed=seed))) * factor for seed, factor in enumerate((0.02, 0.03, 12))]
    first, second, output = (s.Int8Params(tensor_scale=scale) for scale in scales)
    graph = b.build(
        b.op("EltwiseInt8", x, y, params=s.EltwiseInt8(first=first, second=second, output=output))
    )
    feeds = {"x": integers(*SHAPE), "y": integers(*SHAPE, bound=100)}
    p, q, r = (scale.astype(np.float64)[:, None, None] for scale in scales)
    assert_outputs(
        graph, feeds, [nearest((feeds["x"] * p + feeds["y"] * q) * r).clip(-127, 127).astype(np.int8)]
    )


def test_dynamic_quant():
    b = GraphBuilder()
    values, scale, zero = b.multi_op("DynamicQuant", b.input("x", (2, 8, 4, 4)), outputs=3)
    real = b.binary("MUL", b.binary("SUB", to_float(b, values, 1), zero), scale)
    graph = b.build(real)
    assert_within_steps(graph, 0.03, feeds={"x": noise(2, 8, 4, 4) + 5})
    for constant in (0, -3.5):
        feeds = {"x": np.full((2, 8, 4, 4), constant, np.float32)}
        assert_outputs(graph, feeds, [feeds["x"]])


@pytest.mark.parametrize("zeros", [(0, 0), (11, -20)])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((7, 6, 3, 3), {"pad_x": 1, "pad_y": 1, "relu": True}),
        ((5, 6, 1, 1), {"stride_x": 2}),
        ((5, 6, 3, 3), {"pad_x": 1, "asymmetric": True}),
        ((6, 1, 3, 3), {"group": 6, "pad_mode": "SAME", "stride_y": 2, "relu6": True}),
    ],
)
def test_convolution_between_tensors_with_info(shape, attributes, zeros):
    b, x = start()
    y = packed_conv(b, x, shape, name="y", **attributes)
    assert_within_steps(b.build(y, described=described(x=(0.03, zeros[0]), y=(0.04, zeros[1]))), 0.04, 0.002)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((5, 6, 1, 1), {"groups_of_scales": 2}), ((6, 1, 3, 3), {"group": 6, "asymmetric": True, "pad_x": 1})],
)
def test_other_weight_encodings_give_the_rounded_float_result(shape, attributes):
    b, x = start()
    y = packed_conv(b, x, shape, name="y", **attributes)
    feeds = {"x": integers(*SHAPE, bound=100) * np.float32(0.03)}
    real = mnn_outputs(b.build(y), feeds)["y"]
    graph = b.build(y, described=described(x=(0.03, 7), y=(0.04, -5)))
    assert_outputs(graph, feeds, [(nearest(real / 0.04 - 5).clip(-127, 127) + 5) * 0.04])


def as_float(b, x):
    """A tensor without info: unpacking a result that has some would round it once more."""
    return b.binary("ADD", x, 0.0)


STEPS = {
    "relu": lambda b, y: b.op("ReLU", y, params=s.Relu(), name="z"),
    "leaky relu": lambda b, y: b.op("ReLU", y, params=s.Relu(slope=0.3), name="z"),
    "relu6": lambda b, y: b.op("ReLU6", y, params=s.Relu6(max=0.77), name="z"),
    "prelu": lambda b, y: b.op("PReLU", y, params=s.PRelu(slope_count=8), slope=noise(8), name="z"),
    "max pool": lambda b, y: b.op("Pooling", y, params=pool("MAX"), name="z"),
    "average pool": lambda b, y: b.op("Pooling", y, params=pool("AVERAGE", pad_x=1), name="z"),
    "softmax": lambda b, y: b.op("Softmax", y, params=s.Axis(axis=1), name="z"),
    "scale": lambda b, y: b.op(
        "Scale", y, params=s.Scale(channels=8), scale=noise(8), bias=noise(8), name="z"
    ),
    "square": lambda b, y: b.binary("MUL", y, y, name="z"),
    "float constant": lambda b, y: b.binary("MUL", y, 0.7, name="z"),
    "eltwise": lambda b, y: b.op("Eltwise", y, y, params=s.Eltwise(), name="z"),
    "abs": lambda b, y: b.unary("ABS", y, name="z"),
    "exp": lambda b, y: b.unary("EXP", y, name="z"),
    "resize": lambda b, y: b.op(
        "Interp", y, params=s.Interp(width_scale=2, height_scale=2, resize_type=1), name="z"
    ),
    "concat": lambda b, y: b.op("Concat", y, y, params=s.Axis(axis=1), name="z"),
    "padding": lambda b, y: b.op("Padding", y, [0, 0, 0, 0, 1, 2, 0, 1], name="z"),
    "transpose": lambda b, y: b.op("Transpose", b.convert(y, "NCHW"), [0, 2, 3, 1], name="z"),
    "mean": lambda b, y: b.op("Reduction", b.convert(y, "NCHW"), params=s.Reduction(axes=(2,)), name="z"),
}


INFOS = {"none": {}, "same": {"z": (0.04, 9)}, "other": {"z": (0.031, 3)}}
WRONG_IN_MNN = {("abs", "other"), ("resize", "other")}


@pytest.mark.parametrize(
    ("step", "info"), [pair for pair in product(STEPS, INFOS) if pair not in WRONG_IN_MNN]
)
def test_which_ops_round(step, info):
    b, x = start()
    z = STEPS[step](b, packed_conv(b, x, (8, 6, 1, 1), name="y", relu=step == "max pool"))
    infos = described(x=0.03, y=(0.04, 9), **INFOS[info])
    assert_within_steps(b.build(as_float(b, z), described=infos), 0.04, 0.01)


@pytest.mark.parametrize(
    ("step", "formula"),
    [
        ("abs", np.abs),
        ("resize", lambda y: y.repeat(2, 2).repeat(2, 3)),
        ("max pool", lambda y: y.reshape(2, 8, 4, 2, 4, 2).max((3, 5))),
    ],
)
def test_ops_that_the_x86_kernels_get_wrong(step, formula):
    b, x = start((2, 8, 8, 8))
    scale, feeds = 0.04 if step == "max pool" else 0.047, {"x": integers(2, 8, 8, 8) * 0.04}
    graph = b.build(STEPS[step](b, x), described=described(x=0.04, z=scale))
    assert_outputs(graph, feeds, [nearest(formula(feeds["x"]) / scale) * scale])


def test_info_spreads_backward():
    b, x = start()
    first, second = (packed_conv(b, x, (count, 6, 1, 1)) for count in (4, 8))
    joined = b.op("Concat", first, second, params=s.Axis(axis=1))
    z = b.op("ReLU", joined, params=s.Relu(slope=0.3), name="z")
    assert_within_steps(b.build(as_float(b, z), described=described(x=0.03, z=0.05)), 0.05)


def test_whole_network():
    assert_within_steps(small_network(), 0.06)


@pytest.mark.parametrize(
    "options", [{"layout": "literal"}, {"skip_rules": mnnjax.RULES}, {"precision": "bfloat16"}]
)
def test_options_leave_int8_results_alone(options):
    file, x = serialize(small_network()), noise(1, 3, 24, 24)
    np.testing.assert_array_equal(mnnjax.load(file, **options)(x), mnnjax.load(file)(x))


def test_the_decomposed_graph_loads_again_and_traces():
    model, x = mnnjax.load(serialize(small_network())), noise(1, 3, 24, 24)
    function, params = model.to_jax()
    for result in (mnnjax.load(model.runnable)(x), *jax.jit(function)(params, {"x": x}).values()):
        np.testing.assert_array_equal(result, model(x))


def test_names_of_the_file_give_real_values():
    graph = small_network()
    names, feeds = ("stem", "deep", "total", "pooled"), noise_feeds(graph)
    got = mnnjax.load(serialize(graph)).run(feeds, outputs=names)
    for name in names:
        np.testing.assert_allclose(got[name], mnn_outputs(graph.pruned([name]), feeds)[name], atol=1e-6)


def test_rules_do_not_fold_across_a_rounding():
    b, x = start()
    y = b.conv(x, noise(6, 6, 1, 1), name="y")
    z = b.op("Scale", y, params=s.Scale(channels=6), scale=np.full(6, 2.0), bias=np.zeros(6), name="z")
    assert_within_steps(b.build(z, described=described(y=0.5, z=0.25)), 0.25)


def test_sizes_are_never_rounded():
    b, x = start()
    size = b.op("Shape", x, name="size")
    graph = b.build(b.binary("ADD", size, size, name="twice"), described=described(size=0.7, twice=0.7))
    assert_outputs(graph, noise_feeds(graph), [2 * np.array(SHAPE)])


def test_subgraphs_are_quantized_too():
    b, x = start()
    branch = b.build(packed_conv(b, x, (5, 6, 1, 1), name="y"), described=described(x=0.03, y=0.04))
    b, x = start()
    aliases = {
        "aliases_inputs": (s.Strings(), s.Strings(data=("x",))),
        "aliases_outputs": (s.Strings(data=("y", "y")),),
    }
    choice = b.op("If", b.input("c", (), np.int32), x, params=s.If(then_graph="a", else_graph="a", **aliases))
    feeds = noise_feeds(branch)
    assert_outputs(
        b.build(choice, subgraphs={"a": branch}), feeds | {"c": 1}, mnn_outputs(branch, feeds).values()
    )


def test_convolution_that_quantizes_its_own_input():
    b, x = start()
    packing = {"has_scale_int": True, "quant_scale": 30.0, "a_min": -60, "a_max_or_bits": 70}
    graph = b.build(packed_conv(b, x, (5, 6, 3, 3), packing=packing, pad_x=1, relu=True))
    feeds = noise_feeds(graph)
    b, x = start()
    plain = b.build(packed_conv(b, x, (5, 6, 3, 3), pad_x=1, relu=True))
    assert_outputs(graph, feeds, mnn_outputs(plain, {"x": nearest(feeds["x"] * 30).clip(-60, 70)}).values())


@pytest.mark.parametrize(
    ("op", "params", "lowest"),
    [
        ("ReLU", s.Relu(), -128),
        ("Pooling", pool("MAX"), 0),
        ("Pooling", pool("AVERAGE", pad_x=1), -128),
        ("Permute", s.Permute(dims=(0, 1, 3, 2)), -128),
    ],
)
def test_ordinary_ops_on_int8_tensors(op, params, lowest):
    b, x = start()
    assert_within_steps(
        b.build(to_float(b, b.op(op, to_int8(b, x, 50, clamp_min=lowest), params=params), 1)), 1
    )


def test_the_retired_int8_pool():
    b = GraphBuilder()
    graph = b.build(b.op("PoolInt8", b.input("x", (1, 3, 4, 4), np.int8, "NC4HW4"), params=pool("AVERAGE")))
    x = integers(1, 3, 4, 4)
    assert_outputs(graph, {"x": x}, [np.floor(x.reshape(1, 3, 2, 2, 2, 2).mean((3, 5))).astype(np.int8)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": None}, "int8 weights are missing"),
        ({"weight": integers(31)}, "31 weights don't fill 5 kernels"),
        ({"scale": floats(1)}, "5 scales, got 1"),
        ({"bias": None}, "expected an int32 bias"),
    ],
)
def test_corrupt_tables_are_rejected(change, cause):
    b, x = start()
    table = s.Int8Params(
        weight=integers(5, 6, 1, 1), bias=np.zeros(5, np.int32), scale=np.ones(5, np.float32)
    )
    params = s.Convolution2D(common=common_of(table.weight), int8=replace(table, **change))
    with pytest.raises(mnnjax.Error, match=cause):
        mnnjax.load(b.build(b.op("ConvInt8", to_int8(b, x, 1), params=params))).compile()
