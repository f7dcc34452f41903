"""The operations of language models and of compressed weights. Few models import them."""

from dataclasses import dataclass

import numpy as np

from mnnjax.frontend.graph import Weight
from mnnjax.frontend.io.derivation import convert_weight
from mnnjax.lowering.kernels.codegen.formula import FLOAT32
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library.attention import schedule_attention, schedule_cache_update
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.packed_matmul import schedule_packed_matmul
from mnnjax.lowering.kernels.library.packed_weights import get_packed_matrices
from mnnjax.lowering.kernels.library.recurrence import schedule_causal_convolution, schedule_delta_rule
from mnnjax.lowering.kernels.operations import Operation, Scheduler
from mnnjax.lowering.kernels.view import View

_MAX_DECODED_SIZE = 1 << 18  # of a recurrent weight; a larger one is faster compressed


@dataclass(frozen=True, eq=False)
class PackedMatmul(Operation):
    """[row, term] times a compressed `weight` of [column, term]. A second input chooses each row's matrix."""

    weight: Weight

    def load_matrix(self) -> np.ndarray | None:
        is_small = self.weight.size <= _MAX_DECODED_SIZE
        return convert_weight(self.weight.load(), FLOAT32).reshape(self.shape[-1], -1) if is_small else None

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        target, thread_count = scheduler.target, scheduler.thread_count
        matrices = get_packed_matrices(self.weight, self.shape[-1], target)
        matrix_indices = inputs[1] if len(inputs) > 1 else None
        return [schedule_packed_matmul(inputs[0], matrices, matrix_indices, output, target, thread_count)]


@dataclass(frozen=True, eq=False)
class CachedAttention(Operation):
    """The inputs are queries, a cache and its length. Any further keys and values are written into it."""

    scale: float
    window: int

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        (queries, cache, past_length, *added), thread_count = inputs, scheduler.thread_count
        scale = View.of_constant(np.full(1, self.scale, FLOAT32))
        attention = schedule_attention(
            queries,
            cache,
            past_length,
            scale,
            self.window,
            output,
            scheduler.target,
            thread_count,
            scheduler.allocate,
        )
        if not added:
            return attention
        return [schedule_cache_update(added[0], added[1], cache, past_length, thread_count), *attention]


@dataclass(frozen=True, eq=False)
class CausalConvolution(Operation):
    """The inputs are tokens, taps, a history that is updated in place, and the number of valid tokens."""

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        return [schedule_causal_convolution(inputs, output, scheduler.target, scheduler.thread_count)]


@dataclass(frozen=True, eq=False)
class DeltaRule(Operation):
    """The inputs are queries, keys, values, decays, rates, and matrices that are updated in place."""

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        return [schedule_delta_rule(inputs, output, scheduler.target, scheduler.thread_count)]
