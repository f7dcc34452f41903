"""Non-maximum suppression, in TensorFlow's and ONNX's forms."""

from typing import Any

import jax
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.boxes.suppression import suppress
from mnnjax.lowering.control.iteration import map_rows
from mnnjax.lowering.interpreter import Array, Call, Tensor, namespace, op
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError

_COMPILED_SUPPRESSIONS = 4  # the converter can emit one per class, and each is slow to compile


def _concatenate_valid(rows: Array, counts: Array) -> Array:
    """Return the first `counts[i]` elements of each row, end to end, then padding."""
    if namespace(rows) is np:
        return rows[np.arange(rows.shape[1]) < counts[:, None]]

    def append(joined: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return jax.lax.dynamic_update_slice_in_dim(joined, pair[0], pair[1], 0), None

    return jax.lax.scan(append, rows.ravel(), (rows, counts.cumsum() - counts))[0]


@op("NonMaxSuppressionV2", folds=False)
def non_max_suppression(
    call: Call,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    iou: Tensor | None = None,
    min_score: Tensor | None = None,
) -> Tensor:
    """Indices of boxes; for ONNX's scores [batch, classes, boxes], rows of those three indices."""
    xp = call.xp
    batch, classes, box_count = (1, 1, 1, *scores.shape)[-3:]
    if scores.ndim not in (1, 3) or boxes.size != batch * box_count * 4:
        raise GraphError(f"expected scores of rank 1 or 3 and 4 coordinates per box, got {scores}, {boxes}")
    call.flops = scores.size
    if scores.size == 0:
        return Tensor(np.zeros((0, 3) if scores.ndim == 3 else 0, np.int32), boxes.layout)
    if xp is not np and sum(node.op == call.node.op for node in call.graph.nodes) > _COMPILED_SUPPRESSIONS:
        raise ConstantRequiredError

    def read_scalar(tensor: Tensor | None, default: float) -> Any:
        return default if tensor is None or tensor.size == 0 else tensor.first

    bound = (
        jax.core.min_dim(max(int(read_scalar(limit, 0)), 0), box_count) if limit.is_constant else box_count
    )
    settings = bound, read_scalar(iou, 0), read_scalar(min_score, -np.inf), read_scalar(limit, 0)

    def suppress_in_image(corners: Array, table: Array) -> tuple[Array, ...]:
        return map_rows(lambda row: suppress(call, corners, row, *settings), table)

    corners, table = boxes.dense.reshape(batch, box_count, 4), scores.dense.reshape(batch, classes, box_count)
    chosen, counts = map_rows(suppress_in_image, xp.asarray(corners), xp.asarray(table))
    if scores.ndim == 1:
        return Tensor(chosen[0, 0], boxes.layout, valid_row_count=counts[0, 0])
    if batch == classes == 1:
        rows = xp.pad(chosen.reshape(bound, 1), ((0, 0), (2, 0)))
        return Tensor(rows, boxes.layout, valid_row_count=counts[0, 0])
    starts = xp.arange(batch * classes, dtype=np.int32)[:, None] * box_count
    flat = _concatenate_valid(chosen.reshape(batch * classes, bound) + starts, counts.ravel())
    rows = xp.stack([flat // (classes * box_count), flat // box_count % classes, flat % box_count], 1)
    return Tensor(rows, boxes.layout, valid_row_count=counts.sum())
