import numpy as np
import pytest
from oracle import noise
from single_op import SingleOp, assert_cases, parametrize_cases

from mnnjax import schema as s

X = noise(2, 6, 9, 8)


def conv(kernel, *operands, x=X, op="Convolution", input_layout="NC4HW4", expected=None, **common):
    """`kernel` is the weight's shape; with `operands` the weight and the bias are inputs."""
    fields = {"output_count": kernel[0], "kernel_y": kernel[2], "kernel_x": kernel[3]}
    fields |= {"input_count": kernel[1] * common.get("group", 1)}
    weights = {} if operands else {"weight": noise(*kernel), "bias": noise(kernel[0])}
    params = s.Convolution2D(common=s.ConvCommon(**fields | common))
    return SingleOp.from_arrays(
        op, x, *operands, params=params, input_layout=input_layout, expected=expected, **weights
    )


def depthwise(height, width, **common):
    return conv((6, 1, height, width), op="ConvolutionDepthwise", group=6, **common)


def reference(x, weight, bias, strides, dilations, pads):
    """A convolution of any rank, from its definition. `pads` holds a pair per spatial axis."""
    x = np.pad(x, [(0, 0), (0, 0), *pads])
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    parts = np.split(windows, x.shape[1] // weight.shape[1], 1)
    axes = ([1, *range(x.ndim, windows.ndim)], range(1, weight.ndim))
    products = [np.tensordot(*pair, axes) for pair in zip(parts, np.split(weight, len(parts)), strict=True)]
    return np.moveaxis(np.concatenate(products, -1) + bias, -1, 1)


@parametrize_cases(
    conv((7, 6, 3, 3), pad_x=1, pad_y=1, relu=True),
    conv((7, 6, 1, 1), relu=True, relu6=True),
    conv((5, 6, 1, 1), pad_x=2, stride_x=2),
    conv((5, 6, 1, 3), pad_x=1, pad_y=2, stride_y=3, dilate_x=2),
    conv((5, 6, 3, 2), pad_x=5, pad_y=5, pads=(1, 0, 2, 3)),
    conv((4, 6, 3, 3), stride_x=2, stride_y=2, pad_mode="SAME"),
    conv((4, 6, 2, 4), dilate_y=3, pad_mode="SAME"),
    conv((4, 6, 1, 1), stride_x=4, stride_y=4, pad_mode="SAME"),
    conv((4, 6, 3, 3), stride_x=2, pad_mode="VALID"),
    conv((4, 6, 9, 8)),
    conv((4, 6, 3, 3), input_count=0),
    conv((9, 3, 7, 7), x=noise(1, 3, 16, 16), stride_x=2, stride_y=2, pad_x=3, pad_y=3),
    conv((4, 3, 2, 3), group=2, dilate_x=2, dilate_y=2),
    conv((4, 3, 3, 3), group=2, input_count=3),
    conv((4, 3, 3, 3), group=2, input_count=0),
    conv((12, 1, 3, 3), group=6),
    conv((5, 8, 3, 3), input_layout="NHWC", pad_mode="SAME"),
    conv((5, 6, 3, 3), input_layout="NCHW", pad_x=1),
    conv((5, 6, 3, 1), x=X[..., 0], pad_y=1),
    conv((5, 6, 3, 2), noise(5, 6, 3, 2).tolist(), noise(5).tolist()),
    conv(
        (5, 6, 3, 2),
        noise(5, 6, 3, 2).tolist(),
        output_count=0,
        expected=lambda x, w: reference(x, w, 0, (1, 1), (1, 1), [(0, 0)] * 2),
    ),
    depthwise(3, 3, pad_x=1, pad_y=1, relu6=True),
    depthwise(3, 3, stride_x=2, stride_y=2, pad_mode="SAME"),
    depthwise(5, 2, dilate_x=3, pads=(2, 0, 1, 4), relu=True),
    depthwise(3, 3, input_count=0, pad_mode="VALID"),
    depthwise(3, 3, x=noise(2, 5, 7, 6), input_layout="NHWC", pad_mode="SAME"),
)
def test_convolution(case):
    assert_cases(case)


@pytest.mark.parametrize(
    ("common", "pads"),
    [
        ({"pads": (1, 0, 1), "strides": (2, 1, 2)}, [(1, 1), (0, 0), (1, 1)]),
        ({"pads": (1, 0, 1, 0, 2, 1), "dilates": (1, 2, 1), "relu": True}, [(1, 0), (0, 2), (1, 1)]),
        ({"pad_mode": "SAME", "strides": (1, 2, 2)}, [(0, 1), (1, 1), (0, 0)]),
        ({"pad_mode": "VALID", "group": 2}, [(0, 0)] * 3),
    ],
)
def test_convolution_3d(common, pads):
    fields = {"pads": (0, 0, 0), "strides": (1, 1, 1), "dilates": (1, 1, 1)} | common
    x, weight, bias = noise(2, 4, 4, 5, 6), noise(6, 4 // common.get("group", 1), 2, 3, 2), noise(6)
    expected = reference(x.astype(float), weight, bias, fields["strides"], fields["dilates"], pads)
    params = s.Convolution3D(
        common=s.Conv3DCommon(kernels=(2, 3, 2), input_count=4, output_count=6, **fields)
    )
    expected = expected.clip(0) if "relu" in common else expected
    assert_cases(
        SingleOp.from_arrays(
            "Convolution3D",
            x,
            params=params,
            input_layout="NC4HW4",
            expected=expected,
            weight=weight,
            bias=bias,
        )
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (conv((4, 5, 3, 3)), "expected 5 input channels"),
        (conv((4, 6, 3, 3), stride_x=0), "must be positive"),
        (conv((4, 6, 11, 3)), "too small"),
        (conv((5, 3, 3, 3), group=2), "channels per group"),
    ],
    ids=str,
)
def test_rejected(case, message):
    case.assert_raises(message)
