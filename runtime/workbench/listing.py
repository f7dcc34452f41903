"""A program's text, with the file's op beside each line."""

import re
from collections.abc import Mapping

from mnnjax.frontend.errors import check_name
from mnnjax.runtime.workbench import hlo
from mnnjax.runtime.workbench.content import Column, Table
from mnnjax.runtime.workbench.report import Report

Names = Mapping[str, str]  # ops by the name of their scope

_LINE_LENGTH = 300  # constants make some lines very long


class Listing(Report):
    """`text` is the program as JAX or XLA prints it."""

    def __init__(self, title: str, text: str, lines: list[tuple[str | None, str]]) -> None:
        self.text, self._lines = text, lines
        rows = [{"op": op, "code": code[:_LINE_LENGTH]} for op, code in lines if code.strip()]
        columns = [Column("op", "Op"), Column("code", "Code")]
        super().__init__(title, tables=[Table("lines", "Lines", columns, rows)])

    def of(self, op: str) -> Listing:
        """Return the lines that come from the op named `op`. Raises InputError if there are none."""
        check_name(op, {name for name, _ in self._lines if name}, "no line comes from an op")
        lines = [line for line in self._lines if line[0] == op]
        return Listing(f"{self.title} of {op}", "\n".join(code for _, code in lines), lines)


def annotate_jaxpr(text: str, names: Names) -> Listing:
    """An equation's first line ends in `# [name stack]`. Its others are indented, or close a bracket."""
    lines, op, depth = [], None, 0
    for line in text.split("\n"):
        code, _, stack = line.partition(" # [")
        indent = len(code) - len(code.lstrip())
        if op is None or not (indent > depth or code.lstrip().startswith("]")):
            op, depth = names.get(hlo.find_scope(stack[:-1], names) or ""), indent
        lines.append((op, code.rstrip()))
    return Listing("jaxpr", text, lines)


def annotate_stablehlo(text: str, names: Names) -> Listing:
    """Each operation refers to a location, which holds the name stack or wraps one that does."""
    ops: dict[str, str | None] = {}
    for label, stack, inner in re.findall(r'^(#loc\d+) = loc\("([^"]*)"\(?(#loc\d+)?', text, re.MULTILINE):
        literal = re.sub(r"\\(\\|[0-9A-F]{2})", lambda m: m[0] if m[1] == "\\" else rf"\x{m[1]}", stack)
        ops[label] = ops.get(inner) or names.get(hlo.find_scope(hlo.unescape(f'"{literal}"'), names) or "")
    lines = []
    for line in text.split("\n"):
        if not line.startswith("#loc"):
            code, _, label = line.rpartition(" loc(")
            lines.append((ops.get(label[:-1]), code or line))
    return Listing("StableHLO", text, lines)


def annotate_hlo(text: str, names: Names) -> Listing:
    """The metadata and the tables of source locations are left out."""
    metadata = re.compile(r', metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}')
    lines = [
        (names.get(hlo.find_line_scope(line, names) or ""), metadata.sub("", line))
        for line in text.split("\n")
        if line.startswith((" ", "%", "ENTRY", "}"))
    ]
    return Listing("Optimized HLO", text, lines)
