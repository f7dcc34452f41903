"""Memory for files, weights and graphs."""

import ctypes
import gc
import mmap
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from mnnjax.frontend.io.background import submit_task

ALIGNMENT = 64  # XLA adopts a buffer aligned like this, and copies any other
_HUGE_PAGE_BYTES = 2 << 20
_BLOCK_BYTES = 16 << 20  # NumPy asks for huge pages for blocks like these, which fill five times faster
_OBJECT_HEADER_BYTES = object.__basicsize__
_read_address = ctypes.c_size_t.from_address


def allocate_aligned(size: int) -> np.ndarray:
    """Two threads touch the pages of more than a block: getting them costs more than filling them."""
    alignment = _HUGE_PAGE_BYTES if size >= _BLOCK_BYTES else ALIGNMENT
    block = np.empty(size + alignment, np.uint8)
    block = block[-block.ctypes.data % alignment :][:size]
    if size > _BLOCK_BYTES:
        first, second = np.array_split(block[:: mmap.PAGESIZE], 2)
        with ThreadPoolExecutor(1) as pool:
            finish = submit_task(pool, lambda: second.fill(0))
            first.fill(0)
            finish()
    return block


class BlockAllocator:
    """Allocates many arrays in few blocks of huge pages. A block is freed with the last of its arrays."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        """Arrays whose `sizes` are known in advance share one block."""
        self._free = allocate_aligned(sum(size + ALIGNMENT for size in sizes))
        self._lock = threading.Lock()

    def allocate(self, size: int) -> np.ndarray:
        with self._lock:
            if len(self._free) < size:
                self._free = allocate_aligned(max(size, _BLOCK_BYTES))
            data, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return np.frombuffer(data.data, np.uint8)  # the memoryview makes this array the base of its views

    def read(self, file: Any, size: int) -> np.ndarray:
        """Return the file's next `size` bytes."""
        if file.readinto((data := self.allocate(size)).data) != size:
            raise EOFError("the file ends early")
        return data


def get_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data` five times faster. NumPy's C interface has it after the object's header."""
    return _read_address(id(array) + _OBJECT_HEADER_BYTES).value


def to_aligned(array: np.ndarray) -> np.ndarray:
    """Return `array` if it is row-major and aligned, or else such a copy."""
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = allocate_aligned(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """For work that creates many lasting objects, each few thousand of which would start a collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
