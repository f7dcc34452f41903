"""`GraphBuilder`, and the validation of graphs that were built or edited in Python."""

from dataclasses import replace

import numpy as np
import pytest
from int8_graphs import packed_conv, start
from oracle import assert_close, assert_matches_mnn, assert_outputs, noise
from samples import classifier

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend.format.saving import serialize
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.schema import op_types
from mnnjax.frontend.schema.codes import OP_CODES
from mnnjax.frontend.schema.op_types import OP_TYPES
from mnnjax.lowering import ops
from mnnjax.lowering.interpreter.registry import OPS

X = noise(2, 3)


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "expected"),
    [
        ("Softmax", ["x"], {"axis": 1}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("Concat", ["x", "x"], {"axis": np.int64(1)}, np.hstack([X, X])),
        ("ReLU", ["x"], {"slope": 0.5}, np.maximum(X, X / 2)),
        ("Reduction", ["x"], {"operation": "MEAN", "axes": [0], "keep_dims": True}, X.mean(0)[None]),
        ("BinaryOp", ["x", 2], {"operation": "MUL"}, 2 * X),
        ("Concat", ["x", [[1, 2, 3]]], {}, np.vstack([X, [1, 2, 3]])),
    ],
)
def test_keywords_are_attributes_and_constants_are_promoted(op, operands, keywords, expected):
    builder = GraphBuilder()
    builder.input("x", X.shape)
    graph = builder.build(builder.op(op, *operands, **keywords))
    assert_outputs(graph, {"x": X}, [expected])
    assert_matches_mnn(graph)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_an_integer_tensor_is_promoted_by_a_float_operand(dtype):
    builder = GraphBuilder()
    graph = builder.build(builder.binary("DIV", builder.input("x", (2,), dtype), 2.0))
    assert_outputs(graph, {"x": [1, 4]}, [[0.5, 2]])
    assert_matches_mnn(graph, {"x": [1, 4]})


@pytest.mark.parametrize(
    ("op", "keywords", "message"),
    [
        ("Softmax", {"axes": 1}, "no attribute 'axes'.*did you mean 'axis'"),
        ("Softmax", {"axis": 1.5}, "axis: expected one value of type int32"),
        ("Reduction", {"operation": "AVERAGE"}, "expected one of .*MEAN"),
        ("Transpose", {"perm": (1, 0)}, "has no attributes"),
    ],
)
def test_invalid_keywords(op, keywords, message):
    builder = GraphBuilder()
    with pytest.raises(mnnjax.GraphError, match=message):
        builder.op(op, builder.input("x", X.shape), **keywords)


def test_each_op_type_is_declared_once_and_exists():
    declared = " ".join(op_types._DECLARATIONS).split()
    assert len(declared) == len(set(declared) & OP_CODES.keys())


def test_the_builder_knows_the_table_of_each_lowering():
    ops.register_all()
    file_ops = {op: each for op, each in OPS.items() if op in OP_TYPES}  # the others are internal
    assert [
        op for op, each in file_ops.items() if each.params and OP_TYPES[op].table not in each.params
    ] == []


@pytest.mark.parametrize("consume", [mnnjax.load, serialize])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda nodes: (*nodes, nodes[1]), "'conv1' produces 'conv1', which is already produced"),
        (lambda nodes: (nodes[0], *nodes[2:]), "'add' reads 'conv1', which no input or earlier node"),
        (lambda nodes: nodes[::-1], "no input or earlier node"),
        (lambda nodes: nodes[:-1], r"produces the outputs \['y'\]"),
        (
            lambda nodes: (nodes[0], replace(nodes[1], weights={"weight": noise(9, 3, 3, 3)}), *nodes[2:]),
            r"'conv1': .* shape \[8, None, 3, 3\], got \[9, 3, 3, 3\]",
        ),
    ],
)
def test_malformed_graphs_name_the_node(consume, edit, message):
    graph = classifier()
    with pytest.raises(mnnjax.GraphError, match=message):
        consume(replace(graph, nodes=edit(graph.nodes)))


@pytest.mark.parametrize("method", ["save", "export"])
@pytest.mark.parametrize(
    "negate",
    [lambda w: Weight.of(-w.load()), lambda w: replace(w, load=lambda: -w.load()), lambda w: -w.load()],
)
def test_a_replaced_compressed_weight_is_written(tmp_path, method, negate):
    builder, x = start((1, 6, 2, 2))
    original = mnnjax.load(serialize(builder.build(packed_conv(builder, x, (5, 6, 1, 1)))))
    (node,), image = original.graph.nodes, noise(1, 6, 2, 2)
    edited = replace(node, weights={**node.weights, "weight": negate(node.weights["weight"])})
    getattr(mnnjax.load(replace(original.graph, nodes=(edited,))), method)(tmp_path / "edited")
    assert_close(mnnjax.load(tmp_path / "edited")(image), original(-image))


def test_options_accept_numpy_integers_and_name_invalid_rules():
    assert mnnjax.load(classifier(), threads=np.int64(2)).options.threads == 2
    with pytest.raises(mnnjax.InputError, match="no merge rule 1"):
        mnnjax.load(classifier(), skip_rules=["constant_folding", 1])
