"""Ops that reorder elements: reversals, and moves between space and depth or batch."""

import math
import operator
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.frontend.format.blobs import blob_weight
from mnnjax.lowering.algorithms.indexing.indices import positions_along, to_integer_array
from mnnjax.lowering.algorithms.windows import pad_or_crop
from mnnjax.lowering.interpreter import Call, Tensor, batch_rules, copy_op, movement_op, op


@copy_op("Reverse", batch_rule=batch_rules.except_axis_input)
def reverse(call: Call, x: Tensor, axes: Tensor) -> Tensor:
    return x.like(call.xp.flip(x.data, tuple(map(x.get_physical_axis, axes.ints()))))


@movement_op("ReverseSequence", params=s.ReverseSequence)
def reverse_sequence(call: Call[s.ReverseSequence], x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the leading steps of each sequence, and leaves its padding in place."""
    xp, batch, time = call.xp, x.axis(call.params.batch_axis), x.axis(call.params.sequence_axis)
    if batch == time or lengths.shape != (x.shape[batch],):
        raise GraphError(f"expected two axes of {x} and a length per row, got {batch}, {time} and {lengths}")
    ends = xp.clip(to_integer_array(lengths), 0, x.shape[time])
    ends = ends.reshape([x.shape[batch] if axis == batch else 1 for axis in x.order])
    steps = positions_along(xp, x, time)
    sources = xp.where(steps < ends, ends - 1 - steps, steps)
    return x.like(xp.take_along_axis(x.data, sources, x.get_physical_axis(time)))


def _divide_exactly(x: Tensor, size: Any, block: int) -> Any:
    if block < 1 or size % block != 0:
        raise GraphError(f"a size of {size} in {x} doesn't divide into blocks of {block}")
    return size // block


def _get_block_size(call: Call[s.DepthSpace], x: Tensor) -> int:
    if x.ndim != 4 or call.params.block_size < 1:
        raise GraphError(f"expected rank 4 and a positive block_size, got {x} and {call.params.block_size}")
    return call.params.block_size


@movement_op("DepthToSpace", params=s.DepthSpace, batch_rule=batch_rules.first_axis)
def depth_to_space(call: Call[s.DepthSpace], x: Tensor) -> Tensor:
    block, image = _get_block_size(call, x), x.channels_last
    batch, height, width, channels = image.shape
    depth = _divide_exactly(x, channels, block * block)
    if call.params.mode == s.DepthOrder.DCR:
        blocks = image.reshape(batch, height, width, block, block, depth).transpose(0, 1, 3, 2, 4, 5)
    else:
        blocks = image.reshape(batch, height, width, depth, block, block).transpose(0, 1, 4, 2, 5, 3)
    return x.from_channels_last(blocks.reshape(batch, height * block, width * block, depth))


@movement_op("SpaceToDepth", params=s.DepthSpace, batch_rule=batch_rules.first_axis)
def space_to_depth(call: Call[s.DepthSpace], x: Tensor) -> Tensor:
    block, image = _get_block_size(call, x), x.channels_last
    batch, height, width, depth = image.shape
    rows, columns = _divide_exactly(x, height, block), _divide_exactly(x, width, block)
    order = (0, 1, 3, 2, 4, 5) if call.params.mode == s.DepthOrder.DCR else (0, 1, 3, 5, 2, 4)
    blocks = image.reshape(batch, rows, block, columns, block, depth).transpose(order)
    return x.from_channels_last(blocks.reshape(batch, rows, columns, block * block * depth))


def _read_blocks(
    call: Call[s.SpaceBatch], x: Tensor, blocks: Tensor | None, margins: Tensor | None
) -> tuple[list[int], np.ndarray]:
    """Return a block size per spatial axis, and the (low, high) margins per axis of `x.channels_last`."""
    if blocks is None or margins is None:
        params = call.params
        if params.block_shape is None or params.padding is None:
            raise FormatError("its block shape or its padding is missing from the file")
        blocks, margins = (Tensor(blob_weight(blob).load()) for blob in (params.block_shape, params.padding))
    sizes, amounts = blocks.ints(), margins.ints()
    unsplit_count = x.ndim - 2 - len(sizes)
    is_in_range = min(sizes, default=1) >= 1 and min(amounts, default=0) >= 0
    if unsplit_count < 0 or len(amounts) != 2 * len(sizes) or not is_in_range:
        raise GraphError(f"expected a block and two margins per spatial axis of {x}, got {sizes}, {amounts}")
    return sizes + [1] * unsplit_count, np.reshape([0, 0, *amounts, *[0, 0] * (unsplit_count + 1)], (-1, 2))


@op("SpaceToBatchND", params=s.SpaceBatch, arithmetic=False)
def space_to_batch(
    call: Call[s.SpaceBatch], x: Tensor, block_shape: Tensor | None = None, padding: Tensor | None = None
) -> Tensor:
    blocks, margins = _read_blocks(call, x, block_shape, padding)
    image = pad_or_crop(x.channels_last, list(map(tuple, margins.tolist())))
    batch, *spatial, channels = image.shape
    counts = [_divide_exactly(x, size, block) for size, block in zip(spatial, blocks, strict=True)]
    split_sizes = (size for pair in zip(counts, blocks, strict=True) for size in pair)
    split = image.reshape(batch, *split_sizes, channels)
    last = split.ndim - 1
    moved = split.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
    return x.from_channels_last(moved.reshape(math.prod(blocks) * batch, *counts, channels))


@movement_op("BatchToSpaceND", params=s.SpaceBatch)
def batch_to_space(
    call: Call[s.SpaceBatch], x: Tensor, block_shape: Tensor | None = None, crops: Tensor | None = None
) -> Tensor:
    blocks, margins = _read_blocks(call, x, block_shape, crops)
    image, rank = x.channels_last, len(blocks)
    stacked, *counts, channels = image.shape
    batch = _divide_exactly(x, stacked, math.prod(blocks))
    split = image.reshape(*blocks, batch, *counts, channels)
    moved = split.transpose(rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), 2 * rank + 1)
    image = moved.reshape(batch, *map(operator.mul, counts, blocks, strict=True), channels)
    return x.from_channels_last(pad_or_crop(image, list(map(tuple, (-margins).tolist()))))
