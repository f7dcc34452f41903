"""Compiles a program's kernels, and encodes its launches as the table that the handler reads."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir

from mnnjax.frontend.io.background import submit_task
from mnnjax.lowering.kernels.codegen.compiler import compile_to_object
from mnnjax.lowering.kernels.execution.handler import BufferIndex
from mnnjax.lowering.kernels.execution.linker import LaunchTable, Relocation
from mnnjax.lowering.kernels.execution.runner import generate_runtime_module
from mnnjax.lowering.kernels.execution.thread_pool import RecordField
from mnnjax.lowering.kernels.launch import Kernel, Launch
from mnnjax.lowering.kernels.object_store import object_store
from mnnjax.lowering.kernels.selection.calls import list_launches
from mnnjax.lowering.kernels.selection.custom_calls import CustomCall, Locations
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View

# Python generates IR about twice as fast as LLVM compiles it.
_compiler_threads = ThreadPoolExecutor(min(os.process_cpu_count() or 1, 4), "mnnjax-llvm")


@functools.cache
def _start_compiling(
    target: Target, generate_module: Callable[..., ir.Module], *arguments: Hashable
) -> Callable[[], bytes]:
    """Get the object code from this thread's store, or else compile it: in the background, once per process.

    Return the function that waits for it.
    """
    get_object_code = functools.partial(
        object_store.get(),
        (target, generate_module, arguments),
        lambda: compile_to_object(generate_module(*arguments), target),
    )
    return submit_task(_compiler_threads, functools.cache(get_object_code))


def start_compiling_runtime(target: Target) -> Callable[[], bytes]:
    return _start_compiling(target, generate_runtime_module, target)


def start_compiling_kernel(launch: Launch, target: Target) -> Callable[[], bytes]:
    return _start_compiling(target, Kernel.generate_module, launch.get_kernel(target))


def build_launch_table(custom_calls: Sequence[CustomCall], target: Target) -> LaunchTable:
    """The table starts with the offset of each call's entry."""
    words: list[Any] = [0] * len(custom_calls)
    scratch_bytes = 0
    for index, custom_call in enumerate(custom_calls):
        launches, words[index] = list_launches(custom_call.calls), len(words)
        words += encode_entry(launches, custom_call.locations, target)
        scratch_bytes = max(scratch_bytes, *(launch.scratch_bytes for launch in launches))
    return create_table(words, scratch_bytes, target)


def encode_entry(launches: Sequence[Launch], locations: Locations, target: Target) -> list[Any]:
    """Return words, each an integer or else a symbol and an offset."""
    words: list[Any] = [len(launches)]
    for launch in launches:
        arguments = list(launch.encode_arguments(functools.partial(_locate, locations)))
        function = start_compiling_kernel(launch, target)(), 0
        word_count = RecordField.ARGUMENTS + len(arguments)
        words += [function, launch.task_count, launch.round_count, word_count, *arguments]
    return words


def create_table(words: Sequence[Any], scratch_bytes: int, target: Target) -> LaunchTable:
    return LaunchTable(
        np.array([word[1] if isinstance(word, tuple) else word for word in words], np.int64),
        [Relocation(index, word[0]) for index, word in enumerate(words) if isinstance(word, tuple)],
        scratch_bytes,
        start_compiling_runtime(target)(),
    )


def _locate(locations: Locations, view: View) -> tuple[int, Any]:
    byte_offset = view.offset * view.dtype.itemsize
    if isinstance(view.buffer, np.ndarray):
        return BufferIndex.CONSTANTS, (view.buffer, byte_offset)
    index, buffer_offset = locations[view.buffer]
    return index, byte_offset + buffer_offset
