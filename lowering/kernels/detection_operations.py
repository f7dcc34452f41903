"""The operations of sampling and ranking. Few models import them."""

from dataclasses import dataclass

import numpy as np

from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library.bilinear import schedule_bilinear
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.ranking import schedule_suppression, schedule_top_k
from mnnjax.lowering.kernels.operations import Operation, Scheduler
from mnnjax.lowering.kernels.view import View


@dataclass(frozen=True, eq=False)
class BilinearSampling(Operation):
    """[image, point, channel], from images and each point's row and column."""

    zeros_outside: bool  # or else the edge's pixels

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        target, thread_count = scheduler.target, scheduler.thread_count
        return [schedule_bilinear(inputs[0], inputs[1:], self.zeros_outside, output, target, thread_count)]


@dataclass(frozen=True, eq=False)
class TopK(Operation):
    """[2, row, rank]: the indices of each row's largest elements, in descending order, and their bits."""

    dtype = np.dtype(np.int32)

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        return [schedule_top_k(inputs[0], output, scheduler.thread_count)]


@dataclass(frozen=True, eq=False)
class Suppression(Operation):
    """Greedy non-maximum suppression. The inputs are boxes, scores, an IoU threshold and a limit."""

    dtype = np.dtype(np.int32)

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        boxes, scores, threshold, limit = inputs
        return [schedule_suppression(boxes, scores, threshold, limit, output, scheduler.target.lanes)]
