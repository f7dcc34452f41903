"""The values that programs consist of, as JSON that every Python version reads.

A value is JSON's own, or else an object with one key: a tag below, or the name of a dataclass, NamedTuple or
Enum. Another class needs a method `get_constructor_arguments`. Names are private to one build of mnnjax.
"""

import dataclasses
import functools
import importlib
import json
from collections.abc import Callable, Mapping
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from mnnjax.frontend.graph import Weight

_PACKAGES = ("mnnjax.", "jax.")
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": dict,
    "slice": lambda items: slice(*items),
    "dtype": np.dtype,
    "scalar": lambda items: np.frombuffer(bytes.fromhex(items[1]), items[0])[0],
    "function": lambda name: _import_name(name),
    "weight": lambda items: dataclasses.replace(Weight.of(items[0]), encoding=items[1]),
}


def serialize_value(value: Any, encode_buffer: Callable[[np.ndarray | bytes], Any]) -> bytes:
    """`encode_buffer` returns the value that stands for an array or for bytes."""

    def encode(item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (int, str, bool, float):
            return item
        if kind is list:
            return [encode(each) for each in item]
        if kind in (tuple, frozenset):
            return {kind.__name__: [encode(each) for each in item]}
        tag, content = (
            ("buffer", encode_buffer(item)) if isinstance(item, np.ndarray | bytes) else _split(item)
        )
        return {tag: encode(content)}

    return json.dumps(encode(value), separators=(",", ":")).encode()


def deserialize_value(text: bytes, decode_buffer: Callable[[Any], Any]) -> Any:
    """The inverse of `serialize_value`. It calls what `text` names, so `text` must be trusted."""
    decoders = _DECODERS | {"buffer": decode_buffer}

    def decode(item: dict[str, Any]) -> Any:
        tag, content = item.popitem()
        return (decoders.get(tag) or _get_constructor(tag))(content)

    return json.loads(text, object_hook=decode)


def _split(item: Any) -> tuple[str, Any]:
    """Return the tag and the content of `item`."""
    match item:
        case Enum():
            return _get_name(type(item)), [item.value]
        case tuple() if hasattr(item, "_fields"):
            return _get_name(type(item)), list(item)
        case Mapping():
            return "dict", [list(pair) for pair in item.items()]
        case slice():
            return "slice", [item.start, item.stop, item.step]
        case np.dtype():
            return "dtype", item.name if item.isnative and item.kind not in "SU" else item.str
        case np.generic():
            return "scalar", [item.dtype, item.tobytes().hex()]
        case FunctionType():
            return "function", _get_name(item)
        case Weight():
            return "weight", [item.load(), item.encoding]
    if hasattr(item, "get_constructor_arguments"):
        return _get_name(type(item)), list(item.get_constructor_arguments())
    if dataclasses.is_dataclass(item):
        return _get_name(type(item)), [getattr(item, name) for name in _list_fields(type(item))]
    raise TypeError(f"expected a value that a stored program can hold, got a {type(item).__qualname__}")


def _list_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


@functools.cache
def _get_constructor(name: str) -> Callable[[list[Any]], Any]:
    kind = _import_name(name)
    if hasattr(kind, "get_constructor_arguments") or not dataclasses.is_dataclass(kind):
        return lambda items: kind(*items)
    names, create = _list_fields(kind), _import_name(name)
    return lambda items: create(**dict(zip(names, items, strict=True)))


def _get_name(definition: Any) -> str:
    name = f"{definition.__module__}:{definition.__qualname__}"
    if "<" in name or not name.startswith(_PACKAGES):
        raise TypeError(f"expected a top-level definition in one of {_PACKAGES}, got {name}")
    return name


def _import_name(name: str) -> Any:
    module, qualified_name = name.split(":")
    return functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))
