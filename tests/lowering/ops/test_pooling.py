import numpy as np
import pytest
from oracle import noise
from single_op import SingleOp, assert_cases, parametrize_cases

from mnnjax import schema as s

X, VOLUME = noise(2, 5, 7, 8), noise(1, 3, 4, 5, 6)


def pool(kind, kernel=(3, 3), stride=(2, 2), x=X, input_layout="NC4HW4", expected=None, outputs=1, **fields):
    sizes = dict(zip(("kernel_y", "kernel_x", "stride_y", "stride_x"), (*kernel, *stride), strict=True))
    params = s.Pool(type=s.PoolType(kind), **sizes, **fields)
    return SingleOp.from_arrays(
        "Pooling", x, params=params, input_layout=input_layout, expected=expected, outputs=outputs
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"ceil": False},
        {"pad_x": 1, "pad_y": 1},
        {"pad_x": 1, "pad_y": 1, "count": "EXCLUDE_PADDING"},
        {"pads": (1, 1, 1, 1), "ceil": False},
        {"pads": (1, 1, 1, 1), "count": "INCLUDE_PADDING"},
        {"pads": (0, 1, 2, 0), "ceil": False},
        {"pads": (0, 2), "ceil": False},
        {"kernel": (2, 2), "stride": (3, 4), "pad_x": 1, "pad_y": 1},
        {"kernel": (9, 2), "stride": (1, 1)},
        {"kernel": (6, 7), "stride": (1, 1), "pad_x": 2},
        {"pad_mode": "SAME", "input_layout": "NHWC"},
        {"pad_mode": "SAME", "kernel": (2, 4), "stride": (1, 3)},
        {"pad_mode": "VALID", "input_layout": "NHWC"},
        {"is_global": True},
        {"is_global": True, "input_layout": "NHWC"},
    ],
    ids=str,
)
def test_pooling(fields):
    assert_cases(pool("MAX", **fields), pool("AVERAGE", **fields))


@parametrize_cases(
    pool("MAX", (2, 2), x=X[:1], outputs=2, ceil=False),
    pool("MAX", (1, 2), (1, 1), x=np.float32([[[[-1e30, -2e30]]]]), expected=[[[[-1e30]]]]),
    pool(
        "AVERAGE",
        (1, 2),
        (1, 1),
        x=np.ones((1, 1, 1, 2), np.float32),
        pads=(0, 0, 0, 1),
        count="INCLUDE_PADDING",
        expected=[[[[1, 0.5]]]],
    ),
)
def test_pooling_corner(case):
    assert_cases(case)


@pytest.mark.parametrize(
    ("x", "fields"),
    [
        (X, {"is_global": True}),
        (X[..., 0], {"is_global": True}),
        (VOLUME, {"is_global": True}),
        (VOLUME, {"pads": (0, 0, 0)}),
        (VOLUME, {"pads": (0, 1, 1)}),
        (VOLUME, {"pads": (1, 1, 0)}),
        (VOLUME, {"pads": (0, 0, 0), "pad_mode": "SAME"}),
        (VOLUME, {"pads": (0, 0, 0), "pad_mode": "VALID"}),
    ],
)
def test_pooling_3d(x, fields):
    tables = [s.Pool3D(type=kind, kernels=(2, 3, 2), strides=(1, 2, 2), **fields) for kind in s.PoolType]
    assert_cases(
        *(SingleOp.from_arrays("Pooling3D", x, params=params, input_layout="NC4HW4") for params in tables)
    )
