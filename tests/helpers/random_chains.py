"""Seeded chains of ops with drawn attributes, shapes and layouts."""

import math

import numpy as np
from single_op import LAYOUTS

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s


class Chain:
    """Each step takes an image of rank 4 and gives one, avoiding what MNN is known to get wrong."""

    def __init__(self, seed):
        self.rng, self.b = np.random.default_rng(seed), GraphBuilder()
        shape = (self.number(1, 3), *(self.number(1, 7) for _ in range(3)))
        self.x = self.b.input("x", shape, layout=self.pick(*LAYOUTS))
        self.spec, self.earlier = self.b.build(self.x).inputs["x"], {}

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def values(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def grow(self, step):
        self.earlier[self.x] = self.spec
        self.x = step(self)
        self.spec = mnnjax.load(self.b.build(self.x).pruned()).infer().specs[self.x]

    def packed(self):
        """The tensor as NC4HW4, and its channels, height and width."""
        _, *sizes = self.spec.shape
        if self.spec.layout == "NC4HW4":
            return self.x, sizes
        return self.b.convert(self.x, "NC4HW4"), sizes[-1:] + sizes[
            :-1
        ] if self.spec.layout == "NHWC" else sizes

    def convolution(self):
        x, (channels, height, width) = self.packed()
        group = self.pick(1, 1, channels, *(g for g in (2, 3) if channels % g == 0))
        outputs = channels if group == channels > 1 else group * self.number(1, 5)
        pads, dilation = tuple(self.number(0, 2) for _ in range(4)), self.pick(1, 1, 2)
        common = self.pick({"pads": pads}, {"pad": pads[0]}, {"pad_mode": "SAME"}, {"pad_mode": "VALID"})
        kernel = [self.number(1, min(3, (size - 1) // dilation + 1)) for size in (height, width)]
        common |= {"stride_x": self.number(1, 2), "stride_y": self.pick(1, 1, 2, 3)}
        common |= self.pick({}, {}, {}, {"relu": True}, {"relu6": True})
        weight = self.values(outputs, channels // group, *kernel) / 2
        return self.b.conv(x, weight, self.values(outputs), group=group, dilation=dilation, **common)

    def pooling(self):
        x, _ = self.packed()
        fields = {
            f"{name}_{axis}": self.number(low, 3)
            for name, low in (("kernel", 2), ("stride", 1))
            for axis in "xy"
        }
        pads = tuple(self.number(0, 1) for _ in range(4))
        fields |= self.pick(
            {"pads": pads},
            {"pad_x": pads[0], "pad_y": pads[1], "count": self.pick(*s.PoolCount)},
            {"pad_mode": "SAME"},
            {"pad_mode": "VALID"},
            {"is_global": True},
        )
        return self.b.op(
            "Pooling", x, params=s.Pool(type=self.pick(*s.PoolType), ceil=self.pick(True, False), **fields)
        )

    def per_channel(self):
        x, (channels, _, _) = self.packed()
        if self.pick(True, False):
            return self.b.op("PReLU", x, params=s.PRelu(slope_count=channels), slope=self.values(channels))
        weights = {"scale": self.values(channels), "bias": self.values(channels)}
        return self.b.op("Scale", x, params=s.Scale(channels=channels), **weights)

    def activation(self):
        op, params = self.pick(
            ("ReLU", None),
            ("ReLU", s.Relu(slope=0.2)),
            ("ReLU6", None),
            ("UnaryOp", s.UnaryOp(operation=self.pick(s.Unary.HARDSWISH, s.Unary.SILU, s.Unary.ABS))),
            ("Softmax", s.Axis(axis=self.number(-4, 3))),
            ("Identity", None),
        )
        return self.b.op(op, self.x, params=params)

    def with_constant(self):
        shape, varying = self.spec.shape, self.pick((), (1,), (1,), (3,), (2,), (1, 3))
        sizes = [size if axis in varying else 1 for axis, size in enumerate(shape)]
        constant = self.values(*sizes[self.number(0, min(varying, default=4)) :])
        # A single value on the left can make MNN tag packed data as NCHW.
        operands = (constant, self.x) if constant.size > 1 and self.number(0, 2) == 0 else (self.x, constant)
        operation = self.pick(s.Binary.ADD, s.Binary.ADD, s.Binary.MUL, s.Binary.SUB, s.Binary.MAXIMUM)
        return self.b.op(
            "BinaryOp", *operands, params=s.BinaryOp(operation=operation, activation=self.pick(0, 0, 1))
        )

    def with_earlier(self):
        other = self.pick(*(name for name, spec in self.earlier.items() if spec == self.spec))
        op, params = self.pick(
            ("BinaryOp", s.BinaryOp()),
            ("Eltwise", s.Eltwise(operation=self.pick(s.Fold.SUM, s.Fold.MAXIMUM))),
            ("Concat", s.Axis(axis=self.number(-3, 3))),
        )
        return self.b.op(op, self.x, other, params=params)

    def conversion(self):
        return self.b.convert(self.x, self.pick(*LAYOUTS))

    def permutation(self):
        return self.b.op("Permute", self.x, params=s.Permute(dims=(0, *self.rng.permutation(3) + 1)))

    def reshape(self):
        dims, rest = [], math.prod(self.spec.shape)
        for limit in (3, 8, 8):
            dims.append(self.pick(*(size for size in range(1, limit + 1) if rest % size == 0)))
            rest //= dims[-1]
        params = s.Reshape(dims=(*dims, self.pick(rest, -1)), layout=self.pick(s.Layout.NCHW, s.Layout.NHWC))
        return self.b.op("Reshape", self.x, params=params)

    def padding(self):
        spatial = (1, 2) if self.spec.layout == "NHWC" else (2, 3)
        amounts = [self.number(0, 2) * (axis in spatial) for axis in range(4) for _ in range(2)]
        return self.b.op("Padding", self.x, amounts, params=s.Pad())

    def slice(self):
        axis = self.number(0, 3)
        start = self.number(0, self.spec.shape[axis] - 1)
        end, step = self.pick((1 << 30, 1), (1 << 30, 2), (start + 1, 1))  # MNN can't go backward at rank 4
        bounds = ([start], [end], [axis], [step])
        return self.b.op("StridedSlice", self.x, *bounds, params=s.StridedSlice(from_type=1))

    def reduction(self):
        operation = self.pick(s.Reduce.SUM, s.Reduce.MEAN, s.Reduce.MAXIMUM)
        axes = self.pick((1,), (-1,), (2, 3), (1, 2), (0, 2))
        return self.b.op(
            "Reduction", self.x, params=s.Reduction(operation=operation, axes=axes, keep_dims=True)
        )


NEIGHBORS = [Chain.per_channel, Chain.activation, Chain.with_constant, Chain.conversion, Chain.reshape]
STEPS = [
    *[Chain.convolution] * 4,
    *NEIGHBORS,
    *(Chain.pooling, Chain.with_earlier, Chain.permutation, Chain.padding, Chain.slice, Chain.reduction),
]


def drawn(seed):
    chain, step = Chain(seed), None
    for _ in range(chain.number(3, 7)):
        step = chain.pick(*(NEIGHBORS if step is Chain.convolution else STEPS))  # give the rules a chance
        chain.grow(step)
    inner = [name for name in chain.earlier if name != "x" and chain.number(0, 7) == 0]
    return chain.b.build(*inner, chain.x)
