from dataclasses import replace

import jax
import numpy as np
import pytest
from loop_graphs import doubling, onnx_loop
from onnx_text import parsed
from oracle import assert_matches_mnn, assert_outputs, converted, noise

import mnnjax
from mnnjax import GraphBuilder, Limits
from mnnjax.frontend import schema as s
from mnnjax.frontend.format.saving import serialize

FOREVER = np.iinfo(np.int32).max


def strings(*groups):
    return tuple(s.Strings(data=tuple(group.split())) for group in groups)


def loaded(graph, **limits):
    return mnnjax.load(serialize(graph), limits=Limits(**limits))


def form(model, **shapes):
    """How many XLA loops the model has, and whether any op's result is left to the host."""
    compiled = model.compile(shapes)
    tail = compiled.trace().fallback_subgraph
    on_host = tail is not None and any(node.outputs and node.inputs for node in tail.nodes)
    return compiled.stablehlo().count("stablehlo.while"), on_host


def total(b, v):
    return b.op("Reduction", v, params=s.Reduction())


def while_counter_is_small(b, i, v):
    return b.binary("LESS", i, 200), b.binary("ADD", v, 1.0), v


def while_sum_is_small(b, i, v):
    return b.binary("LESS", total(b, v), 50.0), b.binary("ADD", v, v), v


def broadcasting(b, i, v):
    return 1, b.binary("ADD", v, np.ones((3, 2)))


def growing(b, i, v):
    return 1, b.op("Concat", v, [1.0], params=s.Axis())


def growing_while_small(b, i, v):
    return b.binary("LESS", total(b, v), 9.0), growing(b, i, v)[1]


def moving_window(b, i, v):
    start = b.op("Unsqueeze", i, params=s.Squeeze(axes=(0,)))
    return 1, b.binary("ADD", v, b.op("SliceTf", noise(9), start, [2]))


@pytest.mark.parametrize(
    ("step", "trips", "expected"),
    [
        (doubling, 5, (1, False)),
        (while_counter_is_small, FOREVER, (1, False)),
        (while_sum_is_small, 100, (1, False)),
        (while_sum_is_small, 3, (1, False)),
        (lambda *a: while_sum_is_small(*a)[:2], FOREVER, (1, False)),
        (while_sum_is_small, FOREVER, (0, True)),
        (broadcasting, 300, (1, False)),
        (moving_window, 8, (1, False)),
        (growing, 4, (0, False)),
        (growing, 140, (0, True)),
        (growing_while_small, FOREVER, (0, True)),
    ],
)
def test_onnx_loops_match_mnn(step, trips, expected):
    graph = onnx_loop(step, trips)
    assert_matches_mnn(graph, {"x": np.float32([1, 2])})
    assert form(loaded(graph)) == expected


def test_a_loop_of_no_steps_stacks_nothing():
    assert_outputs(onnx_loop(doubling, 0), {"x": noise(2)}, [noise(2), np.zeros((0, 2))])


def test_a_loop_on_known_values_can_decide_a_shape():
    graph = onnx_loop(doubling, 2)
    b = GraphBuilder()
    sizes = b.op("While", 2, 1, [1, 2], params=s.While(body_graph="body"))
    graph = b.build(b.op("Reshape", b.input("x", (32,)), sizes), subgraphs=graph.subgraphs)
    assert_outputs(graph, {"x": noise(32)}, [noise(32).reshape(4, 8)])
    assert form(loaded(graph)) == (0, False)


def while_positive(b, i, v):
    return b.binary("GREATER", total(b, v), 0.0), b.binary("SUB", v, 1.0)


def inner_loop(b, i, v):
    return 1, b.op("While", 30, 1, v, params=s.While(body_graph="inner"))


@pytest.mark.parametrize(
    "graph",
    [
        onnx_loop(doubling, FOREVER),
        onnx_loop(while_positive, FOREVER),
        onnx_loop(lambda b, i, v: (while_positive(b, i, v)[0], growing(b, i, v)[1]), FOREVER),
        onnx_loop(inner_loop, 30, inner=onnx_loop(broadcasting, 1).subgraphs["body"]),
    ],
    ids=["known", "in XLA", "on the host", "nested"],
)
def test_loops_stop_at_the_limit(graph):
    with pytest.raises(mnnjax.LimitError, match=r"While.*loop_iterations=100"):
        loaded(graph, loop_iterations=100)(np.float32([np.inf, 1]))


def test_a_loop_on_the_host_has_a_limit_of_its_own():
    graph = onnx_loop(lambda b, i, v: (while_positive(b, i, v)[0], growing(b, i, v)[1]), FOREVER)
    with pytest.raises(mnnjax.LimitError, match=r"While.*host_iterations=50"):
        loaded(graph, host_iterations=50)(np.float32([np.inf, 1]))


def test_a_loop_may_use_its_whole_limit():
    model = loaded(onnx_loop(while_positive, FOREVER, (1,)), loop_iterations=100)
    assert model(np.float32([99])) == [-1]
    with pytest.raises(mnnjax.LimitError):
        model(np.float32([100]))


def test_jax_function_raises_past_the_limit():
    function, params = loaded(onnx_loop(while_positive, FOREVER, (1,)), loop_iterations=100).to_jax()

    def count_down(x):
        return function(params, {"x": x}).popitem()[1]

    assert count_down(np.float32([99])).tolist() == [-1]
    assert jax.vmap(count_down)(np.float32([[3], [99]])).tolist() == [[-1], [-1]]
    with pytest.raises(mnnjax.LimitError, match="loop_iterations=100"):
        count_down(np.float32([np.inf]))
    assert jax.export.export(jax.jit(count_down))(np.float32([0])).call(np.float32([150])).tolist() == [-1]


def add_element(b, i, v):
    return b.binary("ADD", v, b.op("SliceTf", [1.0, 2.0, 3.0], b.op("Reshape", i, [1]), [1]))


def add_element_in_branch(b, i, v):
    params = s.If(then_graph="add", else_graph="keep", aliases_inputs=strings("", "i", "v"))
    return 1, b.op("If", b.binary("NOT_EQUAL", i, 3), i, v, params=params)


def build_branch(add_result):
    b = GraphBuilder()
    return b.build(b.op("Identity", add_result(b, b.input("i", (), np.int32), b.input("v", None))))


@pytest.mark.parametrize(
    ("step", "valid_trip_count"),
    [
        (lambda b, i, v: (1, add_element(b, i, v)), 3),
        (lambda b, i, v: (b.binary("LESS", total(b, v), 50.0), add_element(b, i, v)), 3),
        (add_element_in_branch, 4),
    ],
    ids=["scan", "while", "branch"],
)
def test_slice_out_of_bounds_in_a_loop_raises(step, valid_trip_count):
    branches = {"add": build_branch(add_element), "keep": build_branch(lambda b, i, v: v)}
    x = np.float32([0])
    valid, invalid = (loaded(onnx_loop(step, valid_trip_count + extra, (1,), **branches)) for extra in (0, 1))
    assert valid(x) == [6]
    assert valid.to_jax()[0]({}, {"x": x}).popitem()[1] == np.float32([6])
    with pytest.raises(mnnjax.GraphError, match=r"While.*in bounds"):
        invalid(x)
    with pytest.raises(mnnjax.GraphError, match=r"While.*in bounds"):
        invalid.to_jax()[0]({}, {"x": x})


def test_tensor_array_read_out_of_bounds_in_a_loop_raises():
    graph = tensorflow_running_sum(6)
    longer = replace(graph, subgraphs=tensorflow_running_sum(7).subgraphs)
    with pytest.raises(mnnjax.GraphError, match="in bounds"):
        loaded(longer)(np.ones((6, 2), np.float32))


def test_a_built_graph_that_contains_itself_is_rejected():
    graph = onnx_loop(inner_loop, 2)
    with pytest.raises(mnnjax.FormatError, match="contains itself"):
        mnnjax.Model(
            replace(graph, subgraphs={**graph.subgraphs, "inner": graph.subgraphs["body"]})
        ).compile()


def tensorflow_running_sum(length, until_large=False):
    """The loop that dynamic_rnn makes: it reads one array and writes another."""
    b, c = GraphBuilder(), GraphBuilder()
    t, state = b.input("t", (), np.int32), b.input("state", None)
    source, target = b.input("source", None), b.input("target", None)
    new = b.binary(
        "ADD", state, b.op("TensorArrayRead", source, t, source, params=s.TensorList()), name="new"
    )
    written = b.op("TensorArrayWrite", target, t, new, target, params=s.TensorList(), name="written")
    body = b.build(b.binary("ADD", t, 1, name="next"), new, written)
    go = c.binary("LESS", c.input("c_t", (), np.int32), length)
    if until_large:
        go = c.binary("MUL", go, c.binary("LESS", total(c, c.input("c_state", None)), 20.0))
    b, table = GraphBuilder(), s.TensorList(identical_element_shapes=True, element_shape=(2,))
    handle, empty = b.multi_op("TensorArray", length, outputs=2, params=table)
    rows = b.op(
        "TensorArrayScatter", handle, np.arange(length), b.input("x", (length, 2)), empty, params=table
    )
    params = s.While(
        cond_graph="test",
        body_graph="body",
        aliases_inputs=strings("t c_t", "state c_state", "source", "target"),
        aliases_outputs=("new", "written"),
        aliases_updates=strings("next t", "next c_t", "new state", "new c_state", "written target"),
    )
    last, sums = b.multi_op("While", 0, np.zeros(2), rows, empty, outputs=2, params=params)
    stacked = b.op("TensorArrayGather", handle, np.arange(length), sums, params=table)
    return b.build(last, stacked, subgraphs={"body": body, "test": c.build(go)})


@pytest.mark.parametrize(("until_large", "steps"), [(False, 6), (True, 4)])
def test_tensorflow_loops_over_arrays_are_one_xla_loop(until_large, steps):
    graph, x = tensorflow_running_sum(6, until_large), np.arange(12, dtype=np.float32).reshape(6, 2)
    sums = x.cumsum(0) * (np.arange(6) < steps)[:, None]
    assert_outputs(graph, {"x": x}, [sums[steps - 1], sums])
    assert form(loaded(graph)) == (1, False)


def branches(then, otherwise):
    graphs = {}
    for name, function in {"then": then, "else": otherwise}.items():
        b = GraphBuilder()
        graphs[name] = b.build(b.op("Identity", function(b, b.input("v", None)), name="result"))
    b = GraphBuilder()
    x = b.input("x", (100,))
    aliases = {"aliases_inputs": strings("", "v"), "aliases_outputs": strings("result result")}
    params = s.If(then_graph="then", else_graph="else", **aliases)
    return b.build(b.op("If", b.binary("GREATER", total(b, x), 0.0), x, params=params), subgraphs=graphs)


@pytest.mark.parametrize(
    ("otherwise", "on_host"),
    [(lambda b, v: b.unary("NEG", v), False), (lambda b, v: b.op("SliceTf", v, [3], [5]), True)],
)
def test_if_matches_mnn(otherwise, on_host):
    graph = branches(lambda b, v: b.unary("SQUARE", v), otherwise)
    for sign in (1, -1):
        assert_matches_mnn(graph, {"x": sign * noise(100)})
    assert form(loaded(graph)) == (0, on_host)


def test_a_branch_that_does_not_fit_fails_only_when_taken():
    model = loaded(branches(lambda b, v: v, lambda b, v: b.op("Reshape", v, [7])))
    assert model(np.ones(100, np.float32)).shape == (100,)
    with pytest.raises(mnnjax.GraphError, match=r"If.*Reshape.*100 elements"):
        model(-np.ones(100, np.float32))


SEQUENCES = {
    "uneven pieces": """(float[2,7] x) => (float y, float z)
        <int64[3] sizes={2,2,3}, int64 one={1}, int64 two={2}> {
        pieces = SplitToSequence<axis=1>(x, sizes)  y = SequenceAt(pieces, two)
        fewer = SequenceErase(pieces, one)  more = SequenceInsert(fewer, x, one)
        z = ConcatFromSequence<axis=1>(more) }""",
    "even pieces": """(float[2,7] x) => (float y, float z) <int64 three={3}> {
        columns = SplitToSequence<axis=1, keepdims=0>(x)  y = ConcatFromSequence<axis=0, new_axis=1>(columns)
        pieces = SplitToSequence<axis=1>(x, three)  z = ConcatFromSequence<axis=1>(pieces) }""",
    "built up": """(float[2,7] x) => (float y, int64 n) {
        minus = Neg(x)  pair = SequenceConstruct(x, minus)  three = SequenceInsert(pair, x)
        y = ConcatFromSequence<axis=1>(three)  n = SequenceLength(three) }""",
    "appended in a loop": """(float[2,7] x) => (float y) <int64 n={3}, bool yes={1}> {
        none = SequenceEmpty()
        all = Loop<body = step (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {
            on = Identity(go)  f = Cast<to=1>(i)  scaled = Mul(x, f)  new = SequenceInsert(old, scaled)
        }>(n, yes, none)
        y = ConcatFromSequence<axis=0>(all) }""",
    "read at a position in the data": """(float[2,70] x) => (float y) {
        rows = SplitToSequence(x)  sums = ReduceMax<axes=[1], keepdims=0>(x)  best = ArgMax<keepdims=0>(sums)
        y = SequenceAt(rows, best) }""",
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_onnx_sequences_match_mnn(name, tmp_path):
    path = converted(parsed(SEQUENCES[name]), tmp_path)
    assert_matches_mnn(path, {"x": noise(*mnnjax.load(path).inputs["x"].shape)})


def test_scatter_and_gather_take_any_order():
    b, x = GraphBuilder(), noise(2, 3)
    handle, flow = b.multi_op("TensorArray", 3, outputs=2, params=s.TensorList())
    flow = b.op("TensorArrayScatter", handle, [2, 0], b.input("x", x.shape), flow)
    graph = b.build(b.op("TensorArrayGather", handle, [0, 2, 1], flow))
    assert_outputs(graph, {"x": x}, [np.stack([x[1], x[0], 0 * x[0]])])


@pytest.mark.parametrize(
    ("length", "position", "message"),
    [
        (2, 2, "fixed length 2, got 2"),
        (2, -3, "outside"),
        (-1, 0, "length, got -1"),
        (1 << 30, 0, "limit"),
    ],
)
def test_bad_array_positions_are_rejected(length, position, message):
    b = GraphBuilder()
    handle, flow = b.multi_op("TensorArray", length, outputs=2, params=s.TensorList())
    with pytest.raises(mnnjax.Error, match=message):
        loaded(b.build(b.op("TensorArrayWrite", handle, position, b.input("x", (2,)), flow))).compile()
