"""A FlatBuffers writer for the tables in `schema`."""

from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types

from mnnjax.frontend.schema.fields import Kind, Slot, Table, slots

_SCALAR_TYPES = {
    "?": number_types.BoolFlags,
    "b": number_types.Int8Flags,
    "B": number_types.Uint8Flags,
    "i": number_types.Int32Flags,
    "I": number_types.Uint32Flags,
    "f": number_types.Float32Flags,
}


def write(root: Table) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_write_table(builder, root))
    return bytes(builder.Output())


def _write_table(builder: flatbuffers.Builder, table: Table) -> int:
    fields = [(slot, getattr(table, slot.name)) for slot in slots(type(table))]
    children = {slot.name: _write_child(builder, slot, value) for slot, value in fields}
    builder.StartObject(len(fields))
    for index, (slot, value) in enumerate(fields):
        if slot.kind is Kind.SCALAR:
            builder.PrependSlot(_SCALAR_TYPES[slot.code], index, value, slot.default)
        elif slot.kind is Kind.CHOICE:
            codes = {member: code for code, member in slot.target.items()}
            builder.PrependSlot(_SCALAR_TYPES[slot.code], index, codes[value], codes[slot.default])
        else:
            builder.PrependUOffsetTRelativeSlot(index, children[slot.name], 0)
    return builder.EndObject()


def _write_child(builder: flatbuffers.Builder, slot: Slot, value: Any) -> int:
    """Write a field that lives outside its table; 0 where there is nothing to write."""
    if value is None or slot.kind in (Kind.SCALAR, Kind.CHOICE):
        return 0
    if slot.kind in (Kind.NUMBERS, Kind.ARRAY):
        return builder.CreateNumpyVector(np.asarray(value, "<" + slot.code).ravel())
    if slot.kind in (Kind.TABLE, Kind.UNION):
        return _write_table(builder, value)
    if not value:
        return 0
    if slot.kind is Kind.STRING:
        return builder.CreateString(value)
    items = [
        builder.CreateString(v) if slot.kind is Kind.STRINGS else _write_table(builder, v) for v in value
    ]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()
