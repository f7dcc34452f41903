"""Packed weights. Each layout of each weight is computed once, and shared by all the programs that use it."""

import math
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from mnnjax.frontend.io.derivation import derive
from mnnjax.frontend.io.memory import BlockAllocator
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.view import View

_packed: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
_allocator = BlockAllocator()


def allocate_floats(*shape: int) -> np.ndarray:
    return _allocator.allocate(4 * math.prod(shape)).view(np.float32).reshape(shape)


def get_packed(weight: np.ndarray, pack: Callable[..., np.ndarray], *options: Hashable) -> View:
    """Return `pack(weight, *options)`, which is only computed if no program holds it already."""
    return View.of_constant(derive(_intern_packed, weight, pack, *options))


def _intern_packed(weight: np.ndarray, pack: Callable[..., np.ndarray], *options: Hashable) -> np.ndarray:
    in_memory_order = weight.ravel("K")
    key = xxhash.xxh3_128_digest(in_memory_order.data), weight.shape, weight.strides, pack, options
    if (packed := _packed.get(key)) is None:
        packed = _packed.setdefault(key, pack(weight, *options))
    return packed


def pack_panels(weight: np.ndarray, panel: Panel, lanes: int, first_group: int = 0) -> np.ndarray:
    """Rearrange [group, channel, depth...] to [group, panel, depth, lane], in vectors of `lanes` floats.

    The groups before `first_group` are left for the caller to fill.
    """
    group_count, channel_count, *depth_shape = weight.shape
    channels = np.reshape(panel.list_channels(channel_count), (-1, panel.vector_count * panel.lanes))
    channels = np.pad(channels, [(0, 0), (0, lanes - panel.lanes)], "edge")
    panel_count, width = channels.shape
    packed = allocate_floats(first_group + group_count, panel_count, *depth_shape, width)
    # Panels of consecutive channels need no gather.
    count = channel_count // width if width == panel.width else 0
    consecutive = weight[:, : count * width].reshape(group_count, count, width, *depth_shape)
    packed[first_group:, :count] = np.moveaxis(consecutive, 2, -1)
    for index in range(count, panel_count):
        packed[first_group:, index] = np.moveaxis(weight[:, channels[index]], 1, -1)
    return packed.reshape(len(packed), panel_count, -1, width)


def to_words(integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`, and join runs along the last axis into 32-bit words, which are typed as floats."""
    return integers.astype(dtype, order="C").view(np.float32)
