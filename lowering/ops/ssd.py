"""The heads of single-shot detectors, in Caffe's and TensorFlow Lite's forms."""

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.boxes import geometry
from mnnjax.lowering.algorithms.boxes.suppression import suppress, zero_padding_rows
from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.algorithms.indexing.selection import find_top_k, top_k_indices
from mnnjax.lowering.control.iteration import map_rows
from mnnjax.lowering.interpreter import Array, Call, Tensor, as_float, is_symbolic, namespace, op
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError
from mnnjax.lowering.ops.convolution import as_image

_CORNER, _CENTER_SIZE, _CORNER_SIZE = 1, 2, 3  # Caffe's values of `code_type`


def _compute_prior_sizes(call: Call[s.PriorBox]) -> np.ndarray:
    """The width and height of each box of a cell."""
    params, ratios = call.params, [1.0]
    smallest, largest = params.min_sizes or (), params.max_sizes or ()
    if largest and len(largest) != len(smallest):
        raise GraphError(f"expected {len(smallest)} max_sizes, as many as min_sizes, got {len(largest)}")
    box_count = (len(smallest) + len(params.aspect_ratios or ())) ** 2
    call.options.limits.check("loop_iterations", box_count, "its box list")
    for ratio in params.aspect_ratios or ():
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if params.flip else [ratio]
    sizes = []
    for index, side in enumerate(smallest):
        squares = [side, np.sqrt(side * largest[index])] if largest else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * root, side / root) for root in np.sqrt(ratios[1:])]
    return np.array(sizes, np.float32).reshape(-1, 2)


@op("PriorBox", params=s.PriorBox)
def prior_box(call: Call[s.PriorBox], features: Tensor, image: Tensor | None = None) -> Tensor:
    """[1, 2, 4 * boxes, 1]: SSD's default boxes, then their variances. Only the inputs' shapes matter."""
    params, cells, sizes = call.params, as_image(features).shape[1:3], _compute_prior_sizes(call)
    call.check_size((*cells, len(sizes), 8))
    stated, given = (params.image_height, params.image_width), as_image(image).shape[1:3] if image else None
    if len(params.variances or ()) not in (1, 4) or (min(stated) <= 0 and not given):
        raise GraphError(f"expected an image size and 1 or 4 variances, got {stated} and {params.variances}")
    height, width = (
        as_float(given[axis] if given and size <= 0 else size) for axis, size in enumerate(stated)
    )
    xp = namespace(height, width, *map(as_float, cells))
    step_x = np.float32(params.step_width) if params.step_width > 0 else width / as_float(cells[1])
    step_y = np.float32(params.step_height) if params.step_height > 0 else height / as_float(cells[0])
    centers = geometry.cell_centers(cells, params.offset, xp.stack([step_x, step_y]))
    boxes = geometry.box_corners(centers, sizes) / xp.stack([width, height] * 2)
    variances = xp.broadcast_to(np.array(params.variances, np.float32), boxes.shape)
    both = xp.stack([xp.clip(boxes, 0, 1) if params.clip else boxes, variances])
    return Tensor(both.reshape(1, 2, boxes.size, 1), s.Layout.NC4HW4)


def _decode_boxes(params: s.DetectionOutput, priors: Array, variances: Array, offsets: Array) -> Array:
    """Return the corners of `priors` moved by `offsets`. An omitted `code_type` means center and size."""
    offsets = offsets if params.variance_encoded_in_target else variances * offsets
    if params.code_type == _CORNER:
        return priors + offsets
    if params.code_type == _CORNER_SIZE:
        return priors + offsets * namespace(priors).tile(priors[..., 2:] - priors[..., :2], 2)
    return geometry.apply_deltas_to_corners(priors, offsets)


def _select_candidates(call: Call[s.DetectionOutput], scores: Array) -> Array:
    """Return `scores` [classes, boxes] with -inf wherever a box is no candidate for a class."""
    params, xp, (class_count, box_count) = call.params, call.xp, scores.shape
    is_foreground = np.arange(class_count)[:, None] != params.background_label
    scores = xp.where((scores > params.confidence_threshold) & is_foreground, scores, -np.inf)
    if not 0 < params.nms_top_k < box_count:
        return scores

    def keep_best(scores: Array) -> Array:
        last_score, last_index = (each[:, -1:] for each in find_top_k(call, scores, params.nms_top_k))
        is_earlier = xp.arange(box_count) <= last_index
        return xp.where((scores > last_score) | ((scores == last_score) & is_earlier), scores, -np.inf)

    has_too_many = ((scores > -np.inf).sum(1) > params.nms_top_k).any()
    if xp is np:
        return keep_best(scores) if has_too_many else scores
    return jax.lax.cond(has_too_many, keep_best, lambda scores: scores, scores)


@op("DetectionOutput", params=s.DetectionOutput, folds=False)
def detection_output(
    call: Call[s.DetectionOutput],
    locations: Tensor,
    confidences: Tensor,
    priors: Tensor,
    objectness: Tensor | None = None,
    refinements: Tensor | None = None,
) -> Tensor:
    """[1, 1, detections, 6] of (class, score, left, top, right, bottom). RefineDet has five inputs."""
    params, total = call.params, priors.size // 8
    is_shared = params.share_location or locations.size == total * 4
    box_set_count = 1 if is_shared else params.class_count
    if params.code_type not in (0, _CORNER, _CENTER_SIZE, _CORNER_SIZE):
        raise UnsupportedError(f"expected code_type from 0 to 3, got {params.code_type}")
    if locations.size != total * box_set_count * 4 or confidences.size != total * params.class_count:
        raise GraphError(
            f"expected {total} boxes in {params.class_count} classes, got {locations} and {confidences}"
        )
    if is_symbolic(total):
        raise ConstantRequiredError
    xp, table = call.xp, call.xp.asarray(confidences.dense).reshape(total, params.class_count)
    anchors, variances = priors.dense.reshape(2, total, 4)
    if objectness and refinements:
        table = xp.where(objectness.dense.reshape(total, 2)[:, 1:] < params.objectness_score, 0, table)
        anchors = _decode_boxes(params, anchors, variances, refinements.dense.reshape(total, 4))
    offsets = xp.asarray(locations.dense).reshape(total, box_set_count, 4).swapaxes(0, 1)
    boxes = _decode_boxes(params, anchors, variances, offsets).reshape(box_set_count * total, 4)
    scores = _select_candidates(call, table.T)
    bound = scores.size if params.keep_top_k < 0 else min(params.keep_top_k, scores.size)
    chosen, count = suppress(call, boxes, scores, bound, params.nms_threshold, -np.inf)
    columns = chosen // total, take_rows(scores.ravel(), chosen), take_rows(boxes, chosen % len(boxes))
    rows = xp.column_stack(columns).astype(np.float32)
    return Tensor(rows[None, None], s.Layout.NC4HW4, valid_row_count=count, row_axis=2)


def _suppress_across_classes(
    call: Call[s.DetectionPostProcess], boxes: Array, scores: Array
) -> tuple[Array, Array, Array]:
    """Boxes compete with their best score. Returns each detection's box and class, and their number."""
    params = call.params
    xp, each = namespace(boxes, scores), min(params.max_classes_per_detection, params.class_count)
    chosen, count = suppress(
        call, boxes, scores.max(1), params.max_detections, params.iou_threshold, params.score_threshold
    )
    return xp.repeat(chosen, each), top_k_indices(take_rows(scores, chosen), each).ravel(), count * each


def _suppress_per_class(
    call: Call[s.DetectionPostProcess], boxes: Array, scores: Array
) -> tuple[Array, Array, Array]:
    """As `_suppress_across_classes`, but a box suppresses only those of its class."""
    params = call.params
    xp, bound = namespace(boxes, scores), max(min(params.detections_per_class, params.max_detections), 1)

    def suppress_in_class(column: Array) -> tuple[Array, Array]:
        chosen, count = suppress(call, boxes, column, bound, params.iou_threshold, params.score_threshold)
        return chosen, xp.where(xp.arange(bound) < count, take_rows(column, chosen), -np.inf)

    chosen, kept = (array.ravel() for array in map_rows(suppress_in_class, scores.T))
    best = top_k_indices(kept, min(params.max_detections, kept.size))
    return take_rows(chosen, best), best // bound, (take_rows(kept, best) > -np.inf).sum()


@op("DetectionPostProcess", params=s.DetectionPostProcess, folds=False)
def detection_post_process(
    call: Call[s.DetectionPostProcess], deltas: Tensor, scores: Tensor, anchors: Tensor
) -> list[Tensor]:
    """TFLite's boxes, classes, scores and their number. Unused rows are zeros."""
    params, xp = call.params, call.xp
    for tensor in (deltas, scores, anchors):
        if tensor.dtype.kind != "f":
            raise GraphError(f"expected float inputs, got {tensor}, whose scale the file lacks")
    slots = params.max_detections * params.max_classes_per_detection
    scales = params.center_size_encoding or ()
    shapes_fit = deltas.ndim == scores.ndim == 3 and deltas.shape[:2] == scores.shape[:2]
    if not shapes_fit or anchors.shape != (deltas.shape[1], 4):
        raise GraphError(f"expected one row per anchor in {anchors}, got {deltas} and {scores}")
    if not 0 < params.class_count <= scores.shape[2]:
        raise GraphError(f"expected scores for {params.class_count} classes, got {scores}")
    if len(scales) != 4 or min(params.max_detections, params.max_classes_per_detection) < 1:
        raise GraphError(f"expected 4 scales and a positive detection limit, got {scales} and {slots}")
    call.check_size((deltas.shape[0], slots, params.class_count + 4))
    moves = xp.asarray(deltas.dense)[..., :4] / np.array(scales, np.float32)

    def detect_in_image(boxes: Array, table: Array) -> tuple[Array, ...]:
        detect = _suppress_per_class if params.regular_nms else _suppress_across_classes
        box_indices, labels, count = detect(call, boxes, table)
        box_indices, labels = (xp.pad(x, (0, slots - len(x))) for x in (box_indices, labels))
        found = take_rows(boxes, box_indices), labels, table[box_indices, labels]
        return (*(zero_padding_rows(array, count) for array in found), count)

    boxes = geometry.apply_deltas(anchors.dense[:, :2], anchors.dense[:, 2:], moves)
    results = map_rows(detect_in_image, boxes, xp.asarray(scores.dense)[..., -params.class_count :])
    return [Tensor(result.astype(np.float32), deltas.layout) for result in results]
