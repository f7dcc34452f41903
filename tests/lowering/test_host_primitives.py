"""Each NumPy rule of generic programs against XLA, which computes the same primitive in exact programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import noise

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.lowering.algorithms.formulas import guard_rounding
from mnnjax.lowering.generic.host_primitives import RULES, check_host_support, get_rule_parameters
from mnnjax.lowering.interpreter.sizes import sizes_p

FLOATS = np.float32(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3.5, 0.49999997, 3e9, -3e9, 0.3, 7]
)
INTEGERS = np.int32([-(2**31), 2**31 - 1, 0, 1, -1, 2, -2, 7, -7, 300, -300, 3])
BOOLEANS = np.array([False, True])
BLOCK, INDICES = noise(3, 5, 4), np.int32([2, -1, 0, 9, 2**31 - 1, 1])
NAN_BLOCK = np.where(noise(3, 5, 4, seed=1) > 1, np.float32("nan"), BLOCK.round())

FLOAT_FUNCTIONS = """floor ceil sqrt rsqrt exp expm1 log log1p sin cos tan sinh cosh tanh asin acos atan asinh
acosh atanh erf logistic is_finite stop_gradient"""


def create_pairs(values):
    return np.meshgrid(values, values)


def generate_cases():
    """Yield functions that are one primitive each, and their operands."""
    yield from ((getattr(lax, name), FLOATS) for name in FLOAT_FUNCTIONS.split())
    yield from ((function, *create_pairs(FLOATS)) for function in (lax.pow, lax.atan2))
    yield guard_rounding, FLOATS, FLOATS
    for values in FLOATS, INTEGERS:
        yield from ((function, values) for function in (lax.abs, lax.sign, lax.neg, lax.square))
        for name in "add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge":
            yield getattr(lax, name), *create_pairs(values)
        yield lax.clamp, *np.meshgrid(values, values, values)
    for values in INTEGERS, BOOLEANS:
        yield lax.bitwise_not, values
        yield from ((f, *create_pairs(values)) for f in (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor))
    for values in FLOATS, INTEGERS, BOOLEANS:
        for dtype in {np.float32, np.int32, np.int16, np.int8, np.uint8, np.bool_} - {values.dtype.type}:
            yield lambda x, dtype=dtype: lax.convert_element_type(x, dtype), values
    for method in lax.RoundingMethod:
        yield lambda x, method=method: lax.round(x, method), FLOATS
    for exponent in 3, -2, 0:
        yield lambda x, exponent=exponent: lax.integer_pow(x, exponent), FLOATS
    yield lambda x: lax.bitcast_convert_type(x, np.int32), FLOATS
    yield lax.select_n, BLOCK > 0, BLOCK, NAN_BLOCK
    yield lambda *arrays: lax.optimization_barrier(arrays), BLOCK, INDICES

    yield (lambda: lax.broadcasted_iota(np.float32, (2, 3, 4), 1),)
    yield (lambda: sizes_p.bind(sizes=(3, -1), shape=(2, 1)),)
    yield lambda x: lax.broadcast_in_dim(x, (3, 2, 5, 4, 2), (0, 2, 3)), BLOCK
    yield lambda x: lax.reshape(x, (6, 10)), BLOCK
    yield lambda x: lax.squeeze(x, (1,)), BLOCK[:, :1]
    yield lambda x: lax.transpose(x, (2, 0, 1)), BLOCK
    yield lambda x: lax.rev(x, (0, 2)), BLOCK
    yield lambda x: lax.slice(x, (1, 0, 1), (3, 5, 4), (1, 2, 2)), BLOCK
    yield lambda x: lax.split(x, (2, 0, 3), 1), BLOCK
    yield lambda *parts: lax.concatenate(parts, 1), BLOCK, NAN_BLOCK[:, :2]
    yield lambda *parts: jnp.stack(parts, 1), BLOCK, NAN_BLOCK
    yield lambda x, fill: lax.pad(x, fill, [(1, 0, 0), (-2, 3, 0), (2, -5, 0)]), BLOCK, np.float32(9)
    starts = np.int32([-4, 2, 9])
    yield lambda x, *i: lax.dynamic_slice(x, i, (2, 2, 3), allow_negative_indices=False), BLOCK, *starts
    yield (
        lambda x, y, *i: lax.dynamic_update_slice(x, y, i, allow_negative_indices=False),
        BLOCK,
        noise(2, 2, 3),
        *starts,
    )
    gather_axes = lax.GatherDimensionNumbers((0, 2), (1,), (1,))
    yield lambda x, i: lax.gather(x, i, gather_axes, (3, 1, 4), mode="clip"), BLOCK, INDICES[:, None]
    scatter_axes = lax.ScatterDimensionNumbers((1, 2), (0,), (0,))
    yield (
        lambda *arrays: lax.scatter(*arrays, scatter_axes, mode="drop"),
        BLOCK,
        INDICES[:, None],
        noise(6, 5, 4),
    )

    for values in NAN_BLOCK, INTEGERS.reshape(2, 3, 2):
        for reduce in lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min:
            yield lambda x, reduce=reduce: reduce(x, (0, 2)), values
        yield from ((lambda x, find=find: find(x, 1, np.int32), values) for find in (lax.argmax, lax.argmin))
        yield from ((lambda x, flag=flag: lax.cumsum(x, 1, flag), values) for flag in (False, True))
    yield from ((lambda x, f=f: f(x, (1,)), BLOCK > -1) for f in (lax.reduce_and, lax.reduce_or))


def trace_equation(function, *operands):
    (equation,) = jax.make_jaxpr(function)(*operands).eqns
    return equation


CASES = [(trace_equation(*case), *case) for case in generate_cases()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].primitive.name)
def test_rule_matches_xla(case):
    equation, function, *operands = case
    check_host_support(equation)
    with np.errstate(all="ignore"):
        results = RULES[equation.primitive.name](*map(np.asarray, operands), **get_rule_parameters(equation))
    expected_results = jax.tree.leaves(jax.jit(function)(*operands))
    for actual, expected in zip(jax.tree.leaves(results), expected_results, strict=True):
        tolerance = 2e-6 if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, np.asarray(expected), tolerance, tolerance / 10, strict=True)


def test_every_rule_has_a_case():
    """The two others exist only with symbolic sizes, and `test_generic_programs.py` covers them."""
    assert RULES.keys() - {case[0].primitive.name for case in CASES} == {"dim_as_value", "fill_on_host"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.sort(x),
        lambda x: lax.reshape(x, (60,), (2, 1, 0)),
        lambda x: lax.pad(x, np.float32(0), [(0, 0, 1)] * 3),
        lambda x: lax.gather(x, INDICES[:, None], lax.GatherDimensionNumbers((1, 2), (0,), (0,)), (1, 2, 4)),
        lambda x: lax.convert_element_type(x, jnp.bfloat16),
    ],
)
def test_other_forms_need_an_exact_program(function):
    with pytest.raises(UnsupportedError, match="only XLA computes"):
        check_host_support(trace_equation(function, BLOCK))
