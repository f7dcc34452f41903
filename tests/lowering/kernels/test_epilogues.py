"""The translation of jaxpr primitives, and which equations the pass fuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded, select
from oracle import noise

from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.kernels.view import LayoutError, View

TARGET = TARGETS[1] if TARGETS else pytest.skip("this CPU has no kernel target", allow_module_level=True)
MAGNITUDES = np.concatenate(
    [np.geomspace(1e-30, 1e38, 1500), np.linspace(0, 100, 8001), [0.5, 2.5, np.inf, np.nan]]
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)


def copy(kernels, x):
    return kernels.pool(x, Window((1, 1), (1, 1), (1, 1), (0, 0), x.shape[1:3]), "max")


def list_epilogues(function, *arrays):
    jaxpr, calls = select(function, arrays, TARGET)
    launches = [launch for call in calls for launch, _ in call.launches]
    left_to_xla = [each.primitive.name for each in jaxpr.eqns if each.primitive.name != "kernel_call"]
    return [str(launch.arguments["output"].epilogue) for launch in launches], left_to_xla


def run_as_epilogue(function):
    x = VALUES.reshape(1, 1, 1, -1)
    assert list_epilogues(lambda kernels, x: function(copy(kernels, x)), x)[1] == []
    return run_guarded(lambda kernels, x: function(copy(kernels, x)), [x], TARGET).ravel()


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        *((getattr(jnp, name), getattr(np, name)) for name in ("exp", "expm1", "log", "log1p", "tanh")),
        (jax.lax.erf, np.vectorize(math.erf)),
        (jax.lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
        (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    ],
)
def test_elementary_functions_are_accurate(function, reference):
    with np.errstate(all="ignore"):
        expected = reference(VALUES.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run_as_epilogue(function), expected, rtol=4e-7, atol=1.2e-38)


@pytest.mark.parametrize(
    "function",
    [
        *(
            jnp.abs,
            jnp.negative,
            jnp.sign,
            jnp.floor,
            jnp.ceil,
            jnp.sqrt,
            jnp.round,
            jax.lax.round,
            jax.nn.relu,
        ),
        lambda x: jnp.minimum(3, x),
        lambda x: jnp.maximum(x, np.nan),
        lambda x: jnp.where((x != 0) & ~(x >= 2) | (x == 7), x, -1),
        lambda x: x.astype(np.int32),
        lambda x: x.astype(np.int8).astype(np.float32),
        lambda x: ((x.view(np.int32) | 1) + 3).astype(np.int8),
        lambda x: (x > 0).astype(np.float32),
        lambda x: x.astype(bool).astype(np.int32),
    ],
)
def test_exact_primitives_match_xla(function):
    np.testing.assert_array_equal(run_as_epilogue(function), function(jnp.asarray(VALUES)), strict=True)


X = noise(1, 13, 10, 16)


def test_a_residual_that_is_computed_later_is_fused():
    def block(kernels, x):
        return jnp.tanh(copy(kernels, x) + noise(16) + copy(kernels, x) * 2)

    assert list_epilogues(block, X) == (["mul", "add add tanh"], [])
    np.testing.assert_allclose(run_guarded(block, [X], TARGET), np.tanh(3 * X + noise(16)), atol=1e-6)


def test_a_value_with_another_user_ends_the_epilogue():
    def fork(kernels, x):
        shared = copy(kernels, x) + 1
        return jnp.sin(shared) + shared * 2

    assert list_epilogues(fork, X) == (["add", "mul add"], ["sin"])
    np.testing.assert_allclose(run_guarded(fork, [X], TARGET), np.sin(X + 1) + 2 * (X + 1), atol=1e-6)


def test_an_operand_that_broadcasts_the_result_is_not_fused():
    def broadcast(kernels, x):
        return copy(kernels, x) + noise(3, 1, 1, 1)

    assert list_epilogues(broadcast, X)[0] == [""]
    np.testing.assert_array_equal(run_guarded(broadcast, [X], TARGET), X + noise(3, 1, 1, 1))


def test_slices_and_concatenations_need_no_copy():
    def swap(kernels, x):
        return jnp.concatenate([-copy(kernels, x[..., 8:]), copy(kernels, x[..., :8])], -1)

    assert list_epilogues(swap, X) == (["neg", ""], [])
    np.testing.assert_array_equal(
        run_guarded(swap, [X], TARGET), np.concatenate([-X[..., 8:], X[..., :8]], -1)
    )


def test_a_slice_without_a_contiguous_axis_is_copied_by_a_kernel():
    def pick(kernels, x):
        return jax.lax.slice_in_dim(copy(kernels, x), 1, 15, 3, axis=3)

    assert list_epilogues(pick, X) == (["", ""], [])
    np.testing.assert_array_equal(run_guarded(pick, [X], TARGET), X[..., 1:15:3])


@pytest.mark.parametrize("axes", [(3,), (2, 3)])
def test_a_reduction_of_the_last_axes_stores_one_element_per_row(axes):
    def reduce(kernels, x):
        y = copy(kernels, x) if kernels else x
        return interleave(y.max(axes), jnp.sqrt((y * y).sum(axes)))

    assert list_epilogues(reduce, X) == (["", "reduce_max", "mul reduce_sum sqrt", "pair"], [])
    np.testing.assert_allclose(run_guarded(reduce, [X], TARGET), reduce(None, X), rtol=1e-6)


def test_a_transposed_addend_is_the_input_of_the_copy():
    def add(kernels, x):
        y = copy(kernels, x)
        return y + y.swapaxes(2, 3)

    x = noise(1, 3, 12, 12)
    assert list_epilogues(add, x) == (["", "add"], [])
    np.testing.assert_array_equal(run_guarded(add, [x], TARGET), x + x.swapaxes(2, 3))


def test_views_match_numpy():
    random = np.random.default_rng(0)
    for _ in range(500):
        array = np.arange(144).reshape(random.permutation([1, 2, 3, 4, 6]))
        axes, slices = (
            random.permutation(5).tolist(),
            [slice(None, None, int(step)) for step in random.integers(1, 3, 2)],
        )
        view, expected = View.of_constant(array).transpose(axes)[slices], array.transpose(axes)[*slices]
        sizes = [size for size in (2, 3, 1, 2) if random.random() < 0.5]
        if expected.size % math.prod(sizes):
            continue
        shape = random.permutation([*sizes, expected.size // math.prod(sizes)]).tolist()
        try:
            view = view.reshape(shape)
        except LayoutError:
            assert not np.shares_memory(expected.reshape(shape), array)
        else:
            offsets = view.offset + np.tensordot(view.strides, np.indices(shape), 1)
            np.testing.assert_array_equal(offsets, expected.reshape(shape))


def test_a_view_cannot_exceed_its_buffer():
    with pytest.raises(IndexError, match="exceeds a buffer of 12 elements"):
        View("buffer", 12, np.dtype(np.float32), (3, 4), (4, 1), offset=1)


def interleave(first, second):
    halves = jnp.concatenate([first, second], -1).reshape(*first.shape[:-1], 2, -1)
    return halves.swapaxes(-1, -2).reshape(*first.shape[:-1], -1)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("width", [3, 29])
def test_a_channel_shuffle_needs_no_copy(target, width):
    x, weight = noise(1, 13, 10, 2 * width), noise(width, width)
    x[0, 1, 2, 0] = np.nan

    def shuffle(kernels, x):
        product = kernels.matmul(x[..., width:], weight) if kernels else x[..., width:] @ weight
        return interleave(x[..., :width], 2 * product)

    assert list_epilogues(shuffle, x) == (["mul pair"], [])
    np.testing.assert_allclose(run_guarded(shuffle, [x], target), shuffle(None, x), atol=1e-5)


def test_an_empty_channel_shuffle_is_no_kernel():
    def shuffle(kernels, x):
        return jnp.concatenate([x, x], 1).reshape(0, 2, 3).swapaxes(1, 2)

    assert list_epilogues(shuffle, noise(0, 3))[0] == []


def test_a_channel_shuffle_of_shared_halves_is_one_copy():
    def shuffle(kernels, x):
        shared = copy(kernels, x)
        return interleave(shared[..., 8:], shared[..., :8])

    assert list_epilogues(shuffle, X) == (["", "pair"], [])
    np.testing.assert_array_equal(run_guarded(shuffle, [X], TARGET), interleave(X[..., 8:], X[..., :8]))
