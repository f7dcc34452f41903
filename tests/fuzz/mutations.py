"""Ways to damage a model file: byte by byte, or attribute by attribute."""

import math
import random
import struct
from dataclasses import replace

import numpy as np

from mnnjax import schema as s
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.format.writer import write
from mnnjax.frontend.schema.codes import OP_NAMES
from mnnjax.frontend.schema.fields import Kind, slots

INTEGERS = (-(2**31), -1000, -5, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 64, 255, 2**16, 2**30, 2**31 - 1)
FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan)


def with_bytes_changed(data: bytes, rng: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4, 16))):
        at, other = (rng.randrange(len(changed) + 1) & ~3 for _ in range(2))
        match rng.randrange(16):
            case 0:
                del changed[at : rng.choice((None, at + 4))]
            case 1 | 2:
                changed[at : at + 4] = changed[other : other + 4]
            case 3 | 4 | 5 | 6:
                changed[at : at + 4] = struct.pack("<i", rng.choice(INTEGERS))
            case _:
                at += rng.randrange(4)
                changed[at : at + 1] = bytes([rng.choice((rng.randrange(256), rng.randrange(8)))])
    return bytes(changed)


def with_attributes_changed(data: bytes, rng: random.Random) -> bytes:
    """A well-formed file in which a few fields, constants or connections are different."""
    net = read(data, s.Net)
    for _ in range(rng.choice((1, 1, 2, 3))):
        net = _table(net, rng)
    return write(net)


def _weight(table, slot):
    """How often to pick a field: mostly ones that lead to an op's parameters, and that the file sets."""
    if slot.name == "params_type" or (slot.kind is Kind.UNION and table.params is None):
        return 0
    value = getattr(table, slot.name)
    is_set = isinstance(value, np.ndarray) or value != slot.default
    favoured = {"ops": 200, "params": 30, "common": 20, "subgraphs": 100, "described": 30, "int32s": 20}
    if isinstance(table, s.Net | s.SubGraph | s.Blob):
        return favoured.get(slot.name, 2) if is_set else 0.3
    return favoured.get(slot.name, 2) if is_set else 1


def _table(table, rng):
    fields = slots(type(table))
    (slot,) = rng.choices(fields, [_weight(table, slot) for slot in fields])
    if isinstance(table, s.Op) and slot.name == "type":
        return replace(table, type=rng.choice(list(OP_NAMES)))
    return replace(table, **{slot.name: _value(slot, getattr(table, slot.name), rng)})


def _value(slot, value, rng):
    if slot.kind is Kind.CHOICE:
        return rng.choice(list(slot.target.values()))
    if slot.kind is Kind.SCALAR:
        return _number(slot.code, value, rng)
    if slot.kind is Kind.STRING:
        return rng.choice(("", value[:-1], "a/b\n\0\"'<"))
    if slot.kind in (Kind.TABLE, Kind.UNION):
        return None if value and rng.random() < 0.03 else _table(value or slot.target(), rng)
    items = [] if value is None else value.tolist() if isinstance(value, np.ndarray) else list(value)
    if slot.kind in (Kind.TABLES, Kind.STRINGS) and not items:
        return value
    if items and rng.random() < (0.95 if slot.kind is Kind.TABLES else 0.65):
        at = rng.randrange(len(items))
        if slot.kind is Kind.TABLES:
            items[at] = _table(items[at], rng)
        else:
            items[at] = rng.choice(items) if slot.kind is Kind.STRINGS else _number(slot.code, items[at], rng)
    else:
        extra = items or [_number(slot.code, 1, rng) for _ in range(4)]
        items = rng.choice(([], items[1:], items[:-1], items + extra[:1], items + extra, items[::-1]))
    return tuple(items)


def _number(code, old, rng):
    if code == "?":
        return not old
    if code == "f":
        return rng.choice(FLOATS)
    bounds = np.iinfo(code)
    return min(max(rng.choice((*INTEGERS, *[old - 1, old + 1] * 4)), bounds.min), bounds.max)
