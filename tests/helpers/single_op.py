"""Test cases of one op. Each is checked both compiled and in NumPy, against MNN or a given result."""

from dataclasses import dataclass

import numpy as np
import pytest
from oracle import assert_outputs, mnn_outputs, noise

import mnnjax
from mnnjax.frontend.format.saving import serialize

LAYOUTS = ("NCHW", "NHWC", "NC4HW4")


@dataclass
class Constant:
    value: object
    layout: str = "NCHW"


@dataclass
class Input(Constant):
    """An operand that is fed at run time."""

    transposed: bool = False  # it reaches the op with its physical axis order reversed


def float_input(*shape, seed=0, **keywords):
    return Input(noise(*shape, seed=seed), **keywords)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return np.random.default_rng([abs(low), high, *shape]).integers(low, high, shape).astype(dtype)


class SingleOp:
    """Operands other than `Input` are constants. Further keywords are those of `GraphBuilder.multi_op`.

    `expected` is the result, or a function of the operands in float64; by default, MNN's result.
    `source` is the framework that the graph claims to be converted from.
    """

    def __init__(self, op, *operands, expected=None, tolerance=1e-5, source=None, **keywords):
        self.op, self.expected, self.tolerance = op, expected, tolerance
        self.operands = [x if isinstance(x, Constant) else Constant(x) for x in operands]
        self.values = [np.asarray(x.value) for x in self.operands]
        self.metadata = {"source": source, "biz_code": "converted"} if source else {}
        self.keywords = {"outputs": 1, **keywords}

    @classmethod
    def from_arrays(cls, op, *operands, input_layout="NCHW", **keywords):
        """Return a case in which every NumPy array is a transposed `Input`."""
        inputs = (Input(x, input_layout, True) if isinstance(x, np.ndarray) else x for x in operands)
        return cls(op, *inputs, **keywords)

    def __str__(self):
        attributes = params.changed().values() if (params := self.keywords.get("params")) else ()
        layouts = [x.layout for x in self.operands[:1]]
        return "-".join([self.op, *layouts, *(str(value)[:40] for value in attributes)])

    @property
    def graph(self):
        return build_graph([self])[0]

    @property
    def feeds(self):
        return build_graph([self])[1]

    def load(self):
        return mnnjax.load(serialize(self.graph))

    def compute_expected(self):
        if self.expected is None:
            return list(mnn_outputs(*build_graph([self], transpose=False)).values())
        widened = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.values]
        expected = self.expected(*widened) if callable(self.expected) else self.expected
        return list(expected) if self.keywords["outputs"] > 1 else [expected]

    def assert_outputs(self, *expected, **keywords):
        keywords.setdefault("tolerance", self.tolerance)
        assert_outputs(*build_graph([self]), expected or self.compute_expected(), **keywords)

    def assert_raises(self, message):
        with pytest.raises(mnnjax.Error, match=f"{self.op} .*(?:{message})"):
            self.load().run(self.feeds)


def build_graph(cases, transpose=True):
    """Return one graph that computes all `cases`, and its feeds."""
    builder, feeds, outputs = mnnjax.GraphBuilder(), {}, []

    def add_operand(operand, value):
        if not isinstance(operand, Input):
            return value if operand.layout == "NCHW" else builder.constant(value, layout=operand.layout)
        is_transposed = transpose and operand.transposed
        value = value.T if is_transposed else value
        name = builder.input(f"x{len(feeds)}", value.shape, value.dtype, operand.layout)
        feeds[name] = value
        return builder.op("Permute", name) if is_transposed else name

    for case in cases:
        operands = map(add_operand, case.operands, case.values, strict=True)
        outputs += builder.multi_op(case.op, *operands, **case.keywords)
    return builder.build(*outputs, metadata=cases[0].metadata), feeds


def assert_cases(*cases):
    """Check several cases with one compilation."""
    expected = [output for case in cases for output in case.compute_expected()]
    assert_outputs(*build_graph(cases), expected, max(case.tolerance for case in cases))


def parametrize_cases(*cases):
    return pytest.mark.parametrize("case", cases, ids=str)
