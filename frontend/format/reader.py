"""A bounds-checked FlatBuffers reader for the tables in `schema`."""

import struct
from typing import Any

import numpy as np

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.schema.codes import PARAMS_TABLES
from mnnjax.frontend.schema.fields import Kind, Slot, Table, slots

_SCALARS = {code: struct.Struct("<" + code) for code in "?bBHiIqf"}
_MAX_DEPTH = 16
_WORK_PER_BYTE = 4  # offsets may alias, so a small file could otherwise describe an endless tree
_WORK_PER_TABLE = 24  # a table of its own takes at least 8 bytes
_TABLES_PER_OP = 16  # so that the limit on ops bounds the reader's memory too


def read[T: Table](data: bytes | memoryview, root: type[T], limits: Limits | None = None) -> T:
    """Parse `data`. Bulk vectors are read-only views of it."""
    reader = _Reader(data, limits or Limits())
    return reader.read_table(reader.follow_offset(0), root, depth=0)


class _Reader:
    def __init__(self, data: bytes | memoryview, limits: Limits) -> None:
        self.data, self.size = data, len(data)
        self.budget = _WORK_PER_BYTE * len(data)
        self.limits, self.tables = limits, 0

    def check_range(self, start: int, size: int) -> None:
        if start < 0 or start + size > self.size:
            raise FormatError(
                f"the file is truncated or corrupt: it has {self.size:,} bytes "
                f"but refers to bytes {start:,} to {start + size:,}; download or copy it again"
            )

    def consume_budget(self, work: int) -> None:
        self.budget -= work
        if self.budget < 0:
            raise FormatError("the file is corrupt: its tables overlap")

    def read_scalars(self, start: int, code: str, count: int) -> tuple[Any, ...]:
        self.check_range(start, count * _SCALARS[code].size)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def read_scalar(self, start: int, code: str) -> Any:
        scalar = _SCALARS[code]
        if not 0 <= start <= self.size - scalar.size:
            self.check_range(start, scalar.size)
        return scalar.unpack_from(self.data, start)[0]

    def follow_offset(self, position: int) -> int:
        return position + self.read_scalar(position, "I")

    def read_vector(self, position: int, item_size: int) -> tuple[int, int]:
        """Return the offset of a vector's first item, and the item count."""
        count = self.read_scalar(position, "I")
        self.check_range(position + 4, count * item_size)
        return position + 4, count

    def read_string(self, position: int) -> str:
        start, size = self.read_vector(position, 1)
        self.consume_budget(size + 1)
        return str(self.data[start : start + size], "utf-8", "backslashreplace")

    def read_table[T: Table](self, position: int, table: type[T], depth: int) -> T:
        if depth > _MAX_DEPTH:
            raise FormatError("the file is corrupt: its tables nest too deeply")
        vtable = position - self.read_scalar(position, "i")
        slot_count = self.read_scalar(vtable, "H") // 2 - 2
        if slot_count < 0:
            raise FormatError(f"the file is corrupt: a {table.__name__} table has no header")
        self.consume_budget(slot_count // 4 + _WORK_PER_TABLE)
        self.tables += 1
        self.limits.check("ops", self.tables // _TABLES_PER_OP, "the number of tables in the file")
        offsets, declared = self.read_scalars(vtable + 4, "H", slot_count), slots(table)
        if depth > 1 and any(offsets[len(declared) :]):
            raise UnsupportedError(
                f"a {table.__name__} table has a field that mnnjax doesn't know; "
                "the file is corrupt, or from a newer MNN"
            )
        values: dict[str, Any] = {}
        for slot, offset in zip(declared, offsets, strict=False):
            if offset and slot.kind is not Kind.UNION:
                values[slot.name] = self.read_field(position + offset, slot, table, depth + 1)
            elif offset and (member := PARAMS_TABLES.get(values.get("params_type", 0))):
                values[slot.name] = self.read_table(self.follow_offset(position + offset), member, depth + 1)
        return table(**values)

    def read_field(self, position: int, slot: Slot, owner: type[Table], depth: int) -> Any:
        if slot.kind is Kind.SCALAR:
            return self.read_scalar(position, slot.code)
        if slot.kind is Kind.CHOICE:
            code = self.read_scalar(position, slot.code)
            if code not in slot.target:
                raise UnsupportedError(
                    f"{owner.__name__}.{slot.name} is {code}, a value that mnnjax doesn't know; "
                    "the file is corrupt, or from a newer MNN"
                )
            return slot.target[code]
        position = self.follow_offset(position)
        if slot.kind is Kind.STRING:
            return self.read_string(position)
        if slot.kind is Kind.TABLE:
            return self.read_table(position, slot.target, depth)
        start, count = self.read_vector(position, _SCALARS[slot.code or "I"].size)
        if slot.kind is Kind.ARRAY:
            array = np.frombuffer(self.data, "<" + slot.code, count, start)
            self.consume_budget(array.nbytes)
            return array
        self.consume_budget(count)
        if slot.kind is Kind.NUMBERS:
            if slot.target and count > slot.target:
                raise FormatError(
                    f"{owner.__name__}.{slot.name} lists {count:,} axes; the most is {slot.target}"
                )
            return self.read_scalars(start, slot.code, count)
        items = (self.follow_offset(start + 4 * index) for index in range(count))
        if slot.kind is Kind.STRINGS:
            return tuple(map(self.read_string, items))
        return tuple(self.read_table(item, slot.target, depth) for item in items)
