"""Generated shapes for the kernels' tests, and float64 references. Set KERNEL_EXAMPLES for a longer run."""

import os
from itertools import product

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from mnnjax.lowering.algorithms.windows import Window

seeded = settings(
    max_examples=int(os.environ.get("KERNEL_EXAMPLES", "10")),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
CHANNELS = st.sampled_from([17, 8, 3, 1, 2, 5, 12, 16, 24, 33, 70])


def draw_window(data, rank=2, max_step=3, max_taps=8):
    """Return input sizes and a window, which may be larger than the input or lie in its padding."""
    axes = []
    for _ in range(rank):
        size, taps = data.draw(st.integers(1, 40 // rank)), data.draw(st.integers(1, max_taps))
        stride, dilation = (data.draw(st.integers(1, max_step)) for _ in range(2))
        before, after = (data.draw(st.integers(-1, 4)) for _ in range(2))
        output_count = max((size + before + after - (taps - 1) * dilation - 1) // stride + 1, 1)
        axes.append((size, taps, stride, dilation, before, output_count))
    sizes, *fields = zip(*axes, strict=True)
    return sizes, Window(*fields)


def list_taps(x, window, fill=0):
    """The float64 inputs of each tap, in row-major order."""
    margin = 64
    padded = np.pad(
        x.astype(float), [(0, 0), *[(margin, margin)] * (x.ndim - 2), (0, 0)], constant_values=fill
    )
    for tap in product(*map(range, window.kernel)):
        axes = zip(tap, window.dilations, window.padding_low, window.strides, window.outputs, strict=True)
        indices = [
            margin + k * dilation - pad + stride * np.arange(count)
            for k, dilation, pad, stride, count in axes
        ]
        yield padded[:, *np.ix_(*indices)]


def convolve_in_float64(x, weight, window):
    group_count = x.shape[-1] // weight.shape[1]
    patches = np.stack([tap.reshape(*tap.shape[:-1], group_count, -1) for tap in list_taps(x, window)], -1)
    filters = weight.reshape(group_count, -1, weight.shape[1], patches.shape[-1])
    return np.einsum("...gct,gfct->...gf", patches, filters).reshape(*patches.shape[:-3], -1)
