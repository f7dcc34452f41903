"""Causal attention over a cache of keys and values, which is updated in place.

A cache is [2, head, capacity, size]. Its second half holds the values in that order. Its first half holds the
keys as [head, block, size, KEY_BLOCK], so that a vector spans consecutive positions.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import (
    INT32,
    INT64,
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    create_lane_numbers,
    loop,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)
from mnnjax.lowering.kernels.codegen.functions import exp
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import (
    Panel,
    Partition,
    choose_task_count,
    count_tasks,
    get_task_ranges,
    partition_axes,
)
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

KEY_BLOCK = 64  # positions; a cache's capacity is a multiple of it
_MAX_TILE_ROWS = 6
_LINE_FLOATS = 16
_TYPICAL_KEY_COUNT = 256  # for sizing tasks; the real count is known only at run time


def _load_past_length(past_length: Ref, max_past_length: Value) -> Value:
    """No value of `past_length` leads outside the cache."""
    return minimum(maximum(past_length.at().load().cast("sext", INT64), 0), max_past_length)


def emit_cache_update(
    task: Task,
    *,
    new_keys: Ref,  # [token, head, size]
    new_values: Ref,  # likewise
    keys: Ref,  # [head, block, size, position]
    values: Ref,  # [head, position, size]
    past_length: Ref,
    max_past_length: Value,
    token_count: Value,
    size: Value,
    heads: Partition,
) -> None:
    first_position = _load_past_length(past_length, max_past_length)
    for head in loop(*heads.get_range(task.number)):
        for token in loop(0, token_count):
            position = first_position + token
            for index in loop(0, size):
                key = new_keys.at(token, head, index).load()
                keys.at(head, position // KEY_BLOCK, index, position % KEY_BLOCK).store(key)
                values.at(head, position, index).store(new_values.at(token, head, index).load())


def _multiply(
    rows: Sequence[Pointer],
    matrix: Ref,
    panel: Panel,
    start: Index,
    stop: Index,
    prefetched: Sequence[Pointer] = (),
) -> list[list[Value]]:
    """Return each row's vectors of `sum(row[k] * matrix[k])`, for `k` from `start` to `stop`.

    It prefetches as many floats at each of `prefetched` as it reads of `matrix`.
    """
    sums = [[Variable(constant(0, lanes=panel.lanes)) for _ in panel.offsets] for _ in rows]
    for k in loop(start, stop, carry=[total for row_sums in sums for total in row_sums]):
        for pointer, line in product(prefetched, range(0, panel.width, _LINE_FLOATS)):
            (pointer + k * panel.width + line).prefetch()
        columns = [matrix.load(panel.lanes, k, offset) for offset in panel.offsets]
        for row, row_sums in zip(rows, sums, strict=True):
            x = row[k].broadcast(panel.lanes)
            for total, column in zip(row_sums, columns, strict=True):
                total.value = multiply_add(x, column, total.value)
    return [[total.value for total in row_sums] for row_sums in sums]


def _exponentiate(
    scores: Pointer, keys: tuple[Value, Value], visible: tuple[Value, Value], lanes: int
) -> tuple[Value, Value]:
    """Replace the scores of `keys` by `exp(score - maximum)`, or 0 if not `visible`.

    Return that maximum and their sum, as vectors of one lane.
    """
    low, high = (bound.cast("trunc", INT32).broadcast(lanes) for bound in visible)

    def load_visible(key: Value) -> Value:
        positions = create_lane_numbers(lanes) + key.cast("trunc", INT32).broadcast(lanes)
        return select((positions >= low) & (positions < high), (scores + key).load(lanes), -math.inf)

    top, total = Variable(constant(-math.inf, lanes=lanes)), Variable(constant(0, lanes=lanes))
    for key in loop(*keys, lanes, carry=[top]):
        masked = load_visible(key)
        (scores + key).store(masked)
        top.value = maximum(top.value, masked)
    largest = reduce_lanes(top.value, maximum)
    for key in loop(*keys, lanes, carry=[total]):
        weights = exp((scores + key).load(lanes) - largest.shuffle([0] * lanes))
        (scores + key).store(weights)
        total.value += weights
    return largest, reduce_lanes(total.value, Value.__add__)


def emit_attention(
    task: Task,
    *,
    tile_rows: range,
    key_panel: Panel,
    value_panel: Panel,
    queries: Ref,  # [token, head, query in the head's group, size]
    keys: Ref,  # [head, block, size, position]
    values: Ref,  # [head, position, size]
    output: Output,  # [part, token, head, query, size]
    statistics: Ref | None,  # [part, token, head, query, 2]: the largest score, and the sum of the weights
    scale: Ref,
    past_length: Ref,
    max_past_length: Value,
    window: Value,
    part_count: Value,
    group_size: Value,
    size: Value,
    capacity: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    """A row is one query of one token. A tile of rows shares each load of its head's keys and values.

    Each of one or two parts attends to its share of the visible keys. A single key is in both.
    """
    head_parts, (first_row, row_stop) = get_task_ranges(task.number, *partitions)
    first_position, lanes = _load_past_length(past_length, max_past_length), key_panel.lanes
    scores = [task.scratch + index * (capacity + KEY_BLOCK) for index in tile_rows]

    def get_visible_keys(token: Value, part: Value) -> tuple[Value, Value]:
        stop = first_position + token + 1
        count = minimum(stop, window)
        low, high = (stop - count + count * index // part_count for index in (part, part + 1))
        return low, maximum(high, low + 1)

    for head_part in loop(*head_parts):
        head, part = head_part // part_count, head_part % part_count
        for first in loop(first_row, row_stop, len(tile_rows)):
            rows = [minimum(first + index, row_stop - 1) for index in tile_rows]
            indices = [(row // group_size, head, row % group_size) for row in rows]
            visible = [get_visible_keys(token, part) for token, _, _ in indices]
            start, stop = visible[0][0], visible[-1][1]
            key_range = start // key_panel.width * key_panel.width, stop
            inputs = [queries.at(*each) for each in indices]
            for key in loop(*key_range, key_panel.width):
                block = keys.index(head, key // KEY_BLOCK).shift(0, key % KEY_BLOCK)
                # The next block of keys and these keys' values, in memory order.
                upcoming = keys.at(head) + (key + KEY_BLOCK) * size, values.at(head, key)
                products = _multiply(inputs, block, key_panel, 0, size, upcoming)
                for row_scores, vectors in zip(scores, products, strict=True):
                    for offset, vector in zip(key_panel.offsets, vectors, strict=True):
                        (row_scores + key + offset).store(vector * scale.load(lanes))
            factors = []
            for each, row_scores, row_visible in zip(indices, scores, visible, strict=True):
                largest, total = _exponentiate(row_scores, key_range, row_visible, lanes)
                factors.append((1.0 / total).shuffle([0] * value_panel.lanes))
                if statistics:
                    statistics.at(part, *each).store(largest.shuffle([0, 1], total))
            for first_column in loop(0, size, value_panel.width):
                column = minimum(first_column, size - value_panel.width)
                sums = _multiply(scores, values.index(head).shift(0, column), value_panel, start, stop)
                for each, vectors, factor in zip(indices, sums, factors, strict=True):
                    output.store(value_panel, [vector * factor for vector in vectors], part, *each, column)


def emit_attention_merge(
    task: Task,
    *,
    panel: Panel,
    parts: Ref,  # [2, head, size]
    statistics: Ref,  # [2, head, 2]
    output: Output,  # [head, size]
    head_count: Value,
    size: Value,
) -> None:
    """Average the two parts of one token's attention, each by its share of the softmax."""
    for head in loop(0, head_count):
        (top_a, total_a), (top_b, total_b) = (
            [statistics.at(part, head, index).load().broadcast(panel.lanes) for index in range(2)]
            for part in range(2)
        )
        top = maximum(top_a, top_b)
        weight_a, weight_b = total_a * exp(top_a - top), total_b * exp(top_b - top)
        share_a, share_b = (weight / (weight_a + weight_b) for weight in (weight_a, weight_b))
        for first in loop(0, size, panel.width):
            column = minimum(first, size - panel.width)
            a, b = (parts.load(panel.lanes, part, head, column) for part in range(2))
            output.store(panel, [multiply_add(a, share_a, b * share_b)], head, column)


def _split_cache(cache: View) -> tuple[View, View]:
    _, head_count, capacity, size = cache.shape
    keys = cache[[slice(1)]].reshape((head_count, capacity // KEY_BLOCK, size, KEY_BLOCK))
    return keys, cache[[slice(1, 2)]].reshape(cache.shape[1:])


def _get_max_past_length(cache: View, token_count: int) -> int:
    """`cache[:, :, -token_count:]` is the last range that a launch may address."""
    if token_count > cache.shape[2]:
        raise IndexError(f"expected at most {cache.shape[2]} tokens, got {token_count}")
    return cache.shape[2] - token_count


def schedule_cache_update(
    new_keys: View, new_values: View, cache: View, past_length: View, thread_count: int
) -> Launch:
    token_count, (_, head_count, _, size) = new_keys.shape[0], cache.shape
    keys, values = _split_cache(cache)
    heads = Partition.create(head_count, choose_task_count(4 * new_keys.size, thread_count))
    arguments = {
        "new_keys": new_keys.reshape((token_count, head_count, size)),
        "new_values": new_values.reshape((token_count, head_count, size)),
        "keys": keys,
        "values": values,
        "past_length": past_length,
        "max_past_length": _get_max_past_length(cache, token_count),
        "token_count": token_count,
        "size": size,
        "heads": heads,
    }
    return Launch(emit_cache_update, arguments, heads.part_count, "")


def schedule_attention(
    queries: View,
    cache: View,
    past_length: View,
    scale: View,
    window: int,
    output: Output,
    target: Target,
    thread_count: int,
    allocate: Callable[[Sequence[int]], View],
) -> list[Launch]:
    """`queries` is [token, head, size]. Each sees the last `window` positions, up to its own."""
    check_contiguous_rows(queries)
    token_count, (_, head_count, capacity, size) = queries.shape[0], cache.shape
    group_size = queries.shape[1] // head_count
    shape, row_count = (token_count, head_count, group_size, size), token_count * group_size
    tile_row_count = ceil_div(row_count, ceil_div(row_count, _MAX_TILE_ROWS))
    vector_count = 4 if 5 * tile_row_count < target.register_count else 2
    keys, values = _split_cache(cache)
    task_count = choose_task_count(queries.size * _TYPICAL_KEY_COUNT / 2, thread_count)
    # One token has only its heads to divide among threads, and an odd number would leave one waiting.
    part_count = 2 if token_count == 1 and head_count % 2 else 1
    statistics, merges = None, []
    if part_count == 2:
        temporary = allocate((2, *shape[:3], size + 2))
        parts, statistics = temporary.slice_axis(4, 0, size), temporary.slice_axis(4, size, size + 2)
        output, merges = Output(parts), [_schedule_merge(parts, statistics, output, target)]
    partitions = partition_axes(task_count, (head_count * part_count, 1), (row_count, tile_row_count))
    arguments = {
        "tile_rows": range(tile_row_count),
        "key_panel": Panel.fit(KEY_BLOCK, vector_count, target.lanes),
        "value_panel": Panel.fit(size, vector_count, target.lanes),
        "queries": queries.reshape(shape),
        "keys": keys,
        "values": values,
        "output": output.reshape((part_count, *shape)),
        "statistics": statistics,
        "part_count": part_count,
        "scale": scale,
        "past_length": past_length,
        "max_past_length": _get_max_past_length(cache, token_count),
        "window": window,
        "group_size": group_size,
        "size": size,
        "capacity": capacity,
        "partitions": tuple(partitions),
    }
    description = f"{tile_row_count}x{vector_count * target.lanes} tiles"
    scratch_bytes = 4 * tile_row_count * (capacity + KEY_BLOCK)
    return [Launch(emit_attention, arguments, count_tasks(*partitions), description, scratch_bytes), *merges]


def _schedule_merge(parts: View, statistics: View, output: Output, target: Target) -> Launch:
    head_count, size = math.prod(parts.shape[1:-1]), parts.shape[-1]
    arguments = {
        "panel": Panel.fit(size, 1, target.lanes),
        "parts": parts.reshape((2, head_count, size)),
        "statistics": statistics.reshape((2, head_count, 2)),
        "output": output.reshape((head_count, size)),
        "head_count": head_count,
        "size": size,
    }
    return Launch(emit_attention_merge, arguments, 1, "")
