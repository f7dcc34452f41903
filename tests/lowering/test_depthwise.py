import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import noise
from samples import run_in_new_process

from mnnjax.lowering.algorithms.depthwise import convolve_differentiably, sum_products
from mnnjax.lowering.algorithms.windows import Window

WINDOW = Window(kernel=(3, 2), strides=(2, 1), dilations=(1, 3), padding_low=(0, 0), outputs=(3, 4))
X, WEIGHT = noise(2, 7, 7, 5), noise(6, 5)


def differentiate(function):
    return jax.grad(lambda x, weight: jnp.sin(function(x, weight)).sum(), (0, 1))


TRANSFORMATIONS = {
    "grad": lambda f: differentiate(f)(X, WEIGHT),
    "jvp": lambda f: jax.jvp(f, (X, WEIGHT), (X**2, WEIGHT**2)),
    "jvp of grad": lambda f: jax.jvp(differentiate(f), (X, WEIGHT), (X**2, WEIGHT**2)),
    "grad of grad": lambda f: differentiate(lambda *args: sum(map(jnp.mean, differentiate(f)(*args))))(
        X, WEIGHT
    ),
    "grad of vmap": lambda f: differentiate(jax.vmap(f, (0, None)))(X[:, None], WEIGHT),
    "vmap of grad": lambda f: jax.vmap(differentiate(f), (None, 2))(X, np.stack([WEIGHT, -WEIGHT], 2)),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations_match_those_of_the_plain_sum(transform):
    actual = jax.jit(lambda: transform(lambda x, weight: convolve_differentiably(x, weight, WINDOW)))()
    expected = jax.jit(lambda: transform(lambda x, weight: sum_products(WINDOW.taps(x), weight)))()
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert left.shape == right.shape and np.linalg.norm(left - right) < 1e-5 * np.linalg.norm(right)


def test_sharded_gradients_match_one_device():
    code = """
        import jax, numpy as np, mnnjax
        from jax.sharding import NamedSharding, PartitionSpec as P
        from oracle import noise

        builder = mnnjax.GraphBuilder()
        y = builder.conv(builder.input("x", (-1, 4, 6, 6)), noise(4, 1, 3, 3), pad=1, group=4, name="y")
        fn, params = mnnjax.load(builder.build(y)).to_jax()
        x, mesh = noise(4, 4, 6, 6), jax.make_mesh((2,), ("batch",))
        gradient = jax.grad(lambda params, x: (fn(params, {"x": x})["y"] ** 2).sum())
        expected = gradient(params, x)["y"]["weight"]
        x = jax.device_put(x, NamedSharding(mesh, P("batch")))
        mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
        for function in gradient, mapped:
            actual = np.asarray(jax.jit(function)(params, x)["y"]["weight"])
            print(np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected))
    """
    assert run_in_new_process(code, JAX_NUM_CPU_DEVICES="2").split() == ["True"] * 2
