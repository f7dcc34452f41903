"""Runs a function's kernels without XLA, on buffers that border inaccessible pages."""

import ctypes
import mmap
from dataclasses import replace

import jax
import numpy as np
from jax.extend.core import Literal

from mnnjax.lowering.kernels.assembler import build_launch_table
from mnnjax.lowering.kernels.execution.handler import EMPTY_CONTEXT
from mnnjax.lowering.kernels.execution.linker import Relocation
from mnnjax.lowering.kernels.execution.thread_pool import RecordField
from mnnjax.lowering.kernels.jaxprs import inline_calls
from mnnjax.lowering.kernels.operations import Scheduler, Temporary
from mnnjax.lowering.kernels.primitives import KernelBinder
from mnnjax.lowering.kernels.selection.calls import KernelCall
from mnnjax.lowering.kernels.selection.chains import chain_calls
from mnnjax.lowering.kernels.selection.custom_calls import CustomCall, replace_operations
from mnnjax.lowering.kernels.selection.recurrence import replace_scans
from mnnjax.lowering.kernels.selection.select import Selector
from mnnjax.lowering.kernels.target import (
    AVX2,
    AVX2_VNNI,
    AVX512,
    AVX512_VNNI,
    NEON,
    NEON_DOT,
    find_host_targets,
)


def emulate_targets(*targets):
    """Give the host the vector length, tile sizes and dot products of each target that it can't run.

    LLVM splits vectors that are longer than the host's, and the dot products become portable code.
    """
    return [
        target
        if target in find_host_targets()
        else replace(
            host,
            name=f"{target.name}-on-{host.name}",
            lanes=target.lanes,
            register_count=target.register_count,
            dot_products=tuple(replace(each, intrinsic=None) for each in target.dot_products),
            bfloat16_product=target.bfloat16_product and replace(target.bfloat16_product, intrinsic=None),
        )
        for host in find_host_targets()[:1]
        for target in targets
    ]


TARGETS = emulate_targets(AVX512, AVX2, NEON)
INTEGER_TARGETS = emulate_targets(AVX512_VNNI, AVX2_VNNI, AVX2, NEON_DOT, NEON)
_RUN_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def copy_beside_guard_page(array, at_end):
    """Return a copy whose last byte precedes an inaccessible page, or whose first byte follows one."""
    array, page = np.asarray(array), mmap.PAGESIZE
    size = -array.nbytes % page + array.nbytes
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _run_call(call, values, target, at_end):
    """Return the result of `call`. Each of its temporaries has guard pages too."""
    arrays = {var: values[var] for var in call.operands}
    for view in (view for launch, _ in call.launches for view in launch.get_views()):
        if isinstance(view.buffer, Temporary):
            arrays[view.buffer] = np.full(view.buffer.shape, np.nan, np.float32)
    result = call.result.aval
    arrays[call.result] = np.full(result.shape, np.nan if result.dtype.kind == "f" else 99, result.dtype)
    locations = {buffer: (index, 0) for index, buffer in enumerate(arrays, 1)}
    table = build_launch_table([CustomCall([call], locations, 0)], target)
    relocations = [
        Relocation(index, symbol if isinstance(symbol, bytes) else copy_beside_guard_page(symbol, at_end))
        for index, symbol in table.relocations
    ]
    words = replace(table, relocations=relocations).link()
    buffers = [copy_beside_guard_page(each, at_end) for each in arrays.values()]
    addresses = np.array([0, *(buffer.ctypes.data for buffer in buffers)])
    record = words[words[0] + 1 :]
    for launch, _ in call.launches:
        numbers = np.arange(launch.round_count * launch.task_count).reshape(launch.round_count, -1)
        for number in numbers[:, ::-1].flat:
            scratch = copy_beside_guard_page(np.full(launch.scratch_bytes // 4, np.nan, np.float32), at_end)
            arguments = record[RecordField.ARGUMENTS :].ctypes.data
            _RUN_TASK(int(record[RecordField.FUNCTION]))(
                arguments, addresses.ctypes.data, number, scratch.ctypes.data
            )
        record = record[record[RecordField.WORD_COUNT] :]
    return buffers[-1]


def trace(function, arrays, target):
    return jax.make_jaxpr(lambda context, *inputs: function(KernelBinder(context, target), *inputs))(
        EMPTY_CONTEXT, *arrays
    )


def select(function, arrays, target, thread_count=1):
    """Return the jaxpr and the kernel calls of `function(kernels, *arrays)`."""
    scheduler = Scheduler(target, thread_count)
    selection = replace_operations(trace(function, arrays, target), scheduler, merges_calls=False)
    return selection.jaxpr, [call for each in selection.custom_calls for call in each.calls]


def run_guarded(function, arrays, target):
    """Return `function(kernels, *arrays)`, whose bits must be the same for one and five threads."""
    outputs = []
    for thread_count, at_end in ((1, True), (5, False)):
        jaxpr = replace_scans(inline_calls(trace(function, arrays, target)))
        scheduler = Scheduler(target, thread_count)
        items = chain_calls(Selector(jaxpr, scheduler).select(), jaxpr.outvars, scheduler)
        assert any(isinstance(item, KernelCall) for item in items)
        values = dict(zip(jaxpr.all_invars, [*jaxpr.consts, None, *arrays], strict=True))
        for item in items:
            if isinstance(item, KernelCall):
                values[item.result] = _run_call(item, values, target, at_end)
                continue
            inputs = [atom.val if isinstance(atom, Literal) else values[atom] for atom in item.invars]
            results = item.primitive.bind(*inputs, **item.params)
            results = results if item.primitive.multiple_results else [results]
            values.update(zip(item.outvars, results, strict=True))
        outputs.append(np.array(values[jaxpr.outvars[0]]))
    np.testing.assert_array_equal(*outputs)
    return outputs[0]
