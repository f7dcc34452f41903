import numpy as np
import pytest
import scipy.special
from oracle import noise
from single_op import LAYOUTS, Input, SingleOp, assert_cases, integers, parametrize_cases

import mnnjax
from mnnjax import schema as s

X, Y = noise(2, 5, 3, 4), noise(2, 5, 3, 4, seed=1)
WHOLE = integers(2, 5, 3, 4)
DIVISORS = np.where(integers(2, 5, 3, 4, low=-4, high=5) == 0, 3, integers(2, 5, 3, 4, low=-4, high=5))
DOMAINS = {
    **dict.fromkeys(("SQRT", "RSQRT", "LOG", "LOG1P", "RECIPROCAL"), abs(X) + 0.1),
    **dict.fromkeys(("ASIN", "ACOS", "ATANH", "ERFINV", "TAN"), np.tanh(X) * 0.9),
    "ACOSH": abs(X) + 1.1,
    "ROUND": np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 3.2]),
}
INEXACT_IN_MNN = {
    "GELU": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "ERFINV": scipy.special.erfinv,
}
COMPARISONS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL")
SHARED = ("ADD", "SUB", "MUL", "REALDIV", "MINIMUM", "MAXIMUM", "FLOORDIV", "FLOORMOD", "MOD", *COMPARISONS)


def unary(name, x, **options):
    return SingleOp.from_arrays("UnaryOp", x, params=s.UnaryOp(operation=s.Unary(name)), **options)


def binary(name, a, b, activation=0, **options):
    return SingleOp.from_arrays(
        "BinaryOp", a, b, params=s.BinaryOp(operation=s.Binary(name), activation=activation), **options
    )


def eltwise(name, *operands, coefficients=None, **options):
    params = s.Eltwise(operation=s.Fold(name), coefficients=coefficients)
    return SingleOp.from_arrays("Eltwise", *operands, params=params, input_layout="NC4HW4", **options)


def cast(x, target, **options):
    return SingleOp.from_arrays("Cast", x, params=s.Cast(target=s.DataType(target)), **options)


@pytest.mark.parametrize("name", s.Unary)
def test_unary(name):
    assert_cases(unary(name, DOMAINS.get(name, X).ravel(), expected=INEXACT_IN_MNN.get(name)))


def test_unary_on_integers():
    assert_cases(
        *(unary(name, WHOLE) for name in ("ABS", "NEG", "SQUARE", "SIGN")),
        unary("CEIL", WHOLE, expected=WHOLE),
    )


@parametrize_cases(
    *(SingleOp.from_arrays(op, X, input_layout="NC4HW4") for op in ("Sigmoid", "TanH", "ReLU", "ReLU6")),
    SingleOp.from_arrays("ReLU", X, params=s.Relu(slope=0.1), input_layout="NHWC"),
    SingleOp.from_arrays("ReLU", WHOLE, expected=np.maximum(WHOLE, 0)),
    SingleOp.from_arrays("ReLU6", X, params=s.Relu6(min=-0.5, max=0.25)),
    SingleOp.from_arrays("ReLU6", WHOLE, params=s.Relu6(min=-3e38, max=2), expected=np.minimum(WHOLE, 2)),
    SingleOp.from_arrays("PReLU", X, params=s.PRelu(slope_count=5), input_layout="NC4HW4", slope=noise(5)),
    SingleOp.from_arrays("PReLU", X, params=s.PRelu(slope_count=1), slope=[0.3]),
    SingleOp.from_arrays(
        "PReLU",
        X,
        params=s.PRelu(),
        input_layout="NHWC",
        slope=noise(4),
        expected=np.where(X < 0, X * noise(4), X),
    ),
    SingleOp.from_arrays("ELU", X, params=s.ELU(alpha=0.7)),
    SingleOp.from_arrays("Selu", X, params=s.Selu(scale=1.05, alpha=1.67)),
    SingleOp.from_arrays("Threshold", X, params=s.ELU(alpha=0.2)),
    SingleOp.from_arrays("Sigmoid", np.float32([-200, 200, np.inf, -np.inf]), expected=[0, 1, 1, 0]),
)
def test_activation(case):
    assert_cases(case)


def test_casts():
    small = integers(7, low=0, high=120)
    assert_cases(
        *(cast(X * 5, target) for target in ("INT32", "INT64", "BOOL", "FLOAT")),
        *(cast(WHOLE, target) for target in ("FLOAT", "DOUBLE", "BOOL")),
        cast(abs(X) * 50, "UINT8"),
        cast(small.astype(np.uint8), "FLOAT"),
        cast(small.astype(np.int8) - 60, "INT32", expected=small - 60),
        cast(np.float32([np.nan, 1e20, -1e20]), "INT32", expected=[0, 2**31 - 1, -(2**31)]),
        cast(np.float32([-0.0]), "BOOL", expected=[0]),
        SingleOp.from_arrays("CastLike", X * 5, WHOLE),
    )


@pytest.mark.parametrize("name", [*SHARED, "SQUARED_DIFFERENCE"])
def test_binary_on_floats_and_integers(name):
    expected = np.less if name == "LESS" else None  # on x86, MNN compares the floats' bits
    assert_cases(binary(name, X, Y, expected=expected), binary(name, WHOLE, DIVISORS))


def test_binary_on_bits():
    names = (
        "BITWISE_AND",
        "BITWISE_OR",
        "BITWISE_XOR",
        "LOGICAL_OR",
        "LOGICAL_XOR",
        "LEFT_SHIFT",
        "RIGHT_SHIFT",
    )
    flags = [integers(9, low=0, high=2), integers(9, low=-1, high=1) * -1]
    assert_cases(*(binary(name, *(flags if "LOGICAL" in name else (WHOLE, abs(DIVISORS)))) for name in names))


@parametrize_cases(
    binary("POW", abs(X), Y),
    binary("POW", X, 3.0),
    binary("POW", WHOLE, abs(DIVISORS)),
    binary("ATAN2", X, Y),
    binary("MUL_SILU", X, Y),
    binary("DIV", X, Y, expected=np.divide),
    binary("MAX_TEMP", X, Y, expected=np.maximum),
    binary("MIN_TEMP", X, Y, expected=np.minimum),
    binary("SUB", X, Y, activation=1),
    binary("SUB", WHOLE, DIVISORS, activation=1),
    binary("FLOORMOD", WHOLE, DIVISORS, source="TENSORFLOW", expected=np.mod),
    binary("REALDIV", WHOLE, Y, expected=np.divide),
    binary("SUB", [[[[1.5]]]], X, input_layout="NC4HW4", expected=np.subtract),
    binary("SUB", 1.5, X, input_layout="NC4HW4"),
    binary("MUL", X, noise(5, 1, 1), input_layout="NC4HW4"),
    binary("MUL", noise(4), X, input_layout="NHWC"),
    binary("ADD", noise(2, 1, 3, 1), noise(5, 1, 4)),
    binary("ADD", Input(X, "NHWC", transposed=True), Input(Y, "NCHW", transposed=True)),
    binary("ADD", Input(X, "NC4HW4", transposed=True), Input(Y, "NCHW", transposed=True)),
    binary("ADD", noise(0, 3), noise(3), expected=np.add),
    *(eltwise(name, X, Y, X * 2) for name in s.Fold),
    eltwise("SUM", X, Y, coefficients=(1, 0)),
    eltwise("SUM", X, Y, coefficients=(1, -2), expected=X - 2 * Y),
    eltwise("SUM", noise(2, 5, 1, 1), noise(2, 5)),
    SingleOp.from_arrays("Select", WHOLE % 3 - 1, X, Y),
    SingleOp.from_arrays("Select", WHOLE[0, 0] % 2, WHOLE, 7),
    SingleOp.from_arrays("SpatialProduct", X, Y[:, :1], input_layout="NC4HW4"),
)
def test_several_inputs(case):
    assert_cases(case)


def reduction(name, x, *operands, axes=None, keep_dims=False, **options):
    params = s.Reduction(operation=s.Reduce(name), axes=axes, keep_dims=keep_dims)
    return SingleOp.from_arrays("Reduction", x, *operands, params=params, **options)


@pytest.mark.parametrize("name", ["SUM", "MEAN", "MAXIMUM", "MINIMUM", "PROD"])
def test_reduction(name):
    assert_cases(
        reduction(name, X, axes=(1, -1)),
        reduction(name, X, [2], keep_dims=True, input_layout="NC4HW4"),
        reduction(name, X[0, 0], input_layout="NHWC"),
        reduction(name, WHOLE, axes=(2,)),
    )


@parametrize_cases(
    reduction("ASUM", X, axes=(1,), expected=abs(X).sum(1)),
    reduction("SUMSQ", X, axes=(1,), expected=(X * X).sum(1)),
    reduction("ANY", WHOLE % 4 // 3, axes=(3,)),
    reduction("ALL", np.minimum(WHOLE % 4, 1), axes=(3,)),
    reduction("MEAN", X, [1, 2], input_layout="NHWC"),
    reduction("SUM", X, keep_dims=True),
    reduction("SUM", X, [], expected=np.float32(X.sum())),
    reduction("SUM", X, [], source="TFLITE", expected=X),
    reduction("PROD", noise(2, 0), axes=(1,), expected=[1, 1]),
)
def test_reduction_corner(case):
    assert_cases(case)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_softmax_on_every_axis(layout):
    rows = [
        SingleOp.from_arrays("Softmax", X * 3, params=s.Axis(axis=axis), input_layout=layout)
        for axis in (0, 1, 2, 3, -1, -3)
    ]
    assert_cases(
        *rows, SingleOp.from_arrays("Softmax", X[..., 0, 0], params=s.Axis(axis=1), input_layout=layout)
    )


@pytest.mark.parametrize("axes", [(0,), (0, 1), (1,), (2,), (1, 2), (0, 2), (0, 1, 2)])
def test_large_sums_over_any_axes(axes):
    x = noise(20, 30, 17) + 1
    assert_cases(*(reduction(name, x, axes=axes) for name in ("SUM", "MEAN")))


@pytest.mark.parametrize("length", [1025, 40_001])
def test_long_sums_over_a_leading_axis_keep_their_digits(length):
    x = noise(2, length, 9) + 1
    builder = mnnjax.GraphBuilder()
    params = s.Reduction(operation=s.Reduce.SUM, axes=(1,))
    model = mnnjax.load(builder.build(builder.op("Reduction", builder.input("x", x.shape), params=params)))
    np.testing.assert_allclose(model(x), x.sum(1, float), rtol=5e-7)


@pytest.mark.parametrize("shape", [(2, 1100, 2), (1400, 3), (2, 2100), (70, 70)])
def test_large_softmax(shape):
    x = noise(*shape) * 30
    x[0, 0] = -1e30
    assert_cases(
        SingleOp.from_arrays(
            "Softmax", x, params=s.Axis(axis=-1), expected=lambda x: scipy.special.softmax(x, -1)
        )
    )


def test_softmax_of_extreme_values():
    x = np.float32([[1e4, 1e4 - 1, -np.inf], [-1e4, -1e4, -3e38]])
    assert_cases(
        SingleOp.from_arrays(
            "Softmax", x, params=s.Axis(axis=1), expected=lambda x: scipy.special.softmax(x, 1)
        )
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (binary("ADD", X, noise(3)), "don't broadcast"),
        (binary("UNASSIGNED", X, Y), "an operation that MNN defines"),
        (eltwise("PROD", X, Y, coefficients=(2, 3)), "only for SUM"),
        (eltwise("SUM", X, Y, coefficients=(2,)), "expected 2 coefficients"),
        (SingleOp.from_arrays("PReLU", X, params=s.PRelu(), slope=noise(3)), "expected 3 input channels"),
        (SingleOp.from_arrays("Softmax", X, params=s.Axis(axis=4)), "axis 4 is out of range"),
        (reduction("SUM", X, axes=(-5,)), "axis -5 is out of range"),
        (cast(X, "STRING"), "not supported"),
    ],
    ids=str,
)
def test_rejected(case, message):
    case.assert_raises(message)
