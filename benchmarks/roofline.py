"""The time that a model needs at this machine's measured multiply-add rate and memory bandwidth."""

import ctypes
import functools
import os
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llvmlite import ir

import mnnjax
from mnnjax.lowering.kernels.codegen import builder
from mnnjax.lowering.kernels.codegen.compiler import compile_to_object
from mnnjax.lowering.kernels.execution.linker import load_function
from mnnjax.lowering.kernels.target import find_host_targets

SUM_COUNT = 12  # independent sums, enough to hide the latency of a multiply-add
BUFFER_BYTES = 256 << 20  # per thread, so that it exceeds every cache
CACHED_STEP_COUNT = 10_000_000  # about 20 ms


def compile_sums(target):
    """Return `run(address, step_count, stride)`. Each step does a multiply-add on `SUM_COUNT` vectors."""
    module, types = ir.Module(), [builder.POINTER, builder.INT64, builder.INT64]
    with builder.define_function(module, "run", builder.VOID, types) as (address, step_count, stride):
        data, offsets = builder.Pointer(address), range(0, SUM_COUNT * target.lanes, target.lanes)
        sums = [builder.Variable((data + offset).load(target.lanes)) for offset in offsets]
        for step in builder.loop(0, step_count, carry=sums):
            for total, offset in zip(sums, offsets, strict=True):
                vector = (data + step * stride + offset).load(target.lanes)
                total.value = builder.multiply_add(vector, 1e-9, total.value)
        for total, offset in zip(sums, offsets, strict=True):
            (data + offset).store(total.value)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(load_function(compile_to_object(module, target), "run"))


def create_loop(byte_count, step_count=None):
    """Return a function that runs the sums on all the cores, and the floats that it reads.

    Each core reads `byte_count` bytes once, or with `step_count` the same few vectors that often.
    """
    target, thread_count = find_host_targets()[0], os.process_cpu_count()
    run, step_floats, pool = compile_sums(target), SUM_COUNT * target.lanes, ThreadPoolExecutor(thread_count)
    buffers = [np.ones(byte_count // 4, np.float32) for _ in range(thread_count)]
    arguments = (step_count, 0) if step_count else (byte_count // 4 // step_floats - 1, step_floats)

    def run_on_all_threads():
        list(pool.map(lambda buffer: run(buffer.ctypes.data + -buffer.ctypes.data % 64, *arguments), buffers))

    return run_on_all_threads, thread_count * arguments[0] * step_floats


@functools.cache
def measure_byte_rate():
    run, float_count = create_loop(BUFFER_BYTES)
    return 4 * float_count / min(timeit.repeat(run, number=1, repeat=7))


def open_multiply_add_loop(path):
    """An engine that ignores the model. It takes turns with the others, as the machine's speed drifts."""
    run, float_count = create_loop(4096, CACHED_STEP_COUNT)
    return lambda feeds: run() or {"flops": 2 * float_count}


def compute_roofline_seconds(path, feeds, flop_rate):
    """The larger of two times: of the model's FLOPs, and of reading its stored weights and its inputs once.

    Tables that only gathers read don't count. Winograd, int8 or weights in the cache can beat this time.
    """
    summary = mnnjax.load(path).summary({name: array.shape for name, array in feeds.items()})
    tables = {op["inputs"][0] for op in summary["ops"] if op["type"].startswith("Gather")}
    table_size = sum(op["parameters"] for op in summary["ops"] if tables.intersection(op["outputs"]))
    byte_count = summary["weight_bytes"] - 4 * table_size + sum(array.nbytes for array in feeds.values())
    return max(summary["flops"] / flop_rate, byte_count / measure_byte_rate())
