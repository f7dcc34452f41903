"""Small graphs that the tests of the API, the cache and exports share, and a way to forbid compiling."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from oracle import noise

from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.format.saving import serialize
from mnnjax.frontend.format.writer import write


def classifier(batch=None):
    """Two convolutions, a mean over the image and a matrix product, for images of any size."""
    b = GraphBuilder()
    x = b.convert(b.input("x", (batch, 3, None, None) if batch is None else (batch, 3, 6, 6)), "NC4HW4")
    x = b.conv(x, noise(8, 3, 3, 3) / 3, noise(8), pad=1, name="conv1")
    x = b.op("ReLU", b.binary("ADD", x, b.constant(noise(1, 8, 1, 1), name="shift"), name="add"), name="relu")
    x = b.convert(b.conv(x, noise(16, 8, 3, 3) / 8, noise(16), name="conv2"), "NCHW")
    x = b.op("Reduction", x, params=s.Reduction(operation=s.Reduce.MEAN, axes=(2, 3)), name="mean")
    if batch:
        x = b.op("Reshape", x, [batch, 16], params=s.Reshape(), name="flat")
    return b.build(b.op("MatMul", x, b.constant(noise(16, 4) / 4, name="head"), params=s.MatMul(), name="y"))


def wide():
    """One weight that is large enough to be stored on its own."""
    b = GraphBuilder()
    return b.build(b.op("MatMul", b.input("x", (None, 160)), noise(160, 160), params=s.MatMul(), name="y"))


def reshaped_by_input():
    """The values of the input "shape" decide the output's shape."""
    b = GraphBuilder()
    x, shape = b.input("x", (12,)), b.input("shape", (2,), np.int32)
    return b.build(b.op("Reshape", b.unary("NEG", x), shape, params=s.Reshape(), name="y"))


def sized_by_data():
    """0, 2, 4, ... for as many steps as the large input's sum, which only a run can tell."""
    b = GraphBuilder()
    total = b.op("Reduction", b.input("x", (100,), np.int32), params=s.Reduction(operation=s.Reduce.SUM))
    return b.build(b.binary("MUL", b.op("Range", 0, total, 1, name="steps"), 2, name="y"))


def count_down():
    """A loop that subtracts 1 from its input until the result is not positive."""
    body = GraphBuilder()
    body.input("iteration", (), np.int32), body.input("condition", (), np.int32)
    value = body.binary("SUB", body.input("value", None), 1.0)
    subgraphs = {"body": body.build(body.binary("GREATER", value, 0.0), value)}
    b = GraphBuilder()
    y = b.op("While", 2**31 - 1, 1, b.input("x", (1,)), params=s.While(body_graph="body"))
    return b.build(y, subgraphs=subgraphs)


def embedding(table):
    b = GraphBuilder()
    return b.build(b.op("Gather", table, b.input("x", (None,), np.int32), name="y"))


def split(directory, graph, weight):
    """The path of a model whose only constant is `weight`, kept in a weight file."""
    net = read(serialize(graph), s.Net)
    outside = s.Blob(dims=weight.shape, layout=s.Layout.NCHW, external=(0, weight.nbytes))
    ops = tuple(replace(op, params=outside) if isinstance(op.params, s.Blob) else op for op in net.ops)
    (directory / "split.mnn").write_bytes(write(replace(net, ops=ops)))
    (directory / "split.mnn.weight").write_bytes(weight.tobytes())
    return directory / "split.mnn"


def with_external_weights(directory, factor):
    """The path of a model that multiplies by a constant kept in a weight file."""
    b = GraphBuilder()
    graph = b.build(b.binary("MUL", b.input("x", (None, 4)), np.zeros(4), name="y"))
    return split(directory, graph, np.full(4, factor, np.float32))


@contextmanager
def no_compiling():
    """Fails on any inference, merging, tracing or XLA compile."""
    from mnnjax.lowering.interpreter.core import Interpreter

    evaluate = Interpreter.evaluate

    def on_host_only(interpreter, *arguments):
        assert interpreter.on_host, "it inferred or traced"
        return evaluate(interpreter, *arguments)

    with (
        mock.patch("mnnjax.lowering.interpreter.core.Interpreter.evaluate", on_host_only),
        mock.patch("mnnjax.runtime.compiler.pipeline.merge", side_effect=AssertionError("it merged")),
    ):
        yield


def record_compiles():
    """A mock whose calls are XLA compilations, each with the traced function as its first argument."""
    from mnnjax.runtime.compiler import pipeline

    return mock.patch.object(pipeline, "compile_trace", side_effect=pipeline.compile_trace)


def run_in_new_process(code, *arguments, **environment):
    """What the code prints."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
