"""Dense arrays to and from MNN's channel-packed buffers."""

from typing import Any

from mnnjax.frontend.errors import InputError


def pack(dense: Any, *, batch_first: bool = True, lanes: int = 4) -> Any:
    """Pack channels into blocks, as in MNN's NC4HW4 buffers.

    Args:
        dense: A NumPy or JAX array [N, C, ...].
        batch_first: False puts the channel blocks outermost, as MNN has done since 1.2.2.
        lanes: Channels per block: 8 or 16 in the Session buffers of MNN's AVX backends.

    Returns:
        [N, ceil(C / lanes), ..., lanes], padded with zeros. A rank below 2 raises InputError.
    """
    if dense.ndim < 2:
        raise InputError(f"expected batch and channel axes, got the shape {dense.shape}")
    xp = dense.__array_namespace__()
    batch, channels, *spatial = dense.shape
    padding = -channels % lanes
    padded = xp.pad(dense, [(0, 0), (0, padding), *[(0, 0)] * len(spatial)])
    packed = xp.moveaxis(padded.reshape(batch, (channels + padding) // lanes, lanes, *spatial), 2, -1)
    return packed if batch_first else xp.swapaxes(packed, 0, 1)


def unpack(packed: Any, shape: tuple[int, ...], *, batch_first: bool = True, lanes: int = 4) -> Any:
    """Invert `pack`: return the array of `shape`. Raises InputError if `packed` has the wrong size."""
    if len(shape) < 2:
        raise InputError(f"unpacking needs batch and channel axes, but the shape is {shape}")
    xp = packed.__array_namespace__()
    batch, channels, *spatial = shape
    blocks = (channels + lanes - 1) // lanes
    stored = (*((batch, blocks) if batch_first else (blocks, batch)), *spatial, lanes)
    try:
        packed = packed.reshape(stored)
    except TypeError, ValueError:
        raise InputError(f"expected {tuple(shape)} packed as {stored}, got {packed.size} values") from None
    packed = packed if batch_first else xp.swapaxes(packed, 0, 1)
    return xp.moveaxis(packed, -1, 2).reshape(batch, blocks * lanes, *spatial)[:, :channels]
