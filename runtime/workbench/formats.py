"""Formats the values in reports."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mnnjax.frontend.graph import TensorSpec


def escape_controls(text: object) -> str:
    """Text from a model, with control characters escaped so that no terminal or parser acts on them."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _format_with_unit(value: float, units: Sequence[str]) -> str:
    power = min(int(math.log10(max(float(f"{value:.3g}"), 1))) // 3, len(units) - 1)
    return f"{value / 1000**power:,.{3 if value < 1000 ** len(units) else 6}g} {units[power]}".rstrip()


def count(value: float) -> str:
    return _format_with_unit(value, ("", "k", "M", "G", "T", "P"))


def size(value: float) -> str:
    return _format_with_unit(value, ("B", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    return _format_with_unit(seconds * 1e6, ("µs", "ms", "s"))


def integer(value: int) -> str:
    return f"{value:,}"


def number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 999.5 or not abs(value) < 1e6 else f"{value:,.0f}"


def error(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def percent(share: float) -> str:
    return f"{share:.1%}"


def join_values(values: Sequence[Any], limit: int = 4) -> str:
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + more


def to_json_data(value: Any) -> Any:
    """A value as strict JSON data, where "nan", "inf" and "-inf" are strings."""
    if isinstance(value, TensorSpec):
        return to_json_data({"shape": value.shape, "dtype": value.dtype.name, "layout": value.layout})
    if isinstance(value, Mapping):
        return {key: to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return to_json_data(value.tolist())
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
