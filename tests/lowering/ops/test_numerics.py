import numpy as np
import pytest
from oracle import assert_close, host_outputs, noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

X = noise(3, 4, 5)
TURNED = Input(X, transposed=True)


def histogram(x, bins, low, high, channel=-1):
    table = s.ArgMax(output_values=bins, softmax_threshold=low, top_k=high, axis=channel)
    return SingleOp("Histogram", Input(x), params=table)


@pytest.mark.parametrize(
    "case",
    [
        *(
            SingleOp("CumSum", TURNED, -1, params=s.CumSum(exclusive=exclusive, reverse=reverse))
            for exclusive in (False, True)
            for reverse in (False, True)
        ),
        SingleOp("CumSum", Input([[1, 2], [3, -4]]), Input(0), params=s.CumSum()),
        SingleOp("CumProd", TURNED, params=s.Axis(axis=1)),
        SingleOp(
            "CosineSimilarity", float_input(2, 5, 3, 4, layout="NC4HW4"), float_input(2, 5, 3, 4, seed=1), 1
        ),
        SingleOp("CosineSimilarity", TURNED, Input(X.clip(1) - 1), 2),
        histogram(X, 5, -1, 2),
        histogram((3 * X).astype(np.int32), 3, -2, 4, channel=2),
        histogram(np.uint8([0, 7, 7, 255]), 256, 0, 256),
        SingleOp("Segment", float_input(5, 3), Input([0, 0, 1, 2, 2])),
        SingleOp("Det", Input(noise(2, 4, 4) + 3 * np.eye(4))),
        SingleOp("Stft", float_input(2, 40, 1), 5, float_input(16), params=s.Stft()),
        SingleOp("Stft", float_input(1, 30), Input(7), noise(12), params=s.Stft(magnitude=False)),
        SingleOp("Stft", float_input(1, 30, 2), 3, noise(8), params=s.Stft(magnitude=False)),
        SingleOp("RandomUniform", Input([3, 50]), params=s.Random(low=-1, high=3)),
        SingleOp("RandomUniform", [40], params=s.Random(seed=1, high=9, dtype=s.DataType.INT32)),
        SingleOp("RandomNormal", [7, 9], params=s.Random(low=2, high=0.5)),
        SingleOp("RandomNormal", [1001], params=s.Random(seed=1)),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs()


@pytest.mark.parametrize(("axes", "keep"), [((1, 2), True), ((0,), False), (None, True)])
def test_moments(axes, keep):
    case = SingleOp("Moments", TURNED, outputs=2, params=s.Moments(axes=axes, keep_dims=keep))
    over = {"axis": axes, "keepdims": keep and axes is not None, "dtype": np.float64}
    case.assert_outputs(X.mean(**over), X.var(**over))


def test_histogram_adds_bytes_that_share_a_bin():
    histogram(np.uint8([0, 7, 200, 255]), 2, 0, 255).assert_outputs([2, 2])


def test_an_unused_segment_is_zero():
    SingleOp("Segment", Input(X), [0, 2, 2]).assert_outputs([X[0], 0 * X[0], X[1:].mean(0)])


@pytest.mark.parametrize(
    "matrices",
    [noise(2, 3, 6, 6), [[0.0, 2], [3, 0]], np.ones((3, 3)), 1e-8 * np.eye(2)[::-1] * [1, 1e8], [[4.0]]],
)
def test_determinant(matrices):
    case = SingleOp("Det", Input(matrices))
    case.assert_outputs(np.linalg.det(np.float64(matrices)))


@pytest.mark.parametrize(
    "matrix", [noise(3, 3), noise(30, 24), noise(2, 5), noise(4, 1), np.outer([1.0, 2, 3], [1, 0, 1])]
)
def test_singular_value_decomposition(matrix):
    case, width = SingleOp("Svd", Input(matrix), outputs=3), matrix.shape[1]
    model, expected = case.load(), np.linalg.svdvals(np.float64(matrix))
    rank = np.linalg.matrix_rank(matrix)
    for outputs in (model.run(case.feeds), host_outputs(model, case.feeds)):
        values, u, vt = outputs.values()
        assert_close(values, np.pad(expected, (0, width - len(expected))))
        assert_close(u * values @ vt, matrix)
        assert_close(vt @ vt.T, np.eye(width))
        assert_close(u[:, :rank].T @ u[:, :rank], np.eye(rank))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (SingleOp("Det", Input(X)), "square"),
        (SingleOp("Svd", Input(X), outputs=3), "expected a matrix"),
        (SingleOp("Stft", float_input(1, 8), 0, noise(4)), "positive hop"),
        (SingleOp("Segment", Input(X), [0, -1, 1]), "segment number"),
        (histogram(X, 4, 1, 1), "low < high"),
        (SingleOp("RandomUniform", [2], params=s.Random(low=1)), "low < high"),
        (SingleOp("RandomNormal", [2**20, 2**20]), "tensor_bytes"),
    ],
    ids=str,
)
def test_rejections(case, message):
    case.assert_raises(message)
