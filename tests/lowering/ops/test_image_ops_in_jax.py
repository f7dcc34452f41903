"""The image ops under symbolic sizes and differentiation."""

import jax
import numpy as np
import pytest
from oracle import assert_close, host_outputs, noise

import mnnjax
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize


def deconvolution(kernel):
    common = s.ConvCommon(
        kernel_x=kernel, kernel_y=kernel, stride_x=2, stride_y=2, pad_x=1, pad_y=1, output_count=2
    )
    return lambda b, x: b.op(
        "Deconvolution", x, params=s.Convolution2D(common=common), weight=noise(2, 2, kernel, kernel)
    )


def interp(*operands, **fields):
    return lambda b, x: b.op("Interp", x, *operands, params=s.Interp(**fields))


LINEAR_OPS = {
    "nearest": interp(np.float32([1, 1, 2, 2]), resize_type=1),
    "bilinear": interp(resize_type=2, height_scale=1.5, width_scale=2, half_pixel_centers=True),
    "cubic": interp(resize_type=3, output_height=7, output_width=9, align_corners=True),
    "columns": deconvolution(3),
    "subpixels": deconvolution(4),
    "regions": lambda b, x: b.op(
        "ROIAlign",
        x,
        [[0, 0.5, 1, 3, 3.2]],
        params=s.Roi(pooled_width=2, pooled_height=2, spatial_scale=1, sampling_ratio=2),
    ),
}


def loaded(name):
    b = mnnjax.GraphBuilder()
    return mnnjax.load(serialize(b.build(LINEAR_OPS[name](b, b.input("x", (None, 2, None, None))))))


@pytest.mark.parametrize("name", LINEAR_OPS)
def test_symbolic_sizes(name):
    model, x = loaded(name), noise(2, 2, 5, 4)
    function, params = model.to_jax()
    shape = jax.export.symbolic_shape("n, 2, h, w", constraints=["h >= 2", "w >= 2"])
    exported = jax.export.export(jax.jit(lambda x: function(params, {"x": x})))(
        jax.ShapeDtypeStruct(shape, np.float32)
    )
    for key, expected in host_outputs(model, {"x": x}).items():
        assert_close(np.asarray(exported.call(x)[key]), expected)


@pytest.mark.parametrize("name", ["bilinear", "subpixels"])
def test_the_gradient_is_the_transpose(name):
    model, x = loaded(name), noise(1, 2, 5, 4)
    function, params = model.to_jax()
    ((key, y),) = host_outputs(model, {"x": x}).items()
    gradient = jax.jit(jax.grad(lambda x: (function(params, {"x": x})[key] * y).sum()))(x)
    assert_close(np.vdot(gradient, x), np.vdot(y, y))
