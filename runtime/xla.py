"""Compiles a traced function with XLA, and calls it on NumPy arrays.

This goes to jaxlib directly. JAX's own `compile` can't pass backend options, and its calls cost more and
depend on the host program's settings.
"""

import ctypes
import itertools
import math
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src.config import traceback_in_locations_limit
from jax.interpreters.mlir import LoweringParameters
from jaxlib import xla_client

from mnnjax.frontend.io.derivation import derive
from mnnjax.frontend.io.memory import get_address, to_aligned
from mnnjax.lowering.kernels.execution.handler import EMPTY_CONTEXT, ArrayTypes, ContextField, HostArrays
from mnnjax.lowering.kernels.execution.linker import LaunchTable, register_handler
from mnnjax.lowering.kernels.execution.thread_pool import acquire_pool, release_pool
from mnnjax.lowering.kernels.target import TARGETS, find_host_targets
from mnnjax.runtime.compiler.isolation import isolate_jax_context
from mnnjax.runtime.cores import get_core_count
from mnnjax.runtime.device import cpu, intern_weight
from mnnjax.runtime.host_arrays import SharedArray, create_host_arrays
from mnnjax.runtime.xla_target import create_compile_only_device, encode_field

if TYPE_CHECKING:
    from mnnjax.lowering.tracing import Traced

_COPIED_BYTES = 1 << 16
_STAGED_SIZE = 1 << 18  # elements of an input

# LLVM would unroll a loop over a few channels, and then vectorise over pixels, with gathers.
_BACKEND_OPTION = b"xla_cpu_disable_loop_unrolling"
# Its place in CompileOptionsProto: executable_build_options.debug_options.xla_backend_extra_options.key
_BACKEND_OPTION_FIELDS = (3, 3, 500, 1)


def omit_source_paths() -> AbstractContextManager[None]:
    """Keep Python tracebacks, which hold local paths, out of the MLIR that this thread emits."""
    return traceback_in_locations_limit(0)


def lower(traced: Traced) -> jax.stages.Lowered:
    """Return StableHLO whose arguments are the weights and inputs that it uses.

    `jax.export` would do this too, but it initializes the host program's JAX backends.
    """
    from mnnjax.lowering.interpreter.core import use_default_jax_config

    # Unless it has an argument to drop, JAX 0.12 caches a function's jaxpr and MLIR under that jaxpr itself,
    # and so never frees them.
    def model(weights: list[Any], context: Any, inputs: list[Any], unused: Any) -> Any:
        return traced.function(weights, context, *inputs)

    weights = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in traced.weights]
    with use_default_jax_config(), omit_source_paths():
        staged = jax.jit(model).trace(weights, EMPTY_CONTEXT, [*traced.inputs.values()], 0)
        return lower_for_export(staged, "cpu")


def lower_for_export(staged: jax.stages.Traced, platform: str) -> jax.stages.Lowered:
    """Return StableHLO for `platform` that embeds its constants."""
    parameters = LoweringParameters(for_export=True, hoist_constants_as_args=False)
    return staged.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def _flags(threads: int | None) -> dict[str, Any]:
    flags: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if threads == 1:
        flags["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        # With fewer kernels ready at once, XLA hands none of them to another thread.
        flags["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return flags


def _compile_options(flags: dict[str, Any]) -> xla_client.CompileOptions:
    """jaxlib has no setter for backend options, but protobuf merges messages that are joined."""
    options, extra = xla_client.CompileOptions(), _BACKEND_OPTION
    options.env_option_overrides = list(flags.items())
    for number in reversed(_BACKEND_OPTION_FIELDS):
        extra = encode_field(number, extra)
    return xla_client.CompileOptions.ParseFromString(options.SerializeAsString() + extra)


class _Replica:
    """An executable's arguments on one device, for one call at a time.

    Creating a device buffer costs more than a small model, so small inputs are copied into buffers that stay.
    """

    def __init__(self, loaded: Any, weights: list[np.ndarray], has_context: bool, inputs: ArrayTypes) -> None:
        self._execute, self._devices = loaded.execute_sharded, loaded.local_devices()
        self._sharding = jax.sharding.make_single_device_sharding(self._devices[0])
        self._arguments: list[Any] = [self._put(weight) for weight in weights]
        if has_context:
            self._arguments.append(self._put(EMPTY_CONTEXT.copy()))
            self.context = _to_writable(self._arguments[-1]).view(np.int64).data
        # The index of each input, its index among the arguments, and a view of any buffer that stays.
        self._inputs: list[tuple[int, int, np.ndarray | None]] = []
        for index, (shape, dtype) in inputs.items():
            buffer = self._put(np.zeros(shape, dtype)) if 0 < math.prod(shape) <= _STAGED_SIZE else None
            self._inputs.append(
                (index, len(self._arguments), None if buffer is None else _to_writable(buffer))
            )
            self._arguments.append(buffer)

    def _put(self, array: np.ndarray) -> jax.Array:
        """With every argument ready, XLA runs a call before it returns."""
        array_type = jax.core.ShapedArray(array.shape, array.dtype)
        buffer = xla_client.batched_device_put(array_type, self._sharding, [array], self._devices)
        return buffer.block_until_ready()

    def _get_buffer(self, argument: np.ndarray | SharedArray) -> jax.Array:
        if not isinstance(argument, SharedArray):
            return self._put(to_aligned(argument))
        if (buffer := argument.buffers.get(self._devices[0])) is None:
            buffer = self._put(argument.array)
            assert buffer.unsafe_buffer_pointer() == argument.array.ctypes.data
            argument.buffers[self._devices[0]] = buffer
        return buffer

    def execute(self, arrays: list[Any]) -> Any:
        """Return XLA's results, which `_wait_for_results` converts."""
        arguments = self._arguments.copy() if self._inputs else self._arguments
        for index, argument_index, view in self._inputs:
            if view is None or type(arrays[index]) is SharedArray:
                arguments[argument_index] = self._get_buffer(arrays[index])
            else:
                view[...] = arrays[index]
        return self._execute(arguments)


class Executable:
    """Machine code, its weights and its kernels.

    XLA moves part of each call to its device's pool. So that calls can run side by side, each takes a replica
    of its own, and replicas use up to one device per core.
    """

    def __init__(
        self,
        code: Any,
        weights: list[np.ndarray],
        inputs: ArrayTypes,
        host_arrays: HostArrays | None,
        launches: LaunchTable | None,
        threads: int | None,
        xla_threads: int | None,
    ) -> None:
        """Wrap `code`, which is XLA's serialized or loaded executable.

        `inputs` are the ones that the code uses, by index. `threads` and `xla_threads` bound the kernels'
        threads and XLA's; None means one per core.
        """
        self._code, self._weights, self._inputs, self._host_arrays = code, weights, inputs, host_arrays
        self._launches, self._max_threads = launches, (threads, xla_threads)
        self._loaded: dict[int, Any] = {}  # by device index
        self._replica_numbers = itertools.count()
        self._idle: list[_Replica] = []
        self._load_lock = threading.Lock()

    @staticmethod
    def compile(traced: Traced, threads: int | None, target_name: str | None = None) -> Executable:
        """XLA compiles the graph while other threads compile its kernels.

        Code for an export, whose instruction set is `target_name`, isn't loaded: this CPU may not run it.
        """
        from mnnjax.lowering.kernels import assembler

        calls, target = traced.custom_calls, traced.target
        xla_threads = threads if traced.has_large_equation else 1
        device = create_compile_only_device(TARGETS[target_name]) if target_name else cpu(xla_threads)
        lowered = lower(traced)
        if calls:
            register_handler(assembler.start_compiling_runtime(find_host_targets()[0])())
        arguments = (
            lowered.compiler_ir(),
            xla_client.DeviceList((device,)),
            _compile_options(_flags(xla_threads)),
        )
        if target_name:
            code = device.client.compile(*arguments).serialize()
        else:
            code = device.client.compile_and_load(*arguments)
        used, weights = lowered._lowering.compile_args["kept_var_idx"], traced.weights
        specs = enumerate(traced.inputs.values())
        inputs = {
            index: (spec.shape, spec.dtype) for index, spec in specs if len(weights) + 1 + index in used
        }
        executable = Executable(
            code,
            [derive(intern_weight, weight) for index, weight in enumerate(weights) if index in used],
            inputs,
            traced.host_arrays,
            assembler.build_launch_table(calls, target) if target and len(weights) in used else None,
            threads,
            xla_threads,
        )
        if not target_name:
            executable.load(threads)
        return executable

    @cached_property
    def _data(self) -> bytes:
        return (
            self._code
            if isinstance(self._code, bytes)
            else self._code.client.serialize_executable(self._code)
        )

    def get_constructor_arguments(self) -> tuple[Any, ...]:
        return (
            self._data,
            self._weights,
            self._inputs,
            self._host_arrays,
            self._launches,
            *self._max_threads,
        )

    def load(self, threads: int | None) -> None:
        """Load the machine code, unless that is done, for calls on at most `threads` threads."""
        with self._load_lock:
            if self._loaded:
                return
            self._thread_count, self._xla_thread_count = (
                min(filter(None, (limit, threads, get_core_count()))) for limit in self._max_threads
            )
            if self._launches:
                register_handler(self._launches.runtime)
                self._table = self._launches.link()
            if not isinstance(self._code, bytes):
                self._loaded[0] = self._code
            with isolate_jax_context():
                self._idle.append(self._create_replica())

    def _create_replica(self) -> _Replica:
        index = next(self._replica_numbers) % get_core_count() if self._xla_thread_count == 1 else 0
        if index not in self._loaded:
            device = cpu(self._xla_thread_count, index)
            self._loaded[index] = device.client.deserialize_executable(
                self._data, xla_client.DeviceList((device,))
            )
        replica = _Replica(self._loaded[index], self._weights, bool(self._launches), self._inputs)
        if self._launches:
            replica.context[ContextField.LAUNCH_TABLE] = self._table.ctypes.data
        return replica

    def __call__(self, arrays: list[Any]) -> list[np.ndarray]:
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = self._create_replica()
        # After an exception, such as KeyboardInterrupt, XLA may still be using the replica and the pool.
        if self._launches and self._host_arrays:
            pool = acquire_pool(self._thread_count, self._launches.scratch_bytes)
            results = _run_with_kernels(replica, pool.address, self._host_arrays, arrays)
            release_pool(pool)
        else:
            results = _wait_for_results(replica.execute(arrays), {})
        self._idle.append(replica)
        return results

    def _get_loaded(self) -> Any:
        return next(iter(self._loaded.values()))

    @property
    def scratch_bytes(self) -> int:
        """The memory that one call needs besides its arguments and results. The code must be loaded."""
        kernel_bytes = self._launches.scratch_bytes * self._thread_count if self._launches else 0
        return self._get_loaded().get_compiled_memory_stats().temp_size_in_bytes + kernel_bytes

    def as_text(self) -> str:
        """The optimized HLO."""
        return self._get_loaded().hlo_modules()[0].to_string()


def _run_with_kernels(
    replica: _Replica, pool_address: int, host_arrays: HostArrays, arrays: list[Any]
) -> list[np.ndarray]:
    context, (inputs, results) = replica.context, create_host_arrays(host_arrays, arrays)
    for field, array in enumerate(inputs + results, ContextField.HOST_ARRAYS):
        context[field] = get_address(array)
    context[ContextField.POOL], context[ContextField.PENDING_RESULT_COUNT] = pool_address, len(results)
    xla_results = replica.execute(arrays)
    if len(results) == host_arrays.total_result_count and not context[ContextField.PENDING_RESULT_COUNT]:
        return results
    return _wait_for_results(xla_results, dict(zip(host_arrays.result_types, results, strict=True)))


def _wait_for_results(xla_results: Any, host_results: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    arrays = [_to_numpy(result) for (result,) in xla_results.disassemble_into_single_device_arrays()]
    return [host_results.get(index, array) for index, array in enumerate(arrays)]


@lru_cache(1024)
def _get_memory_type(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return ctypes.c_char * (math.prod(shape) * dtype.itemsize)


def _to_writable(array: jax.Array) -> np.ndarray:
    """Return a view of the device buffer, once it is computed. Each result of each call has its own."""
    array_type = array.block_until_ready().aval
    memory = _get_memory_type(array_type.shape, array_type.dtype).from_address(array.unsafe_buffer_pointer())
    memory.owner = array
    return np.ndarray(array_type.shape, array_type.dtype, memory)


def _to_numpy(result: jax.Array) -> np.ndarray:
    """Copy a small result. If callers kept XLA's small allocations, those would fragment the heap."""
    view = _to_writable(result)
    return view.copy() if view.nbytes <= _COPIED_BYTES else view
