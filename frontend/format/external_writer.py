"""Moves the large weights of a model that is being saved into its weight file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.format.blobs import DATA_FIELDS
from mnnjax.frontend.format.encodings import is_integer

_MIN_BYTES = 1024
_BLOB_DTYPES = (s.DataType.FLOAT, s.DataType.INT32, s.DataType.INT8, s.DataType.UINT8)  # that MNN reads there


def externalize_table(table: Any, file: BinaryIO) -> Any:
    """Append the weights of a constant or a convolution to `file`, and return a table with their extent."""
    if isinstance(table, s.Blob) and table.dtype in _BLOB_DTYPES:
        data = [array for field in DATA_FIELDS if (array := getattr(table, field)) is not None]
        if extent := _write_parts(data, file):
            return replace(table, external=extent, **DATA_FIELDS)
    elif isinstance(table, s.Convolution2D) and table.bias is not None:
        packed, bias = table.packed, table.bias.astype("<f4")
        if packed is None and table.weight is not None:
            if extent := _write_parts([table.weight.astype("<f4", copy=False), bias], file):
                return replace(table, external=extent, weight=None, bias=None)
        elif packed and is_integer(packed) and packed.buffer is not None and packed.alpha is not None:
            parts = [packed.buffer, packed.alpha.astype("<f4"), bias, np.zeros(0)]
            if extent := _write_parts(parts, file):
                packed = replace(packed, buffer=None, alpha=None)
                return replace(table, external=extent, packed=packed, bias=None)
    return table


def _write_parts(parts: Sequence[np.ndarray], file: BinaryIO) -> tuple[int, ...] | None:
    """Return the offset and the size of each part, or None if they are too small to move."""
    if sum(part.nbytes for part in parts) < _MIN_BYTES:
        return None
    extent = (file.tell(), *(part.nbytes for part in parts))
    for part in parts:
        file.write(np.ascontiguousarray(part).data)
    return extent
