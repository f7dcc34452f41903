"""Seconds to the first result of a chain of N ops. Usage: python benchmarks/compile_scaling.py N..."""

import sys
import time

import numpy as np
from engines import mnnjax_engine

import mnnjax
from mnnjax.frontend.format.saving import serialize

SHAPE, OPS_PER_BLOCK = (1, 16, 16, 16), 5


def chain(ops):
    random, b = np.random.default_rng(0), mnnjax.GraphBuilder()
    x = b.input("x", SHAPE, layout="NC4HW4")
    for _ in range(ops // OPS_PER_BLOCK):
        y = b.unary("TANH", b.conv(x, random.normal(0, 0.1, (16, 16, 1, 1)), random.normal(size=16)))
        x = b.binary("ADD", x, b.binary("MUL", y, random.random()))
    return serialize(b.build(x))


if __name__ == "__main__":
    open_model = mnnjax_engine()
    for ops in map(int, sys.argv[1:]):
        data, began = chain(ops), time.perf_counter()
        open_model(data)({"x": np.ones(SHAPE)})
        print(f"| {ops} | {time.perf_counter() - began:.1f} |", flush=True)
