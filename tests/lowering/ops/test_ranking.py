import numpy as np
import pytest
from oracle import noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

X = noise(2, 5, 3, 4)
TURNED = Input(X, transposed=True)
WITH_NAN = np.float32([[np.nan, -2, 3, 3], [np.nan] * 4, [1, np.nan, 0, 0]])
EXTREMES = np.int32([[0, -(2**31), 2**31 - 1, -1, 1, 2**31 - 2, 1 - 2**31]])


def caffe(x, op="ArgMax", **fields):
    return SingleOp(op, Input(x, "NC4HW4"), params=s.ArgMax(**fields))


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("TopKV2", TURNED, 3, outputs=2, params=s.TopK()),
        SingleOp("TopKV2", TURNED, Input(5), 1, outputs=2, params=s.TopK(largest=False)),
        SingleOp("TopKV2", Input(X), 1, -2, outputs=2, params=s.TopK()),
        SingleOp("TopKV2", Input([[4, -7, 9, 0]]), 2, outputs=2, params=s.TopK()),
        SingleOp("ArgMax", TURNED, params=s.ArgMax(axis=1)),
        SingleOp("ArgMin", float_input(2, 3, 4, layout="NHWC"), params=s.ArgMax(axis=-1)),
        SingleOp("ArgMax", Input(noise(300, 3).round()), params=s.ArgMax(axis=0)),
        SingleOp("ArgMax", Input(WITH_NAN), params=s.ArgMax(axis=1)),
        SingleOp("ArgMin", Input(np.tile(WITH_NAN, 40)), params=s.ArgMax(axis=1)),
        caffe(noise(1, 9, 1, 1), top_k=3, output_values=1),
        caffe(noise(1, 2, 3, 6), top_k=4, output_values=1, softmax_threshold=1),
        caffe(noise(1, 2, 6, 1), top_k=1),
        caffe(noise(1, 9, 1, 1), top_k=2, axis=1),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("x", "k"),
    [
        (noise(2, 9).round() + 5, 9),
        (EXTREMES, 7),
        (noise(2, 70001).round(1), 40),
        (noise(70001).astype(np.int32), 9),
    ],
    ids=["ties", "integers", "long", "long integers"],
)
def test_top_k_is_a_stable_sort(x, k, largest):
    positions = np.argsort(x * (-1.0 if largest else 1.0), kind="stable")[..., :k]
    case = SingleOp("TopKV2", Input(x), k, outputs=2, params=s.TopK(largest=largest))
    case.assert_outputs(np.take_along_axis(x, positions, -1), positions)


@pytest.mark.parametrize("length", [5, 21, 700])
def test_argmax_of_rows_takes_the_first_of_equal_elements_and_never_nan(length):
    x = np.round(noise(9, length))
    x[0], x[1, 0], x[2, -1], x[3] = np.nan, np.nan, np.inf, -np.inf
    for op, sign in (("ArgMax", 1), ("ArgMin", -1)):
        expected = np.where(np.isnan(x), -np.inf, sign * x).argmax(1)
        SingleOp(op, Input(x), params=s.ArgMax(axis=1)).assert_outputs(expected)


def test_integers_are_compared_as_integers():
    SingleOp("ArgMin", Input(EXTREMES), params=s.ArgMax(axis=1)).assert_outputs([1])
    SingleOp("ArgMax", Input(np.int32([-3, -1, -2]))).assert_outputs(1)


def test_caffe_style_on_whole_images():
    caffe(X, top_k=1, axis=1).assert_outputs(np.float32(X.argmax(1, keepdims=True)))
    caffe(X, "ArgMin", top_k=2, axis=1).assert_outputs(np.float32(X.argsort(1)[:, :2]))
    rows = X.reshape(2, 1, -1, 1)
    ranked = np.concatenate([np.argsort(-rows, 2), -np.sort(-rows, 2)], 1)[:, :, :3]
    caffe(X, top_k=3, axis=10000, output_values=1).assert_outputs(ranked)


def test_rejections():
    SingleOp("TopKV2", Input(X), 5, outputs=2).assert_raises("k from 0 to 4")
    SingleOp("ArgMax", Input(X), params=s.ArgMax(axis=4)).assert_raises("axis 4 is out of range")
