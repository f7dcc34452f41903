"""Our own CPU devices, and weights on them, held once however many programs use them.

A device of our own runs a call on the caller's thread, has the thread count that we ask for, and leaves
the host program's JAX backends alone.
"""

import os
import threading
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
import xxhash
from jaxlib import xla_client

from mnnjax.frontend.io.memory import allocate_aligned
from mnnjax.runtime.cores import get_core_count

_POOL_SIZE = "PJRT_NPROC"  # the only way to size a client's thread pool; read once, as it is made

_devices: dict[tuple[int, int], jax.Device] = {}
_devices_lock = threading.Lock()
_buffers: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()
_buffers_by_address: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()


def cpu(threads: int | None = None, lane: int = 0) -> jax.Device:
    """A device that computes on this many threads, by default one per core. Lanes share no threads."""
    threads = min(threads or get_core_count(), get_core_count())
    with _devices_lock:
        if (threads, lane) not in _devices:
            hosts_size = os.environ.get(_POOL_SIZE)
            os.environ[_POOL_SIZE] = str(threads)
            try:
                client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
                (_devices[threads, lane],) = client.devices()
            finally:
                del os.environ[_POOL_SIZE]
                os.environ.update({} if hosts_size is None else {_POOL_SIZE: hosts_size})
        return _devices[threads, lane]


def _address(array: np.ndarray) -> tuple:
    return array.ctypes.data, array.shape, array.dtype


def intern_weight(array: np.ndarray) -> np.ndarray:
    """Return a 64-byte-aligned copy of `array`, deduplicated by content, that XLA uses without copying."""
    if array.flags.c_contiguous and (known := _buffers_by_address.get(_address(array))) is not None:
        return known
    data = allocate_aligned(array.nbytes)
    copy = data.view(array.dtype).reshape(array.shape)
    copy[...] = array
    shared = _buffers.setdefault((array.shape, array.dtype, xxhash.xxh3_128_digest(data.data)), copy)
    _buffers_by_address[_address(shared)] = shared
    return shared
