import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from oracle import noise

from mnnjax import schema as s
from mnnjax.frontend.graph import TensorSpec
from mnnjax.frontend.io.derivation import derive, log_derivations
from mnnjax.frontend.io.memory import ALIGNMENT, to_aligned
from mnnjax.runtime.cache.blobs import from_blobs, to_blobs
from mnnjax.runtime.compiler.batching import Batch
from mnnjax.runtime.device import intern_weight


def copy_through_blobs(value, buffers=(), log=None):
    """Return the copy, and the size of its blobs."""
    blobs = to_blobs("entry", value, buffers, log)
    return from_blobs("entry", blobs.__getitem__, buffers, 2), sum(map(len, blobs.values()))


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1 << 70, -0.0, float("nan"), float("-inf"), "\udc80", b"\0\xff", b""],
        {(1, "a"): [frozenset({2})], 3: slice(None, 4, -1), "tuple": ()},
        (np.float32(0.1), np.bool_(True), np.dtype(">i4"), np.dtype(ml_dtypes.bfloat16)),
        (
            np.zeros((0, 3), np.int8),
            np.array(2, np.uint8),
            np.ones(3, ml_dtypes.bfloat16),
            np.eye(3)[::-1, ::2],
        ),
        (
            Batch(2, ("x",)),
            TensorSpec((1, None), np.dtype(np.int32), s.Layout.NHWC),
            s.Axis(axis=2),
            to_aligned,
        ),
    ],
)
def test_values_keep_their_types(value):
    assert repr(copy_through_blobs(value)[0]) == repr(value)


@pytest.mark.parametrize("value", [lambda: 0, object(), np.array([None])])
def test_other_values_are_rejected(value):
    with pytest.raises(TypeError, match="expected"):
        to_blobs("entry", value)


def test_views_and_derived_arrays_are_not_stored():
    buffer = to_aligned(noise(200, 300))
    with log_derivations() as log:
        intermediate = derive(intern_weight, buffer[::-1].T)
        value = [buffer[3:, ::-2], derive(intern_weight, intermediate[1:, 5:])[16:]]
        reference = weakref.ref(intermediate)
        del intermediate
        gc.collect()
        assert reference() is None
        copies, byte_count = copy_through_blobs(value, [buffer.reshape(-1).view(np.uint8)], log)
    assert byte_count < 2000 and copies[1].ctypes.data % ALIGNMENT == 0
    for copy, expected in zip(copies, value, strict=True):
        np.testing.assert_array_equal(copy, expected)
