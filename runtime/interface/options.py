"""Turns the caller's keywords, or an export's, into `Options`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mnnjax.frontend.errors import InputError, UnsupportedError, format_suggestion
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import RULES


def override_options(options: Options, keywords: Mapping[str, Any]) -> Options:
    """Return `options` with the fields in `keywords` replaced."""
    known = [name for name in vars(options) if name != "cpu"]
    for name, value in keywords.items():
        if name not in known:
            raise InputError(f"there is no option {name!r} among {known}{format_suggestion(name, known)}")
        if name == "limits" and not isinstance(value, Limits):
            raise InputError(f"limits must be a mnnjax.Limits, got {value!r}")
        if name == "skip_rules" and not isinstance(value, Collection):
            raise InputError(f'skip_rules must be names of merge rules or "all", got {value!r}')
    return replace(options, **keywords)


def serialize_options(options: Options) -> dict[str, Any]:
    """Return the options that an export stores: those that aren't the default, except the limits."""
    defaults = vars(Options(limits=options.limits))
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def deserialize_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Validate an export's options. They can't set the limits, and may name merge rules that are gone."""
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    defaults = vars(Options())
    for name, value in options.items():
        if name not in defaults or (defaults[name] is not None and type(value) is not type(defaults[name])):
            raise UnsupportedError(f"the export sets {name}={value!r}, which this release doesn't know")
    rules = tuple(rule for rule in options.get("skip_rules", ()) if rule == "all" or rule in RULES)
    return options | {"skip_rules": rules}
