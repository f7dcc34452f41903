"""Stores a value that holds machine code and weights as named blobs.

An entry's blob holds a checksum, a table of its arrays, the value, and the bytes of code and small arrays.
The table refers to a weight in the model's own bytes where it can, or says how to derive it from them. Any
other large array is a blob of its own, which all entries share.

Blobs come only from the user's private cache or from a file opened with `trust=True`. Checksums detect
corruption; they are no defence against forgery.
"""

import math
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.lib.array_utils import byte_bounds

from mnnjax.frontend.io.background import submit_task
from mnnjax.frontend.io.derivation import DerivationLog, DerivedArray, Strides
from mnnjax.frontend.io.memory import ALIGNMENT, to_aligned
from mnnjax.runtime.cache.serialization import deserialize_value, serialize_value

_HEADER = struct.Struct("<16s2Q")  # the checksum, and the lengths of the table and of the value
_CHECKSUM_BYTES = 16
_MIN_DERIVED_BYTES = 1 << 12  # a smaller array is faster to read than to compute
_MIN_SHARED_BYTES = 1 << 16

_loaded_blobs: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()


def to_blobs(
    name: str, value: Any, buffers: Sequence[np.ndarray] = (), log: DerivationLog | None = None
) -> dict[str, np.ndarray]:
    """Return the shared blobs of `value` and, last, the blob `name`. The reader must have `buffers` too."""
    blobs: dict[str, np.ndarray] = {}
    inline, inline_offsets = bytearray(), dict[bytes, int]()
    bounds = [byte_bounds(buffer) for buffer in buffers]
    table: list[tuple[np.ndarray | bytes | DerivedArray, bool]] = []  # each one, and whether it is aligned
    indices: dict[int, tuple[int, object]] = {}  # by id; holding the object keeps its id unique

    def add_to_table(item: np.ndarray | bytes) -> int:
        if id(item) not in indices:
            indices[id(item)] = len(table), item
            if isinstance(item, bytes):
                table.append((item, False))
            else:
                derived = log.find(item) if log and item.nbytes >= _MIN_DERIVED_BYTES else None
                table.append((derived or item, item.flags.c_contiguous and item.ctypes.data % ALIGNMENT == 0))
        return indices[id(item)][0]

    def add_inline(data: bytes) -> slice:
        if data not in inline_offsets:
            inline.extend(bytes(-len(inline) % ALIGNMENT))
            inline_offsets[data] = len(inline)
            inline.extend(data)
        return slice(inline_offsets[data], inline_offsets[data] + len(data))

    def locate(item: np.ndarray | bytes) -> tuple[slice | int | str, Strides | None]:
        """Return a range of the inline bytes, an index in `buffers` or a blob's name, and the view of it."""
        if isinstance(item, bytes):
            return add_inline(item), None
        if item.dtype.hasobject:
            raise TypeError("expected an array of numbers in a stored program, got one of objects")
        for index, each in enumerate(bounds if item.nbytes >= _MIN_DERIVED_BYTES else ()):
            if strides := Strides.find(item, each):
                return index, strides
        item = np.asarray(item, order="C")
        strides = Strides(item.shape, item.dtype, 0, item.strides)
        if item.nbytes < _MIN_SHARED_BYTES:
            return add_inline(item.tobytes()), strides
        data = item.reshape(-1).view(np.uint8)
        blobs[digest := xxhash.xxh3_128_hexdigest(data.data)] = data
        return digest, strides

    value_text = serialize_value(value, add_to_table)
    table_text = serialize_value(table, locate)
    blob = bytearray(_HEADER.pack(b"", len(table_text), len(value_text))) + table_text + value_text
    blob += bytes(-len(blob) % ALIGNMENT) + inline
    blob[:_CHECKSUM_BYTES] = _compute_checksum(name, memoryview(blob))
    return blobs | {name: np.frombuffer(blob, np.uint8)}


def from_blobs(
    name: str, read: Callable[[str], np.ndarray], buffers: Sequence[np.ndarray] = (), thread_count: int = 1
) -> Any:
    """Raises what `read` raises for a missing blob, and ValueError for a corrupt one."""
    blob = read(name)
    if blob[:_CHECKSUM_BYTES].tobytes() != _compute_checksum(name, blob.data):
        raise ValueError("a stored program is corrupt")
    _, table_length, value_length = _HEADER.unpack_from(blob.data)
    value_start = _HEADER.size + table_length
    value_stop = value_start + value_length
    inline = blob[value_stop + -value_stop % ALIGNMENT :]

    def read_shared(digest: str) -> np.ndarray:
        if (data := _loaded_blobs.get(digest)) is None:
            if xxhash.xxh3_128_hexdigest((data := read(digest)).data) != digest:
                raise ValueError("a stored weight is corrupt")
            # NumPy makes the outermost array the base of a view, unless a memoryview hides it.
            data = _loaded_blobs[digest] = np.frombuffer(data.data, np.uint8)
        return data

    def find(location: tuple[slice | int | str, Strides | None]) -> np.ndarray | bytes:
        match location:
            case slice() as span, strides:
                return strides.create_view(inline[span]) if strides else inline[span].tobytes()
            case int(index), Strides() as strides:
                return strides.create_view(buffers[index])
            case str(digest), Strides() as strides:
                return strides.create_view(read_shared(digest))
        raise ValueError(f"expected the location of an array, got {location}")

    table = deserialize_value(blob[_HEADER.size : value_start].tobytes(), find)
    _compute_derived_arrays(table, thread_count)
    items = [to_aligned(item) if is_aligned else item for item, is_aligned in table]
    return deserialize_value(blob[value_start:value_stop].tobytes(), items.__getitem__)


def _compute_derived_arrays(table: list[tuple[Any, bool]], thread_count: int) -> None:
    """Replace each DerivedArray with its value. Workers start at the largest, this thread at the smallest."""
    indices = [index for index, (item, _) in enumerate(table) if type(item) is DerivedArray]
    indices.sort(key=lambda index: -math.prod(table[index][0].strides.shape))
    with ThreadPoolExecutor(max(thread_count - 1, 1)) as pool:
        tasks = [table[index][0].compute for index in indices]
        tasks = [submit_task(pool, task) for task in tasks] if thread_count > 1 else tasks
        for index, task in zip(reversed(indices), reversed(tasks), strict=True):
            table[index] = task(), table[index][1]


def _compute_checksum(name: str, blob: memoryview) -> bytes:
    return xxhash.xxh3_128_digest(blob[_CHECKSUM_BYTES:], xxhash.xxh3_64_intdigest(name.encode()))
