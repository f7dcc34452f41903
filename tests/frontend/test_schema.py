"""The reader, the writer and the declarations that drive them, against MNN's own parser."""

import itertools
import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from oracle import run_in_child
from raw_files import input_op, net

import mnnjax
from mnnjax import schema as s
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.format.writer import write
from mnnjax.frontend.schema.codes import OP_NAMES, PARAMS_TABLES
from mnnjax.frontend.schema.fields import Kind, fingerprint, slots

# MNN 3.6.1 lacks these, or has fewer fields in them.
NEWER_TABLES = (s.FusedLinear, s.LinearAttention, s.Unused)
NEWER_OPS = ("FusedLinear", "GatedRMSNorm", "PoolInt8")


def filled(table, numbers, depth=0):
    """A table in which every field differs from its default."""
    values = {}
    for slot in slots(table):
        number = next(numbers)
        if slot.kind is Kind.SCALAR and slot.name != "params_type":
            special = {"?": not slot.default, "f": number + 0.5}
            values[slot.name] = special.get(slot.code, number)
        elif slot.kind is Kind.CHOICE:
            values[slot.name] = [member for member in slot.target.values() if member != slot.default][-1]
        elif slot.kind in (Kind.STRING, Kind.STRINGS):
            values[slot.name] = f"text{number}" if slot.kind is Kind.STRING else (f"text{number}", "more")
        elif slot.kind in (Kind.NUMBERS, Kind.ARRAY):
            vector = np.array([1, 0, 1] if slot.name == "bools" else [number, 1, 2], slot.code)
            values[slot.name] = vector if slot.kind is Kind.ARRAY else tuple(vector.tolist())
        elif slot.kind in (Kind.TABLE, Kind.TABLES) and (depth < 3 or slot.default):
            child = filled(slot.target, numbers, depth + 1)
            values[slot.name] = child if slot.kind is Kind.TABLE else (child,)
    return table(**values)


def every_table(skipped=()):
    numbers = itertools.cycle((7, 9, 10, 11, 12))  # also valid where MNN has an enum
    tables = {code: table for code, table in PARAMS_TABLES.items() if table not in skipped}
    ops = tuple(s.Op(params_type=code, params=filled(table, numbers)) for code, table in tables.items())
    return replace(filled(s.Net, numbers), ops=ops, preferred_backend=1)


def _convert(*arguments):
    import _tools

    _tools.mnnconvert(["mnnconvert", *map(str, arguments)])


def as_mnn_reads(root, directory):
    (directory / "ours.mnn").write_bytes(write(root))
    run_in_child(
        _convert, "-f", "MNN", "--modelFile", directory / "ours.mnn", "--JsonFile", directory / "dump.json"
    )
    return json.loads((directory / "dump.json").read_text())


def assert_same_values(table, dumped):
    """MNN names the fields differently, but lists them in the same order."""
    values = table.changed()
    assert len(values) == len(dumped), (table, dumped)
    for ours, theirs in zip(values.values(), dumped.values(), strict=True):
        pairs = zip(ours, theirs, strict=True) if isinstance(theirs, list) else [(ours, theirs)]
        for value, seen in pairs:
            if isinstance(value, s.Table):
                assert_same_values(value, seen)
            elif isinstance(seen, str) and not seen.startswith(("text", "more")):  # an enum's member
                assert not isinstance(value, bool | float)
            else:
                assert value == seen, (table, dumped)


def test_every_table_survives_writing_and_reading():
    root = every_table()
    assert fingerprint(read(write(root), s.Net)) == fingerprint(root)


def test_mnn_finds_the_same_values_in_every_table(tmp_path):
    root = every_table(NEWER_TABLES)
    assert_same_values(root, as_mnn_reads(root, tmp_path))


def test_mnn_gives_op_ids_the_same_names(tmp_path):
    known = {code: name for code, name in OP_NAMES.items() if code and name not in NEWER_OPS}
    dumped = as_mnn_reads(s.Net(ops=tuple(s.Op(type=code) for code in known)), tmp_path)
    assert [op["type"] for op in dumped["oplists"]] == list(known.values())


def test_bulk_data_is_a_view_of_the_file():
    data = write(s.Blob(float32s=np.arange(5)))
    values = read(data, s.Blob).float32s
    assert values.base is data
    assert not values.flags.writeable


def test_an_unknown_enum_value_is_rejected():
    data = write(s.BinaryOp(operation=s.Binary.MUL_SILU)).replace(
        struct.pack("<i", 29), struct.pack("<i", 77)
    )
    with pytest.raises(mnnjax.UnsupportedError, match=r"BinaryOp\.operation is 77.*newer MNN"):
        read(data, s.BinaryOp)


def test_an_unknown_attribute_is_rejected_rather_than_ignored():
    class NewerAxis(s.Axis):
        flipped: bool = False

    data = net(input_op(2), s.Op(params_type=4, params=NewerAxis(flipped=True)))
    with pytest.raises(mnnjax.UnsupportedError, match="Axis table has a field that mnnjax doesn't know"):
        read(data, s.Net)
