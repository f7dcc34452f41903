"""Reports as HTML. Markup is built as a tree, so text from a model is never parsed."""

import math
from functools import cache
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from mnnjax.runtime.workbench.content import Chart, Column, ReportContent, Row, Table
from mnnjax.runtime.workbench.formats import escape_controls
from mnnjax.runtime.workbench.nodes import get_family

_MAX_ROWS = 5000  # browsers slow down beyond this
_SHORT_ROWS = 10  # a longer table gets a filter
_NARROW_COLUMNS = 4  # tables with no more than this stand side by side
_DECADES = 8  # that a logarithmic chart spans at most
_ROOT_CLASSES = "mnnjax mathjax_ignore tex2jax_ignore"


def element(tag: str, *children: Element | str | None, **attributes: Any) -> Element:
    """`class_` gives `class`, `data_x` gives `data-x`, and None leaves a child or an attribute out."""
    given = {
        k.rstrip("_").replace("_", "-"): escape_controls(v) for k, v in attributes.items() if v is not None
    }
    made = Element(tag, given)
    made.text = "\n".join(escape_controls(child) for child in children if isinstance(child, str))
    made.extend(child for child in children if isinstance(child, Element))
    return made


def make_header(title: str, caption: str, *tools: Element | None) -> Element:
    return element("header", element("b", title), element("span", caption, class_="count"), *tools)


@cache
def asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def markup(root: Element) -> str:
    """Written as XML, which HTML parsers accept, because that escapes `<` in attributes too."""
    return tostring(root, "unicode", short_empty_elements=False)


def fragment(report: ReportContent, extra: Element | None = None, assets: str = "report") -> str:
    """The report for a notebook cell, with the style and script named `assets`. It needs nothing else."""
    figures = (
        element("div", element("dt", figure.label), element("dd", figure.text)) for figure in report.figures
    )
    tables = (_render_table(table.head(_MAX_ROWS)) for table in report.tables if table.rows)
    root = element(
        "div",
        element("div", report.title, class_="heading"),
        element("dl", *figures) if report.figures else None,
        *(element("p", note, class_="note") for note in report.notes),
        _render_chart(report.chart) if report.chart else None,
        element("div", *tables, class_="tables"),
        extra,
        class_=_ROOT_CLASSES,
    )
    styles = "".join(asset(f"{name}.css") for name in dict.fromkeys(("theme", "report", assets)))
    return f"<style>{styles}</style>{markup(root)}<script>{asset(f'{assets}.js')}</script>"


def document(title: str, body: str) -> str:
    head = f'<meta charset="utf-8">{markup(element("title", title))}'
    return f'<!doctype html><html lang="en" class="mnnjax-page"><head>{head}</head><body>{body}</body></html>'


def _render_table(table: Table) -> Element:
    columns = table.filled_columns()
    classes = {c.key: "number" if table.is_numeric(c) else "detail" if c.detail else None for c in columns}
    shares = {column.key: table.shares(column) for column in columns if column.bar}

    def cell(column: Column, index: int, row: Row) -> Element:
        text, value = column.text(row), row.get(column.key)
        style, share = classes[column.key], None
        sort_key, title = value if style == "number" else None, text if len(text) > 40 else None
        if column.bar:
            style, share = "number bar", f"--share:{shares[column.key][index]:.1%}"
        if column.key == "type" and value:
            style = f"type {get_family(value)}"
        return element("td", text, class_=style, data_value=sort_key, title=title, style=share)

    rows = (
        element("tr", *(cell(c, index, row) for c in columns), class_="alert" if row.get("alert") else None)
        for index, row in enumerate(table.rows)
    )
    header = element("tr", *(element("th", column.label, class_=classes[column.key]) for column in columns))
    total, is_long = len(table.rows) + table.omitted, len(table.rows) > _SHORT_ROWS
    count = f"first {len(table.rows):,} of {total:,}" if table.omitted else f"{total:,}"
    search = element("input", type="search", placeholder="Filter", aria_label="Filter") if is_long else None
    return element(
        "section",
        make_header(table.title, count, search),
        element("div", element("table", element("thead", header), element("tbody", *rows)), class_="rows"),
        class_="narrow" if len(columns) <= _NARROW_COLUMNS and not columns[-1].detail else "wide",
        data_key=table.key,
    )


def _render_chart(chart: Chart) -> Element | None:
    column, rows = chart.column, chart.rows[:_MAX_ROWS]
    values = [row.get(column.key) or 0 for row in rows]
    positive = [value for value in values if 0 < value < math.inf]
    if not positive or len(rows) < 2:
        return None
    top, bottom = max(positive), 0.0
    if chart.logarithmic:
        high = math.ceil(math.log10(top))
        low = max(math.ceil(math.log10(min(positive))) - 1, high - _DECADES)
        top, bottom = 10.0**high, 10.0**low

    def height(value: float) -> float:
        if not value < math.inf:
            return 1
        return math.log(max(value, bottom) / bottom, top / bottom) if chart.logarithmic else value / top

    bars = (
        element(
            "i",
            class_="alert" if row.get("alert") else get_family(row.get("type") or ""),
            style=f"--share:{height(value):.1%}",
            title=f"{row.get('op')}: {column.text(row)}",
        )
        for row, value in zip(rows, values, strict=True)
    )
    scale = ", logarithmic" if chart.logarithmic else ""
    return element(
        "section",
        make_header(column.label, f"in running order{scale}"),
        element("div", *(element("span", column.show(value)) for value in (top, bottom)), class_="axis"),
        element("div", *bars, class_="bars"),
        class_="chart",
    )
