"""The recurrences of linear attention, whose state is updated in place."""

import math

from mnnjax.lowering.kernels.codegen.builder import INT64, Value, Variable, constant, loop, multiply_add, when
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import Panel, Partition, choose_task_count
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

_PANEL_VECTORS = 4


def _fit_panel(channel_count: int, target: Target) -> Panel:
    """Return a panel that divides `channel_count`. Overlapping panels would update their state twice."""
    return Panel.fit(math.gcd(channel_count, _PANEL_VECTORS * target.lanes), _PANEL_VECTORS, target.lanes)


def emit_causal_convolution(
    task: Task,
    *,
    panel: Panel,
    x: Ref,  # [token, channel]
    taps: Ref,  # [tap, channel]
    history: Ref,  # [tap, channel]: the last inputs, oldest first
    valid_token_count: Ref,  # the other tokens are padding, and leave `history` unchanged
    output: Output,  # [token, channel]
    token_count: Value,
    tap_count: Value,
    channels: Partition,
) -> None:
    valid_count, lanes = valid_token_count.at().load().cast("sext", INT64), panel.lanes
    for token in loop(0, token_count):
        for first in loop(*channels.get_range(task.number), panel.width):
            columns = [first + offset for offset in panel.offsets]
            with when(token < valid_count):
                for tap in loop(1, tap_count):
                    for column in columns:
                        history.store(history.load(lanes, tap, column), tap - 1, column)
                for column in columns:
                    history.store(x.load(lanes, token, column), tap_count - 1, column)
            sums = [Variable(constant(0, lanes=lanes)) for _ in columns]
            for tap in loop(0, tap_count, carry=sums):
                for total, column in zip(sums, columns, strict=True):
                    inputs, weights = (each.load(lanes, tap, column) for each in (history, taps))
                    total.value = multiply_add(inputs, weights, total.value)
            output.store(panel, [total.value for total in sums], token, first)


def schedule_causal_convolution(
    inputs: tuple[View, ...], output: Output, target: Target, thread_count: int
) -> Launch:
    x, taps, history, valid_token_count = inputs
    check_contiguous_rows(x, taps)
    (token_count, channel_count), tap_count = x.shape, taps.shape[0]
    panel = _fit_panel(channel_count, target)
    task_count = choose_task_count(2 * x.size * tap_count / target.lanes, thread_count)
    channels = Partition.create(channel_count, task_count, panel.width)
    arguments = {
        "panel": panel,
        "x": x,
        "taps": taps,
        "history": history.reshape(taps.shape),
        "valid_token_count": valid_token_count,
        "output": output.reshape(x.shape),
        "token_count": token_count,
        "tap_count": tap_count,
        "channels": channels,
    }
    return Launch(emit_causal_convolution, arguments, channels.part_count, "")


def emit_delta_rule(
    task: Task,
    *,
    panel: Panel,
    queries: Ref,  # [token, head, key index]
    keys: Ref,  # likewise
    values: Ref,  # [token, head, value index]
    decays: Ref,  # [token, head]
    rates: Ref,  # likewise
    matrices: Ref,  # [head, panel, key index, value index in the panel]
    output: Output,  # [token, head, value index]
    token_count: Value,
    key_size: Value,
    panel_count: Value,
    head_panels: Partition,
) -> None:
    """Per token: `M *= decay`, then `M += outer(k, rate * (v - k @ M))`, and the result is `q @ M`.

    Columns of `M` are independent, so one panel of them stays in the cache for all tokens.
    """
    lanes = panel.lanes
    for head_panel in loop(*head_panels.get_range(task.number)):
        head, index = head_panel // panel_count, head_panel % panel_count
        matrix, column = matrices.index(head, index), index * panel.width
        for token in loop(0, token_count):
            decay, rate = (each.at(token, head).load().broadcast(lanes) for each in (decays, rates))
            predictions = [Variable(constant(0, lanes=lanes)) for _ in panel.offsets]
            for row in loop(0, key_size, carry=predictions):
                key = keys.at(token, head, row).load().broadcast(lanes)
                for total, offset in zip(predictions, panel.offsets, strict=True):
                    total.value = multiply_add(key, matrix.load(lanes, row, offset), total.value)
            corrections = [
                rate * (values.load(lanes, token, head, column + offset) - prediction.value * decay)
                for prediction, offset in zip(predictions, panel.offsets, strict=True)
            ]
            results = [Variable(constant(0, lanes=lanes)) for _ in panel.offsets]
            for row in loop(0, key_size, carry=results):
                key, query = (each.at(token, head, row).load().broadcast(lanes) for each in (keys, queries))
                for total, correction, offset in zip(results, corrections, panel.offsets, strict=True):
                    updated = multiply_add(key, correction, matrix.load(lanes, row, offset) * decay)
                    matrix.store(updated, row, offset)
                    total.value = multiply_add(query, updated, total.value)
            output.store(panel, [total.value for total in results], token, head, column)


def schedule_delta_rule(
    inputs: tuple[View, ...], output: Output, target: Target, thread_count: int
) -> Launch:
    queries, keys, values, decays, rates, matrices = inputs
    check_contiguous_rows(values)
    (token_count, head_count, value_size), key_size = values.shape, keys.shape[-1]
    panel = _fit_panel(value_size, target)
    panel_count, cycles = value_size // panel.width, 2 * values.size * key_size / target.lanes
    head_panels = Partition.create(head_count * panel_count, choose_task_count(cycles, thread_count))
    arguments = {
        "panel": panel,
        "queries": queries,
        "keys": keys,
        "values": values,
        "decays": decays,
        "rates": rates,
        "matrices": matrices.reshape((head_count, panel_count, key_size, panel.width)),
        "output": output.reshape(values.shape),
        "token_count": token_count,
        "key_size": key_size,
        "panel_count": panel_count,
        "head_panels": head_panels,
    }
    return Launch(emit_delta_rule, arguments, head_panels.part_count, "")
