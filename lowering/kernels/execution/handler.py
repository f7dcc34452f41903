"""The one custom call target through which XLA runs every kernel.

A call's first operand is the context, whose words `ContextField` lists. An attribute holds the index of its
entry in the launch table. So the executable holds no kernel, weight or address, and XLA and LLVM can
compile side by side.
"""

import mmap
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from mnnjax.lowering.kernels.codegen.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    define_function,
    get_builder,
    loop,
    select,
    when,
)
from mnnjax.lowering.kernels.execution.thread_pool import RecordField, lock_pool
from mnnjax.lowering.kernels.target import Target

HANDLER_NAME = "mnnjax_kernel"
MAX_HOST_ARRAYS = 28


type ArrayTypes = dict[int, tuple[tuple[int, ...], np.dtype]]  # shapes and dtypes, by index


class ContextField(IntEnum):
    """The 64-bit words of the context."""

    POOL = 0
    LAUNCH_TABLE = auto()
    PENDING_RESULT_COUNT = auto()  # the host arrays that kernels have yet to write
    HOST_ARRAYS = auto()  # the address of each


class BufferIndex(IntEnum):
    """The indices of the addresses that a launch receives."""

    CONSTANTS = 0  # null, since the offset of a constant is its address
    ARENA = 1  # a custom call's last result
    HOST_ARRAYS = 2
    OPERANDS = HOST_ARRAYS + MAX_HOST_ARRAYS  # of a custom call, after the context; its results follow


class HostArrays(NamedTuple):
    """The inputs and then the results of a program that its kernels use in place."""

    input_types: ArrayTypes
    result_types: ArrayTypes
    total_result_count: int  # with those that XLA returns


# JAX has 64-bit types off. Tracing takes only the type of this array.
EMPTY_CONTEXT = np.zeros(2 * (ContextField.HOST_ARRAYS + MAX_HOST_ARRAYS), np.uint32)

# The version of XLA's FFI whose layouts are given below. XLA refuses a handler whose version it can't serve.
_API_VERSION = (0, 6)
_METADATA_EXTENSION, _FLOAT32_DTYPE = 1, 11
_MIN_HUGE_PAGE_BYTES = 4 << 20


class _Word(IntEnum):
    """Offsets in 64-bit words, in the structures of jaxlib's `xla/ffi/api/c_api.h`."""

    FRAME_EXTENSION = 1
    FRAME_OPERAND_COUNT = 7
    FRAME_OPERANDS = 9
    FRAME_RESULT_COUNT = 12
    FRAME_RESULTS = 14
    FRAME_ATTRIBUTES = 20
    BUFFER_DTYPE = 2
    BUFFER_DATA = 3
    BUFFER_RANK = 4
    BUFFER_DIMENSIONS = 5
    SCALAR_VALUE = 1
    EXTENSION_TYPE = 1
    EXTENSION_METADATA = 3
    METADATA_VERSION = 3
    METADATA_TRAITS = 4


def _follow(pointer: Pointer, *offsets: Value | int) -> Pointer:
    """Dereference the pointer at each of `offsets` in turn."""
    for offset in offsets:
        pointer = Pointer(pointer.reinterpret(POINTER)[offset], INT64)
    return pointer


def _answer_metadata_query(frame: Pointer) -> None:
    extension = _follow(frame, _Word.FRAME_EXTENSION)
    with when(~extension.address.equals(constant(None, POINTER))):
        extension_type = (extension + _Word.EXTENSION_TYPE).reinterpret(INT32)[0]
        with when(extension_type.equals(_METADATA_EXTENSION)):
            metadata = _follow(extension, _Word.EXTENSION_METADATA)
            version = (metadata + _Word.METADATA_VERSION).reinterpret(INT32)
            version[0], version[1] = _API_VERSION
            (metadata + _Word.METADATA_TRAITS).reinterpret(INT32)[0] = 0
            get_builder().ret(constant(None, POINTER).ir)


def _request_huge_pages(buffer: Pointer) -> None:
    """XLA maps large buffers anew for each call, and faulting in small pages can outlast the kernel."""
    byte_count = Variable(
        select((buffer + _Word.BUFFER_DTYPE).reinterpret(INT32)[0].equals(_FLOAT32_DTYPE), 4, 1)
    )
    for axis in loop(0, buffer[_Word.BUFFER_RANK], carry=[byte_count]):
        byte_count.value *= _follow(buffer, _Word.BUFFER_DIMENSIONS)[axis]
    with when(byte_count.value >= _MIN_HUGE_PAGE_BYTES):
        first_page = buffer[_Word.BUFFER_DATA] & -mmap.PAGESIZE
        call("madvise", INT32, first_page, byte_count.value, constant(mmap.MADV_HUGEPAGE, INT32))


def emit_launches(pool: Value, entry: Pointer, buffers: Value) -> None:
    """A table entry is a count of launches, followed by their records."""
    record = Variable((entry + 1).address)
    for _ in loop(0, entry[0], carry=[record]):
        call("run_launch", VOID, pool, record.value, buffers)
        words = Pointer(record.value, INT64)
        record.value = (words + words[RecordField.WORD_COUNT]).address


def define_handler(module: ir.Module, target: Target) -> None:
    with define_function(module, HANDLER_NAME, POINTER, [POINTER]) as (address,):
        frame = Pointer(address, INT64)
        _answer_metadata_query(frame)

        operand_count, result_count = frame[_Word.FRAME_OPERAND_COUNT], frame[_Word.FRAME_RESULT_COUNT]
        first_result = operand_count + (BufferIndex.OPERANDS - 1)
        buffers = Pointer(Value(get_builder().alloca(POINTER, (first_result + result_count).ir)), POINTER)
        buffers.address.ir.type = POINTER
        buffers[BufferIndex.CONSTANTS] = constant(None, POINTER)
        for index in loop(1, operand_count):
            operand = _follow(frame, _Word.FRAME_OPERANDS, index, _Word.BUFFER_DATA)
            buffers[index + (BufferIndex.OPERANDS - 1)] = operand.address
        for index in loop(0, result_count):
            result = _follow(frame, _Word.FRAME_RESULTS, index)
            data = _follow(result, _Word.BUFFER_DATA).address
            buffers[BufferIndex.ARENA] = buffers[first_result + index] = data
            if hasattr(mmap, "MADV_HUGEPAGE"):
                _request_huge_pages(result)

        context = _follow(frame, _Word.FRAME_OPERANDS, 0, _Word.BUFFER_DATA)
        for index in loop(0, MAX_HOST_ARRAYS):
            host_array = _follow(context, ContextField.HOST_ARRAYS + index)
            buffers[BufferIndex.HOST_ARRAYS + index] = host_array.address
        pool, table = _follow(context, ContextField.POOL), _follow(context, ContextField.LAUNCH_TABLE)
        host_result_count, call_index = (  # XLA sorts attributes by name
            _follow(frame, _Word.FRAME_ATTRIBUTES, index, _Word.SCALAR_VALUE)[0] for index in range(2)
        )
        with lock_pool(target, pool.address):
            emit_launches(pool.address, table + table[call_index], buffers.address)
            context[ContextField.PENDING_RESULT_COUNT] -= host_result_count
