"""Summaries, drawings, explanations, probes, comparisons and profiles."""

import base64
import io
import json
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from oracle import noise
from PIL import Image
from rich.console import Console
from workbench_models import HOSTILE, network, reports, with_custom_op

import mnnjax
from mnnjax import GraphBuilder, demo
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.lowering.kernels.target import find_host_targets
from mnnjax.runtime.workbench import formats, hlo, layout
from mnnjax.runtime.workbench.timeline import Span, exclusive_times

SVG = "{http://www.w3.org/2000/svg}"
CONV_FLOPS = 2 * 6 * 8 * 8 * 6 * 9


@pytest.fixture(scope="module")
def model():
    return network()


@pytest.fixture(scope="module")
def hostile():
    return reports(network(HOSTILE))


def by_op(rows):
    return {row["op"]: row for row in rows}


def drawn(drawing):
    """The names of the boxes, and the labels of the edges."""
    root = ElementTree.fromstring(drawing.svg)
    labels = [g.findtext(f"{SVG}text") for g in root.iter(f"{SVG}g") if "label" in g.get("class")]
    return [title.text.split("\n")[0] for title in root.iter(f"{SVG}title")], labels


def test_summary(model):
    summary = model.summary().to_dict()
    assert summary["inputs"] == [
        {"tensor": "x", "spec": {"shape": [1, 6, 8, 8], "dtype": "float32", "layout": "NCHW"}}
    ]
    assert summary["parameters"] == 4 * (6 * 6 * 9 + 6) + 12 == summary["weight_bytes"] / 4
    assert summary["types"][0] == {
        "type": "Convolution",
        "count": 4,
        "flops": 4 * CONV_FLOPS,
        "parameters": 1320,
    }
    assert by_op(summary["ops"])["b"]["results"][0]["layout"] == "NC4HW4"
    assert by_op(summary["ops"])["b"]["attributes"]["kernel_x"] == "3"


def test_summary_counts_compressed_weights_as_stored():
    b = GraphBuilder()
    common = s.ConvCommon(output_count=4, input_count=8)
    packed = s.PackedWeights(type=3, buffer=np.ones(32, np.float16).view(np.int8))
    y = b.op("Convolution", b.input("x", (1, 8, 2, 2)), params=s.Convolution2D(common=common, packed=packed))
    summary = mnnjax.load(serialize(b.build(y))).summary()
    assert summary["encodings"] == [{"encoding": "float16", "count": 1, "parameters": 32, "bytes": 64}]


def test_open_sizes_are_guessed_and_said_to_be():
    model = network(batch=None)
    guessed, given = model.summary(), model.summary({"x": (3, 6, 8, 8)})
    assert "Assuming x = f32[1,6,8,8]" in guessed.notes[0] and not given.notes
    assert guessed["outputs"][0]["spec"].shape == (None, 6, 8, 8)
    assert given["flops"] == 3 * guessed["flops"]


def weightless():
    graph = network().graph
    nodes = tuple(replace(node, weights={}) if node.op == "Convolution" else node for node in graph.nodes)
    return mnnjax.load(replace(graph, nodes=nodes))


def misshapen():
    b = GraphBuilder()
    x = b.op("ReLU", b.input("x", (2, 3)), name="relu")
    return mnnjax.load(b.build(b.op("Reshape", x, params=s.Reshape(dims=(5,)), name="y")))


@pytest.mark.parametrize(
    ("make", "note"),
    [(with_custom_op, "Not implemented: Extra Mystery"), (weightless, "no weights"), (misshapen, "needs 5")],
)
def test_models_that_cannot_run_can_be_seen(make, note):
    model = make()
    assert note in model._repr_html_()
    assert by_op(model.summary()["ops"])["relu"]["results"]
    assert {"relu", "y"} <= set(drawn(model.draw())[0])
    assert "can't be lowered" in model.explain().notes[-1]


def test_drawing_shows_layouts_and_conversions(model):
    names, labels = drawn(model.draw())
    assert names == ["x", "packed", "a", "scale", "relu", "b", "c", "d", "y", "y"]
    assert labels == ["f32[1,6,8,8] NCHW", *["f32[1,6,8,8] NC4HW4"] * 7, "f32[1,6,8,8] NCHW"]
    assert "NCHW → NC4HW4" in model.draw().svg
    assert "scale" not in drawn(model.draw(merged=True))[0]


def test_drawing_can_leave_out_ops_computed_at_compile_time():
    b = GraphBuilder()
    x = b.input("x", (2, 3))
    model = mnnjax.load(b.build(b.op("Reshape", x, b.op("Shape", x, name="shape"))))
    assert "shape" in drawn(model.draw())[0] and "shape" not in drawn(model.draw(constants=False))[0]


def test_drawing_without_its_library_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(mnnjax.Error, match=r"mnnjax\[notebooks\]"):
        model.draw()


def test_saving(model, tmp_path):
    model.summary().save(tmp_path / "a.JSON")
    model.draw().save(tmp_path / "a.svg")
    assert json.loads((tmp_path / "a.JSON").read_text())["op_count"] == 8
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag == f"{SVG}svg"
    with pytest.raises(mnnjax.Error, match=r"\.html or \.svg"):
        model.draw().save(tmp_path / "a.png")


def test_explanation_follows_each_rule(model):
    explained = model.explain()
    assert [(row["op"], row["rule"]) for row in explained["fired"]] == [
        ("scale", "scale_into_conv"),
        ("relu", "activation_into_conv"),
    ]
    assert len(explained.before("scale_into_conv").nodes) == len(explained.after("scale_into_conv").nodes) + 1
    assert "relu" in drawn(explained.draw(after="scale_into_conv"))[0]
    with pytest.raises(mnnjax.Error, match="did you mean 'scale_into_conv'"):
        explained.after("scale_in_conv")


def test_explanation_gives_the_reason_for_a_near_miss(model):
    (miss,) = model.cut(outputs=["a", "scale"]).explain()["declined"]
    assert (miss["op"], miss["rule"]) == ("scale", "scale_into_conv") and "used elsewhere" in miss["reason"]


@pytest.mark.parametrize("stage", ["jaxpr", "stablehlo", "hlo"])
def test_programs_carry_op_names(hostile, stage):
    for name in HOSTILE[:3]:
        assert 0 < len(hostile[stage].of(name)["lines"]) < len(hostile[stage]["lines"])


def test_names_stay_text_everywhere(hostile):
    for kind, report in hostile.items():
        html, terminal = report._repr_html_(), io.StringIO()
        Console(file=terminal, width=400).print(report)
        assert (
            "<script>window" not in html and "<img" not in html and "\x1b" not in html + terminal.getvalue()
        )
        assert "&lt;script&gt;" in html or kind == "drawing"
        if kind != "drawing":
            assert HOSTILE[1] in terminal.getvalue() and HOSTILE[1] in str(report)
        json.dumps(report.to_dict(), allow_nan=False)
    assert HOSTILE[0] in drawn(hostile["drawing"])[0]


def test_probe_gives_every_tensor(model):
    x = noise(1, 6, 8, 8)
    probe = model.probe(x)
    assert list(probe) == model.graph.tensors() and probe.first_nan is None
    np.testing.assert_array_equal(probe["relu"], np.maximum(probe["scale"], 0))
    np.testing.assert_allclose(probe["y"], model(x), rtol=1e-4, atol=1e-5)
    row = by_op(probe.statistics)["relu"]
    assert (row["min"], row["max"], row["zeros"]) == (0, probe["relu"].max(), (probe["scale"] <= 0).mean())
    with pytest.raises(KeyError, match="did you mean 'scale'"):
        probe["scal"]
    with pytest.raises(mnnjax.Error, match="did you mean 'scale'"):
        model.probe(x, "scal")


def test_probe_finds_the_first_nan_and_takes_op_names():
    b = GraphBuilder()
    x = b.input("x", (3,))
    graph = b.build(
        b.unary("ABS", b.unary("SIN", b.unary("RECIPROCAL", x, name="t"), name="u")), b.op("Shape", x)
    )
    model = mnnjax.load(replace(graph, nodes=(replace(graph.nodes[0], name="divide"), *graph.nodes[1:])))
    probe = model.probe([1, 0, 2])
    assert (probe.first_inf, probe.first_nan) == ("t", "u")
    assert probe["divide"].tolist() == [1, np.inf, 0.5] and probe["Shape3"].tolist() == [3]
    assert by_op(probe.to_dict()["tensors"])["divide"]["max"] == 1
    assert list(model.probe([1, 0, 2], "divide")) == ["t"]


def test_cut_halves_make_the_whole(tmp_path):
    model, (images, _) = mnnjax.load(demo.MODEL_PATH), demo.samples()
    model.cut("pool").save(tmp_path / "back.mnn")
    front, back = model.cut(outputs="pool"), mnnjax.load(tmp_path / "back.mnn")
    assert str(back.inputs["pool"]) == "f32[?,30,4,4] NC4HW4"
    np.testing.assert_allclose(back(front(images[:3])), model(images[:3]), atol=1e-5)
    with pytest.raises(mnnjax.Error, match="don't depend on"):
        model.cut("logits", "pool")


def test_cut_around_an_unsupported_op():
    spec = mnnjax.TensorSpec((2,), np.dtype(np.float32), s.Layout.NCHW)
    assert with_custom_op().cut({"custom": spec})([1, 2]).tolist() == [2, 3]


def test_cut_at_one_of_several_results():
    b = GraphBuilder()
    left, right = b.multi_op("Slice", b.input("x", (2,)), outputs=2, params=s.Slice(axis=0))
    part = mnnjax.load(b.build(b.binary("SUB", left, right))).cut(left)
    assert part([10], [1, 2]).tolist() == [8]


def test_compare_pinpoints_a_corrupted_weight(model):
    comparison = network(corrupt="c").compare(model)
    assert comparison.first["op"] == comparison.worst["op"] == comparison["first"] == "c"
    rows, (a, b) = by_op(comparison["tensors"]), (m.probe()["c"] for m in (network(corrupt="c"), model))
    assert rows["b"]["relative"] == 0
    assert rows["c"]["relative"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), rel=1e-4)


def test_compare_settings(model):
    unmerged = model.compare(model.variant(skip_rules="all"))
    assert unmerged.first is None and by_op(unmerged["tensors"])["relu"]["unseen"] == ["scale", "a"]


def test_compare_precisions():
    b = GraphBuilder()
    x = b.op("MatMul", b.op("TanH", b.input("x", (32, 64))), noise(64, 64), name="product")
    model = mnnjax.load(b.build(b.op("TanH", x)))
    rounded = model.variant(precision="bfloat16", kernels="xla")
    assert rounded.compare(model, tolerance=1e-4).first["op"] == "product"
    default = model.variant(precision="bfloat16")
    has_instruction = any(target.bfloat16_product for target in find_host_targets())
    assert (default.compare(model, tolerance=1e-6).first is not None) == has_instruction


def test_compare_with_saved_tensors(model, tmp_path):
    saved = dict(model.probe())
    np.savez(tmp_path / "all.npz", **saved, other=0)
    agreed = model.compare(tmp_path / "all.npz")
    assert agreed.first is None and "Not in the model: other" in agreed.notes[0]
    for wrong, cause in [(saved["b"] * np.nan, "NaN"), (saved["b"][0], "shape")]:
        comparison = model.compare(saved | {"b": wrong})
        assert comparison.first["op"] == "b" and cause in comparison.first["mismatch"]
        assert by_op(comparison.to_dict()["tensors"])["b"]["relative"] == "inf"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"x": noise(1, 6, 8, 8)}, "shares no tensor"),
        ({"y": 0}, "expected the inputs"),
        ("no.npz", "can't read"),
        (3, "expected a model"),
    ],
)
def test_compare_rejects(model, reference, message):
    with pytest.raises(mnnjax.InputError, match=message):
        model.compare(reference)


def test_profile_charges_kernels_to_ops(hostile):
    profile = hostile["profile"]
    rows = by_op(profile["ops"])
    assert all(rows[name]["seconds"] > 0 and rows[name]["flops"] == CONV_FLOPS for name in HOSTILE)
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert sum(len(row["kernels"]) for row in rows.values()) == profile["kernel_count"]


def test_bench(model):
    bench = model.bench(np.zeros((2, 6, 8, 8)), seconds=0)
    times = [row["seconds"] for row in bench["latency"]]
    assert bench["calls"] == 3 and times == sorted(times) and bench["median_seconds"] in times
    assert bench["gflops"] == pytest.approx(2 * model.summary()["flops"] / bench["median_seconds"] / 1e9)


def test_overlapping_kernels_share_time_and_loops_keep_the_rest():
    spans = [Span(0, 10, "loop"), Span(1, 5, "a"), Span(3, 7, "b"), Span(12, 13, "a")]
    assert exclusive_times(spans, {"loop"}) == {"loop": 4, "a": 4, "b": 3}


def test_a_product_that_lost_its_name_is_traced_to_its_reader():
    text = """%fused (p: f32[4], q: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  %q = f32[4]{0} parameter(1)
  %exp = f32[4]{0} exponential(%p), metadata={op_name="jit(model)/other/exp"}
  %neg = f32[4]{0} negate(%q), metadata={op_name="jit(model)/caf\\303\\251/neg"}
  ROOT %add = f32[4]{0} add(%exp, %neg), metadata={op_name="jit(model)/other/add"}
}
ENTRY %main (x: f32[4], w: f32[4,4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %w = f32[4,4]{1,0} parameter(1)
  %dot.1 = f32[4]{0} dot(%x, %w), lhs_contracting_dims={0}
  ROOT %fusion = f32[4]{0} fusion(%x, %dot.1), kind=kLoop, calls=%fused
}"""
    module = hlo.Module(text, {"café", "other"})
    assert module.kernel("dot.1") == hlo.Kernel(["café"], is_container=False, is_unnamed_product=True)
    assert module.kernel("fusion").scopes == ["other", "café"]


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (formats.count, 999_700, "1 M"),
        (formats.count, 0, "0"),
        (formats.size, 2_270_000, "2.27 MB"),
        (formats.duration, 0.00123, "1.23 ms"),
        (formats.duration, 1234, "1,234 s"),
    ],
)
def test_formats(show, value, text):
    assert show(value) == text


def test_int8_codes_are_counted_and_compared_with_floats():
    b, scales = GraphBuilder(), np.float32([30, 5])
    model = mnnjax.load(
        b.build(
            b.op(
                "FloatToInt8", b.input("x", (1, 2, 8, 8)), params=s.Int8Params(tensor_scale=scales), name="y"
            )
        )
    )
    x = noise(1, 2, 8, 8).clip(-4, 4)
    assert model.summary()["weight_bytes"] == scales.nbytes
    assert (
        0 < model.compare({"y": x}, x)["output_error"] < 0.1 < model.compare({"y": x**2}, x)["output_error"]
    )


def test_edges_past_the_routing_budget_still_join_their_boxes(monkeypatch):
    monkeypatch.setattr(layout, "_ROUTED_ROWS", 0)
    placed = layout.compute_layout([(40, 20)] * 3, [(0, 1), (1, 2), (0, 2)], (10, 10))
    (x, top), _, (_, bottom) = placed.centers
    assert top < bottom and placed.curves[2][::3] == [(x + 20, top), (x + 20, bottom)]


def test_compare_allows_for_names_that_the_converter_reuses():
    builder = mnnjax.GraphBuilder()
    x = builder.input("x", (1, 2, 1, 1), layout="NC4HW4")
    hidden = builder.convert(
        builder.conv(x, np.eye(2)[..., None, None], relu=True, name="sum"), "NCHW", name="rows"
    )
    model = mnnjax.load(
        builder.build(builder.op("Reshape", hidden, dims=(2,), name="y"), metadata={"biz_code": "MNN"})
    )
    image = np.float32([-1, 2]).reshape(1, 2, 1, 1)
    comparison = model.compare({"sum": image, "rows": image.ravel(), "y": [0.0, 2.0]}, image)
    assert comparison.first is None and "reused their names: rows" in comparison["notes"][0]


def test_compare_accumulates_errors_over_batches():
    builder = mnnjax.GraphBuilder()
    relu = mnnjax.load(builder.build(builder.op("ReLU", builder.input("x", (2,)), name="y")))
    absolute = relu.replace_node("y", lambda builder, x: builder.unary("ABS", x))
    (row,) = relu.compare(absolute, [np.float32([0, -3]), np.float32([4, 0])])["outputs"]
    assert (row["relative"], row["largest"]) == (pytest.approx(3 / 5), 3)


def test_a_probe_of_named_tensors_has_histograms_and_feature_maps():
    builder = mnnjax.GraphBuilder()
    x = builder.input("x", (1, 2, 2, 3), layout="NHWC")
    y = builder.op("Reshape", x, builder.op("Shape", x, name="size"), name="y")
    model, image = mnnjax.load(builder.build(y)), np.arange(12.0).reshape(1, 2, 2, 3)
    assert [row["tensor"] for row in model.probe(image).chart.rows] == ["x", "y"]
    probe = model.probe(image, "y")
    assert [row["count"] for row in probe.to_dict()["histogram:y"]] == [1] * 12
    png = base64.b64decode(re.search(r'base64,([^"]+)', probe._repr_html_())[1])
    gray = np.asarray(Image.open(io.BytesIO(png)))[..., 0]
    assert gray.tolist() == [[0, 85, 0] * 3, [170, 255, 0] * 3, [0] * 9]


def test_peak_memory_counts_weights_and_live_tensors():
    builder = mnnjax.GraphBuilder()
    x = builder.input("x", (1, 10))
    wide = builder.op("ReLU", builder.linear(x, np.ones((100, 10))))
    summary = mnnjax.load(
        builder.build(builder.concat([x, builder.linear(wide, np.ones((1, 100)))], 1))
    ).summary()
    assert summary["peak_memory_bytes"] == 4 * (1100 + 10 + 2 * 100)
