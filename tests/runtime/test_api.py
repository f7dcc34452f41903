import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, noise
from samples import classifier, record_compiles, reshaped_by_input, run_in_new_process, sized_by_data, wide

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend.format.saving import serialize

X = noise(1, 3, 6, 6)


@pytest.fixture(scope="module")
def model():
    return mnnjax.load(serialize(classifier()))


def test_inputs_and_outputs_show_open_sizes(model):
    assert (model.inputs["x"].shape, model.inputs["x"].layout) == ((None, 3, None, None), "NCHW")
    assert (model.outputs["y"].shape, model.outputs["y"].dtype) == ((None, 4), np.float32)


def test_run_call_and_compile_agree(model):
    result, compiled = model.run({"x": X}), model.compile({"x": X.shape})
    assert list(result) == ["y"]
    assert type(result["y"]) is np.ndarray
    for other in (model(X), compiled(X), compiled.run({"x": X})["y"]):
        np.testing.assert_array_equal(other, result["y"])
    assert "conv2" in compiled.stablehlo()
    assert "ENTRY" in compiled.hlo()
    with pytest.raises(mnnjax.InputError, match=r"compiled as \[1, 3, 6, 6\], but got \[1, 3, 6, 7\]"):
        compiled(noise(1, 3, 6, 7))


def test_tensors_that_a_merge_removes_can_be_asked_for(model):
    result = model.run({"x": X}, outputs=["conv1", "add", "relu"])
    assert_close(result["add"], result["conv1"] + noise(1, 8, 1, 1))
    assert_close(result["relu"], np.maximum(result["add"], 0))
    with pytest.raises(mnnjax.InputError, match="did you mean 'conv2' or 'conv1'"):
        model.run({"x": X}, outputs="conv")


def test_several_outputs_come_as_a_tuple_and_a_part_needs_only_its_inputs():
    b = GraphBuilder()
    model = mnnjax.load(b.build(*(b.unary("NEG", b.input(n, (1,)), name=f"-{n}") for n in "ba")))
    assert [y.tolist() for y in model([1], [2])] == [[-1], [-2]]
    assert model.run({"a": [2]}, ["-a"])["-a"].tolist() == [-2]
    with pytest.raises(mnnjax.InputError, match="expected the 2 inputs"):
        model([1])


@pytest.mark.parametrize(
    "convert", [np.float64, np.asfortranarray, jnp.asarray, np.ndarray.tolist, memoryview]
)
def test_any_kind_of_array_is_taken(model, convert):
    np.testing.assert_array_equal(model(convert(X)), model(X))


def test_a_new_shape_compiles_once_without_kernels():
    model, x = mnnjax.load(classifier(), kernels="xla"), noise(1, 3, 4, 9)
    with record_compiles() as compiles:
        assert [model(each).shape for each in (X, x, X, x)] == [(1, 4)] * 4
    assert compiles.call_count == 2


def test_an_input_that_decides_shapes_does_not_compile_for_ever():
    b = GraphBuilder()
    x, begin, length = (
        b.input("x", (20,)),
        b.input("begin", (1,), np.int32),
        b.input("length", (1,), np.int32),
    )
    model = mnnjax.load(b.build(b.op("SliceTf", b.unary("NEG", x), begin, length)))
    with record_compiles() as compiles:
        for size in (*range(1, 15), 1):
            np.testing.assert_array_equal(model(noise(20), [2], [size]), -noise(20)[2 : 2 + size])
    assert compiles.call_count == 8 + 1


def test_a_static_size_names_the_op_and_leaves_the_model_usable():
    model = mnnjax.load(wide())
    with pytest.raises(mnnjax.Error, match=r"MatMul 'y'.*\[1,7\].*\[160,160\]"):
        model(noise(1, 7))
    assert_close(model(noise(1, 160)), noise(1, 160) @ noise(160, 160))


@pytest.mark.parametrize("source", [None, 3, ["model.mnn"]])
def test_load_says_what_it_takes(source):
    with pytest.raises(mnnjax.InputError, match="a path, bytes or a Graph"):
        mnnjax.load(source)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: mnnjax.load(m.graph, precison="float32"), "did you mean 'precision'"),
        (lambda m: m.variant(thread=1), "did you mean 'threads'"),
        (lambda m: mnnjax.load(m.graph, limits={"ops": 3}), "mnnjax.Limits"),
        (lambda m: mnnjax.load(m.graph, skip_rules=None), "names of merge rules"),
        (lambda m: m.run({"x": X}, outputs=1), "a list of names"),
        (lambda m: m.compile(X.shape), "shapes as a dict"),
        (lambda m: m.summary(X.shape), "shapes as a dict"),
        (lambda m: m.to_jax(pinned=X), "pinned as a dict"),
        (lambda m: m({"x": X}), "model.run"),
        (lambda m: m.summary().save("no such directory/summary.json"), "can't write"),
    ],
)
def test_a_mistaken_argument_is_named(model, mistake, message):
    with pytest.raises(mnnjax.InputError, match=message):
        mistake(model)


def test_loading_listing_and_saving_need_no_jax_and_running_changes_no_setting(model, tmp_path):
    model.save(tmp_path / "model.mnn")
    model.export(tmp_path / "model.mnnjax", {"x": X.shape})
    code = """
        import os, sys, numpy as np, mnnjax
        for name in ("model.mnn", "model.mnnjax"):
            model = mnnjax.load(f"{sys.argv[1]}/{name}", trust=True)
            repr(model), list(model.outputs), [str(node) for node in model.graph.nodes]
            model.with_params({}).save(f"{sys.argv[1]}/copy.mnn")
        print("jax" in sys.modules)
        import jax
        jax.devices()
        before = dict(jax.config.values), dict(os.environ)
        model(np.ones((1, 3, 5, 5)))
        print(before == (dict(jax.config.values), dict(os.environ)))
    """
    assert run_in_new_process(code, tmp_path).split() == ["False", "True"]


CASES = [
    (classifier, (X,)),
    (reshaped_by_input, (noise(12), [3, 4])),
    (sized_by_data, (np.arange(100) % 2,)),
]


@pytest.mark.parametrize(("graph", "inputs"), CASES)
def test_the_hosts_settings_change_no_result(graph, inputs):
    expected = mnnjax.load(graph())(*inputs)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.default_matmul_precision("BF16_BF16_F32"),
        jax.disable_jit(),
        jax.transfer_guard("disallow"),
    ):
        np.testing.assert_array_equal(mnnjax.load(graph())(*inputs), expected, strict=True)


@pytest.mark.parametrize(("graph", "inputs"), CASES)
def test_a_model_runs_inside_the_callers_transformations(graph, inputs):
    model, seen = mnnjax.load(graph()), []

    def scaled(factor):
        seen.append(model(*inputs))
        return factor * float(seen[0].sum())

    gradients = jax.jit(jax.vmap(jax.grad(scaled)))(jnp.ones(2))
    np.testing.assert_array_equal(seen[0], model(*inputs))
    assert gradients.tolist() == [seen[0].sum()] * 2


def test_a_traced_input_points_to_to_jax(model):
    with pytest.raises(mnnjax.InputError, match="to_jax"):
        jax.jit(model)(X)
