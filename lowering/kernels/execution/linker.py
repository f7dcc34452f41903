"""Loads object code into this process, and resolves the addresses in a program's launch table."""

import ctypes
import functools
import threading
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from mnnjax.lowering.kernels.execution.handler import HANDLER_NAME

ENTRY_POINT = "run_task"  # of every kernel

_lock = threading.RLock()
_is_handler_registered = threading.Event()
_addresses: dict[tuple[bytes, str], int] = {}  # by object code and name


@functools.cache
def _create_jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def load_function(object_code: bytes, name: str) -> int:
    """Return the function's address. The code stays loaded, since a worker may still be running it."""
    with _lock:
        if (object_code, name) not in _addresses:
            builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
            library = builder.export_symbol(name).link(_create_jit(), f"library{len(_addresses)}")
            library.detach()
            _addresses[object_code, name] = library[name]
        return _addresses[object_code, name]


def register_handler(object_code: bytes) -> None:
    """Register the custom call target, which XLA needs to compile or load a program. The first one stays."""
    import jax

    with _lock:
        if not _is_handler_registered.is_set():
            function = ctypes.CFUNCTYPE(None)(load_function(object_code, HANDLER_NAME))
            jax.ffi.register_ffi_target(HANDLER_NAME, jax.ffi.pycapsule(function), platform="cpu")
            _is_handler_registered.set()


class Relocation(NamedTuple):
    """The address of a kernel's object code or of a constant, to add to one word of a launch table."""

    word_index: int
    symbol: bytes | np.ndarray


@dataclass(frozen=True)
class LaunchTable:
    """A program's launches, free of addresses so that it can be stored."""

    words: np.ndarray
    relocations: list[Relocation]
    scratch_bytes: int
    runtime: bytes  # the object code of the handler and the runner

    def link(self) -> np.ndarray:
        """Return the words with addresses in them, which are valid while this table exists."""
        words = self.words.copy()
        for index, symbol in self.relocations:
            if isinstance(symbol, bytes):
                words[index] += load_function(symbol, ENTRY_POINT)
            else:
                words[index] += symbol.ctypes.data
        return words
