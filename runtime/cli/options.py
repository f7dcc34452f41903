"""The options that commands share: how to load a model and how to show a report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.limits import Limits
from mnnjax.runtime.cli import console
from mnnjax.runtime.llm.loading import load_llm
from mnnjax.runtime.llm.model import LanguageModel
from mnnjax.runtime.loading import load
from mnnjax.runtime.model import Model
from mnnjax.runtime.workbench.report import Report

_LIMITS = [field.name for field in fields(Limits)]
_setting = partial(Option, rich_help_panel="Compiling")
_display = partial(Option, rich_help_panel="Report")

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A .mnn file, or an export.", readable=False)]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]SIZES", help="An input's shape, as in 1,3,224,224. Repeat for others."),
]
Seconds = Annotated[float, Option(min=0, help="How long to measure.")]


@dataclass
class Settings:
    """Those left as None keep the defaults, or an export's own values."""

    precision: Annotated[
        str | None, _setting(metavar="float32|bfloat16", help="Of convolutions and matrix products.")
    ] = None
    kernels: Annotated[
        str | None, _setting(metavar="auto|xla", help="xla compiles without the generated kernels.")
    ] = None
    layout: Annotated[
        str | None, _setting(metavar="fast|literal", help="literal emits every NC4HW4 conversion.")
    ] = None
    skip_rules: Annotated[
        list[str] | None,
        _setting("--skip-rule", metavar="NAME|all", help="Turn a merge rule off. Repeatable."),
    ] = None
    batch: Annotated[
        str | None, _setting(metavar="auto|rows|whole", help="How a file saved for one row takes several.")
    ] = None
    threads: Annotated[int | None, _setting(help="The most that a call uses. Default: one per core.")] = None
    limits: Annotated[
        list[str] | None, _setting("--limit", metavar="NAME=N", help=f"Set one of {', '.join(_LIMITS)}.")
    ] = None
    trust: Annotated[bool, _setting("--trust", help="Run the machine code that an export carries.")] = False
    no_compile: Annotated[
        bool, _setting("--no-compile", help="With --trust, fail where the export's code can't be used.")
    ] = False
    device: Annotated[str | None, _setting(metavar="cpu|gpu|tpu", help="The JAX platform to run on.")] = None

    def _to_keywords(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if given.pop("no_compile"):
            given["allow_compile"] = False
        return given | {"limits": Limits(**dict(map(_parse_limit, self.limits or ())))}

    def load(self, path: Path) -> Model:
        with console.progress("Loading"):
            return load(path, **self._to_keywords())

    def load_llm(self, path: Path, context_length: int | None = None) -> LanguageModel:
        keywords = self._to_keywords()
        if unused := keywords.keys() - {"threads", "kernels", "trust", "limits"}:
            raise InputError(f"the options {sorted(unused)} don't apply to a language model")
        with console.progress("Loading"):
            return load_llm(path, context_length=context_length, **keywords)


def _parse_limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in _LIMITS or not value.isdecimal():
        raise InputError(f"--limit takes NAME=NUMBER with a name among {_LIMITS}, not {text!r}")
    return name, int(value)


@dataclass
class Display:
    as_json: Annotated[bool, _display("--json", help="Print the report as JSON.")] = False
    rows: Annotated[int | None, _display(min=0, help="Show at most this many rows of each table.")] = None
    report: Annotated[Path | None, _display(metavar="FILE", help="Save it too, as .html or .json.")] = None

    def show(self, report: Report) -> None:
        if self.report:
            report.save(self.report)
        shown = report if self.rows is None else report.head(self.rows)
        if self.as_json:
            print(json.dumps(shown.to_dict(), indent=2))
        else:
            console.show(shown)


def _parse_shape_argument(model: Model, text: str) -> tuple[str, tuple[int | str, ...]]:
    """An input's name and its sizes, which may be symbols, from a --shape."""
    name, _, sizes = text.rpartition("=")
    if not name and len(model.inputs) != 1:
        raise InputError(f"write --shape NAME={text}, with a name among {list(model.inputs)}")
    parts = [part.strip() for part in sizes.split(",") if part.strip()]
    return name or next(iter(model.inputs)), tuple(int(p) if p.isdecimal() else p for p in parts)


def parse_shapes(model: Model, texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, sizes = _parse_shape_argument(model, text)
        shapes[name] = tuple(size for size in sizes if isinstance(size, int))
        if shapes[name] != sizes:
            raise InputError(f"--shape takes integers and commas, as in 1,3,224,224, not {text!r}")
    return shapes


def parse_shape_sets(model: Model, texts: Sequence[str] | None) -> list[dict[str, tuple[int | str, ...]]]:
    """Each input's first shape, then each one's second, and so on. A shape given once is in every set."""
    given: dict[str, list[tuple[int | str, ...]]] = {}
    for name, sizes in (_parse_shape_argument(model, text) for text in texts or ()):
        given.setdefault(name, []).append(sizes)
    count = max(map(len, given.values()), default=1)
    if any(len(shapes) not in (1, count) for shapes in given.values()):
        raise InputError(f"give each input's --shape once or {count} times")
    return [{name: shapes[i % len(shapes)] for name, shapes in given.items()} for i in range(count)]
