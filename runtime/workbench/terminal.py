"""Reports through rich. Every string is a `Text`, so none is read as markup."""

import io
from collections.abc import Iterator

from rich import box
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from mnnjax.runtime.workbench.content import ReportContent, Table
from mnnjax.runtime.workbench.formats import escape_controls

_BAR_WIDTH = 8
_TEXT_WIDTH = 130


def renderables(report: ReportContent, ascii_only: bool) -> Iterator[RenderableType]:
    yield Text(escape_controls(report.title), "bold")
    figures = (Text.assemble((f"{figure.label} ", "dim"), (figure.text, "bold")) for figure in report.figures)
    yield Columns(figures, padding=(0, 3))
    for note in report.notes:
        yield Text(escape_controls(note), "yellow")
    for table in report.tables:
        if table.rows:
            yield Text(f"\n{escape_controls(table.title)}", "bold")
            yield _table(table, "=" if ascii_only else "━")
            if table.omitted:
                yield Text(f"and {table.omitted:,} more", "dim")


def text(report: ReportContent, encoding: str = "utf-8") -> str:
    """Render `report` without colors. Unless `encoding` is Unicode, rules and bars are ASCII."""
    file = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")
    Console(file=file, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(report)
    file.seek(0)
    return "\n".join(line.rstrip() for line in file)


def _table(table: Table, bar: str) -> RichTable:
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = []
    for column in table.filled_columns():
        if column.detail:
            continue
        numeric = table.is_numeric(column)
        header = Text(escape_controls(column.label))
        shown.add_column(header, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
        cells.append([Text(column.text(row)) for row in table.rows])
        if column.bar:
            shown.add_column(no_wrap=True)
            cells.append([Text(bar * round(share * _BAR_WIDTH), "blue") for share in table.shares(column)])
    for row, *texts in zip(table.rows, *cells, strict=True):
        shown.add_row(*texts, style="bold red" if row.get("alert") else None)
    return shown
