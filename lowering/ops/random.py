"""Random tensors.

MNN restarts its generator in every op on every call, so its noise is a constant. We draw the same constant
as its Linux builds, which keeps a model a pure function and its results comparable with MNN's. MNN reads
every nonzero seed as 1; here each seed selects its own sequence.
"""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.frontend.graph import Weight
from mnnjax.lowering.interpreter import Array, Call, Tensor, at_least, is_symbolic, op

_LEHMER_MULTIPLIER, _LEHMER_MODULUS = 16807, 2**31 - 1


def _draw_uniform(count: int, seeds: tuple[int, int]) -> np.ndarray:
    """Return floats in [0, 1) from C++'s `mt19937`, or from `minstd_rand0` if both `seeds` are 0."""
    if any(seeds):
        generator = np.random.RandomState(seeds if seeds[1] else seeds[0])
        fractions = generator.randint(0, 2**32, count, np.uint32) / 2**32
    else:
        states = np.array([_LEHMER_MULTIPLIER], np.int64)
        while len(states) < count:  # state n is the multiplier to the power n
            states = np.append(states, states * states[-1] % _LEHMER_MODULUS)
        fractions = (states[:count] - 1) / 2**31
    return np.minimum(fractions.astype(np.float32), np.nextafter(np.float32(1), 0))


def _draw_normal(count: int, seeds: tuple[int, int]) -> np.ndarray:
    """Marsaglia's polar method. Each point yields two values with probability pi/4, so these are plenty."""
    points = (2 * _draw_uniform(2 * count + 64, seeds) - 1).reshape(-1, 2)
    squares = (points * points).sum(1)
    inside = (squares > 0) & (squares <= 1)
    points, squares = points[inside], squares[inside, None]
    return (points[:, ::-1] * np.sqrt(-2 * np.log(squares) / squares)).ravel()[:count]


@dataclass(frozen=True)
class _Noise:
    is_normal: bool
    seeds: tuple[int, int]
    low: float
    high: float
    dtype: np.dtype

    def draw(self, count: int) -> np.ndarray:
        low, high = np.float32(self.low), np.float32(self.high)
        draw, scale = (_draw_normal, high) if self.is_normal else (_draw_uniform, high - low)
        spread = draw(count, self.seeds) * scale
        return (spread + low).astype(self.dtype)

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        """A shorter sequence is a prefix of a longer one, so the sizes of a generic program share draws."""
        count = math.prod(shape)
        return _draw_cached(self, 1 << count.bit_length())[:count].reshape(shape)


_draw_cached = functools.lru_cache(8)(_Noise.draw)


@op("RandomUniform", "RandomNormal", params=s.Random)
def random(call: Call[s.Random], shape: Tensor) -> Array:
    """For RandomNormal, `low` is the mean and `high` the standard deviation."""
    params, dims, dtype = call.params, tuple(shape.ints()), runtime_dtype(call.params.dtype)
    normal, seeds = call.node.op == "RandomNormal", (params.seed % 2**32, params.seed2 % 2**32)
    if any(not at_least(size, 0) for size in dims) or not (normal or params.low < params.high):
        raise GraphError(f"expected sizes >= 0 and low < high, got {dims}, {params.low} and {params.high}")
    noise = _Noise(normal, seeds, params.low, params.high, dtype)
    if is_symbolic(*dims):
        if call.interpreter.bind_size is None:
            raise UnsupportedError("its noise is drawn at compile time, so its shape can't be symbolic")
        kernels = call.interpreter.kernels
        return kernels.fill_on_host(noise, dims, dtype) if kernels else jnp.zeros(dims, dtype)
    call.options.limits.check("tensor_bytes", math.prod(dims) * 32, "drawing its values")

    def draw() -> np.ndarray:
        return noise.draw(math.prod(dims)).reshape(dims)

    return draw() if call.xp is np else call.prepare_weight(Weight(dims, dtype, draw))
