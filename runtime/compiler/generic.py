"""Finds and runs generic programs, where a new size costs only computing its launch table."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from jax.errors import InconclusiveDimensionOperation

from mnnjax.frontend.errors import Error
from mnnjax.frontend.graph import Graph, TensorSpec
from mnnjax.frontend.io.memory import defer_garbage_collection
from mnnjax.frontend.options import Options
from mnnjax.lowering.generic.patterns import Pattern
from mnnjax.lowering.generic.schedule import Rejection, Schedule, SizedSchedule
from mnnjax.lowering.kernels.execution.arenas import free_arenas_with
from mnnjax.lowering.kernels.expressions import Recorder
from mnnjax.lowering.kernels.target import select_target
from mnnjax.runtime import extensions
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler import isolation
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.compiler.micro_batching import Arrays

if TYPE_CHECKING:
    from mnnjax.lowering.generic.tracing import GenericTrace

_EXPORTED_LENGTHS = (2, 5, 17, 33, 64, 224, 512, 2048)  # that depend on data; they reach each variant


class GenericProgram:
    """The schedules of one pattern of input shapes. Their guards exclude each other."""

    def __init__(self, pattern: Pattern, programs: GenericPrograms) -> None:
        self.pattern, self._get_graph, self._is_part = pattern, programs.get_graph, programs.is_part
        self._key, self._cache, self._options = programs.key, programs.cache, programs.options
        self._schedules: dict[int, list[Schedule | Rejection]] = {}  # by the number of sizes
        self._lock = threading.Lock()
        self._latest: dict[int, tuple[tuple[int, ...], SizedSchedule]] = {}  # likewise, with its arguments

    def find_schedule(self, sizes: Sequence[int], thread_count: int) -> SizedSchedule:
        """Return the stage that needs just `sizes`. A later stage's sizes repeat if the call does."""
        arguments, latest = (thread_count, *sizes), self._latest.get(len(sizes))
        if latest is None or latest[0] != arguments:
            self._latest[len(sizes)] = latest = arguments, self._find_schedule(sizes, thread_count)
        return latest[1]

    def _find_schedule(self, sizes: Sequence[int], thread_count: int) -> SizedSchedule:
        """Look in memory and in the cache for a schedule whose guards pass, or else compile one."""
        schedules, index = self._schedules.setdefault(len(sizes), []), 0
        while True:
            if index == len(schedules):
                with self._lock, isolation.isolate_jax_context(), defer_garbage_collection():
                    if index == len(schedules):
                        key = ("schedule", self._key, self._options.limits, self.pattern, len(sizes), index)
                        schedules.append(self._cache.get(key, lambda: self._schedule(sizes, thread_count)))
            schedule = schedules[index]
            if (results := schedule.sizes.evaluate(thread_count, *sizes)) is None:
                index += 1
            elif isinstance(schedule, Rejection):
                raise ExactProgramNeeded(schedule.reason)
            else:
                return SizedSchedule(schedule, results, thread_count)

    @functools.cached_property
    def _trace(self) -> GenericTrace | str:
        """The trace, or why there is none. The exact program reports an error in the caller's sizes."""
        from mnnjax.lowering.generic.tracing import trace_pattern

        if self._get_graph().static:
            return "the file was saved with static shapes"
        try:
            return trace_pattern(self._get_graph(), self.pattern, self._options, self._is_part)
        except (Error, InconclusiveDimensionOperation) as error:
            return str(error).partition("\n")[0]

    def _schedule(self, sizes: Sequence[int], thread_count: int) -> Schedule | Rejection:
        from mnnjax.lowering.generic.scheduling import schedule_stage

        if isinstance(self._trace, str):
            return Rejection(Recorder([thread_count, *sizes]).compile([]), self._trace)
        target = select_target(self._options)
        assert target is not None
        return schedule_stage(self._trace, self.pattern.divisors, thread_count, sizes, target)


class GenericPrograms:
    """The generic programs of one graph."""

    def __init__(
        self,
        inputs: Mapping[str, TensorSpec],
        outputs: tuple[str, ...],
        get_graph: Callable[[], Graph],
        key: Hashable,
        cache: CompilationCache,
        is_part: bool = False,
    ) -> None:
        """`key` tells the graph from all others in `cache`."""
        self.inputs, self.outputs, self.get_graph, self.is_part = inputs, outputs, get_graph, is_part
        self.key, self.cache, self.options = key, cache, cache.options
        self._programs: dict[Pattern, GenericProgram] = {}
        free_arenas_with(self)

    def get_program(self, pattern: Pattern) -> GenericProgram:
        return self._programs.get(pattern) or self._programs.setdefault(
            pattern, GenericProgram(pattern, self)
        )


class GenericRun:
    """A generic program with the sizes of one run."""

    def __init__(
        self,
        programs: GenericPrograms,
        patterns: Iterable[tuple[Pattern, tuple[int, ...]]],
        thread_count: int,
    ) -> None:
        """Use the first of `patterns` that the graph accepts. Each comes with the sizes of its symbols."""
        self._programs, self.thread_count = programs, thread_count
        reasons = []
        for pattern, self.sizes in patterns:
            self.program = programs.get_program(pattern)
            try:
                self.first_stage = self.program.find_schedule(self.sizes, thread_count)
                if programs.cache.is_exporting:
                    self._schedule_later_stages()
                return
            except ExactProgramNeeded as reason:
                reasons.append(reason)
        raise reasons[0]

    def _schedule_later_stages(self) -> None:
        for length in _EXPORTED_LENGTHS:
            stage, sizes = self.first_stage, self.sizes
            with suppress(ExactProgramNeeded):
                while not stage.schedule.is_last:
                    sizes = (*sizes, length)
                    stage = self.program.find_schedule(sizes, self.thread_count)

    def execute_stages(self, arrays: Arrays) -> tuple[Arrays, Schedule, tuple[int, ...]]:
        """Return the outputs, the last stage's schedule, and the sizes of its symbols."""
        isolation.check_not_forked()
        stage, sizes = self.first_stage, self.sizes
        inputs = [arrays[name] for name, _ in self.program.pattern.shapes]
        registers = dict(zip(stage.schedule.inputs, inputs, strict=True))
        while True:
            totals = stage.totals
            memory_bytes = totals.arena_bytes + totals.scratch_bytes * self.thread_count
            if max(totals.largest_bytes, memory_bytes) > self._programs.options.limits.tensor_bytes:
                raise ExactProgramNeeded("the sizes may exceed the limit tensor_bytes")
            if totals.flops > isolation.LONG_CALL_FLOPS:
                results = isolation.call_interruptibly(stage.run, registers)
            else:
                results = stage.run(registers)
            if stage.schedule.is_last:
                return dict(zip(self._programs.outputs, results, strict=True)), stage.schedule, sizes
            sizes = (*sizes, results[0].item())
            stage = self.program.find_schedule(sizes, self.thread_count)


def find_generic_obstacle(options: Options) -> str | None:
    """Return why no graph can have a generic program in this process, or None if some can."""
    if options.kernels != "auto" or options.layout != "fast" or not select_target(options):
        return "generic programs need generated kernels and the fast layout"
    return "registered ops and rules may not support symbolic sizes" if extensions.has_extensions() else None
