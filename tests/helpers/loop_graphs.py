"""Graphs with loops."""

import numpy as np

from mnnjax import GraphBuilder
from mnnjax.frontend import schema as s


def onnx_loop(step, trips, shape=(2,), **subgraphs):
    """`step(b, i, v)` gives the condition, the next value and any values to stack."""
    b = GraphBuilder()
    i, _, v = b.input("i", (), np.int32), b.input("go", (), np.int32), b.input("v", None)
    outputs = [b.op("Identity", result) for result in step(b, i, v)]
    body, b = b.build(*outputs), GraphBuilder()
    x = b.input("x", shape)
    results = b.multi_op("While", trips, 1, x, outputs=len(outputs) - 1, params=s.While(body_graph="body"))
    return b.build(*results, subgraphs={"body": body, **subgraphs})


def doubling(b, i, v):
    return 1, b.binary("ADD", v, v), v
