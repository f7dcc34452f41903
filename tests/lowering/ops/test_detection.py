from dataclasses import replace

import numpy as np
import pytest
from compile_counts import record_all_compiles
from oracle import assert_matches_mnn, noise
from single_op import Input, SingleOp, float_input

import mnnjax
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.blobs import to_blob
from mnnjax.frontend.format.saving import serialize

NMS = "NonMaxSuppressionV2"
VALUES = Input(np.int32([4, -1, 7, 4, 4, 0, 7]))


def boxes(*shape):
    """Pairs of opposite corners, in either order."""
    corners = np.random.default_rng(0).random((*shape, 2), np.float32)
    return Input(np.concatenate([corners, corners + 0.3 * noise(*shape, 2)], -1))


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("Where", float_input(3, 4, 2), params=s.Extra()),
        SingleOp("Where", float_input(200, 200), params=s.Extra()),
        SingleOp("Unique", VALUES, outputs=2),
        SingleOp("Unique", VALUES, outputs=4),
        SingleOp("SetDiff1D", VALUES, Input(np.int32([7, 3]))),
        SingleOp(NMS, boxes(400), float_input(400), np.int32(1000), np.float32(0.3)),
        SingleOp(
            NMS, boxes(400), float_input(400), Input(np.int32([70])), Input(np.float32([0.2])), np.float32(-1)
        ),
        SingleOp(NMS, boxes(2, 30), float_input(2, 3, 30), np.int32(5), np.float32(0.1), np.float32(1)),
        SingleOp(NMS, boxes(1, 30), float_input(1, 1, 30), np.int32(20), np.float32(0.1), np.float32(0)),
    ],
    ids=str,
)
def test_selections_match_mnn(case):
    case.assert_outputs()


def test_unique_sorts_negative_floats_by_value():
    SingleOp("Unique", Input(np.float32([-1, 2, -3, -1])), outputs=2).assert_outputs(
        [-3, -1, 2], [1, 2, 0, 1]
    )


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (SingleOp("Where", float_input(0, 3)), (0, 2)),
        (SingleOp("Where", Input(np.zeros((2, 3), np.int32)), params=s.Extra()), (0, 2)),
        (SingleOp("Unique", float_input(0)), (0,)),
        (SingleOp("SetDiff1D", VALUES, VALUES), (0,)),
        (SingleOp(NMS, boxes(1, 0), float_input(1, 2, 0), np.int32(5)), (0, 3)),
        (SingleOp(NMS, boxes(1, 4), float_input(1, 2, 4), np.int32(0)), (0, 3)),
        (SingleOp(NMS, boxes(1, 4), float_input(1, 1, 4), np.int32(0)), (0, 3)),
    ],
    ids=str,
)
def test_empty_results(case, shape):
    case.assert_outputs(np.zeros(shape, np.float32 if case.op == "Unique" else np.int32))


def test_a_chain_of_overlaps_keeps_every_other_box():
    left = np.arange(150, dtype=np.float32)
    chain = np.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    SingleOp(NMS, Input(chain), Input(-left), np.int32(150), np.float32(0.3)).assert_outputs(
        np.arange(0, 150, 2)
    )


def test_one_suppression_per_class_stays_out_of_the_program():
    b = mnnjax.GraphBuilder()
    columns = (b.input(f"class{index}", (20,)) for index in range(6))
    graph = b.build(*(b.op(NMS, boxes(20).value, x, np.int32(9), np.float32(0.2)) for x in columns))
    assert_matches_mnn(graph)
    assert "stablehlo.while" not in mnnjax.load(serialize(graph)).compile().stablehlo()


def caffe_ssd(refined=False, **fields):
    b, classes = mnnjax.GraphBuilder(), 4
    image = b.input("image", (1, 3, 32, 48), layout="NC4HW4")
    maps = [b.input(f"map{size}", (1, 6, 32 // size, 48 // size), layout="NC4HW4") for size in (8, 16)]
    prior = s.PriorBox(
        min_sizes=(9,),
        max_sizes=(20,),
        aspect_ratios=(2,),
        flip=True,
        offset=0.5,
        variances=(0.1, 0.1, 0.2, 0.2),
    )

    def joined(parts, axis):
        return b.op("Concat", *parts, params=s.Axis(axis=axis))

    def reshaped(x, *dims):
        return b.op("Reshape", x, params=s.Reshape(dims=dims))

    def head(per_box, seed):
        shapes = ((1, 4 * per_box, 32 // size, 48 // size) for size in (8, 16))
        heads = (b.input(f"head{seed}{shape}", shape, layout="NC4HW4") for shape in shapes)
        moved = (b.op("Permute", x, params=s.Permute(dims=(0, 2, 3, 1))) for x in heads)
        return joined([reshaped(x, 1, -1, 1, 1) for x in moved], 1)

    scores = b.op("Softmax", reshaped(head(classes, 1), 1, -1, classes, 1), params=s.Axis(axis=2))
    priors = joined([b.op("PriorBox", x, image, params=prior) for x in maps], 2)
    operands = [
        head(4, 0),
        reshaped(scores, 1, -1, 1, 1),
        priors,
        *([head(2, 2), head(4, 3)] if refined else []),
    ]
    params = s.DetectionOutput(class_count=classes, nms_threshold=0.45, **fields)
    return b.build(b.op("DetectionOutput", *operands, params=params))


@pytest.mark.parametrize(("refined", "threshold"), [(False, 0.6), (False, 1), (True, 0.01)])
def test_caffe_ssd_matches_mnn(refined, threshold):
    assert_matches_mnn(
        caffe_ssd(refined, keep_top_k=70, confidence_threshold=threshold, objectness_score=0.1)
    )


def test_prior_box_with_stated_sizes_matches_mnn():
    sizes = {"image_width": 30, "image_height": 20, "step_width": 8, "step_height": 7, "min_sizes": (6, 14)}
    params = s.PriorBox(aspect_ratios=(1, 2, 2, 3), clip=True, variances=(1, 2, 3, 4), **sizes)
    SingleOp("PriorBox", float_input(1, 2, 3, 4), float_input(1, 1, 5, 5), params=params).assert_outputs()


def tflite_ssd(scores, anchors, deltas, **fields):
    params = s.DetectionPostProcess(
        class_count=3, iou_threshold=0.4, center_size_encoding=(10, 10, 5, 5), **fields
    )
    return SingleOp(
        "DetectionPostProcess",
        Input(deltas, "NHWC"),
        Input(scores, "NHWC"),
        anchors,
        outputs=4,
        params=params,
    )


def test_tflite_ssd_matches_mnn():
    anchors = np.random.default_rng(0).random((90, 4), np.float32)
    case = tflite_ssd(
        noise(1, 90, 4), anchors, noise(1, 90, 4, seed=1), max_detections=10, max_classes_per_detection=1
    )
    case.assert_outputs()


@pytest.mark.parametrize(
    ("fields", "places", "classes"),
    [
        ({"max_detections": 3, "max_classes_per_detection": 2}, [0, 0, 2, 2], [0, 2, 0, 1]),
        (
            {
                "max_detections": 6,
                "max_classes_per_detection": 1,
                "regular_nms": True,
                "detections_per_class": 1,
            },
            [0, 1],
            [0, 1],
        ),
    ],
)
def test_tflite_ssd_by_hand(fields, places, classes):
    scores = np.float32([[0.9, 0.1, 0.2], [0.7, 0.8, 0.1], [0.6, 0.3, 0.1]])
    anchors = np.float32([[1, 1, 2, 2], [1, 1.25, 2, 2], [5, 5, 2, 2]])
    corners = np.float32([[0, 0, 2, 2], [0, 0.25, 2, 2.25], [4, 4, 6, 6]])
    found = [
        np.concatenate([v, np.zeros((6 - len(v), *np.shape(v)[1:]))])[None]
        for v in (corners[places], classes, scores[places, classes])
    ]
    case = tflite_ssd(scores[None], anchors, np.zeros((1, 3, 4), np.float32), score_threshold=0.5, **fields)
    case.assert_outputs(*found, [len(places)])


def test_faster_rcnn_matches_mnn():
    b = mnnjax.GraphBuilder()
    features, info = (
        b.input("features", (1, 5, 6, 8), layout="NC4HW4"),
        b.constant([[[[90.0]], [[120]], [[1.5]]]], layout="NC4HW4"),
    )
    ratios, scales = (to_blob(np.float32(values), s.Layout.NCHW) for values in ([0.5, 1, 2], [1, 3]))
    sizes = {
        "feature_stride": 16,
        "base_size": 16,
        "min_size": 8,
        "pre_nms_top_n": 30,
        "after_nms_top_n": 30,
    }
    params = s.Proposal(nms_threshold=0.5, ratios=ratios, scales=scales, **sizes)
    heads = (
        b.input(name, (1, count, 6, 8), layout="NC4HW4") for name, count in [("scores", 12), ("deltas", 24)]
    )
    regions = b.op("Proposal", *heads, info, params=params)
    pooled = b.op(
        "ROIPooling", features, regions, params=s.Roi(pooled_width=2, pooled_height=3, spatial_scale=1 / 16)
    )
    assert_matches_mnn(b.build(regions, pooled))


def filtered_detector():
    """Where, then suppression, then a pool over the regions that remain."""
    b = mnnjax.GraphBuilder()
    scores, features = b.input("scores", (40,)), b.input("features", (1, 2, 5, 5), layout="NC4HW4")
    places = b.op(
        "Reshape", b.op("Where", b.binary("SUB", scores, 1.5), params=s.Extra()), params=s.Reshape(dims=(-1,))
    )
    corners = b.op("GatherV2", boxes(40).value, places)
    kept = b.op(NMS, corners, b.op("GatherV2", scores, places), np.int32(10), np.float32(0.1))
    operands = b.op("GatherV2", corners, kept), b.binary("MUL", kept, np.int32(0))
    return b.build(
        b.op("ROIAlign", features, *operands, params=s.Roi(pooled_width=2, pooled_height=2, spatial_scale=4))
    )


@pytest.mark.parametrize(
    "graph",
    [
        filtered_detector(),
        caffe_ssd(keep_top_k=70, confidence_threshold=0.6),
        SingleOp(NMS, boxes(12), float_input(12), np.int32(9), np.float32(0.1), np.float32(0)).graph,
    ],
)
def test_200_images_do_not_compile_again(graph):
    model, shapes = mnnjax.load(serialize(graph)), set()
    with record_all_compiles() as compiles:
        for seed in range(200):
            shapes.add(model(*(noise(*spec.shape, seed=seed) for spec in graph.inputs.values())).shape)
    assert len(shapes) > 5
    assert 1 <= len(compiles) <= 2


def test_ops_after_detection_output_get_its_exact_size():
    graph = caffe_ssd(keep_top_k=70, confidence_threshold=0.6)
    doubled = mnnjax.Node("BinaryOp", "doubled", graph.outputs * 2, ("doubled",), s.BinaryOp(operation="ADD"))
    model = mnnjax.load(replace(graph, nodes=(*graph.nodes, doubled), outputs=(*graph.outputs, "doubled")))
    row_counts = set()
    for scale in (0, 0.5, 1):
        feeds = {name: scale * noise(*spec.shape) for name, spec in model.inputs.items()}
        rows, doubled_rows = model.run(feeds).values()
        np.testing.assert_array_equal(doubled_rows, 2 * rows)
        assert (rows[..., 1] > 0.6).all()
        row_counts.add(rows.shape[2])
    assert len(row_counts) == 3 and 0 in row_counts
