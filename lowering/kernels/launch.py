"""The contract between a kernel and its callers.

A kernel is a function `emit(task, **arguments)` that generates the code of one task. As with `jax.jit`, code
is shared by all launches whose arguments have the same structure:

| Argument of the launch | What `emit` receives | Known |
|---|---|---|
| `int` or `Expression` | `Value` | at run time |
| `View` | `Ref` | at run time, except for its dtype, its rank and which strides are 0 or 1 |
| tuple | the same type of tuple | item by item |
| anything else | itself | at generation time |
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mnnjax.lowering.kernels.codegen.builder import (
    INT64,
    POINTER,
    VOID,
    Index,
    Pointer,
    Value,
    allocate_stack,
    define_function,
    to_index,
    to_llvm_type,
)
from mnnjax.lowering.kernels.execution.linker import ENTRY_POINT
from mnnjax.lowering.kernels.expressions import Expression
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View


class Task(NamedTuple):
    number: Value  # from 0 to the launch's `task_count * round_count`
    scratch: Pointer  # this thread's `scratch_bytes`, 64-byte aligned
    target: Target
    arguments: Pointer  # the encoded words
    buffers: Value  # the address of the buffers' addresses


@dataclass(frozen=True)
class Ref:
    """A `View` inside a kernel."""

    base: Pointer
    strides: tuple[Index, ...]

    def at(self, *indices: Index) -> Pointer:
        """Return the address of an element. Omitted trailing indices are 0."""
        pointer = self.base
        for index, stride in zip(indices, self.strides, strict=False):
            if isinstance(stride, Value):
                pointer += index * stride if isinstance(index, Value) or index else 0
            elif stride:
                pointer += index
        return pointer

    def index(self, *indices: Index) -> Ref:
        """Return the Ref without its leading axes, which are fixed at `indices`."""
        return Ref(self.at(*indices), self.strides[len(indices) :])

    def shift(self, *indices: Index) -> Ref:
        """Return the Ref whose first element is at `indices`."""
        return Ref(self.at(*indices), self.strides)

    def load(self, lanes: int, *indices: Index) -> Value:
        """Load `lanes` elements along the last axis, whose stride must be 1 or 0."""
        pointer = self.at(*indices)
        return pointer.load(lanes) if self.strides[-1] else pointer.load().broadcast(lanes)

    def store(self, vector: Value, *indices: Index) -> None:
        if self.strides[-1:] != (1,):
            raise ValueError("expected a last axis of stride 1")
        self.at(*indices).store(vector)


def allocate_array(*shape: int) -> Ref:
    """Return a row-major array of floats on the stack."""
    strides = (to_index(math.prod(shape[axis:])) for axis in range(1, len(shape)))
    return Ref(allocate_stack(math.prod(shape)), (*strides, 1))


@dataclass(frozen=True)
class _IntegerType:
    pass


@dataclass(frozen=True)
class _RefType:
    dtype: np.dtype
    strides: tuple[int | None, ...]  # None where only known at run time
    is_inline: bool  # a constant of one element, stored among the arguments


@dataclass(frozen=True)
class Kernel:
    """All that decides a kernel's machine code."""

    emit: Callable[..., None]
    argument_types: tuple[tuple[str, Any], ...]
    target: Target

    def generate_module(self) -> ir.Module:
        """Return the IR of `run_task(argument words, buffer addresses, task number, scratch)`."""
        module = ir.Module()
        with define_function(module, ENTRY_POINT, VOID, [POINTER, POINTER, INT64, POINTER]) as parameters:
            words, buffers, number, scratch = parameters
            reader = _ArgumentReader(Pointer(words, INT64), Pointer(buffers, POINTER))
            arguments = {name: _map_leaves(reader.read, each) for name, each in self.argument_types}
            self.emit(
                Task(number, Pointer(scratch), self.target, Pointer(words, INT64), buffers), **arguments
            )
        return module


@dataclass(frozen=True)
class Launch:
    """A kernel with its arguments, split into tasks that can run in any order on any thread."""

    emit: Callable[..., None]
    arguments: dict[str, Any]
    task_count: int
    description: str  # of the schedule, for `explain`
    scratch_bytes: int = 0
    round_count: int = 1  # each round runs the next `task_count` tasks, after all earlier ones have finished

    @property
    def name(self) -> str:
        return self.emit.__name__.removeprefix("emit_")

    def get_kernel(self, target: Target) -> Kernel:
        types = tuple((name, _map_leaves(_get_type, each)) for name, each in self.arguments.items())
        return Kernel(self.emit, types, target)

    @cached_property
    def _leaves(self) -> list[Any]:
        return list(_iterate_leaves(self.arguments.values()))

    def get_views(self) -> list[View]:
        return [leaf for leaf in self._leaves if isinstance(leaf, View)]

    def encode_arguments(self, locate: Callable[[View], Sequence[Any]]) -> Iterator[Any]:
        """Yield the 64-bit words that the kernel reads. `locate` returns a buffer index and an offset."""
        for leaf in self._leaves:
            match _get_type(leaf):
                case _IntegerType():
                    yield leaf
                case _RefType(is_inline=True):
                    yield int.from_bytes(leaf.buffer.tobytes(), "little")
                case _RefType(strides=strides):
                    yield from locate(leaf)
                    yield from (leaf.strides[axis] for axis, known in enumerate(strides) if known is None)


class _ArgumentReader:
    """The inverse of `Launch.encode_arguments`, in generated code."""

    def __init__(self, words: Pointer, buffers: Pointer) -> None:
        self._words, self._buffers, self._index = words, buffers, -1

    def _advance(self) -> Pointer:
        self._index += 1
        return self._words + self._index

    def read(self, leaf: Any) -> Any:
        if isinstance(leaf, _IntegerType):
            return self._advance().load()
        if not isinstance(leaf, _RefType):
            return leaf
        if leaf.is_inline:
            base = self._advance()
        else:
            buffer = Pointer(self._buffers[self._advance().load()], to_llvm_type(np.dtype(np.int8)))
            base = buffer + self._advance().load()
        strides = tuple(self._advance().load() if stride is None else stride for stride in leaf.strides)
        return Ref(base.reinterpret(to_llvm_type(leaf.dtype)), strides)


def _get_type(leaf: Any) -> Any:
    if type(leaf) in (int, Expression):
        return _IntegerType()
    if not isinstance(leaf, View):
        return leaf
    if isinstance(leaf.buffer, np.ndarray) and leaf.buffer_size == 1:
        return _RefType(leaf.dtype, (0,) * len(leaf.shape), is_inline=True)
    strides: list[int | None] = [None if stride else 0 for stride in leaf.strides]
    if strides and leaf.has_contiguous_rows:
        strides[-1] = 1
    return _RefType(leaf.dtype, tuple(strides), is_inline=False)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    items = [_map_leaves(function, item) for item in tree]
    return getattr(type(tree), "_make", tuple)(items)


def _iterate_leaves(trees: Any) -> Iterator[Any]:
    for tree in trees:
        yield from _iterate_leaves(tree) if isinstance(tree, tuple) else (tree,)
