import numpy as np
import pytest
from oracle import assert_matches_mnn, noise
from single_op import LAYOUTS, Constant, SingleOp, assert_cases, integers, parametrize_cases

from mnnjax import GraphBuilder
from mnnjax import schema as s

X, LINE = noise(2, 5, 3, 4), noise(10)
THIN = noise(2, 5, 1, 1)
FAR = 1 << 30


def convert(x, source, target, **options):
    return SingleOp.from_arrays(
        "ConvertTensor", x, params=s.TensorConvert(target=s.Layout(target)), input_layout=source, **options
    )


def reshape(*operands, dims=None, order="NCHW", **options):
    return SingleOp.from_arrays(
        "Reshape", *operands, params=s.Reshape(dims=dims, layout=s.Layout(order)), **options
    )


def split(*operands, axis=1, points=None, kind="ONNX", **options):
    return SingleOp.from_arrays(
        "Slice", *operands, params=s.Slice(axis=axis, points=points, source=s.Source(kind)), **options
    )


def onnx_slice(*operands, **options):
    return SingleOp.from_arrays("StridedSlice", *operands, params=s.StridedSlice(from_type=1), **options)


def tf_slice(*operands, expected=None, **masks):
    params = s.StridedSlice(**{f"{name}_mask": mask for name, mask in masks.items()})
    return SingleOp.from_arrays(
        "StridedSlice", *operands, params=params, input_layout="NHWC", expected=expected
    )


def pad(*operands, mode="CONSTANT", **options):
    return SingleOp.from_arrays("Padding", *operands, params=s.Pad(mode=s.PadFill(mode)), **options)


@pytest.mark.parametrize("source", LAYOUTS)
def test_conversions(source):
    assert_cases(*(convert(x, source, target) for x in (X, X[..., 0, 0]) for target in LAYOUTS))


@parametrize_cases(
    convert(X[0], "NC4HW4", "NHWC"),
    convert(noise(2, 5, 2, 3, 2), "NCHW", "NC4HW4"),
    convert(noise(2, 1, 5), "NHWC", "NCHW"),
    SingleOp.from_arrays("Identity", X, LINE, outputs=2, expected=[X, LINE]),
    SingleOp.from_arrays("Dropout", X, expected=X),
    reshape(X, dims=(0, -1, 2)),
    reshape(X, dims=(0, -1), input_layout="NC4HW4"),
    reshape(X, [4, 0, -1], input_layout="NHWC"),
    reshape(X, dims=(2, 10, 2, 3), order="NHWC", input_layout="NC4HW4"),
    reshape(X, dims=(2, -1, 1, 1), order="NHWC", input_layout="NC4HW4"),
    reshape(X, dims=(2, 60), order="NHWC", input_layout="NC4HW4"),
    reshape(X, Constant([2, 2, -1, 10], "NHWC"), order="NHWC", input_layout="NC4HW4"),
    reshape(X, np.int32([6, -1])),
    reshape(noise(3, 0), Constant([0, 7], "NHWC"), expected=np.zeros((0, 7))),
    reshape(noise(1, 1), dims=(), expected=noise(1, 1)[0, 0]),
    *(
        SingleOp.from_arrays("Flatten", X, params=s.Flatten(axis=axis), input_layout="NC4HW4")
        for axis in (0, 1, -1, 4)
    ),
    SingleOp.from_arrays("Flatten", X, params=s.Flatten(axis=2, end_axis=-1)),
    SingleOp.from_arrays("Flatten", X, params=s.Flatten(axis=1, end_axis=2), expected=X.reshape(2, 15, 4)),
    SingleOp.from_arrays("Squeeze", THIN, params=s.Squeeze(), input_layout="NC4HW4"),
    SingleOp.from_arrays("Squeeze", THIN, params=s.Squeeze(axes=(-1,)), input_layout="NC4HW4"),
    SingleOp.from_arrays("Squeeze", noise(2, 1, 1, 5), [1], params=s.Squeeze(), input_layout="NHWC"),
    SingleOp.from_arrays("Unsqueeze", X[0], params=s.Squeeze(axes=(-1, 1))),
    SingleOp.from_arrays("Unsqueeze", X[0], [2], params=s.Squeeze(), input_layout="NC4HW4"),
    SingleOp.from_arrays("ExpandDims", X[0], params=s.ExpandDims(axis=-2), input_layout="NHWC"),
    SingleOp.from_arrays("ExpandDims", X[0], 3, params=s.ExpandDims()),
    SingleOp.from_arrays("Permute", X, params=s.Permute(dims=(0, 2, 3, 1)), input_layout="NC4HW4"),
    SingleOp.from_arrays("Permute", X, params=s.Permute()),
    SingleOp.from_arrays("Transpose", integers(2, 5, 3), [1, 2, 0], input_layout="NHWC"),
)
def test_reshaping(case):
    assert_cases(case)


@parametrize_cases(
    split(X, points=(1, 3), kind="CAFFE", outputs=3, input_layout="NC4HW4"),
    split(X, points=(1, -1, 2), outputs=3),
    split(X, [2, 3], outputs=2),
    split(X, axis=-1, outputs=2),
    split(X, axis=3, points=(4,), kind="TENSORFLOW", outputs=4, input_layout="NHWC"),
    split(X, axis=3, points=(2,), kind="TORCH", outputs=2),
    split(X, points=(2,), kind="TORCH", outputs=3, expected=np.split(X, [2, 4], 1)),
    SingleOp.from_arrays("Unpack", X, params=s.Axis(axis=-2), outputs=3, input_layout="NHWC"),
    SingleOp.from_arrays("Unpack", LINE[:2], params=s.Axis(), outputs=2),
    SingleOp.from_arrays("SliceTf", X, [0, 1, -2, 0], [-1, 3, 2, 1], input_layout="NHWC"),
    SingleOp.from_arrays("SliceTf", X, [1, 2, 0, 0], [1, -1, 3, 4], input_layout="NC4HW4"),
    SingleOp.from_arrays("Crop", X, noise(1, 1, 2, 2), params=s.Crop(offsets=(1,)), input_layout="NC4HW4"),
    SingleOp.from_arrays(
        "Crop", X, noise(2, 3, 2, 1), params=s.Crop(axis=1, offsets=(2, 0, 3)), input_layout="NC4HW4"
    ),
    onnx_slice(X, [1, 1], [FAR, -1]),
    onnx_slice(X, [-1, 0], [-FAR, 5], [-1, 1], [-1, 2], input_layout="NC4HW4", expected=X[:, ::2, :, ::-1]),
    onnx_slice(LINE, [8], [1], [0], [-3]),
    onnx_slice(LINE, np.int32([2]), np.int32([7])),
    onnx_slice(X, [2], [-FAR], [1], [-1], expected=X[:, 2::-1]),
    onnx_slice(LINE, [-13], [4], expected=LINE[:4]),
    onnx_slice(LINE, [3], [3], [0], [2], expected=LINE[:0]),
    onnx_slice(LINE, [1], [FAR], [0], [2**31 - 1], expected=LINE[1:2]),
    tf_slice(X, [0, 1, 0], [1, 4, 3], [1, 2, 1]),
    tf_slice(X[0], [1, 3, 1], [1, 1, 1], [1, 1, -1], begin=0b110, end=0b101),
    tf_slice(X, [0, -1, 1], [2, 0, 2], [1, 1, 1], shrink_axis=0b110),
    tf_slice(X, [0, 1], [0, 3], [1, 1], ellipsis=0b01),
    tf_slice(X[0], [0, 0, 1], [2, 0, 3], [1, 1, 1], new_axis=0b010),
    tf_slice(
        X,
        [1, 0, 0, 2],
        [2, 0, 0, 3],
        [1] * 4,
        ellipsis=2,
        new_axis=4,
        shrink_axis=9,
        expected=X[1, ..., None, 2],
    ),
    tf_slice(LINE, [8], [-8], [-1], expected=LINE[8:-8:-1]),
    tf_slice(LINE, [1], [8], [3], noise(3)),
    tf_slice(X[0, 0], [1, 0], [3, 2], [1, 1], 5.0),
)
def test_slicing(case):
    assert_cases(case)


@parametrize_cases(
    *(
        SingleOp.from_arrays("Concat", X, X[:, :2], X, params=s.Axis(axis=1), input_layout=layout)
        for layout in LAYOUTS
    ),
    SingleOp.from_arrays(
        "Concat",
        X,
        X[..., :0],
        X[..., :1],
        params=s.Axis(axis=-1),
        expected=np.concatenate([X, X[..., :1]], -1),
    ),
    SingleOp.from_arrays("Concat", integers(1, 1), integers(5), params=s.Axis()),
    SingleOp.from_arrays(
        "Concat", integers(2), LINE, params=s.Axis(), expected=np.concatenate([integers(2), LINE])
    ),
    SingleOp.from_arrays("Pack", X[0], X[1], params=s.Pack(axis=-2), input_layout="NHWC"),
    SingleOp.from_arrays("Pack", integers(), 4, -1, params=s.Pack()),
    pad(X, [[0, 0], [1, 2], [0, 1], [3, 0]], input_layout="NC4HW4"),
    pad(
        X,
        [0, 1, 0, 0, 2, 1, 0, 0],
        1.5,
        input_layout="NHWC",
        expected=np.pad(X, [(0, 1), (0, 0), (2, 1), (0, 0)], constant_values=1.5),
    ),
    pad(X, [0, 0, 0, 0, 2, 1, 0, 0], 1.5),
    pad(integers(2, 3), [1, 0, 0, 2], 7),
    *(pad(X, [0, 0, 0, 0, 2, 1, 1, 3], mode=mode) for mode in ("REFLECT", "SYMMETRIC", "EDGE")),
    pad(LINE, [-2, 1], expected=np.pad(LINE[2:], (0, 1))),
    pad(LINE, [1, -3], mode="EDGE", expected=np.append(LINE[0], LINE[:-3])),
    SingleOp.from_arrays("Tile", X, [1, 2, 1, 3], input_layout="NHWC"),
    SingleOp.from_arrays("BroadcastTo", noise(5, 1, 4), [2, 1, 3, 4]),
    SingleOp.from_arrays("BroadcastTo", THIN, [3, 2]),
    SingleOp.from_arrays("BroadcastTo", noise(2), [2, 5, 3], params=s.Axis(axis=1)),
)
def test_joining(case):
    assert_cases(case)


@parametrize_cases(
    SingleOp.from_arrays("Shape", X, input_layout="NC4HW4"),
    SingleOp.from_arrays("Shape", X, input_layout="NC4HW4", layout="NHWC"),
    SingleOp.from_arrays("Shape", X, input_layout="NHWC", layout="NHWC"),
    SingleOp.from_arrays("Shape", X, params=s.Shape(has_start=True, start=-3, has_end=True, end=3)),
    SingleOp.from_arrays("Size", X, input_layout="NC4HW4"),
    SingleOp.from_arrays("Rank", X),
    SingleOp.from_arrays("Fill", [2, 3], noise()),
    SingleOp.from_arrays("Fill", np.int32([3, 1]), 4),
    SingleOp.from_arrays("ZerosLike", X, input_layout="NC4HW4"),
    SingleOp.from_arrays("Range", 2, 11, 3),
    SingleOp.from_arrays("Range", np.array(9, np.int32), -2, -4),
    SingleOp.from_arrays("Range", 0.5, 2.1, 0.4),
    SingleOp.from_arrays("Range", 3, 1, 1, expected=np.zeros(0, np.int32)),
)
def test_sources(case):
    assert_cases(case)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["Const", "TrainableParam", "Fill"])
def test_constants_keep_their_tag(op, layout):
    b = GraphBuilder()
    if op == "Fill":
        value = b.op("Fill", X.shape, b.constant(2.0, layout="NHWC" if layout == "NHWC" else "NCHW"))
    else:
        value = b.op(op, params=s.Blob(layout=s.Layout(layout)), value=X)
    assert_matches_mnn(b.build(b.binary("ADD", b.convert(value, "NCHW"), b.input("x", (1,)))))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (reshape(X, dims=(7, 2)), r"has 120 elements, but the target \[7,2\] needs 14"),
        (reshape(X, dims=(7, -1)), "a multiple of 7"),
        (reshape(X, dims=(-1, -1)), "at most one -1"),
        (convert(X[0], "NHWC", "NCHW"), "ambiguous"),
        (SingleOp.from_arrays("Squeeze", X, params=s.Squeeze(axes=(1,))), "expected size 1"),
        (SingleOp.from_arrays("Unsqueeze", X, params=s.Squeeze(axes=(7,))), "distinct axes"),
        (SingleOp.from_arrays("Transpose", X, [0, 1, 1, 2]), "expected a permutation"),
        (split(X, points=(4, 4), outputs=2), "a slice within axis"),
        (SingleOp.from_arrays("SliceTf", LINE, [8], [3]), "a slice within axis"),
        (onnx_slice(LINE, [0], [5], [0], [0]), "nonzero step"),
        (SingleOp.from_arrays("Concat", X, THIN, params=s.Axis(axis=1)), "don't join"),
        (pad(X, [1, 1]), "padding amounts"),
        (pad(LINE, [-8, -8]), "a slice within axis"),
        (pad(LINE, [FAR, 0], mode="REFLECT"), "too small to mirror"),
        (SingleOp.from_arrays("Tile", LINE, [-1]), "non-negative repeat count"),
        (SingleOp.from_arrays("BroadcastTo", X, [3]), "doesn't broadcast"),
        (SingleOp.from_arrays("Range", 0, 5, 0), "nonzero step"),
        (SingleOp.from_arrays("Fill", [FAR, FAR], 1.0), "tensor_bytes"),
    ],
    ids=str,
)
def test_rejected(case, message):
    case.assert_raises(message)
