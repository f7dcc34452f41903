"""Determinants, singular values and spectra, without LAPACK: its calls tie a program to one jaxlib."""

from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.control.iteration import fori_loop
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, elementwise_op, op

_JACOBI_SWEEPS = 16  # convergence is quadratic: float32 needs under 10 for hundreds of columns


@elementwise_op("Det")
def determinant(call: Call, x: Tensor) -> Array:
    """Gaussian elimination with partial pivoting, on all matrices at once."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise GraphError(f"expected square matrices, got {x}")
    xp, size = call.xp, x.shape[-1]
    call.flops = 2 * size * x.size
    rows = xp.arange(size)[:, None]

    def eliminate(step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, product = state
        heights = xp.where(rows >= step, abs(matrix[..., step][..., None]), -1)
        chosen = xp.argmax(heights, -2, keepdims=True)
        pivot_row = xp.take_along_axis(matrix, chosen, -2)
        matrix = xp.where(rows == chosen, matrix[..., step, :][..., None, :], matrix)
        pivot = pivot_row[..., step][..., None]
        factors = xp.where(rows > step, matrix[..., step][..., None] / xp.where(pivot == 0, 1, pivot), 0)
        return matrix - factors * pivot_row, product * xp.where(chosen == step, pivot, -pivot)[..., 0, 0]

    ones = xp.ones(x.shape[:-2], np.float32)
    return fori_loop(call, size, eliminate, (x.dense.astype(np.float32), ones))[1] if size else ones


@op("Svd")
def singular_value_decomposition(call: Call, x: Tensor) -> list[Array]:
    """(w, u, vt) with a value per column, largest first, by Jacobi rotations of disjoint pairs of columns."""
    if x.ndim != 2 or x.size == 0:
        raise GraphError(f"expected a matrix that is not empty, got {x}")
    xp, (height, width) = call.xp, x.shape
    half = (width + 1) // 2
    rounds = _JACOBI_SWEEPS * (2 * half - 1)
    call.flops = 6 * rounds * width * (height + width)

    def rotate(_: Any, columns: Array) -> Array:
        a, b = columns[:half], columns[half:][::-1]
        aa, bb, ab = (xp.sum(p[:, :height], 1, keepdims=True) for p in (a * a, b * b, a * b))
        settled = abs(ab) <= np.finfo(np.float32).eps * xp.sqrt(aa) * xp.sqrt(bb)
        ratio = (bb - aa) / xp.where(settled, 1, 2 * ab)
        tangent = xp.where(settled, 0, xp.copysign(1 / (abs(ratio) + xp.hypot(ratio, 1)), ratio))
        cosine = 1 / xp.hypot(tangent, 1)
        turned = xp.concatenate([cosine * (a - tangent * b), (cosine * (b + tangent * a))[::-1]])
        return xp.concatenate([turned[:1], xp.roll(turned[1:], 1, 0)])  # a round-robin tournament

    columns = xp.concatenate([x.dense.T.astype(np.float32), xp.eye(width, dtype=np.float32)], 1)
    columns = fori_loop(call, rounds, rotate, xp.pad(columns, [(0, width % 2), (0, 0)]))[:width]
    values = xp.sqrt(xp.sum(xp.square(columns[:, :height]), 1))
    order = xp.argsort(-values, stable=True)
    values, columns = values[order], columns[order]
    return [values, columns[:, :height].T / xp.where(values == 0, 1, values), columns[:, height:]]


@op("Stft", params=s.Stft, batch_rule=batch_rules.first_axis)
def short_time_fourier_transform(call: Call[s.Stft], signal: Tensor, hop: Tensor, window: Tensor) -> Array:
    """[batch, samples, 1 or 2 parts] to [batch, frames, bins, 2]. MNN's `abs` field means one-sided."""
    xp, step, size = call.xp, hop.ints()[0], window.size
    for name, value in (("n_fft", size), ("hop_length", step)):
        if getattr(call.params, name) not in (0, value):
            raise GraphError(f"expected {name}={value}, as the inputs say, got {getattr(call.params, name)}")
    if signal.ndim < 2 or signal.shape[2:] not in ((), (1,), (2,)):
        raise GraphError(f"expected a signal of shape [batch, samples, 1 or 2], got {signal}")
    length = signal.shape[1]
    if step < 1 or size < 1 or (isinstance(length, int) and length < size):
        raise GraphError(f"expected a positive hop and a window within {signal}, got {step} and {size}")
    real = signal.shape[2:] != (2,)
    data = signal.dense
    samples = data.reshape(signal.shape[:2]) if real else data[..., 0] + 1j * data[..., 1]
    positions = xp.arange((length - size) // step + 1)[:, None] * step + xp.arange(size)
    frames = xp.take(samples, positions, 1, mode="clip") * window.dense.reshape(size)
    call.flops = 5 * frames.size * size.bit_length()
    one_sided = call.params.magnitude
    spectra = xp.fft.rfft(frames) if real and one_sided else xp.fft.fft(frames)
    spectra = spectra[..., : size // 2 + 1] if one_sided else spectra
    return xp.stack([spectra.real, spectra.imag], -1)
