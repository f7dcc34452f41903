"""The top-k and suppression kernels against NumPy."""

import jax
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded
from oracle import noise

from mnnjax.lowering.algorithms.boxes.suppression import suppress_in_numpy

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@pytest.mark.parametrize(("length", "k"), [(2, 2), (16, 16), (17, 5), (256, 256), (257, 40), (4100, 300)])
def test_top_k_takes_the_first_of_equal_elements(target, length, k):
    x = np.round(4 * noise(3, 5, length)) + np.float32(0.5)
    values, indices = (
        run_guarded(lambda kernels, x, i=i: kernels.find_top_k(x, k)[i], [x], target) for i in (0, 1)
    )
    np.testing.assert_array_equal(values, -np.sort(-x)[..., :k])
    np.testing.assert_array_equal(indices, np.argsort(-x, stable=True)[..., :k])


def test_top_k_orders_special_values_as_xla_does(target):
    x = np.float32([[-np.inf, 0.0, np.nan, -0.0, np.inf, -np.nan, -1, 0.0, -np.inf]])
    x[0, 5:6].view(np.int32)[:] = -1  # the lowest NaN, whose key would equal that of a removed element
    indices = run_guarded(lambda kernels, x: kernels.find_top_k(x, x.size)[1], [x], target)
    np.testing.assert_array_equal(indices, jax.lax.top_k(x, x.size)[1])


@pytest.mark.parametrize(
    ("class_count", "box_count", "capacity", "limit"),
    [(1, 1, 1, 1), (1, 300, 300, 300), (3, 200, 41, 99), (2, 50, 20, 7), (1, 9, 9, -1)],
)
def test_suppression(target, class_count, box_count, capacity, limit):
    """With ties, flipped corners, and boxes that are empty or not finite."""
    boxes, scores = noise(box_count, 4), np.round(8 * noise(class_count, box_count)) + np.float32(0.5)
    boxes[3::17, 1], boxes[5::19, 2], boxes[7::23], scores[scores < -9] = np.nan, np.inf, 0, -np.inf
    threshold = np.float32(0.2)
    with np.errstate(all="ignore"):
        expected = suppress_in_numpy(boxes, scores, min(limit, capacity), threshold)

    def suppress(kernels, *arrays):
        indices, count = kernels.suppress_boxes(*arrays, capacity)
        return jax.numpy.append(indices, count)

    *indices, count = run_guarded(suppress, [boxes, scores, threshold, np.int32(limit)], target)
    assert count == len(expected)
    np.testing.assert_array_equal(indices, np.pad(expected, (0, capacity - count)))
