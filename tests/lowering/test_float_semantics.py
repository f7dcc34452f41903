"""Results that XLA's rewrites, its flushing of subnormals, or the converter's decompositions would change."""

import jax
import numpy as np
import pytest
from oracle import host_outputs, noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s

EXTREMES = np.float32([[-200, -95, -20, 0], [0.5, 20, 95, 200]])
MULTIPLES = np.arange(1, 1001, dtype=np.float32)


def load_model(build, x, **options):
    builder = GraphBuilder()
    y = build(builder, builder.input("x", x.shape, x.dtype))
    return mnnjax.load(builder.build(builder.op("Identity", y, name="y")), **options)


def assert_all_paths_return(build, x, expected, rtol=0, atol=1e-37):
    """Compare the compiled program, the NumPy lowering and the `to_jax` function with `expected`."""
    model = load_model(build, x)
    function, params = model.to_jax()
    for outputs in (model.run({"x": x}), host_outputs(model, {"x": x}), function(params, {"x": x})):
        np.testing.assert_allclose(outputs["y"], expected, rtol=rtol, atol=atol)


def add_reduction(builder, operation, x):
    return builder.op("Reduction", x, params=s.Reduction(operation=s.Reduce(operation), axes=(-1,)))


def add_softplus(builder, x):
    return builder.unary("LOG", builder.binary("ADD", builder.unary("EXP", x), 1.0))


@pytest.mark.parametrize("operation", ["REALDIV", "FLOORDIV"])
@pytest.mark.parametrize("divisor", [41.0, np.full(1000, 47.0)], ids=["scalar", "vector"])
def test_division_by_constant_is_exact(operation, divisor):
    x = np.float32(MULTIPLES * divisor)
    assert_all_paths_return(lambda b, x: b.binary(operation, x, divisor), x, MULTIPLES)


def test_division_by_square_root_is_exact():
    assert_all_paths_return(
        lambda b, x: b.binary("REALDIV", x, b.unary("SQRT", b.unary("SQUARE", x))), MULTIPLES, 1
    )


def test_mean_of_equal_integers_is_exact():
    x = MULTIPLES[:, None].repeat(41, 1)
    assert_all_paths_return(lambda b, x: add_reduction(b, "MEAN", x), x, MULTIPLES)
    params = s.Pool(kernel_x=41, kernel_y=1, type=s.PoolType.AVERAGE)
    assert_all_paths_return(
        lambda b, x: b.op("Pooling", x, params=params), x[None, None], x[None, None, :, :1]
    )


@pytest.mark.parametrize(
    "add_product",
    [
        lambda b, x: b.binary("MUL", x, x),
        lambda b, x: b.unary("SQUARE", x),
        lambda b, x: b.binary("POW", x, 2.0),
        lambda b, x: b.unary("HARDSWISH", x),
        lambda b, x: b.op("Eltwise", x, x, params=s.Eltwise()),
    ],
)
def test_difference_of_equal_products_is_zero(add_product):
    def build(b, x):
        return b.binary("SUB", *(add_product(b, row) for row in b.multi_op("Unpack", x, outputs=2)))

    assert_all_paths_return(build, np.stack([noise(100)] * 2), 0)


def test_softmax_of_large_scaled_logits_is_finite():
    def build(b, x):
        return b.op("Softmax", b.binary("MUL", x, 0.3), params=s.Axis(axis=1))

    assert_all_paths_return(build, np.float32([[1.1e12, 1e11], [-7e15, 3.3e15]]), np.eye(2))


@pytest.mark.parametrize("operation", ["REALDIV", "FLOORDIV", "MOD", "FLOORMOD"])
def test_integer_division_by_zero_returns_zero(operation):
    x = np.int32([[7, -7, 0], [0, 0, 0]])
    assert_all_paths_return(lambda b, x: b.binary(operation, *b.multi_op("Unpack", x, outputs=2)), x, 0)


def log_sum_exp(x):
    return np.logaddexp.reduce(x, -1)


def add_log_softmax(b, x):
    probabilities = b.op("Softmax", x, params=s.Axis(axis=1))
    return b.unary("LOG", b.op("Permute", b.op("Reshape", probabilities, [4, 2])))


LOGARITHMS = {
    "softplus": (add_softplus, lambda x: np.logaddexp(x, 0)),
    "log1p": (lambda b, x: b.unary("LOG1P", b.unary("EXP", x)), lambda x: np.logaddexp(x, 0)),
    "log sigmoid": (lambda b, x: b.unary("LOG", b.op("Sigmoid", x)), lambda x: -np.logaddexp(-x, 0)),
    "log softmax": (add_log_softmax, lambda x: (x - log_sum_exp(x)[:, None]).reshape(4, 2).T),
    "log sum": (lambda b, x: b.unary("LOG", add_reduction(b, "SUM", b.unary("EXP", x))), log_sum_exp),
    "log mean": (
        lambda b, x: b.unary("LOG", add_reduction(b, "MEAN", b.unary("EXP", x))),
        lambda x: log_sum_exp(x) - np.log(4),
    ),
    "log add": (
        lambda b, x: b.unary("LOG", b.binary("ADD", b.unary("EXP", x), b.unary("EXP", b.unary("NEG", x)))),
        lambda x: np.logaddexp(x, -x),
    ),
}


@pytest.mark.parametrize("name", LOGARITHMS)
def test_logarithm_of_exponentials_does_not_overflow(name):
    build, reference = LOGARITHMS[name]
    expected = reference(EXTREMES.astype(np.float64))
    atol = 2**-24 if name in ("log sum", "log softmax") else 1e-37  # these round a sum near 1
    assert_all_paths_return(build, EXTREMES, expected, rtol=1e-5, atol=atol)


def test_logarithms_keep_infinities_and_nan():
    x = np.float32([[-np.inf, -np.inf], [np.inf, np.inf], [np.nan, 0]])
    assert_all_paths_return(add_softplus, x, [[0, 0], [np.inf, np.inf], [np.nan, np.log(2)]], rtol=1e-6)
    assert_all_paths_return(LOGARITHMS["log sum"][0], x, [-np.inf, np.inf, np.nan])


def test_softplus_gradient_is_sigmoid():
    function, params = load_model(add_softplus, EXTREMES).to_jax()
    gradient = jax.grad(lambda x: function(params, {"x": x})["y"].sum())(EXTREMES)
    np.testing.assert_allclose(gradient, 1 / (1 + np.exp(-EXTREMES.astype(np.float64))), atol=1e-6)


def test_softplus_is_stable_in_the_literal_layout():
    x = EXTREMES.reshape(2, 4, 1, 1)
    model = load_model(lambda b, x: add_softplus(b, b.convert(x, "NC4HW4")), x, layout="literal")
    np.testing.assert_allclose(model(x), np.logaddexp(x, 0), atol=1e-5)


@pytest.mark.parametrize("epsilon", np.float32([1e-38, 1e-45]).tolist())
@pytest.mark.parametrize(
    "add_floor",
    [
        lambda b, x, epsilon: b.binary("ADD", x, epsilon),
        lambda b, x, epsilon: b.binary("MAXIMUM", epsilon, x),
        lambda b, x, epsilon: b.op("ReLU6", x, params=s.Relu6(min=epsilon, max=9)),
        lambda b, x, epsilon: b.binary("ADD", b.conv(x, np.ones((1, 1, 1, 1))), epsilon),
    ],
    ids=["add", "maximum", "clip", "bias"],
)
def test_subnormal_epsilon_stays_nonzero(add_floor, epsilon):
    x = np.float32([0, 2]).reshape(1, 1, 1, 2)
    expected = np.log(x.astype(np.float64) + epsilon)
    assert_all_paths_return(lambda b, x: b.unary("LOG", add_floor(b, x, epsilon)), x, expected, rtol=1e-6)
    assert_all_paths_return(lambda b, x: b.binary("REALDIV", x, add_floor(b, x, epsilon)), x, x / 2)


def test_subnormal_factors_and_inputs():
    tiny = np.float32([2**-140])
    assert_all_paths_return(lambda b, x: b.binary("MUL", x, tiny), np.float32([2**120]), 2**-20)
    assert_all_paths_return(lambda b, x: b.binary("REALDIV", x, tiny), np.float32([2**-100]), 2**40)
    assert_all_paths_return(lambda b, x: b.unary("LOG", x), tiny, -140 * np.log(2), rtol=1e-6)


def add_atan2(b, x, half_turn=np.pi):
    y, x = b.multi_op("Unpack", x, outputs=2)
    angle = b.unary("ATAN", b.binary("REALDIV", y, x))
    shifts = (b.binary(operation, angle, half_turn) for operation in ("ADD", "SUB"))
    return b.op(
        "Select", b.binary("LESS", x, 0.0), b.op("Select", b.binary("GREATER", y, 0.0), *shifts), angle
    )


def test_decomposed_atan2_is_right_on_the_axes():
    points = np.float32([[0, 0, 0, 1, -1, 1, -1, 2], [-2, 2, 0, -0.0, 0, -1, -1, 1]])
    assert_all_paths_return(add_atan2, points, np.arctan2(*points), rtol=1e-6)


def test_similar_graph_is_not_taken_for_atan2():
    assert_all_paths_return(lambda b, x: add_atan2(b, x, 3.0), np.float32([[0], [-2]]), [-3])


def test_to_jax_raises_for_concrete_integers_past_int32():
    function, params = load_model(lambda b, x: b.unary("ABS", x), np.int32([0])).to_jax()
    with jax.enable_x64():
        assert function(params, {"x": jax.numpy.array([-5])})["y"] == 5
        with pytest.raises(mnnjax.InputError, match=str(2**31)):
            function(params, {"x": jax.numpy.array([2**31])})
