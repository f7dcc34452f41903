"""Lets commands share options: a parameter whose type is a dataclass stands for that class's fields."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        _call_with_groups(command, values)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in _flatten_parameters(command)]
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def _flatten_parameters(function: Any) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(function).parameters.values():
        yield from _flatten_parameters(each.annotation) if is_dataclass(each.annotation) else [each]


def _call_with_groups(function: Any, values: dict[str, Any]) -> Any:
    arguments = {
        name: _call_with_groups(each.annotation, values) if is_dataclass(each.annotation) else values[name]
        for name, each in inspect.signature(function).parameters.items()
    }
    return function(**arguments)
