"""Builds an op's attribute table and weights from keyword arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, format_suggestion
from mnnjax.frontend.format.weights import WEIGHT_FIELDS, as_weight
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.schema.fields import Kind, Slot, slots
from mnnjax.frontend.schema.op_types import OP_TYPES, Trait

_COUNT_FIELDS = {s.Scale: ("channels", "scale"), s.PRelu: ("slope_count", "slope")}
_SCALAR_KINDS = {"?": "biu", "f": "biuf"}  # NumPy dtype kinds accepted for a field; integers otherwise


def split_keywords(
    op: str, params: s.Table | None, keywords: Mapping[str, Any]
) -> tuple[s.Table | None, dict[str, Weight]]:
    """Return `params` updated with the attributes among `keywords`, and the weights among them."""
    keywords = {key: value for key, value in keywords.items() if value is not None}
    if op in ("Extra", "Plugin") or op not in OP_TYPES:  # a registered lowering defines their weights
        return params, {key: as_weight(value) for key, value in keywords.items()}
    traits, table, _ = OP_TYPES[op]
    if params is None and table and (keywords or Trait.NEEDS_TABLE in traits):
        params = table()
    if params is None:
        if keywords:
            raise GraphError(f"{op} has no attributes, got {sorted(keywords)}; pass its operands by position")
        return None, {}
    weight_fields = ("value",) if isinstance(params, s.Blob) else WEIGHT_FIELDS.get(type(params), ())
    weights = {key: as_weight(value) for key, value in keywords.items() if key in weight_fields}
    if weight_fields != ("value",):
        weights = {key: _as_float(weight) for key, weight in weights.items()}
    for key in keywords.keys() - weights.keys():
        params = _set_attribute(op, params, key, keywords[key])
    count_field, weight_field = _COUNT_FIELDS.get(type(params), ("", ""))
    if weight_field in weights and not getattr(params, count_field):
        params = _set_attribute(op, params, count_field, weights[weight_field].size)
    return params, weights


def _as_float(weight: Weight) -> Weight:
    return weight if weight.dtype == np.float32 else Weight.of(weight.load().astype(np.float32))


def _set_attribute(op: str, table: s.Table, key: str, value: Any) -> s.Table:
    """Set a field of `table`, or of its `common` table."""
    fields = {slot.name: slot for slot in slots(type(table))}
    if key in fields:
        try:
            return replace(table, **{key: _convert_value(fields[key], value)})
        except (TypeError, ValueError) as error:
            raise GraphError(f"{op}: invalid value for {key}: {error}, got {value!r}") from None
    common = getattr(table, "common", None)
    if common and key in vars(common):
        return replace(table, common=_set_attribute(op, common, key, value))
    known = [*fields, *(vars(common) if common else ())]
    raise GraphError(f"{op} has no attribute {key!r}; it has {known}{format_suggestion(key, known)}")


def _convert_value(slot: Slot, value: Any) -> Any:
    if slot.kind is Kind.CHOICE:
        members = list(slot.target.values())
        if value not in members:
            raise ValueError(f"expected one of {list(map(str, members))}")
        return members[members.index(value)]
    if slot.kind not in (Kind.SCALAR, Kind.NUMBERS, Kind.ARRAY):
        return tuple(value) if isinstance(value, list) else value
    array, is_scalar = np.asarray(value), slot.kind is Kind.SCALAR
    has_wrong_kind = array.size and array.dtype.kind not in _SCALAR_KINDS.get(slot.code, "biu")
    if has_wrong_kind or (is_scalar and array.ndim):
        raise TypeError(f"expected {'one value' if is_scalar else 'values'} of type {np.dtype(slot.code)}")
    if slot.kind is Kind.ARRAY:
        return array.astype(slot.code).ravel()
    return type(slot.default)(array.item()) if is_scalar else tuple(array.ravel().tolist())
