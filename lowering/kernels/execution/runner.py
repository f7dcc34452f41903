"""Runs an entry of a launch table without XLA."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from mnnjax.lowering.kernels.codegen.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    Pointer,
    allocate_stack,
    call,
    define_function,
)
from mnnjax.lowering.kernels.execution.handler import define_handler, emit_launches
from mnnjax.lowering.kernels.execution.linker import load_function
from mnnjax.lowering.kernels.execution.thread_pool import define_thread_pool
from mnnjax.lowering.kernels.target import Target

_NAME = "run_launches"
_X86_FLUSH_BITS, _ARM_FLUSH_BIT = 0x8040, 1 << 24


@contextmanager
def _flush_subnormals(target: Target) -> Iterator[None]:
    """Select the floating-point mode in which XLA runs kernels, and then restore the caller's."""
    if target.architecture == "x86_64":
        modes = allocate_stack(2, INT32)
        call("llvm.x86.sse.stmxcsr", VOID, modes.address)
        modes[1] = modes[0] | _X86_FLUSH_BITS
        call("llvm.x86.sse.ldmxcsr", VOID, (modes + 1).address)
        yield
        call("llvm.x86.sse.ldmxcsr", VOID, modes.address)
    else:
        mode = call("llvm.aarch64.get.fpcr", INT64)
        call("llvm.aarch64.set.fpcr", VOID, mode | _ARM_FLUSH_BIT)
        yield
        call("llvm.aarch64.set.fpcr", VOID, mode)


def generate_runtime_module(target: Target) -> ir.Module:
    """Return the thread pool with its two callers: XLA's handler, and the runner."""
    module = ir.Module()
    define_thread_pool(module, target)
    define_handler(module, target)
    with (
        define_function(module, _NAME, VOID, [POINTER] * 3) as (pool, entry, buffers),
        _flush_subnormals(target),
    ):
        emit_launches(pool, Pointer(entry, INT64), buffers)
    return module


@functools.cache
def load_runner(object_code: bytes) -> Callable[[int, int, int | bytes], None]:
    """Return `run_launches(pool, entry, buffers)`, which takes addresses and releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(load_function(object_code, _NAME))
