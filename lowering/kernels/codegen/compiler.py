"""Compiles LLVM IR to object code or assembly, on any number of threads at once."""

import ctypes
import threading

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi

from mnnjax.lowering.kernels.target import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# Level 2 compiles slower, and spills the sums of some register tiles.
_OPTIMIZATION_LEVEL = 1

_thread_state = threading.local()


class _Compiler:
    """One thread's LLVM objects."""

    def __init__(self, target: Target) -> None:
        architecture = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = architecture.create_target_machine(
            cpu=target.cpu,
            features=",".join(f"+{feature}" for feature in target.required_features),
            opt=_OPTIMIZATION_LEVEL,
            reloc="pic",
            codemodel="small",
        )
        self._context = llvm.create_context()
        self._triple, self._data_layout = architecture.triple, str(self._machine.target_data)

    def emit(self, module: ir.Module, is_object: bool) -> bytes:
        """Kernels are already vectorized and unrolled, so they need no optimization pass.

        llvmlite's `emit_object` holds a global lock. LLVM needs none for a context and a machine that only
        one thread uses, so this calls the function behind it.
        """
        module.triple, module.data_layout = self._triple, self._data_layout
        with llvm.parse_assembly(str(module), self._context) as parsed, ffi.OutputString() as error:
            parsed.verify()
            emit_to_memory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            if not (buffer := emit_to_memory(self._machine, parsed, int(is_object), error)):
                raise RuntimeError(f"LLVM failed to emit code: {error}")
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def _get_compiler(target: Target) -> _Compiler:
    compilers = vars(_thread_state)
    return compilers.get(target.name) or compilers.setdefault(target.name, _Compiler(target))


def compile_to_object(module: ir.Module, target: Target) -> bytes:
    return _get_compiler(target).emit(module, is_object=True)


def compile_to_assembly(module: ir.Module, target: Target) -> str:
    return _get_compiler(target).emit(module, is_object=False).decode()
