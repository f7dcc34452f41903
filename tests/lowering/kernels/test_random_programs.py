"""The selection pass on random programs with shared values, views and concatenations, against JAX."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded
from oracle import noise

from mnnjax.lowering.algorithms.formulas import divide, prevent_contraction
from mnnjax.lowering.algorithms.windows import Window


def apply_random_step(random, kernels, values):
    """`kernels` is None for the reference."""
    x = values[-1] if random.random() < 0.7 else values[random.integers(len(values))]
    peers = [value for value in values if value.shape == x.shape]
    other, axis = peers[random.integers(len(peers))], int(random.integers(4))
    match random.integers(15):
        case 0:
            weight = noise(x.shape[-1], int(random.choice([1, 3, 8, 20]))) / x.shape[-1]
            return kernels.matmul(x, weight) if kernels else x @ weight
        case 1:
            return kernels.matmul(x, other.mT) / 9 if kernels else x @ other.mT / 9
        case 2:
            window = Window((1, 1), (1, 1), (1, 1), (0, 0), x.shape[1:3])
            return kernels.pool(x, window, "sum") if kernels else x
        case 3:
            return jnp.maximum(x, other) - x * 0.5
        case 4:
            return jnp.tanh(x + noise(*(size if random.random() < 0.5 else 1 for size in x.shape)))
        case 5:
            return x * other[tuple(slice(1 if random.random() < 0.5 else None) for _ in range(4))]
        case 6:
            return x.transpose(random.permutation(4))
        case 7:
            return x.reshape([x.shape[index] for index in random.permutation(4)])
        case 8:
            return x[*[slice(None)] * axis, x.shape[axis] // 3 :: random.integers(1, 3)]
        case 9:
            return jnp.concatenate([x, other], axis) if x.size < 5000 else jnp.array_split(x, 2, axis)[0]
        case 10:
            return x - jnp.max(other, tuple(range(axis, 4)), keepdims=True)
        case 11:
            return divide(x, jnp.sqrt(jnp.sum(prevent_contraction(x * x), -1, keepdims=True) + 1))
        case 12:  # each row's sum, broadcast along its own axes or along others
            sums = jnp.tanh(jnp.sum(x, -1) * noise(*x.shape[:-1]) / 4)
            return x * (sums[:, :, None] if x.shape[-1] == x.shape[-2] else sums[..., None])
        case 13:
            return prevent_contraction(x) - jnp.mean(x, axis, keepdims=True)
    return jnp.pad(x, [(1, 0) if index == axis else (0, 0) for index in range(4)], constant_values=2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_EXAMPLES", "10"))))
def test_random_program(seed, monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.selection.select._MIN_SIZE", 1)

    def program(kernels, x):
        random, weight = np.random.default_rng(seed), noise(9, 16) / 3
        values = [kernels.matmul(x, weight) if kernels else x @ weight]
        for _ in range(14):
            values.append(apply_random_step(random, kernels, values))
        return jnp.concatenate([values[index].ravel() for index in (-1, random.integers(len(values)))])

    x = noise(2, 3, 16, 9)
    expected = np.asarray(program(None, jnp.asarray(x)))
    actual = run_guarded(program, [x], TARGETS[seed % len(TARGETS)])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max())
