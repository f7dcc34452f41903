"""Raises the precision of the most sensitive layers until the outputs' error is within a budget."""

from bisect import bisect_left

from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.progress import track_progress
from mnnjax.runtime.quantize.calibration import Batches
from mnnjax.runtime.quantize.layers import Plan, Precision, Quantizer
from mnnjax.runtime.workbench.metrics import ErrorSums


def measure_output_error(model: BaseModel, batches: Batches, expected: Batches) -> float:
    """Return the largest relative error of an output, each taken over all `batches`."""
    sums = {name: ErrorSums() for name in model.outputs}
    for feeds, outputs in zip(batches, expected, strict=True):
        for name, array in model.run(feeds).items():
            sums[name].add(array, outputs[name])
    return max(each.summarize()["relative"] for each in sums.values())


def meet_error_budget(
    model: BaseModel, quantizer: Quantizer, plan: Plan, batches: Batches, max_error: float
) -> Plan:
    """Return `plan` with few layers changed, so that each output's relative error is at most `max_error`.

    Layers with fewer than 8 bits get 8 if that can suffice. Otherwise they stay unquantized.
    """
    expected = [model.run(feeds) for feeds in batches]

    def measure_error(candidate: Plan) -> float:
        return measure_output_error(BaseModel(quantizer.apply(candidate), model.options), batches, expected)

    if measure_error(plan) <= max_error:
        return plan
    errors = {node: measure_error({node: plan[node]}) for node in track_progress(plan, "Ranking layers")}
    ranked = sorted(plan, key=errors.__getitem__, reverse=True)
    fallback: Plan = {node: Precision(8) for node, precision in plan.items() if precision.weight_bits < 8}
    if fallback and measure_error(fallback) > max_error:
        fallback = {}

    def promote_layers(count: int) -> Plan:
        promoted = {node: fallback[node] for node in ranked[:count] if node in fallback}
        return promoted | {node: plan[node] for node in ranked[count:]}

    # The search ends on a count that it has measured, or on all layers.
    counts = range(len(ranked))
    count = bisect_left(counts, True, 1, key=lambda n: measure_error(promote_layers(n)) <= max_error)
    return promote_layers(count)
