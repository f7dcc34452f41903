"""Raster: the strided copies to which a static model's data movement has been lowered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.lowering.algorithms.indexing.regions import View, assemble, read
from mnnjax.lowering.interpreter import Call, Tensor, op

_REGION_INTS = 11  # source offset and strides, target offset and strides, sizes
_TYPE_KINDS = "iuf"  # by Halide's type code


class _Copy(NamedTuple):
    origin: Tensor
    source: View
    target: View


def make_zeros(call: Call, shape: Sequence[int], dtype: np.dtype, layout: s.Layout) -> Tensor:
    """Return zeros of a shape that the file states, checked against the limits."""
    call.check_size(shape, dtype)
    return Tensor(call.xp.zeros(shape, dtype), layout)


@op("Raster", params=s.Extra, arithmetic=False)
def raster(call: Call[s.Extra], *inputs: Tensor) -> Tensor:
    """One region per input. Elements that no region covers are zero."""
    read_regions = _read_attribute_regions if call.params.attributes else _read_described_regions
    output, regions = read_regions(call, inputs)
    if len(regions) != len(inputs):
        raise GraphError(f"expected {len(inputs)} regions, one per input, got {len(regions)}")
    copies = [_Copy(x, *views) for x, views in zip(inputs, regions, strict=True) if views[0].count]
    while len(merged := _merge_copies(copies)) < len(copies):
        copies = merged
    for copy in copies:
        call.check_size(copy.source.sizes, output.dtype)
        if copy.origin.dtype != output.dtype:
            raise GraphError(f"expected inputs of the dtype of {output}, got {copy.origin}")
    return assemble(output, [(copy.target, read(copy.origin, copy.source)) for copy in copies])


def _read_described_regions(call: Call, inputs: Sequence[Tensor]) -> tuple[Tensor, list[list[View]]]:
    described = call.graph.described.get(call.node.outputs[0])
    if described is None or described.blob is None:
        raise FormatError("its regions are missing from the file")
    dtype = inputs[0].dtype if inputs else runtime_dtype(described.blob.dtype)
    regions = [
        [View(view.offset, region.size or (), view.stride or ()) for view in (region.source, region.target)]
        for region in described.regions
    ]
    return make_zeros(call, described.blob.dims or (), dtype, described.blob.layout), regions


def _read_attribute_regions(call: Call[s.Extra], inputs: Sequence[Tensor]) -> tuple[Tensor, list[list[View]]]:
    numbers = {item.key: item.integer for item in call.params.attributes}
    lists = {item.key: item.values.ints or () for item in call.params.attributes if item.values}
    dtype, layout = (inputs[0].dtype, inputs[0].layout) if inputs else (np.dtype(np.float32), s.Layout.NCHW)
    if "code" in numbers and not inputs:
        dtype = np.dtype(f"{_TYPE_KINDS[numbers['code']]}{numbers.get('bits', 32) // 8}")
    if "format" in numbers:
        layout = list(s.Layout)[numbers["format"]]
    ints = lists.get("region", ())
    rows = [ints[start : start + _REGION_INTS] for start in range(0, len(ints), _REGION_INTS)]
    regions = [[View(row[0], row[8:], row[1:4]), View(row[4], row[8:], row[5:8])] for row in rows]
    return make_zeros(call, lists.get("shape", ()), dtype, layout), regions


def _merge_copies(copies: list[_Copy]) -> list[_Copy]:
    """Join evenly spaced copies into one with a further axis: MNN's regions have only three."""
    result, start = [], 0
    while start < len(copies):
        first, following = copies[start], copies[min(start + 1, len(copies) - 1)]
        steps = following.source.offset - first.source.offset, following.target.offset - first.target.offset
        count = 1
        while start + count < len(copies) and copies[start + count] == (
            first.origin,
            first.source.moved(count * steps[0]),
            first.target.moved(count * steps[1]),
        ):
            count += 1
        views = first.source.repeated(count, steps[0]), first.target.repeated(count, steps[1])
        joined = _Copy(first.origin, *views)
        result += [joined] if count > 1 and joined.target.is_distinct else copies[start : start + count]
        start += count
    return result
