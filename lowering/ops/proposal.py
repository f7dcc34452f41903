"""Faster R-CNN's region proposals."""

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.format.blobs import blob_weight
from mnnjax.lowering.algorithms.boxes.geometry import apply_deltas, cell_centers
from mnnjax.lowering.algorithms.boxes.suppression import suppress, zero_padding_rows
from mnnjax.lowering.algorithms.formulas import round_half_away
from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.algorithms.indexing.selection import find_top_k
from mnnjax.lowering.control.iteration import map_rows
from mnnjax.lowering.interpreter import Array, Call, Tensor, op
from mnnjax.lowering.ops.convolution import as_image


def _compute_anchor_sizes(call: Call[s.Proposal], count: int) -> np.ndarray:
    params = call.params
    if params.anchors and params.anchors.dims:
        raise UnsupportedError(f"expected only ratios and scales, got anchors of shape {params.anchors.dims}")
    ratios, scales = (
        blob_weight(blob or s.Blob(dims=(0,))).load().ravel() for blob in (params.ratios, params.scales)
    )
    if ratios.size * scales.size != count or count == 0:
        raise GraphError(f"expected scores for {ratios.size * scales.size} anchors, got {count}")
    widths = round_half_away(params.base_size / np.sqrt(ratios))
    sides = np.stack([widths, round_half_away(widths * ratios)], 1)
    return (sides[:, None] * scales[:, None]).reshape(count, 2)


@op("Proposal", params=s.Proposal, folds=False)
def proposal(call: Call[s.Proposal], scores: Tensor, deltas: Tensor, image_info: Tensor) -> list[Tensor]:
    """Faster R-CNN's rows of (image, left, top, right, bottom), and their scores. Unused rows are zeros."""
    params, xp, table = call.params, call.xp, as_image(scores)
    (batch, height, width), anchors = table.shape[:3], table.shape[3] // 2
    total, bound = height * width * anchors, params.after_nms_top_n
    call.check_size((batch, bound, 5))
    centers = cell_centers((height, width), 0, np.float32(params.feature_stride)) + params.base_size / 2
    moves = as_image(deltas).reshape(batch, height, width, anchors, 4)
    boxes = apply_deltas(centers, _compute_anchor_sizes(call, anchors), moves).reshape(batch, total, 4)

    def propose_in_image(boxes: Array, scores: Array, info: Array) -> tuple[Array, Array]:
        boxes = xp.maximum(xp.minimum(boxes, xp.stack([info[1], info[0]] * 2) - 1), 0)
        large = (boxes[:, 2:] - boxes[:, :2] + 1 >= params.min_size * info[2]).all(1)
        scores = xp.where(large, scores, -np.inf)
        if params.pre_nms_top_n > 0:
            scores, best = find_top_k(call, scores, jax.core.min_dim(params.pre_nms_top_n, total))
            boxes = take_rows(boxes, best)
        chosen, count = suppress(call, boxes, scores, bound, params.nms_threshold, -np.inf)
        boxes, scores = take_rows(boxes, chosen), take_rows(scores, chosen)
        return zero_padding_rows(boxes, count), zero_padding_rows(scores, count)

    info = xp.broadcast_to(image_info.dense.reshape(-1, 3), (batch, 3))
    object_scores = xp.asarray(table[..., anchors:]).reshape(batch, total)
    boxes, best = map_rows(propose_in_image, xp.asarray(boxes), object_scores, info)
    images = xp.broadcast_to(xp.arange(batch, dtype=np.float32)[:, None, None], (batch, bound, 1))
    rows = xp.concatenate([images, boxes], 2).reshape(batch * bound, 5, 1, 1)
    layout = s.Layout.NCHW if scores.layout == s.Layout.NHWC else scores.layout
    return [Tensor(rows, layout), Tensor(best.reshape(batch * bound, 1, 1, 1), layout)]
