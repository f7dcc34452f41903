import sys
from collections import Counter
from dataclasses import replace

import pytest
from onnx import TensorProto, helper, numpy_helper
from oracle import assert_close, assert_matches_mnn, converted, host_outputs, mnn_outputs, noise, noise_feeds

import mnnjax
from mnnjax import RULES, GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.passes import merge

CHANNELS = noise(4, 1, 1)
SPATIAL_PADS = [0, 0, 0, 0, 1, 2, 0, 1]


def merged(graph):
    """The graph after merging, checked, and the rules that fired."""
    events, inferred = [], mnnjax.load(graph).infer()
    result = merge(graph, inferred, observe=events.append)
    made = set(result.inputs)
    for node in result.nodes:
        assert made.issuperset(node.inputs), f"{node} reads a tensor that nothing has made"
        assert made.isdisjoint(node.outputs), f"{node} makes a tensor again"
        made.update(node.outputs)
    assert result.outputs == graph.outputs
    assert made.issuperset(result.outputs)
    specs = mnnjax.load(result).infer().specs
    assert all(specs[name] == inferred.specs[name] for name in specs.keys() & inferred.specs.keys())
    return result, {event.rule for event in events if event.reason is None}


def ops(graph):
    return Counter(node.op for node in graph.nodes if node.op != "Const")


def assert_equivalent(graph, result, in_mnn=True):
    feeds = noise_feeds(graph)
    before, after = (host_outputs(mnnjax.load(each), feeds) for each in (graph, result))
    for outputs in [after, *([mnn_outputs(result, feeds)] if in_mnn else [])]:
        for name, expected in before.items():
            assert_close(outputs[name], expected)


def image(b, layout="NC4HW4"):
    return b.input("x", (2, 4, 4, 4), layout=layout)


def conv(b, x=None, **common):
    return b.conv(x or image(b), noise(4, 4, 3, 3), noise(4), **{"pad": 1} | common)


def deconv(b, op="Deconvolution", group=1):
    common = s.ConvCommon(kernel_x=2, kernel_y=2, output_count=4, input_count=4, group=group)
    weight = noise(4, 4 // group, 2, 2)
    return b.op(op, image(b), params=s.Convolution2D(common=common), weight=weight, bias=noise(4))


def reshape(b, x, *dims, order="NCHW"):
    return b.op("Reshape", x, params=s.Reshape(dims=dims, layout=s.Layout(order)))


def scale(b, x):
    return b.op("Scale", x, params=s.Scale(channels=4), scale=noise(4), bias=noise(4, seed=1))


def batch_norm(b, x):
    weights = {
        "slope": noise(4),
        "mean": noise(4, seed=1),
        "variance": abs(noise(4)),
        "bias": noise(4, seed=2),
    }
    return b.op("BatchNorm", x, params=s.BatchNorm(channels=4), **weights)


def padded(b, amounts, *value, layout="NC4HW4", mode="CONSTANT"):
    return b.op("Padding", image(b, layout), amounts, *value, params=s.Pad(mode=s.PadFill(mode)))


def detour(b, dims=(2, 3, 5), then=None, expose=False, **common):
    rows = b.convert(reshape(b, b.input("x", (2, 3, 4)), -1, 4, 1, 1), "NC4HW4")
    product = b.conv(rows, noise(5, 4, 1, 1), noise(5), **common)
    result = reshape(b, b.convert(then(product) if then else product, "NCHW"), *dims)
    return (result, product) if expose else result


def groups(b, layout="NC4HW4", order=(0, 1), axis=1, last_pad=1):
    along = s.Slice(axis=3 if layout == "NHWC" else 1, source=s.Source.ONNX)
    parts = b.multi_op("Slice", image(b, layout), outputs=2, params=along)
    results = [
        b.conv(
            b.convert(parts[index], "NC4HW4"), noise(3, 2, 3, 3, seed=index), noise(3), pad=pad, dilation=pad
        )
        for index, pad in zip(order, (1, last_pad), strict=True)
    ]
    return b.op("Concat", *(b.convert(result, layout) for result in results), params=s.Axis(axis=axis))


def upsample(b, target=None, channel_count=32, scale=2.0):
    x = b.input(f"small{channel_count}", (2, channel_count, 2, 2), layout="NC4HW4")
    params = s.Interp(resize_type=2, height_scale=scale, width_scale=scale)
    return b.op("Interp", x, *[] if target is None else [target], params=params)


def mix(b, *parts, channel_count, axis=1, size=1, **common):
    x = b.op("Concat", *parts, params=s.Axis(axis=axis)) if parts[1:] else parts[0]
    return b.conv(x, noise(5, channel_count, size, size), noise(5), **common)


def with_relu(b, operation, x, value):
    return b.op("BinaryOp", x, value, params=s.BinaryOp(operation=s.Binary(operation), activation=1))


def gated(b, by_other=False):
    x = image(b)
    return b.binary("MUL", b.op("Sigmoid", b.unary("NEG", x) if by_other else x), x)


FIRES = {
    "silu_from_sigmoid": [gated],
    "bias_add_into_conv": [
        lambda b: b.binary("ADD", conv(b), CHANNELS),
        lambda b: b.binary("ADD", 0.5, conv(b)),
        lambda b: with_relu(b, "SUB", conv(b), CHANNELS),
        lambda b: b.binary("ADD", reshape(b, conv(b), 2, 4, 16), noise(4, 1)),
        lambda b: b.binary("ADD", b.convert(conv(b), "NHWC"), noise(4)),
        lambda b: b.binary("ADD", deconv(b), CHANNELS),
    ],
    "multiply_into_conv": [
        lambda b: b.binary("MUL", CHANNELS, b.binary("MUL", conv(b), noise(1, 4, 1, 1))),
        lambda b: with_relu(b, "MUL", b.conv(image(b), noise(4, 1, 3, 3), noise(4), group=4), CHANNELS),
        lambda b: b.binary("MUL", deconv(b), CHANNELS),
        lambda b: b.binary("MUL", deconv(b, "DeconvolutionDepthwise", 4), CHANNELS),
    ],
    "scale_into_conv": [lambda b: scale(b, conv(b)), lambda b: batch_norm(b, conv(b))],
    "activation_into_conv": [
        lambda b: b.op("ReLU", scale(b, conv(b))),
        lambda b: b.op("ReLU6", b.convert(deconv(b), "NHWC")),
    ],
    "padding_into_conv": [
        lambda b: conv(b, padded(b, SPATIAL_PADS)),
        lambda b: conv(b, padded(b, SPATIAL_PADS, 0.0), pads=(1, 0, 0, 2)),
        lambda b: conv(
            b,
            b.convert(padded(b, [0, 0, 1, 2, 0, 1, 0, 0], layout="NHWC"), "NC4HW4"),
            pad=0,
            pad_mode="VALID",
        ),
    ],
    "constant_folding": [
        lambda b: b.op(
            "Reshape", image(b, "NCHW"), b.binary("MUL", b.op("Shape", "x"), 1), params=s.Reshape()
        ),
        lambda b: (b.op("Rank", image(b)), b.op("Rank", "x"), b.binary("ADD", 1, 3)),
    ],
    "duplicate_nodes": [
        lambda b: b.binary("ADD", b.unary("ABS", image(b)), b.unary("ABS", "x")),
        lambda b: (b.binary("MUL", image(b), 2.0), b.binary("MUL", "x", 2.0)),
    ],
    "inverse_conversions": [
        lambda b: b.unary("NEG", b.convert(b.convert(image(b), "NHWC"), "NC4HW4")),
        lambda b: b.convert(b.convert(image(b, "NHWC"), "NC4HW4"), "NHWC"),
    ],
    "matmul_from_conv": [
        detour,
        lambda b: detour(b, relu=True, relu6=True),
        lambda b: detour(b, relu=True, then=lambda x: b.unary("SIN", x)),
    ],
    "grouped_conv_from_slices": [lambda b: b.op("ReLU", groups(b)), lambda b: groups(b, "NHWC", axis=-1)],
    "conv_before_upsampling": [
        lambda b: mix(b, upsample(b), channel_count=32, relu6=True),
        lambda b: mix(b, image(b), upsample(b, [2, 32, 4, 4]), "x", channel_count=40, relu=True),
        lambda b: mix(b, upsample(b, [1.0, 1.0, 2.0, 2.0]), upsample(b, None, 33), channel_count=65),
    ],
}
NEAR_MISSES = {
    "silu_from_sigmoid": [lambda b: gated(b, by_other=True)],
    "bias_add_into_conv": [
        lambda b: b.binary("ADD", conv(b), noise(4)),
        lambda b: b.binary("ADD", conv(b, relu=True), CHANNELS),
        lambda b: b.binary("SUB", CHANNELS, conv(b)),
        lambda b: b.binary("ADD", conv(b), noise(1, 1, 4, 1, 1)),
        lambda b: b.binary("ADD", reshape(b, conv(b), 4, 4, 8), noise(4, 1)),
        lambda b: b.binary("ADD", reshape(b, conv(b), 2, 4, 16, 1, order="NHWC"), noise(16, 1)),
        lambda b: b.binary("ADD", b.convert(conv(b), "NHWC"), CHANNELS),
        lambda b: (y := conv(b), b.binary("ADD", y, CHANNELS)),
        lambda b: (y := b.op("Identity", conv(b)), b.binary("ADD", b.op("Identity", y), CHANNELS)),
    ],
    "multiply_into_conv": [
        lambda b: b.binary("MUL", conv(b), noise(4, 4, 1)),
        lambda b: b.binary("MUL", conv(b), 1e30),
        lambda b: b.binary("MUL", b.binary("MUL", y := conv(b), CHANNELS), y),
    ],
    "scale_into_conv": [
        lambda b: scale(b, conv(b, relu6=True)),
        lambda b: scale(b, reshape(b, conv(b), 4, 4, 2, 4)),
    ],
    "activation_into_conv": [
        lambda b: b.op("ReLU", conv(b), params=s.Relu(slope=0.1)),
        lambda b: b.op("ReLU6", conv(b), params=s.Relu6(max=1)),
        lambda b: b.binary("ADD", b.op("ReLU", y := conv(b)), y),
    ],
    "padding_into_conv": [
        lambda b: conv(b, padded(b, [0, 0, 0, 0, 1, 2, 0, 0], 1.0)),
        lambda b: conv(b, padded(b, SPATIAL_PADS, mode="REFLECT")),
        lambda b: conv(b, padded(b, [1, 0, 0, 0, 1, 1, 1, 1])),
        lambda b: conv(b, padded(b, SPATIAL_PADS), pad_mode="SAME"),
    ],
    "constant_folding": [lambda b: b.binary("MUL", image(b), 0.0)],
    "duplicate_nodes": [
        lambda b: b.binary("ADD", b.unary("ABS", image(b)), b.unary("NEG", "x")),
        lambda b: (b.binary("SUB", image(b), CHANNELS), b.binary("SUB", "x", -CHANNELS)),
        lambda b: (b.conv(image(b), noise(2, 4, 1, 1)), b.conv("x", noise(2, 4, 1, 1, seed=1))),
    ],
    "inverse_conversions": [lambda b: b.convert(b.unary("NEG", b.convert(image(b), "NHWC")), "NC4HW4")],
    "matmul_from_conv": [
        lambda b: detour(b, dims=(2, 5, 3)),
        lambda b: detour(b, pad=1, stride=3),
        lambda b: detour(b, expose=True),
        lambda b: detour(b, then=lambda x: b.op("Softmax", x, params=s.Axis(axis=0))),
    ],
    "grouped_conv_from_slices": [
        lambda b: groups(b, order=(1, 0)),
        lambda b: groups(b, axis=2),
        lambda b: groups(b, last_pad=2),
    ],
    "conv_before_upsampling": [
        lambda b: mix(b, upsample(b), channel_count=32, size=3),
        lambda b: mix(b, upsample(b), channel_count=32, stride=2),
        lambda b: mix(b, upsample(b), channel_count=32, pad=1),
        lambda b: mix(b, upsample(b, scale=0.5), channel_count=32),
        lambda b: mix(b, x := upsample(b), x, channel_count=32, axis=2),
    ],
}


def built(build, **fields):
    b = GraphBuilder()
    outputs = build(b)
    return b.build(*([outputs] if isinstance(outputs, str) else outputs), **fields)


def cases(table):
    rows = [
        pytest.param(rule, each, id=f"{rule}-{i}") for rule in table for i, each in enumerate(table[rule])
    ]
    return pytest.mark.parametrize(("rule", "build"), rows)


def test_every_rule_has_both_kinds_of_case():
    own = {name for name, rule in RULES.items() if rule.function.__module__.startswith("mnnjax.")}
    assert own == FIRES.keys() == NEAR_MISSES.keys()


@cases(FIRES)
def test_rule_fires(rule, build):
    graph = built(build)
    result, fired = merged(graph)
    assert rule in fired
    assert_equivalent(graph, result)


@cases(NEAR_MISSES)
def test_rule_declines(rule, build):
    graph = built(build)
    result, fired = merged(graph)
    assert rule not in fired
    assert_equivalent(graph, result, in_mnn=False)


def test_a_skipped_rule_leaves_its_nodes():
    graph = built(lambda b: b.op("ReLU", scale(b, conv(b))))
    result = merge(graph, mnnjax.load(graph).infer(), skip={"activation_into_conv"})
    assert ops(result) == {"Convolution": 1, "ReLU": 1}


def test_a_tensor_that_merging_would_remove_can_be_asked_for():
    graph = built(lambda b: b.op("ReLU", scale(b, conv(b, name="inner"))))
    feeds = noise_feeds(graph)
    got = mnnjax.load(graph).run(feeds, outputs=["inner", *graph.outputs])["inner"]
    assert_close(got, mnn_outputs(graph.pruned(["inner"]), feeds)["inner"])


def test_a_rounding_to_int8_is_not_merged_away():
    rounded = s.TensorDescribe(quant=s.TensorQuantInfo(scale=0.1, dtype=s.DataType.INT8))
    graph = built(lambda b: b.binary("ADD", conv(b, name="inner"), CHANNELS))
    result = merge(replace(graph, described={"inner": rounded}), mnnjax.load(graph).infer())
    assert ops(result) == ops(graph)


@pytest.mark.parametrize("op", sorted({root for rule in RULES.values() for root in rule.roots}))
@pytest.mark.parametrize("count", [1, 3])
def test_malformed_nodes_that_inference_never_reached_are_left_alone(op, count):
    b = GraphBuilder()
    inner = conv(b)
    graph = b.build(b.op(op, *[inner] * count, params=s.Crop()))
    assert ops(merge(graph, mnnjax.load(graph.pruned([inner])).infer())) == ops(graph)


def test_merging_is_linear():
    def calls(length):
        b = GraphBuilder()
        x = conv(b)
        for index in range(length):
            x = b.binary("MUL", b.convert(b.convert(x, "NHWC"), "NC4HW4"), 1 + index / 4096)
            x = b.op("Identity", conv(b, x) if index % 8 == 0 else x)
        graph, count = b.build(x), Counter()
        inferred = mnnjax.load(graph).infer()
        sys.setprofile(lambda frame, event, argument: count.update([event]))
        try:
            result = merge(graph, inferred)
        finally:
            sys.setprofile(None)
        assert ops(result) == {"Convolution": 1 + length // 8}
        return count.total()

    assert calls(64) < 4.2 * calls(16)


@pytest.mark.parametrize(
    ("nodes", "shape", "weight", "rule"),
    [
        ([("MatMul", {})], (2, 3, 8), (8, 16), "matmul_from_conv"),
        ([("MatMul", {}), ("Relu", {})], (2, 3, 8), (8, 16), "matmul_from_conv"),
        ([("MatMul", {}), ("Sigmoid", {})], (2, 3, 8), (8, 16), "matmul_from_conv"),
        ([("Conv", {"group": 3}), ("Relu", {})], (2, 12, 5, 5), (6, 4, 3, 3), "grouped_conv_from_slices"),
    ],
)
def test_the_converters_detours_are_undone(tmp_path, nodes, shape, weight, rule):
    steps = [
        helper.make_node(op, [f"t{i}", *["w"] * (i == 0)], [f"t{i + 1}"], **attributes)
        for i, (op, attributes) in enumerate(nodes)
    ]
    ends = [helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, shape) for i in (0, len(nodes))]
    source = helper.make_graph(steps, "g", ends[:1], ends[1:], [numpy_helper.from_array(noise(*weight), "w")])
    path = converted(helper.make_model(source, opset_imports=[helper.make_opsetid("", 17)]), tmp_path)
    graph = mnnjax.load(path).graph
    result, fired = merged(graph)
    assert rule in fired
    assert ops(result)["Convolution"] == (rule != "matmul_from_conv")
    assert_equivalent(graph, result)
    assert_matches_mnn(path, noise_feeds(graph))
