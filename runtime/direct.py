"""Runs a program that consists of kernels alone. XLA would only add time to compile it and to call it."""

import struct
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax.frontend.io.memory import get_address
from mnnjax.lowering.kernels.execution.arenas import acquire_arena, free_arenas_with, release_arena
from mnnjax.lowering.kernels.execution.handler import BufferIndex, HostArrays
from mnnjax.lowering.kernels.execution.linker import LaunchTable
from mnnjax.lowering.kernels.execution.runner import load_runner
from mnnjax.lowering.kernels.execution.thread_pool import acquire_pool, release_pool
from mnnjax.runtime.cores import get_core_count
from mnnjax.runtime.host_arrays import create_host_arrays

if TYPE_CHECKING:
    from mnnjax.lowering.tracing import Traced


class DirectExecutable:
    """A launch table of one entry, with the interface of `Executable`. Calls may run side by side."""

    def __init__(
        self, launches: LaunchTable, host_arrays: HostArrays, arena_bytes: int, threads: int | None
    ) -> None:
        self._launches, self._host_arrays, self._arena_bytes = launches, host_arrays, arena_bytes
        self._max_threads = threads
        self._table: np.ndarray | None = None
        self._load_lock = threading.Lock()
        free_arenas_with(self)

    @staticmethod
    def compile(traced: Traced, threads: int | None, target_name: str | None = None) -> DirectExecutable:
        """Code for an export, whose instruction set is `target_name`, isn't loaded."""
        from mnnjax.lowering.kernels import assembler

        assert traced.target and traced.host_arrays
        launches = assembler.build_launch_table(traced.custom_calls, traced.target)
        executable = DirectExecutable(
            launches, traced.host_arrays, traced.custom_calls[0].arena_bytes, threads
        )
        if not target_name:
            executable.load(threads)
        return executable

    def get_constructor_arguments(self) -> tuple[Any, ...]:
        return self._launches, self._host_arrays, self._arena_bytes, self._max_threads

    def load(self, threads: int | None) -> None:
        """Load the machine code, unless that is done, for calls on at most `threads` threads."""
        with self._load_lock:
            if self._table is not None:
                return
            self._thread_count = min(filter(None, (self._max_threads, threads, get_core_count())))
            self._run_launches = load_runner(self._launches.runtime)
            array_count = len(self._host_arrays.input_types) + len(self._host_arrays.result_types)
            self._pack_addresses = struct.Struct(f"{BufferIndex.HOST_ARRAYS + array_count}P").pack
            table = self._launches.link()
            self._entry, self._table = table[table[0] :].ctypes.data, table

    @property
    def scratch_bytes(self) -> int:
        """The memory that one call needs besides its arguments and results. The code must be loaded."""
        return self._arena_bytes + self._launches.scratch_bytes * self._thread_count

    def __call__(self, arrays: list[Any]) -> list[np.ndarray]:
        inputs, results = create_host_arrays(self._host_arrays, arrays)
        arena = acquire_arena(self._arena_bytes)
        pool = acquire_pool(self._thread_count, self._launches.scratch_bytes)
        # In the order of BufferIndex.
        addresses = self._pack_addresses(0, arena.address, *map(get_address, inputs + results))
        self._run_launches(pool.address, self._entry, addresses)
        release_arena(arena)
        release_pool(pool)
        return results
