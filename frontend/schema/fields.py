"""How a table is declared: a frozen dataclass whose field order is the slot order.

The annotation gives a field's stored type and the default gives the value of an omitted field.
Vectors default to None where MNN tells an absent vector from an empty one.
"""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform

import numpy as np

from mnnjax.frontend.limits import MAX_RANK


class Choice(enum.StrEnum):
    """An enum stored as its member's position, counted from `first_code` or 0. Members equal their names."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name


class WideChoice(Choice):
    """An enum stored in four bytes, not one."""


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Table:
    """Base of every table. Subclasses become dataclasses that share these methods, which imports faster."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or f"MNN's {cls.__name__} table."
        dataclasses.dataclass(cls, init=False, kw_only=True, eq=False, repr=False)
        cls._defaults = {field.name: field.default for field in dataclasses.fields(cls)}

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self._defaults:
            raise TypeError(
                f"{type(self).__name__} has no field {min(unknown)!r}; it has {list(self._defaults)}"
            )
        vars(self).update(self._defaults, **values)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"can't assign to {name!r}; use dataclasses.replace")

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = ((slot, getattr(self, slot.name)) for slot in slots(type(self)))
        return {slot.name: v for slot, v in values if isinstance(v, np.ndarray) or v != slot.default}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.changed().items())})"


class Kind(enum.Enum):
    SCALAR = enum.auto()
    CHOICE = enum.auto()
    STRING = enum.auto()
    TABLE = enum.auto()
    UNION = enum.auto()  # a table whose class the previous slot gives
    NUMBERS = enum.auto()  # a short vector, held as a tuple
    ARRAY = enum.auto()  # bulk data, held as a view of the file
    STRINGS = enum.auto()
    TABLES = enum.auto()


Int8 = Annotated[int, Kind.SCALAR, "b"]
UInt8 = Annotated[int, Kind.SCALAR, "B"]
UInt32 = Annotated[int, Kind.SCALAR, "I"]
Ints = Annotated[tuple[int, ...] | None, Kind.NUMBERS, "i"]
PerAxis = Annotated[tuple[int, ...] | None, Kind.NUMBERS, "i", MAX_RANK]
Longs = Annotated[tuple[int, ...] | None, Kind.NUMBERS, "q"]
Floats = Annotated[tuple[float, ...] | None, Kind.NUMBERS, "f"]
Int8Array = Annotated[np.ndarray | None, Kind.ARRAY, "b"]
UInt8Array = Annotated[np.ndarray | None, Kind.ARRAY, "B"]
UInt16Array = Annotated[np.ndarray | None, Kind.ARRAY, "H"]
Int32Array = Annotated[np.ndarray | None, Kind.ARRAY, "i"]
UInt32Array = Annotated[np.ndarray | None, Kind.ARRAY, "I"]
Int64Array = Annotated[np.ndarray | None, Kind.ARRAY, "q"]
FloatArray = Annotated[np.ndarray | None, Kind.ARRAY, "f"]
AnyTable = Annotated[Table | None, Kind.UNION, ""]


class Slot(NamedTuple):
    name: str
    default: Any
    kind: Kind
    code: str  # `struct` code of a scalar or of a vector's elements
    target: Any  # a table's class, an enum's members by code, or a vector's greatest length


def _read_slots(table: type[Table]) -> tuple[Slot, ...]:
    """Return the fields of `table`, in the file's order."""
    hints = typing.get_type_hints(table, include_extras=True)
    return tuple(Slot(f.name, f.default, *_get_storage(hints[f.name])) for f in dataclasses.fields(table))


slots: Callable[[type[Table]], tuple[Slot, ...]] = functools.cache(_read_slots)  # type: ignore[assignment]


def _get_storage(hint: Any) -> tuple[Kind, str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return arguments[1], arguments[2], next(iter(arguments[3:]), None)
    if origin in (types.UnionType, typing.Union):
        return Kind.TABLE, "", arguments[0]
    if origin is tuple:
        return (Kind.STRINGS, "", None) if arguments[0] is str else (Kind.TABLES, "", arguments[0])
    if hint is str:
        return Kind.STRING, "", None
    if issubclass(hint, Table):
        return Kind.TABLE, "", hint
    if issubclass(hint, Choice):
        members = dict(enumerate(hint, getattr(hint, "first_code", 0)))
        return Kind.CHOICE, "i" if issubclass(hint, WideChoice) else "b", members
    return Kind.SCALAR, {int: "i", float: "f", bool: "?"}[hint], None


def fingerprint(value: Any) -> Any:
    """Return a key that is equal for tables with equal contents."""
    if isinstance(value, Table):
        return type(value), fingerprint(tuple(value.changed().items()))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return tuple(map(fingerprint, value)) if isinstance(value, tuple | list) else value
