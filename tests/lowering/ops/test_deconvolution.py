import numpy as np
import pytest
from oracle import noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s


def common(kernel, strides=(1, 1), dilations=(1, 1), **fields):
    for name, (y, x) in {"kernel": kernel, "stride": strides, "dilate": dilations}.items():
        fields |= {f"{name}_y": y, f"{name}_x": x}
    return s.Convolution2D(common=s.ConvCommon(**fields))


def scattered(x, weight, strides, dilations, groups=1):
    """The uncropped transposed convolution in float64, one tap at a time."""
    kernel, axes = weight.shape[2:], list(zip(x.shape[2:], strides, dilations, strict=True))
    sizes = [(n - 1) * stride + (k - 1) * d + 1 for k, (n, stride, d) in zip(kernel, axes, strict=True)]
    result = np.zeros((len(x), weight.shape[1] * groups, *sizes))
    for tap in np.ndindex(kernel):
        cuts = [
            slice(k * d, k * d + n * stride - stride + 1, stride)
            for k, (n, stride, d) in zip(tap, axes, strict=True)
        ]
        pairs = zip(np.split(x.astype(float), groups, 1), np.split(weight[..., *tap], groups), strict=True)
        result[..., *cuts] += np.concatenate([np.einsum("nc...,co->no...", *pair) for pair in pairs], 1)
    return result


@pytest.mark.parametrize("seed", range(12))
def test_drawn_deconvolutions_match_mnn(seed):
    rng = np.random.default_rng(seed)
    batch, inputs, outputs = rng.integers(1, [3, 7, 7]).tolist()
    sizes, kernel, strides, dilations = rng.integers(
        [[4], [1], [1], [1]], [[7], [6], [4], [4]], (4, 2)
    ).tolist()
    depthwise, layout = seed % 4 == 3, ("NCHW", "NC4HW4", "NHWC")[seed % 3]
    if seed % 2 == 0:  # whole strides have a form of their own
        kernel, dilations = (np.array(strides) * rng.integers(1, 3, 2)).tolist(), (1, 1)
    fields = [
        {"pads": tuple(rng.integers(0, 2, 4).tolist()), "out_pads": (1, 0)},
        {"pad_x": 1, "relu": True},
    ][seed // 3 % 2]
    outputs, group = (inputs, inputs) if depthwise else (outputs, 1)
    fields |= {"output_count": outputs, "group": group, "pad_mode": "SAME" if seed % 5 == 0 else "CAFFE"}
    SingleOp(
        "DeconvolutionDepthwise" if depthwise else "Deconvolution",
        float_input(
            *((batch, *sizes, inputs) if layout == "NHWC" else (batch, inputs, *sizes)), layout=layout
        ),
        params=common(kernel, strides, dilations, input_count=inputs, **fields),
        weight=noise(inputs, outputs // group, *kernel),
        bias=noise(outputs),
    ).assert_outputs()


def test_weights_and_result_shape_as_inputs():
    params = common((3, 3), (2, 2), output_count=4, pad_mode="SAME", has_output_shape=True)
    operands = (
        float_input(1, 3, 4, 4, layout="NC4HW4"),
        float_input(3, 4, 3, 3),
        float_input(4),
        np.int32([1, 7, 8, 4]),
    )
    SingleOp("Deconvolution", *operands, params=params).assert_outputs()


def test_groups_and_a_kernel_too_large_to_unroll():
    x, weight = noise(2, 4, 3, 4), noise(4, 3, 5, 9)
    case = SingleOp(
        "Deconvolution", Input(x), params=common((5, 9), (1, 2), output_count=6, group=2), weight=weight
    )
    case.assert_outputs(scattered(x, weight, (1, 2), (1, 1), groups=2))


@pytest.mark.parametrize(("kernel", "dilations"), [((2, 3, 2), (2, 1, 1)), ((4, 2, 3), (1, 1, 1))])
def test_three_dimensions(kernel, dilations):
    x, weight, bias, strides = noise(2, 3, 3, 4, 2), noise(3, 2, *kernel), noise(2), (2, 1, 3)
    fields = s.Conv3DCommon(
        kernels=kernel, strides=strides, dilates=dilations, pads=(1, 0, 1), output_count=2
    )
    case = SingleOp(
        "ConvTranspose3D", Input(x), params=s.Convolution3D(common=fields), weight=weight, bias=bias
    )
    case.assert_outputs(
        scattered(x, weight, strides, dilations)[:, :, 1:-1, :, 1:-1] + bias[:, None, None, None]
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"strides": (0, 1)}, "positive"), ({"strides": (1 << 30, 1)}, "limit"), ({"pad_x": 9}, "too small")],
)
def test_rejections(fields, message):
    params = common((2, 2), output_count=1, **fields)
    SingleOp("Deconvolution", float_input(1, 1, 3, 3), params=params, weight=noise(1, 1, 2, 2)).assert_raises(
        message
    )


def pool_gradient(**fields):
    x = noise(2, 3, 7, 7)
    maxima = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))
    params = s.Pool(kernel_x=3, kernel_y=3, stride_x=2, stride_y=2, **fields)
    return SingleOp(
        "PoolGrad", *(Input(v, "NC4HW4") for v in (x, maxima, noise(*maxima.shape))), params=params
    )


@pytest.mark.parametrize(
    "case",
    [
        SingleOp("Im2Col", float_input(2, 3, 6, 5), params=common((2, 3), (2, 1), pads=(1, 0, 0, 2))),
        SingleOp("Col2Im", float_input(2, 18, 15), np.int32([6, 5]), params=common((2, 3), (2, 1), pad_x=1)),
        SingleOp(
            "Dilation2D",
            float_input(1, 5, 7, 6, layout="NC4HW4"),
            params=common((3, 2), (2, 1), (1, 2), output_count=5, pad_mode="SAME"),
            weight=noise(5, 1, 3, 2),
        ),
        SingleOp(
            "Conv2DBackPropFilter",
            float_input(2, 3, 7, 6),
            float_input(2, 4, 3, 6),
            params=common((3, 2), (2, 1), (1, 2), pad_x=1),
        ),
        SingleOp(
            "Conv2DBackPropFilter",
            float_input(2, 3, 5, 5),
            float_input(2, 3, 4, 4),
            params=common((2, 2), group=3),
        ),
        pool_gradient(type="MAX"),
        pool_gradient(type="AVERAGE"),
        pool_gradient(type="AVERAGE", pad_x=1, pad_y=1),
    ],
    ids=str,
)
def test_patch_ops_match_mnn(case):
    case.assert_outputs()


def test_col2im_counts_dilation():
    columns = noise(1, 4, 6)
    expected = scattered(columns.reshape(1, 4, 2, 3), np.eye(4).reshape(4, 1, 2, 2), (1, 1), (3, 2))
    SingleOp(
        "Col2Im", Input(columns), np.int32([5, 5]), params=common((2, 2), dilations=(3, 2))
    ).assert_outputs(expected)
