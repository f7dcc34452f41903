"""Seeded random graphs against a float64 NumPy evaluation, on noise and on structured inputs.

The reference rounds each op's result to float32, as IEEE 754 requires, so elementwise ops must match exactly.
Only a sum depends on the order of its terms, so the reference tracks an interval that contains any order.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import mnnjax
from mnnjax import schema as s

ROW_SHAPE = (3, 41)
FLOAT32 = np.finfo(np.float32)
CONSTANTS = (41.0, 3.0, 7.0, 0.1, 255.0)
INPUT_KINDS = {
    "noise": lambda rng, shape: rng.standard_normal(shape),
    "constant": lambda rng, shape: np.full(shape, rng.choice([3, 5, 0.1, 41])),
    "integers": lambda rng, shape: 41 * rng.integers(-20, 21, shape),
    "very large": lambda rng, shape: 1e15 * rng.standard_normal(shape),
    "mixed scales": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 9, shape),
}
BINARY_FUNCTIONS = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "MAXIMUM": np.maximum}


@dataclass
class Value:
    """A tensor's name, and a function from the input to its interval, stacked as [2, *shape]."""

    name: str
    evaluate: Callable


def round_interval(low, high):
    """Round to float32. A subnormal may be flushed to zero, and NaN marks an overflow."""
    interval = np.stack([low, high]).astype(np.float32).astype(np.float64)
    is_subnormal = (interval != 0) & (abs(interval) < FLOAT32.smallest_normal)
    bounds = np.reshape([-1, 1], (2, *[1] * low.ndim)) * FLOAT32.smallest_normal
    return np.where(np.isfinite(interval), np.where(is_subnormal, bounds, interval), np.nan)


def combine_intervals(function, a, b):
    corners = np.stack([function(x, y) for x, y in itertools.product(a, b)])
    return round_interval(corners.min(0), corners.max(0))


def sum_interval(x, axis):
    magnitude = abs(x).max(0).sum(axis, keepdims=True)
    is_integer = ((x == np.rint(x)) & (x[0] == x[1])).all(0).all(axis, keepdims=True)
    error = np.where(is_integer & (magnitude <= 2**24), 0, (x.shape[axis + 1] - 1) * FLOAT32.eps * magnitude)
    return round_interval(x[0].sum(axis, keepdims=True) - error, x[1].sum(axis, keepdims=True) + error)


class RandomGraph:
    """Each step maps [batch, 3, 41] tensors to another one."""

    def __init__(self, rng):
        self.rng, self.builder = rng, mnnjax.GraphBuilder()
        self.values = [Value(self.builder.input("x", (None, *ROW_SHAPE)), lambda x: np.stack([x, x]))]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def add_constant(self, number):
        return Value(self.builder.constant(number), lambda x: np.full(2, np.float32(number), np.float64))

    def add_binary(self, operation, a, b, function=None):
        function = function or BINARY_FUNCTIONS[operation]
        name = self.builder.binary(operation, a.name, b.name)
        return Value(name, lambda x: combine_intervals(function, a.evaluate(x), b.evaluate(x)))

    def add_monotonic(self, operation, a, function):
        return Value(
            self.builder.unary(operation, a.name), lambda x: round_interval(*function(a.evaluate(x)))
        )

    def add_reduction(self, operation, a, axis):
        def evaluate(x):
            operand = a.evaluate(x)
            if operation == "MAXIMUM":
                return operand.max(axis + 1, keepdims=True)
            count = operand.shape[axis + 1] if operation == "MEAN" else 1
            return round_interval(*sum_interval(operand, axis) / count)

        params = s.Reduction(operation=s.Reduce(operation), axes=(axis,), keep_dims=True)
        return Value(self.builder.op("Reduction", a.name, params=params), evaluate)

    def add_reshape(self, a, row_shape):
        name = self.builder.op("Reshape", a.name, [-1, *row_shape])
        return Value(name, lambda x: a.evaluate(x).reshape(2, -1, *row_shape))

    def add_elementwise_step(self, a):
        b = self.choose([self.choose(self.values), self.add_constant(self.choose(CONSTANTS))])
        return self.add_binary(self.choose(list(BINARY_FUNCTIONS)), a, b)

    def add_constant_division_step(self, a):
        quotient = self.add_binary("REALDIV", a, self.add_constant(self.choose(CONSTANTS)), operator.truediv)
        return self.choose([quotient, self.add_monotonic("FLOOR", quotient, np.floor)])

    def add_root_division_step(self, a):
        positive = self.add_binary("MAXIMUM", self.choose(self.values), self.add_constant(3.0))
        return self.add_binary("REALDIV", a, self.add_monotonic("SQRT", positive, np.sqrt), operator.truediv)

    def add_multiply_add_step(self, a):
        products = (self.add_binary("MUL", a, self.choose(self.values)) for _ in range(2))
        return self.add_binary(self.choose(["ADD", "SUB"]), *products)

    def add_reduction_step(self, a):
        reduced = self.add_reduction(self.choose(["SUM", "MEAN", "MAXIMUM"]), a, int(self.rng.integers(3)))
        return self.add_binary(self.choose(["SUB", "MUL"]), a, reduced)

    def add_reshaped_step(self, a):
        reshaped = self.add_reshape(a, self.choose([ROW_SHAPE[::-1], (1, 123), (41, 1)]))
        return self.add_reshape(self.add_reduction_step(reshaped), ROW_SHAPE)

    def add_random_steps(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.endswith("_step")]
        for _ in range(count):
            self.values.append(self.choose(steps)(self.choose(self.values[-3:])))


@pytest.mark.parametrize("seed", range(24))
def test_random_graph_matches_float64_reference(seed):
    rng = np.random.default_rng(seed)
    graph = RandomGraph(rng)
    graph.add_random_steps(5)
    outputs = graph.values[1::2]
    model = mnnjax.load(graph.builder.build(*(value.name for value in outputs)))
    checked_fractions = []
    for batch_size, (kind, generate) in itertools.product([1, (2, 5, 64)[seed % 3]], INPUT_KINDS.items()):
        x = generate(rng, (batch_size, *ROW_SHAPE)).astype(np.float32)
        results = model.run({"x": x})
        for value in outputs:
            with np.errstate(all="ignore"):
                low, high = value.evaluate(x.astype(np.float64))
            actual, is_checked = results[value.name], np.isfinite(low + high)
            assert actual.shape == low.shape
            is_wrong = is_checked & ~((low <= actual) & (actual <= high))
            assert not is_wrong.any(), f"{value.name}, {kind}: {actual[is_wrong]} vs {low[is_wrong]}"
            checked_fractions.append(is_checked.mean())
    assert np.mean(checked_fractions) > 0.6
