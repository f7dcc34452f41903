"""Constant tensors: MNN's `Blob` table to and from arrays, in the dtypes that MNN computes with."""

import math
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.format.packing import pack, unpack
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.io.derivation import convert_weight
from mnnjax.frontend.schema import Blob, DataType, Layout

# For each type: the Blob field that holds it, its stored dtype, and its dtype at run time.
_STORAGE: dict[DataType, tuple[str, Any, type]] = {
    DataType.FLOAT: ("float32s", "<f4", np.float32),
    DataType.DOUBLE: ("float32s", "<f4", np.float32),
    DataType.HALF: ("uint8s", "<f2", np.float32),
    DataType.BFLOAT16: ("uint8s", bfloat16, np.float32),
    DataType.INT32: ("int32s", "<i4", np.int32),
    DataType.QINT32: ("int32s", "<i4", np.int32),
    DataType.BOOL: ("int32s", "<i4", np.int32),
    DataType.INT64: ("int64s", "<i8", np.int32),
    DataType.INT16: ("int32s", "<i4", np.int16),
    DataType.QINT16: ("int32s", "<i4", np.int16),
    DataType.UINT16: ("int32s", "<i4", np.uint16),
    DataType.QUINT16: ("int32s", "<i4", np.uint16),
    DataType.INT8: ("int8s", "i1", np.int8),
    DataType.QINT8: ("int8s", "i1", np.int8),
    DataType.UINT8: ("uint8s", "u1", np.uint8),
    DataType.QUINT8: ("uint8s", "u1", np.uint8),
}
DATA_FIELDS: dict[str, Any] = dict.fromkeys(("uint8s", "int8s", "int32s", "int64s", "float32s"))


def runtime_dtype(data_type: DataType) -> np.dtype:
    """int64 and bool are int32 at run time, and every float type is float32."""
    if data_type not in _STORAGE:
        raise UnsupportedError(f"tensors of type {data_type} are not supported")
    return np.dtype(_STORAGE[data_type][2])


def data_type_of(dtype: Any) -> DataType:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return DataType.FLOAT
    return DataType[dtype.name.upper()] if dtype.kind in "iu" and dtype.itemsize < 4 else DataType.INT32


def blob_weight(blob: Blob, external: np.ndarray | None = None) -> Weight:
    """Return the contents of `blob`. `external` holds its bytes where they are outside the file."""
    dtype, shape = runtime_dtype(blob.dtype), tuple(blob.dims or ())
    field, stored_dtype, _ = _STORAGE[blob.dtype]
    stored = getattr(blob, field) if external is None else external
    if stored is None and blob.int32s is not None and blob.dtype == DataType.INT64:
        stored, stored_dtype = blob.int32s, "<i4"
    raw = np.zeros(0, np.uint8) if stored is None else stored.view(np.uint8)
    flat = raw[: len(raw) - len(raw) % np.dtype(stored_dtype).itemsize].view(stored_dtype)

    if min(shape, default=0) < 0 or len(flat) < math.prod(shape):
        raise FormatError(f"a constant of shape {list(shape)} holds {len(flat)} values")
    # A constant tagged NC4HW4 is stored packed, unless it is too short to hold the padding channels.
    padded = math.prod(-(-size // 4) * 4 if axis == 1 else size for axis, size in enumerate(shape))
    packed = blob.layout == Layout.NC4HW4 and len(shape) >= 2 and len(flat) >= padded > 0
    count = padded if packed else math.prod(shape)

    def load() -> np.ndarray:
        values = flat[:count]
        if blob.dtype == DataType.INT64:
            values = values.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
        values = convert_weight(values, dtype)
        return unpack(values, shape, batch_first=False) if packed else values.reshape(shape)

    encoding = {DataType.HALF: "float16", DataType.BFLOAT16: "bfloat16"}.get(blob.dtype, dtype.name)
    return Weight(shape, dtype, load, encoding)


def to_blob(array: np.ndarray, layout: Layout = Layout.NCHW) -> Blob:
    data_type = data_type_of(array.dtype)
    field, stored_dtype, _ = _STORAGE[data_type]
    stored = pack(array, batch_first=False) if layout == Layout.NC4HW4 and array.ndim >= 2 else array
    data: dict[str, Any] = {field: stored.astype(stored_dtype, copy=False).ravel()}
    return Blob(dims=array.shape, layout=layout, dtype=data_type, **data)
