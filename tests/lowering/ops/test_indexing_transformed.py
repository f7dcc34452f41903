"""The indexing, ranking, numeric and normalization ops under JAX's transformations."""

import jax
import numpy as np
import pytest
from oracle import assert_close, noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s
from mnnjax.lowering.inference import input_tensors
from mnnjax.lowering.interpreter.core import Interpreter

IMAGE, ROWS = float_input(3, 4, 2, 6), float_input(3, 5)
POSITIONS = Input([[1, 0], [4, 1], [2, 3]])
SCALE = noise(4)

# The first axis of every fed operand is the batch.
CASES = [
    SingleOp("GatherV2", noise(5, 2), POSITIONS),
    SingleOp("GatherV2", ROWS, [2, 0], 0),
    SingleOp("GatherV2", IMAGE, [[1, 3]], 1),
    SingleOp("GatherND", ROWS, Input([[1], [7], [12]]), params=s.Axis(axis=1)),
    SingleOp("GatherElements", ROWS, POSITIONS, 1),
    SingleOp("ScatterElements", ROWS, POSITIONS, float_input(3, 2), 1, params=s.BinaryOp()),
    SingleOp("ScatterNd", [[0, 1], [0, 3]], [1.0, 2.0], [3, 5], ROWS),
    SingleOp("OneHot", POSITIONS, 5, 1.0, 0.0),
    SingleOp("MatrixBandPart", ROWS, 1, 0),
    SingleOp("EyeLike", ROWS),
    SingleOp("ReverseSequence", ROWS, Input([2, 5, 3]), params=s.ReverseSequence(sequence_axis=1)),
    SingleOp("DepthToSpace", IMAGE, params=s.DepthSpace(block_size=2)),
    SingleOp("SpaceToBatchND", IMAGE, [2, 2], [[1, 1], [0, 0]]),
    SingleOp("TopKV2", ROWS, 2, outputs=2),
    SingleOp("ArgMax", ROWS, params=s.ArgMax(axis=0)),
    SingleOp("ArgMin", ROWS, params=s.ArgMax(axis=1)),
    SingleOp("CumSum", ROWS, 0, params=s.CumSum(exclusive=True)),
    SingleOp("CosineSimilarity", ROWS, float_input(3, 5, seed=1), 1),
    SingleOp("Det", float_input(3, 3, 3)),
    SingleOp("Stft", ROWS, 1, noise(4)),
    SingleOp("LayerNorm", IMAGE, params=s.LayerNorm(group=2)),
    SingleOp("GroupNorm", IMAGE, params=s.GroupNorm(group=2), gamma=SCALE, beta=SCALE),
    SingleOp("Normalize", IMAGE, params=s.Normalize(), scale=SCALE),
    SingleOp("LRN", IMAGE, params=s.LRN(local_size=3, alpha=1, beta=0.75)),
]


def function_of(case):
    model = case.load()

    def function(feeds):
        graph = model.runnable
        evaluation = Interpreter(graph, model.options).evaluate(graph, input_tensors(graph, feeds))
        return evaluation.tensors[graph.outputs[0]].dense

    return function


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_symbolic_batch_gives_the_same(case):
    (batch,) = jax.export.symbolic_shape("batch")
    specs = {
        name: jax.ShapeDtypeStruct((batch, *value.shape[1:]), case.graph.inputs[name].dtype)
        for name, value in case.feeds.items()
    }
    feeds = {name: value.astype(specs[name].dtype) for name, value in case.feeds.items()}
    function = function_of(case)
    assert_close(np.asarray(jax.export.export(jax.jit(function))(specs).call(feeds)), function(feeds))


@pytest.mark.parametrize("op", ["GatherElements", "ScatterNd", "TopKV2", "Det", "GroupNorm"])
def test_gradients_match_finite_differences(op):
    case = next(case for case in CASES if case.op == op)
    function, x = function_of(case), case.feeds["x0"]

    def loss(x):
        result = function(case.feeds | {"x0": x})
        return (result * noise(*result.shape, seed=2)).sum()

    step = 1e-3 * noise(*x.shape, seed=1)
    slope = (np.asarray(jax.jit(jax.grad(loss))(x)) * step).sum()
    np.testing.assert_allclose(2 * slope, loss(x + step) - loss(x - step), rtol=1e-2)
