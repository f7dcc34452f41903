import numpy as np
import pytest
from oracle import noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

X = noise(3, 4, 5)
TURNED = Input(X, transposed=True)
REPEATED = np.array([[[2, 0, 2], [1, 1, 3]], [[0, 3, 3], [1, 1, 0]]])


def box(*ranges):
    return np.stack(np.meshgrid(*ranges, indexing="ij"), -1)


def combining(operation):
    return s.BinaryOp(operation=s.Binary(operation))


def assignment(indices, **keywords):
    updates = float_input(*indices.shape[:-1], *X.shape[indices.shape[-1] :])
    return SingleOp("ScatterNd", indices, updates, X.shape, TURNED, **keywords)


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("Gather", Input(X), Input([2, 0, 2])),
        SingleOp("GatherV2", TURNED, Input([[3, 0], [1, 1]]), 1),
        SingleOp("GatherV2", TURNED, [4, 2, 0], params=s.Axis(axis=-1)),
        SingleOp("GatherV2", TURNED, [[0, 1], [2, 3]], 1),
        SingleOp("GatherV2", Input(X), 2, 1),
        SingleOp("GatherV2", Input(X), [-1, 1], 1),
        SingleOp("GatherV2", Input(X), Input([3, 1, -1, 70])),
        SingleOp("GatherV2", Input(REPEATED), [1, 1, 0], 2),
        SingleOp("GatherND", TURNED, Input([[[2, 3]], [[0, 1]]])),
        SingleOp("GatherND", Input(X), [1, 2, 3]),
        SingleOp("GatherND", Input(X), Input([[1], [4 + 3], [8 + 0]]), params=s.Axis(axis=1)),
        SingleOp("GatherElements", TURNED, Input(REPEATED), -2),
        SingleOp("GatherElements", Input(X), REPEATED % 3),
        SingleOp("ScatterNd", Input([[2], [0], [2]]), float_input(3, 4), [4, 4]),
        SingleOp("ScatterNd", Input([[2], [0], [2]]), float_input(3, 4), [4, 4], params=combining("ADD")),
        SingleOp("ScatterNd", [[1], [3]], Input([7, 8]), [5]),
        assignment(box(range(3), range(1, 3), range(2, 5))),
        assignment(box([0, 2], range(4), [1, 4])),
        assignment(box(range(1, 3), range(4), [3]), params=combining("MUL")),
        assignment(box([1, 0], range(4), [3])),
        assignment(np.array([[0, 0, 1], [1, 1, 0], [0, 1, 1], [1, 0, 0]])),
        *(
            SingleOp(
                "ScatterElements", TURNED, Input(REPEATED), float_input(2, 2, 3), 1, params=combining(how)
            )
            for how in ("NONE", "ADD", "SUB", "MUL")
        ),
        SingleOp("OneHot", Input([[0, -1], [2, 7]]), 3, 2.5, -1.0, params=s.OneHot()),
        SingleOp("OneHot", Input(REPEATED, transposed=True), 4, Input(5), 0, params=s.OneHot(axis=1)),
        SingleOp("UnravelIndex", Input([[0, 59], [17, 33]]), Input([3, 4, 5])),
        SingleOp("UnravelIndex", Input(7), [2, 5]),
        SingleOp("MatrixBandPart", TURNED, 1, -1),
        SingleOp("MatrixBandPart", Input(X), Input(0), Input(2)),
        SingleOp("EyeLike", TURNED, [-1]),
        SingleOp("ZeroGrad", TURNED),
        SingleOp("EyeLike", Input(REPEATED[0])),
        *(SingleOp("LinSpace", Input(-1.5), Input(4.0), count) for count in (1, 2, 7)),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs()


def with_rows(rows):
    result = X.copy()
    for position, value in rows.items():
        result[position] = value
    return result


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (SingleOp("GatherV2", Input(X), Input([4, -1]), 1), np.zeros((3, 2, 5))),
        (SingleOp("GatherV2", Input(X, "NC4HW4"), Input([[3], [1]]), 1), X[:, [[3], [1]]]),
        (SingleOp("GatherV2", Input(X), np.zeros(0, int), 1), X[:, :0]),
        (SingleOp("GatherND", Input(X), Input([[-1, -4], [0, 4]])), [X[2, 0], np.zeros(5)]),
        (SingleOp("GatherND", Input(X), np.zeros((0, 1), int)), X[:0]),
        (
            SingleOp("GatherND", Input(X), Input([[1, 2], [23, 24], [39, 40]]), params=s.Axis(axis=1)),
            X[[0, 1, 2], [1, 3, -1], [2, 4, 0]],
        ),
        (SingleOp("GatherElements", Input(X[0]), Input([[-1], [5]]), 1), [[X[0, 0, 4]], [0]]),
        (SingleOp("ScatterNd", Input([[-1], [3]]), np.ones((2, 4, 5)), X.shape, Input(X)), with_rows({2: 1})),
        (
            SingleOp("ScatterNd", box([1], [2, 3]), Input(np.ones((1, 2, 5))), X.shape, X),
            with_rows({(1, 2): 1, (1, 3): 1}),
        ),
        (
            SingleOp("ScatterNd", Input([[[1], [2]]]), np.ones((1, 2, 4, 5)), X.shape, X),
            with_rows({1: 1, 2: 1}),
        ),
        (SingleOp("ScatterNd", np.zeros((0, 1), int), X[:0], X.shape, Input(X)), X),
        (
            SingleOp("ScatterElements", Input(X), [[[-1], [0]]], 2 * X, 2, params=combining("NONE")),
            with_rows({(0, 0, 4): 2 * X[0, 0, 0], (0, 1, 0): 2 * X[0, 1, 0]}),
        ),
        *(
            (
                SingleOp("ScatterElements", Input([5, 5]), [0, 0, 1], [7, 2, 6], params=combining(how)),
                expected,
            )
            for how, expected in {"MAXIMUM": [7, 6], "MINIMUM": [2, 5], "ADD": [14, 11]}.items()
        ),
        (SingleOp("MatrixBandPart", Input(np.full((2, 2), np.inf)), 0, 0), np.diag([np.inf, np.inf])),
    ],
    ids=lambda value: str(value) if isinstance(value, SingleOp) else "",
)
def test_corners_that_mnn_gets_wrong(case, expected):
    case.assert_outputs(expected)


@pytest.mark.parametrize(
    ("case", "general"),
    [
        (assignment(box(range(3), range(4), [0, 1])), False),
        (assignment(box(range(3), [0, 3])), False),
        (assignment(box(range(3), [0, 1, 3])), True),
        (SingleOp("GatherV2", Input(X), [4, 2, 0], 2), False),
        (SingleOp("GatherV2", Input(X), [4, 2, 1], 2), True),
    ],
    ids=str,
)
def test_evenly_spaced_indices_become_slices(case, general):
    program = case.load().compile().stablehlo()
    assert ("stablehlo.scatter" in program or "stablehlo.gather" in program) == general


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (SingleOp("GatherV2", Input(X), [0.5]), "expected integer indices"),
        (SingleOp("GatherND", Input(X), [[0, 0, 0, 0]]), "expected index tuples"),
        (SingleOp("GatherND", Input(X), [[0]], params=s.Axis(axis=1)), "batch axes"),
        (SingleOp("GatherElements", Input(X), [0]), "of the same rank"),
        (SingleOp("ScatterNd", [[0]], float_input(3), [2, 2]), "expected 2 updates"),
        (
            SingleOp("ScatterNd", Input([[0]]), float_input(1), [2], params=combining("POW")),
            "got POW",
        ),
        (SingleOp("OneHot", Input([0]), -1, 1, 0), "count, got -1"),
    ],
    ids=str,
)
def test_rejections(case, message):
    case.assert_raises(message)
