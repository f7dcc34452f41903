import numpy as np
import pytest
from oracle import noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s
from mnnjax.frontend.format.blobs import to_blob

X = noise(3, 4, 5)
BLOCKS, MARGINS = np.int32([2, 3]), np.int32([[0, 1], [0, 2]])
STORED = s.SpaceBatch(block_shape=to_blob(BLOCKS), padding=to_blob(MARGINS))


def sequences(batch, time):
    return s.ReverseSequence(batch_axis=batch, sequence_axis=time)


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("Reverse", Input(X, transposed=True), [2]),
        SingleOp("ReverseSequence", Input(X, transposed=True), Input([5, 1, 3]), params=sequences(0, -1)),
        SingleOp("ReverseSequence", Input(X), [3, 2, 1, 2], params=sequences(1, 0)),
        *(
            SingleOp(
                op, float_input(2, 12, 4, 8, layout=layout), params=s.DepthSpace(block_size=2, mode=mode)
            )
            for op in ("DepthToSpace", "SpaceToDepth")
            for mode in s.DepthOrder
            for layout in ("NC4HW4", "NHWC")
        ),
        SingleOp("SpaceToBatchND", float_input(2, 3, 5, 4, layout="NC4HW4"), params=STORED),
        SingleOp("SpaceToBatchND", float_input(1, 5, 4, 3, layout="NHWC"), BLOCKS, MARGINS),
        SingleOp("BatchToSpaceND", float_input(12, 3, 3, 2, layout="NC4HW4"), BLOCKS, MARGINS),
        SingleOp("BatchToSpaceND", float_input(6, 3, 2, 5, layout="NHWC"), params=STORED),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs()


def test_reverse_takes_several_and_negative_axes():
    SingleOp("Reverse", Input(X), [0, -1]).assert_outputs(X[::-1, :, ::-1])


def test_an_empty_sequence_stays():
    SingleOp("ReverseSequence", Input(X), Input([0, 4, 0]), params=sequences(0, 1)).assert_outputs(
        [X[0], X[1, ::-1], X[2]]
    )


def test_leading_margins():
    """MNN 3.6.1 misplaces the columns."""
    image, margins = noise(2, 3, 5, 4), [[1, 0], [2, 0]]
    padded = np.pad(image, [(0, 0), (0, 0), *margins])
    stacked = np.concatenate([padded[..., row::2, column::3] for row, column in np.ndindex(2, 3)])
    SingleOp("SpaceToBatchND", Input(image), BLOCKS, margins).assert_outputs(stacked)
    SingleOp("BatchToSpaceND", Input(stacked), BLOCKS, margins).assert_outputs(image)


def test_batches_of_sequences_move_to_the_batch_and_back():
    padded = np.pad(X, [(0, 0), (1, 1), (0, 0)])
    stacked = np.concatenate([padded[:, 0::2], padded[:, 1::2]])
    SingleOp("SpaceToBatchND", Input(X, "NHWC"), [2], [[1, 1]]).assert_outputs(stacked)
    SingleOp("BatchToSpaceND", Input(stacked, "NHWC"), [2], [[1, 1]]).assert_outputs(X)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (SingleOp("DepthToSpace", float_input(1, 6, 2, 2), params=s.DepthSpace(block_size=2)), "blocks of 4"),
        (SingleOp("SpaceToDepth", float_input(1, 6, 2, 2)), "positive block_size"),
        (SingleOp("SpaceToBatchND", float_input(1, 6, 2, 2)), "missing from the file"),
        (SingleOp("BatchToSpaceND", float_input(4, 6, 2, 2), [2, 0], MARGINS), "two margins"),
        (SingleOp("ReverseSequence", Input(X), [1, 1], params=sequences(0, 1)), "a length per row"),
    ],
    ids=str,
)
def test_rejections(case, message):
    case.assert_raises(message)
