"""The thread pool that runs a launch's tasks, as generated code.

The tasks are divided into one queue per thread, in order, so the same rows stay on the same core from layer
to layer. A thread that has emptied its queue takes tasks from the others, so no call waits for a worker that
has not started. Workers are created on demand, poll for a moment after their last task, and then exit.
"""

import ctypes
import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

import numpy as np
from llvmlite import ir

from mnnjax.frontend.io.memory import allocate_aligned
from mnnjax.lowering.kernels.codegen.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    Index,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    call,
    constant,
    define_function,
    get_builder,
    loop,
    loop_while,
    minimum,
    select,
    to_index,
    when,
)
from mnnjax.lowering.kernels.target import Target

_IDLE_TIMEOUT_NS = 1_000_000
_POLLS_PER_YIELD = 128
_CPU_SET_WORDS = 16
_QUEUE_WORDS = 32  # two pairs of cache lines: the fields that every launch writes, and the others


class _Field(IntEnum):
    """The 64-bit words of one thread's queue."""

    UNCLAIMED = 0  # tasks that no thread has taken; the fields below are valid for a thread that takes one
    UNFINISHED = auto()
    END = auto()  # one past the queue's last task
    RECORD = auto()
    BUFFERS = auto()
    HAS_WORKER = _QUEUE_WORDS // 2
    INDEX = auto()
    THREAD_COUNT = auto()
    SCRATCH = auto()
    IS_LOCKED = _QUEUE_WORDS * 3 // 4  # of the first queue only; workers never read its cache line


class RecordField(IntEnum):
    """The 64-bit words that describe one launch."""

    FUNCTION = 0
    TASK_COUNT = auto()
    ROUND_COUNT = auto()
    WORD_COUNT = auto()  # of the whole record
    ARGUMENTS = auto()  # and all the words that follow


class ThreadPool:
    """The queues and the scratch memory of one call at a time. The caller's thread serves the first queue."""

    def __init__(self, thread_count: int) -> None:
        # Never freed: a worker may still poll it while the interpreter shuts down.
        self._memory = allocate_aligned(thread_count * _QUEUE_WORDS * 8)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        self._queues = self._memory.view(np.int64).reshape(thread_count, _QUEUE_WORDS)
        self._queues[:] = 0
        self._queues[:, _Field.INDEX] = range(thread_count)
        self._queues[:, _Field.THREAD_COUNT] = thread_count
        self._scratch_bytes = -1
        self.address, self.thread_count = self._queues.ctypes.data, thread_count

    def reserve_scratch(self, byte_count: int) -> None:
        """Give each thread at least `byte_count` bytes."""
        if byte_count > self._scratch_bytes:
            self._scratch = [allocate_aligned(byte_count) for _ in self._queues]
            self._queues[:, _Field.SCRATCH] = [scratch.ctypes.data for scratch in self._scratch]
            self._scratch_bytes = byte_count


_idle_pools: dict[int, list[ThreadPool]] = defaultdict(list)


def acquire_pool(thread_count: int, scratch_bytes: int) -> ThreadPool:
    """Return a pool that no other call is using. Programs share them, and so their polling workers."""
    try:
        pool = _idle_pools[thread_count].pop()
    except IndexError:
        pool = ThreadPool(thread_count)
    pool.reserve_scratch(scratch_bytes)
    return pool


def release_pool(pool: ThreadPool) -> None:
    _idle_pools[pool.thread_count].append(pool)


def _load_atomic(queue: Pointer, field: _Field) -> Value:
    return Value(get_builder().load_atomic((queue + field).address.ir, "acquire", 8, typ=INT64))


def _update_atomic(operation: str, queue: Pointer, field: _Field, operand: Index) -> Value:
    """Return the previous value."""
    address = (queue + field).address.ir
    return Value(get_builder().atomic_rmw(operation, address, to_index(operand).ir, "acq_rel"))


def _load_pointer(words: Pointer, field: int) -> Pointer:
    return Pointer(words.reinterpret(POINTER)[field], INT64)


def _read_clock_ns() -> Value:
    timespec = allocate_stack(2, INT64)
    call("clock_gettime", INT32, constant(time.CLOCK_MONOTONIC, INT32), timespec.address)
    return timespec[0] * 1_000_000_000 + timespec[1]


def _poll(target: Target, is_ready: Callable[[], Value]) -> None:
    """Spin until `is_ready()`, or else briefly and then let another thread have this core."""
    count = Variable(to_index(0))
    for _ in loop_while(lambda: ~is_ready() & (count.value < _POLLS_PER_YIELD), [count]):
        if target.architecture == "x86_64":
            call("llvm.x86.sse2.pause", VOID)
        else:
            call("llvm.aarch64.isb", VOID, constant(15, INT32))
        count.value += 1
    with when(count.value.equals(_POLLS_PER_YIELD)):
        call("sched_yield", INT32)


@contextmanager
def lock_pool(target: Target, pool: Value) -> Iterator[None]:
    """XLA may start independent custom calls on several threads, but a pool serves one at a time."""
    queue = Pointer(pool, INT64)
    for _ in loop_while(lambda: _update_atomic("xchg", queue, _Field.IS_LOCKED, 1).equals(1)):
        _poll(target, lambda: _load_atomic(queue, _Field.IS_LOCKED).equals(0))
    yield
    _update_atomic("xchg", queue, _Field.IS_LOCKED, 0)


def _run_task(record: Pointer, buffers: Value, number: Value, own_queue: Pointer) -> None:
    arguments, scratch = record + RecordField.ARGUMENTS, _load_pointer(own_queue, _Field.SCRATCH)
    call(record[RecordField.FUNCTION], VOID, arguments.address, buffers, number, scratch.address)


def _move_off_this_core(thread: Value) -> None:
    """Linux may queue a new thread behind its creator for milliseconds, even while another core is idle."""
    allowed, size = allocate_stack(_CPU_SET_WORDS, INT64), to_index(8 * _CPU_SET_WORDS)
    core = call("sched_getcpu", INT32).cast("zext", INT64)
    has_mask = call("sched_getaffinity", INT32, constant(0, INT32), size, allowed.address).equals(0)
    with when(has_mask & (core < 64 * _CPU_SET_WORDS)):
        word = allowed[core // 64]
        for mask in (word & ~(to_index(1) << core % 64), word):
            allowed[core // 64] = mask
            call("pthread_setaffinity_np", INT32, thread, size, allowed.address)


def _start_worker(queue: Pointer, worker: ir.Function) -> None:
    """The worker inherits this thread's floating-point mode, so both give the same bits."""
    thread, null = allocate_stack(1, INT64), constant(None, POINTER)
    queue[_Field.HAS_WORKER] = 1
    has_started = call("pthread_create", INT32, thread.address, null, Value(worker), queue.address).equals(0)
    with when(has_started):
        if sys.platform == "linux":
            _move_off_this_core(thread[0])
        call("pthread_detach", INT32, thread[0])
    with when(~has_started):
        queue[_Field.HAS_WORKER] = 0


def _serve_queues(own_queue: Pointer, worker: ir.Function) -> None:
    """Run tasks until no queue has one left, starting with `own_queue`."""
    index, thread_count = own_queue[_Field.INDEX], own_queue[_Field.THREAD_COUNT]
    queues = own_queue + index * -_QUEUE_WORDS
    # Each thread starts two others, so that many start in little time.
    for child_index in loop(2 * index + 1, minimum(2 * index + 3, thread_count)):
        child = queues + child_index * _QUEUE_WORDS
        with when(_load_atomic(child, _Field.HAS_WORKER).equals(0)), when(_has_unclaimed_tasks(child)):
            _start_worker(child, worker)
    for other in loop(index, index + thread_count):
        queue = queues + select(other < thread_count, other, other - thread_count) * _QUEUE_WORDS
        for _ in loop_while(functools.partial(_has_unclaimed_tasks, queue)):
            unclaimed = _update_atomic("sub", queue, _Field.UNCLAIMED, 1)
            with when(unclaimed > 0):
                record, buffers = (_load_pointer(queue, field) for field in (_Field.RECORD, _Field.BUFFERS))
                _run_task(record, buffers.address, queue[_Field.END] - unclaimed, own_queue)
                _update_atomic("sub", queue, _Field.UNFINISHED, 1)


def _has_unclaimed_tasks(queue: Pointer) -> Value:
    return _load_atomic(queue, _Field.UNCLAIMED) > 0


def define_thread_pool(module: ir.Module, target: Target) -> None:
    """Define `run_launch(queues, record, buffers)`, which returns when all tasks have finished."""
    worker = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), "run_worker")

    with define_function(module, "serve_queues", VOID, [POINTER]) as (address,):
        _serve_queues(Pointer(address, INT64), worker)

    with define_function(module, "run_worker", POINTER, [POINTER]) as (address,):
        queue, deadline = Pointer(address, INT64), allocate_stack(1, INT64)
        deadline[0] = _read_clock_ns() + _IDLE_TIMEOUT_NS
        for _ in loop_while(lambda: _read_clock_ns() < deadline[0]):
            _poll(target, lambda: _has_unclaimed_tasks(queue))
            with when(_has_unclaimed_tasks(queue)):
                call("serve_queues", VOID, address)
                deadline[0] = _read_clock_ns() + _IDLE_TIMEOUT_NS
        _update_atomic("xchg", queue, _Field.HAS_WORKER, 0)

    with define_function(module, "run_launch", VOID, [POINTER] * 3) as (address, record_address, buffers):
        queues, record = Pointer(address, INT64), Pointer(record_address, INT64)
        task_count = record[RecordField.TASK_COUNT]
        total_task_count = task_count * record[RecordField.ROUND_COUNT]
        queue_count = minimum(task_count, queues[_Field.THREAD_COUNT])
        with when(queue_count.equals(1)):
            for number in loop(0, total_task_count):
                _run_task(record, buffers, number, queues)
        for first in loop(0, select(queue_count > 1, total_task_count, 0), task_count):
            for index in loop(0, queue_count):
                queue = queues + index * _QUEUE_WORDS
                start, end = (first + each * task_count // queue_count for each in (index, index + 1))
                queue[_Field.UNFINISHED], queue[_Field.END] = end - start, end
                queue[_Field.RECORD], queue[_Field.BUFFERS] = record_address, buffers
                _update_atomic("xchg", queue, _Field.UNCLAIMED, end - start)
            call("serve_queues", VOID, address)
            for index in loop(0, queue_count):
                _wait_for_tasks(target, queues + index * _QUEUE_WORDS)


def _wait_for_tasks(target: Target, queue: Pointer) -> None:
    def is_finished() -> Value:
        return _load_atomic(queue, _Field.UNFINISHED).equals(0)

    for _ in loop_while(lambda: ~is_finished()):
        _poll(target, is_finished)
