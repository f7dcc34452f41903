import tracemalloc

import numpy as np
import pytest
from compile_counts import record_all_compiles
from oracle import assert_matches_mnn, noise

import mnnjax
from mnnjax import GraphBuilder, Limits
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize


def chosen_rows(b, x, scores):
    """The rows of `x` whose score is positive."""
    places = b.op("Where", b.binary("GREATER", scores, 0.0), params=s.Extra())
    return b.op("GatherV2", x, b.op("Reshape", places, [-1]), 0)


def detector():
    """A threshold, NMS, and a convolution on what is left."""
    b = GraphBuilder()
    scores = b.input("scores", (80,))
    boxes, crops, kept = (
        chosen_rows(b, x, scores)
        for x in (b.input("boxes", (80, 4)), b.input("crops", (80, 3, 4, 4)), scores)
    )
    best = b.op("GatherV2", crops, b.op("NonMaxSuppressionV2", boxes, kept, [50], [0.5]), 0)
    return b.build(b.conv(b.convert(best, "NC4HW4"), noise(2, 3, 3, 3), relu=True))


def image(seed):
    corners = noise(80, 2, seed=seed)
    boxes = np.hstack([corners, corners + 1])
    return {"scores": noise(80, seed=seed) - seed / 100, "boxes": boxes, "crops": noise(80, 3, 4, 4)}


def test_a_convolution_after_a_selection_matches_mnn():
    assert_matches_mnn(detector(), image(0))


def test_a_detector_compiles_nothing_after_its_first_image():
    model = mnnjax.Model(detector())
    with record_all_compiles() as compiles:
        counts = {len(*model.run(image(seed)).values()) for seed in range(200)}
    assert 0 in counts
    assert len(counts) > 20
    assert len(compiles) == 1


GROWING = {
    "broadcast": lambda b, x: b.binary("ADD", x, b.op("Reshape", x, [-1, 1])),
    "product": lambda b, x: b.op("MatMul", b.op("Reshape", x, [-1, 1]), b.op("Reshape", x, [1, -1])),
    "tile": lambda b, x: b.op("Tile", x, [4000]),
    "fill": lambda b, x: b.op("Fill", b.op("Tile", b.op("Shape", x), [2]), 1.0),
    "gather": lambda b, x: b.op("GatherV2", b.op("Reshape", x, [1, -1]), np.zeros(4000, np.int32), 0),
}


def peak_bytes_of_rejection(model, x):
    tracemalloc.start()
    try:
        with pytest.raises(mnnjax.LimitError, match="tensor_bytes"):
            model(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", GROWING)
def test_the_host_rejects_a_large_result_before_allocating_it(name):
    b = GraphBuilder()
    x = b.input("x", (4000,))
    graph = b.build(GROWING[name](b, chosen_rows(b, x, x)))
    model = mnnjax.load(serialize(graph), limits=Limits(tensor_bytes=1 << 20))
    assert model(np.float32(np.arange(4000) < 3)).size >= 9
    assert peak_bytes_of_rejection(model, np.ones(4000, np.float32)) < 8 << 20


def test_folding_rejects_a_large_result_before_allocating_it():
    b = GraphBuilder()
    graph = b.build(b.binary("ADD", b.input("x", (1,)), b.binary("ADD", noise(4000), noise(4000, 1))))
    model = mnnjax.load(serialize(graph), limits=Limits(tensor_bytes=1 << 20))
    assert peak_bytes_of_rejection(model, noise(1)) < 8 << 20


@pytest.mark.parametrize("op", ["Plugin", "RasterAndInterpolate", "RasterDiff", "Texture"])
def test_ops_that_need_more_than_the_file_are_rejected_by_name(op):
    b = GraphBuilder()
    x = b.input("x", (2,))
    model = mnnjax.load(serialize(b.build(b.op(op, x, x, x, name="layer"))))
    with pytest.raises(mnnjax.UnsupportedError, match=f"{op}.*'layer'"):
        model.compile()
