"""Running totals, moments, histograms and other summaries."""

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms import reductions
from mnnjax.lowering.algorithms.formulas import divide
from mnnjax.lowering.algorithms.indexing.indices import to_integer_array
from mnnjax.lowering.algorithms.windows import pad_or_crop
from mnnjax.lowering.interpreter import Call, Tensor, batch_rules, elementwise_op, op
from mnnjax.lowering.ops.binary import broadcast_operands
from mnnjax.lowering.ops.reshaping import remove_axes
from mnnjax.lowering.ops.scatter import scatter_rows


@elementwise_op("CumSum", params=s.CumSum, batch_rule=batch_rules.except_axis_input)
def cumulative_sum(call: Call[s.CumSum], x: Tensor, axis: Tensor) -> Tensor:
    xp, physical_axes = call.xp, x.get_physical_axis(axis.item())
    data = xp.flip(x.data, physical_axes) if call.params.reverse else x.data
    if call.params.exclusive:
        data = pad_or_crop(data, [(1, -1) if other == physical_axes else (0, 0) for other in range(x.ndim)])
    totals = xp.cumsum(data, physical_axes, x.dtype)
    return x.like(xp.flip(totals, physical_axes) if call.params.reverse else totals)


@elementwise_op("CumProd", params=s.Axis, batch_rule=batch_rules.except_axis_attribute)
def cumulative_product(call: Call[s.Axis], x: Tensor) -> Tensor:
    return x.like(call.xp.cumprod(x.data, x.get_physical_axis(call.params.axis), x.dtype))


def mean_and_variance(call: Call, x: Tensor, axes: list[int]) -> list[Tensor]:
    """Over logical axes, which are kept with size 1."""
    physical_axes = tuple(map(x.get_physical_axis, axes))
    mean = reductions.reduce_mean(call, x.data, physical_axes)
    return [x.like(mean), x.like(reductions.reduce_mean(call, call.xp.square(x.data - mean), physical_axes))]


@elementwise_op("Moments", params=s.Moments, batch_rule=batch_rules.any_axis)
def moments(call: Call[s.Moments], x: Tensor) -> list[Tensor]:
    """Without axes, of the whole tensor, as scalars."""
    call.flops = 4 * x.size
    axes = list(call.params.axes or range(x.ndim))
    results = mean_and_variance(call, x, axes)
    return results if call.params.keep_dims and call.params.axes else [remove_axes(r, axes) for r in results]


@elementwise_op("CosineSimilarity")
def cosine_similarity(call: Call, first: Tensor, second: Tensor, axis: Tensor) -> Tensor:
    lead, operands = broadcast_operands(first, second)
    xp, physical_axes = call.xp, lead.get_physical_axis(axis.item())
    a, b = xp.broadcast_arrays(*operands)
    call.flops = 6 * a.size
    ab, aa, bb = (xp.sum(product, physical_axes, keepdims=True) for product in (a * b, a * a, b * b))
    cosines = lead.like(divide(ab, xp.sqrt(aa * bb + 1e-8)))
    return remove_axes(cosines, [axis.item()]).with_layout(s.Layout.NCHW)


@op("Histogram", params=s.ArgMax)
def histogram(call: Call[s.ArgMax], x: Tensor) -> Tensor:
    """Equal bins over a closed range, for one entry of the last axis or all. The table is ArgMax's."""
    xp, params = call.xp, call.params
    bins, low, high, channel = params.output_values, params.softmax_threshold, params.top_k, params.axis
    if bins < 1 or low >= high or (channel >= 0 and channel >= x.shape[x.axis(-1)]):
        raise GraphError(
            f"expected bins > 0, low < high and a channel of {x}, got {bins=}, {low=}, {high=}, {channel=}"
        )
    values = (x.data if channel < 0 else x.dense[..., channel]).astype(np.float32).ravel()
    call.flops = 3 * values.size
    density = np.float32(bins) / np.float32(high - low)
    chosen = xp.minimum((values * density - density * low).astype(np.int32), bins - 1)
    chosen = xp.where((values >= low) & (values <= high), chosen, bins)
    counts = Tensor(xp.zeros(bins, np.int32), x.layout)
    counts = scatter_rows(call, counts, [chosen], Tensor(xp.ones_like(chosen)), s.Binary.ADD)
    return counts.like(counts.data.astype(np.float32))


@op("Segment")
def segment_mean(call: Call, x: Tensor, segments: Tensor) -> Tensor:
    """The mean of the rows that share a segment number. An unused number gives zeros."""
    numbers = to_integer_array(Tensor(segments.require_constant()))
    if x.ndim == 0 or numbers.shape != x.shape[:1] or (numbers < 0).any():
        raise GraphError(f"expected a non-negative segment number for each row of {x}, got {segments}")
    call.flops = x.size
    shape = (int(numbers.max(initial=-1)) + 1, *x.shape[1:])
    call.check_size(shape)
    counts = np.bincount(numbers).clip(1).astype(np.float32).reshape(-1, *(1,) * (x.ndim - 1))
    zeros = Tensor(call.xp.zeros(shape, np.float32), x.layout)
    totals = scatter_rows(call, zeros, [numbers], x, s.Binary.ADD)
    return totals.like(divide(totals.data, counts))
