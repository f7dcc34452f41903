"""Rewrites the table in docs/ops.md from the registry. Usage: python tests/op_table.py"""

import inspect
import re
from pathlib import Path

from mnnjax.lowering import ops
from mnnjax.lowering.interpreter.registry import OPS

ops.register_all()

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
HEADER = "| Op | Inputs | Source |\n|---|---|---|\n"


def spelled(parameter):
    if parameter.kind == parameter.VAR_POSITIONAL:
        return f"{parameter.name}..."
    return parameter.name if parameter.default is parameter.empty else f"[{parameter.name}]"


def row(name):
    function = inspect.unwrap(OPS[name].function)
    _, *inputs = inspect.signature(function).parameters.values()
    source = function.__module__.removeprefix("mnnjax.lowering.").replace(".", "/") + ".py"
    return f"| {name} | {', '.join(map(spelled, inputs))} | [{source}](../lowering/{source}) |\n"


def current_page():
    table = HEADER + "".join(map(row, sorted(OPS, key=str.lower)))
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
