import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, mnn_outputs, noise
from samples import classifier, reshaped_by_input, run_in_new_process, sized_by_data

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.runtime import demo

X = noise(4, 3, 6, 6)


@pytest.fixture(scope="module")
def model():
    """It has a batch of 1 baked in, and gets four rows."""
    return mnnjax.load(classifier(1))


def test_params_are_the_weights_under_their_op_names(model):
    assert jax.tree.map(np.shape, model.to_jax()[1]) == {
        "conv1": {"weight": (8, 3, 3, 3), "bias": (8,)},
        "shift": {"value": (1, 8, 1, 1)},
        "conv2": {"weight": (16, 8, 3, 3), "bias": (16,)},
        "head": {"value": (16, 4)},
    }


def test_it_agrees_with_run_plain_and_under_jit_and_vmap(model):
    (fn, params), expected = model.to_jax(), model(X)
    assert_close(np.asarray(fn(params, {"x": X.astype(np.float64)})["y"]), expected)
    assert_close(np.asarray(jax.jit(fn)(params, {"x": X})["y"]), expected)
    assert_close(np.asarray(jax.vmap(fn, (None, 0))(params, {"x": X[:, None]})["y"][:, 0]), expected)


def test_a_first_axis_is_read_as_run_reads_it():
    b = GraphBuilder()
    merged = b.op("Reshape", b.input("x", (1, 2)), [1, -1])
    graph = b.build(b.op("Softmax", merged, params=s.Axis(axis=1), name="y"))
    for batch in ("rows", "whole"):
        model = mnnjax.load(graph, batch=batch)
        assert_close(np.asarray(model.to_jax()[0]({}, {"x": noise(3, 2)})["y"]), model(noise(3, 2)))
    with pytest.raises(mnnjax.InputError, match='batch="rows"'):
        mnnjax.load(graph).to_jax()[0]({}, {"x": noise(3, 2)})


def test_it_maps_over_params_too():
    fn, params = (model := mnnjax.load(classifier())).to_jax()
    heads = jnp.stack([params["head"]["value"], -params["head"]["value"]])
    both = jax.vmap(lambda head: fn({"head": {"value": head}}, {"x": X})["y"])(heads)
    assert_close(np.asarray(both), np.stack([model(X), -model(X)]))


def test_gradients_match_finite_differences(model):
    fn, params = model.to_jax()

    def loss(point):
        return jnp.sin(fn(point[0], {"x": point[1]})["y"]).sum()

    leaves, tree = jax.tree.flatten((params, X))
    for position, gradient in enumerate(jax.tree.leaves(jax.jit(jax.grad(loss))((params, X)))):
        gradient, step = np.asarray(gradient), 1e-3
        direction = gradient / np.linalg.norm(gradient)
        ends = [
            float(
                loss(
                    tree.unflatten(
                        [
                            *leaves[:position],
                            np.asarray(leaves[position]) + move * direction,
                            *leaves[position + 1 :],
                        ]
                    )
                )
            )
            for move in (step, -step)
        ]
        assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(np.linalg.norm(gradient), rel=0.01)


def test_a_fine_tune_lowers_the_loss_and_mnn_runs_the_result(tmp_path):
    model, (images, labels) = mnnjax.load(demo.MODEL_PATH), demo.samples()
    images = 1 - images  # inverted digits, which the model has never seen
    fn, params = model.to_jax(["logits"])
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params, state):
        def loss(params):
            logits = fn(params, {"image": images})["logits"].reshape(-1, 10)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = jax.jit(optimizer.init)(params), []
    for _ in range(40):
        params, state, value = step(params, state)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 4
    model.with_params(params).save(tmp_path / "tuned.mnn")
    tuned = np.asarray(model.to_jax()[0](params, {"image": images})["probabilities"])
    assert_close(mnn_outputs(tmp_path / "tuned.mnn", {"image": images})["probabilities"], tuned, 1e-4)


def test_constants_that_decide_shapes_are_not_params():
    b = GraphBuilder()
    x = b.op("GatherV2", b.constant(noise(9, 4), name="table"), b.input("ids", (3,), np.int32))
    sizes = b.op("Cast", b.op("Shape", x), params=s.Cast(target=s.DataType.FLOAT))
    sizes = b.op("Cast", b.binary("MUL", sizes, [2.0, 0.5]), params=s.Cast(target=s.DataType.INT32))
    y = b.binary("MUL", b.op("Reshape", x, sizes, params=s.Reshape()), 2.0, name="y")
    fn, params = mnnjax.load(b.build(y)).to_jax()
    assert list(params) == ["table"]
    gradient = jax.grad(lambda params: fn(params, {"ids": [1, 1, 5]})["y"].sum())(params)
    assert np.asarray(gradient["table"]["value"])[:, 0].tolist() == [0, 4, 0, 0, 0, 2, 0, 0, 0]


def test_the_hosts_settings_do_not_reach_the_function(model):
    fn, params = model.to_jax()
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        x = jnp.asarray(X, np.float64)
        y, gradient = jax.jit(jax.value_and_grad(lambda x: fn(params, {"x": x})["y"].sum()))(x)
    assert (y.dtype, gradient.dtype) == (np.float32, np.float64)
    assert float(y) == pytest.approx(model(X).sum(), rel=1e-4)


def test_a_graph_that_is_not_static_names_the_op_and_the_way_out():
    model = mnnjax.load(reshaped_by_input())
    with pytest.raises(mnnjax.Error, match=r"Reshape 'y'.*\['shape'\] with pinned="):
        model.to_jax()[0]({}, {"x": noise(12), "shape": [3, 4]})
    assert model.to_jax(pinned={"shape": [3, 4]})[0]({}, {"x": noise(12)})["y"].shape == (3, 4)
    with pytest.raises(mnnjax.Error, match=r"Range 'steps'.*outputs=\['Reduction0'\]"):
        mnnjax.load(sized_by_data()).to_jax()[0]({}, {"x": np.ones(100, int)})


@pytest.mark.parametrize(
    ("params", "feeds", "message"),
    [
        ({"conv_1": {}}, {"x": X}, "did you mean 'conv1'"),
        ({"conv1": {"kernel": X}}, {"x": X}, "keys among"),
        ({"conv1": {"bias": np.zeros(3)}}, {"x": X}, r"f32\[8\], got the shape \[3\]"),
        ({}, {"image": X}, "no input 'image'"),
        ({}, {"x": X[0]}, "add the batch axis"),
        ({}, X, "expected a dict of arrays"),
    ],
)
def test_wrong_arguments_are_explained(model, params, feeds, message):
    with pytest.raises(mnnjax.Error, match=message):
        model.to_jax()[0](params, feeds)


def test_a_batch_spreads_over_several_devices():
    code = """
        import jax, numpy as np, mnnjax, oracle, samples
        from jax.sharding import AxisType, NamedSharding, PartitionSpec

        x = oracle.noise(8, 3, 6, 6)
        for batch, kind in ((None, AxisType.Auto), (1, AxisType.Explicit)):
            model = mnnjax.load(samples.classifier(batch))
            fn, params = model.to_jax()
            mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
            feeds = {"x": jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))}
            y = fn(params, feeds)["y"]
            oracle.assert_close(np.asarray(y), model(x))
            with jax.set_mesh(mesh):
                gradient = jax.jit(jax.grad(lambda p, feeds: fn(p, feeds)["y"].sum()))(params, feeds)
                oracle.assert_close(model(x[:2]), np.asarray(y)[:2])
            assert np.asarray(gradient["conv2"]["bias"]).any()
            print([shard.data.shape for shard in y.addressable_shards])
    """
    assert run_in_new_process(code, JAX_NUM_CPU_DEVICES="4").splitlines() == [str([(2, 4)] * 4)] * 2


@pytest.mark.parametrize("size", [4, 12])  # below and above the limit for gathering patches
def test_convolution_gradients_match_xla(size):
    fn, params = mnnjax.load(classifier()).to_jax(["conv1"])
    x, weight = noise(2, 3, size, size), params["conv1"]["weight"]

    def convolve(weight, x):
        return fn({"conv1": {"weight": weight, "bias": jnp.zeros(8)}}, {"x": x})["conv1"]

    def convolve_with_xla(weight, x):
        return jax.lax.conv(x, weight, (1, 1), "SAME")

    def compute_gradients(function):
        return jax.jit(jax.grad(lambda *args: (function(*args) ** 2).sum(), (0, 1)))(weight, x)

    for actual, expected in zip(*map(compute_gradients, (convolve, convolve_with_xla)), strict=True):
        assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


def test_image_smaller_than_kernel_avoids_xla_convolution():
    model, x = mnnjax.load(classifier()), noise(16, 3, 2, 9)
    fn, params = model.to_jax(["conv1"])
    assert "stablehlo.convolution" not in jax.jit(fn).lower(params, {"x": x}).as_text()
    assert_close(np.asarray(fn(params, {"x": x})["conv1"]), model.run({"x": x}, ["conv1"])["conv1"])
