"""Computes the logits of a token sequence, reusing the state that earlier calls left for its prefix."""

import math
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from mnnjax.frontend.errors import LimitError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.options import Options
from mnnjax.lowering.kernels.library.attention import KEY_BLOCK
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.compiler import isolation
from mnnjax.runtime.compiler.micro_batching import count_cores
from mnnjax.runtime.direct import DirectExecutable
from mnnjax.runtime.host_arrays import SharedArray
from mnnjax.runtime.llm import step_graph as step
from mnnjax.runtime.llm.embeddings import Embeddings
from mnnjax.runtime.xla import Executable

CHUNK_SIZE = 66  # tokens per prefill step: a whole number of the kernels' tiles
_MAX_SINGLE_STEPS = 8  # so few tokens take less time one by one than as a padded chunk
_MIN_XLA_CAPACITY = 256


class Program(NamedTuple):
    executable: Executable | DirectExecutable
    input_names: tuple[str, ...]


class _Checkpoint(NamedTuple):
    """A copy of the recurrent states after the first `length` tokens. A missing state is 0."""

    length: int
    states: dict[str, np.ndarray]


_START = _Checkpoint(0, {})


@dataclass
class Decoder:
    graph: Graph
    settings: step.ModelSettings
    embeddings: Embeddings
    context_length: int
    options: Options
    cache: CompilationCache
    has_kernels: bool  # they update the states in place; without them, each step returns new ones

    def __post_init__(self) -> None:
        self.layout = self._get_cached(
            "layout", lambda: step.infer_layout(self.graph, self.settings, self.options)
        )
        self._token_ids: list[int] = []  # whose keys and values are in the caches
        self._checkpoint = _START
        self._is_recurrence_valid = True  # whether the recurrent states are those after `_token_ids`
        self._programs: dict[tuple[int, bool, int], Program] = {}
        self._lock = threading.Lock()
        self._capacity = self._choose_capacity(0)
        self._states: dict[str, Any] = {
            name: _allocate_state(shape) if self.has_kernels else np.zeros(shape, np.float32)
            for name, shape in self._get_state_shapes().items()
        }

    def _choose_capacity(self, length: int) -> int:
        """With kernels, reserve the whole context: a page takes memory only once it is written."""
        if not self.has_kernels:
            return max(_MIN_XLA_CAPACITY, 1 << (length + CHUNK_SIZE).bit_length())
        capacity = self.context_length + CHUNK_SIZE
        return capacity + -capacity % KEY_BLOCK

    def _get_state_shapes(self) -> dict[str, step.Shape]:
        caches = {
            name: (2, heads, self._capacity, size) for name, (heads, size) in self.layout.caches.items()
        }
        return self.layout.recurrent_states | caches

    def _get_recurrent_states(self) -> dict[str, np.ndarray]:
        states = ((name, self._states[name]) for name in self.layout.recurrent_states)
        return {name: state.array if self.has_kernels else state for name, state in states}

    def _get_cached(self, key: Any, compute: Any) -> Any:
        with isolation.isolate_jax_context():
            return self.cache.get(("llm", self.settings, key), compute)

    def get_program(self, token_count: int, keeps_all_logits: bool = False) -> Program:
        """Return the step for `token_count` tokens, from memory, the compile cache or the compiler."""

        def compile_program() -> Program:
            from mnnjax.runtime.compiler import pipeline

            graph = step.build_step_graph(
                self.graph, self.settings, self.layout, keeps_all_logits, not self.has_kernels
            )
            shapes = dict.fromkeys(graph.inputs, (1,)) | self.settings.get_input_shapes(token_count)
            shapes |= self._get_state_shapes()
            thread_count = count_cores(self.options)
            traced = pipeline.select_kernels(pipeline.trace(graph, shapes, self.options, {}), thread_count)
            return Program(pipeline.compile_trace(traced, self.options), tuple(traced.inputs))

        key = token_count, keeps_all_logits, self._capacity
        if key not in self._programs:
            self._programs[key] = self._get_cached(key, compile_program)
            if not self.cache.is_exporting:
                self._programs[key].executable.load(self.options.threads)
        return self._programs[key]

    def compile_programs(self) -> None:
        for token_count in (CHUNK_SIZE, 1):
            self.get_program(token_count)

    def prefill(self, token_ids: list[int]) -> tuple[np.ndarray, int]:
        """Return the logits after a prompt, and how many of its tokens were reused."""
        with self._lock:
            reused_count = self._rewind(token_ids)
            if self.layout.recurrent_states and len(token_ids) - reused_count > 1:
                # A chat template may rewrite the reply's opening, so the checkpoint comes before it.
                if checkpoint_ids := token_ids[reused_count:-_MAX_SINGLE_STEPS]:
                    self._append(checkpoint_ids)
                copies = {name: state.copy() for name, state in self._get_recurrent_states().items()}
                self._checkpoint = _Checkpoint(len(self._token_ids), copies)
            return self._append(token_ids[len(self._token_ids) :])[-1][-1], reused_count

    def compute_next_logits(self, token_ids: list[int]) -> np.ndarray:
        with self._lock:
            return self._append(token_ids[self._rewind(token_ids) :])[-1][-1]

    def compute_all_logits(self, token_ids: list[int]) -> np.ndarray:
        with self._lock:
            self._restore(_START)
            return np.concatenate(self._append(token_ids, keeps_all_logits=True))

    def reset(self) -> None:
        with self._lock:
            self._restore(_START)

    def _restore(self, checkpoint: _Checkpoint) -> None:
        self._is_recurrence_valid = False
        self._checkpoint = checkpoint
        for name, state in self._get_recurrent_states().items():
            state[...] = checkpoint.states.get(name, 0)
        del self._token_ids[checkpoint.length :]
        self._is_recurrence_valid = True

    def _rewind(self, token_ids: list[int]) -> int:
        """Go back to the longest stored prefix that leaves a token to compute, and return its length."""
        stored, length = self._token_ids, len(self._token_ids)
        if self._is_recurrence_valid and length < len(token_ids) and token_ids[:length] == stored:
            return length
        pairs = enumerate(zip(stored, token_ids[:-1], strict=False))
        length = next((index for index, (a, b) in pairs if a != b), min(length, len(token_ids) - 1))
        if self.layout.recurrent_states:  # such state can't be truncated
            self._restore(self._checkpoint if self._checkpoint.length <= length else _START)
        else:
            del stored[length:]
        return len(stored)

    def _append(self, token_ids: Sequence[int], keeps_all_logits: bool = False) -> list[np.ndarray]:
        """Return the logits of every step if `keeps_all_logits`, and else of the last."""
        isolation.check_not_forked()
        if not self.has_kernels:
            self._grow_caches(len(self._token_ids) + len(token_ids))
        logits, start = [], 0
        while start < len(token_ids):
            size = CHUNK_SIZE if len(token_ids) - start > _MAX_SINGLE_STEPS else 1
            program, chunk = (
                self.get_program(size, keeps_all_logits and size > 1),
                token_ids[start : start + size],
            )
            logits.append(self._run_step(program, chunk, size)[: len(chunk)])
            start += size
        return logits if keeps_all_logits else logits[-1:]

    def _grow_caches(self, length: int) -> None:
        if (capacity := self._choose_capacity(length)) > self._capacity:
            padding = [(0, 0), (0, 0), (0, capacity - self._capacity), (0, 0)]
            padded = {name: np.pad(self._states[name], padding) for name in self.layout.caches}
            self._states, self._capacity = self._states | padded, capacity

    def _run_step(self, program: Program, token_ids: Sequence[int], size: int) -> np.ndarray:
        """An interrupted step changes the caches only past `_token_ids`, and invalidates the recurrence."""
        count, past_length = len(token_ids), len(self._token_ids)
        rows = np.minimum(np.arange(size, dtype=np.int32), count - 1)  # padding repeats the last token
        feeds = {
            step.EMBEDDINGS: self.embeddings.look_up(np.array(token_ids))[rows, None],
            step.POSITIONS: (past_length + rows)[None].repeat(self.settings.position_axis_count, 0),
            step.PAST_LENGTH: np.array([past_length], np.int32),
            step.TOKEN_COUNT: np.array([count], np.int32),
            step.LAST_INDEX: rows[-1:],
            **self._states,
        }
        self._is_recurrence_valid = False
        with isolation.translate_xla_errors(), jax.transfer_guard("allow"):
            logits, *results = program.executable([feeds[name] for name in program.input_names])
        self._states = self._states | dict(zip(self._states, results, strict=False))
        self._token_ids += token_ids
        self._is_recurrence_valid = True
        return logits.reshape(-1, self.layout.vocabulary_size)


def _allocate_state(shape: step.Shape) -> SharedArray:
    """Huge pages would commit megabytes for each head at its first token."""
    try:
        memory = mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY)
    except OSError:
        raise LimitError(f"can't reserve a state of shape {shape}; pass a smaller context_length") from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return SharedArray(np.frombuffer(memory, np.float32).reshape(shape))
