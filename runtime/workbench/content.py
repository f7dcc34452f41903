"""The figures, tables and charts that reports consist of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mnnjax.runtime.workbench import formats

Row = Mapping[str, Any]
Show = Callable[[Any], str]


class Figure(NamedTuple):
    key: str
    label: str
    value: Any
    show: Show = str
    absent: str = "n/a"  # the text for None

    @property
    def text(self) -> str:
        return formats.escape_controls(self.absent if self.value is None else self.show(self.value))


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    show: Show = str
    bar: bool = False  # draw each value against the column's largest
    detail: bool = False  # left out in a terminal, where there is no room

    def text(self, row: Row) -> str:
        value = row.get(self.key)
        return "" if value is None else formats.escape_controls(self.show(value))


@dataclass(frozen=True)
class Table:
    """A row may hold more keys than there are columns. One whose `alert` is true stands out."""

    key: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    omitted: int = 0

    def head(self, count: int) -> Table:
        return replace(self, rows=self.rows[:count], omitted=self.omitted + len(self.rows[count:]))

    def filled_columns(self) -> list[Column]:
        return [column for column in self.columns if any(column.text(row) for row in self.rows)]

    def is_numeric(self, column: Column) -> bool:
        return any(isinstance(row.get(column.key), int | float) for row in self.rows)

    def shares(self, column: Column) -> list[float]:
        """The length of each row's bar, from 0 to 1."""
        values = [row.get(column.key) or 0 for row in self.rows]
        largest = max((value for value in values if 0 < value < float("inf")), default=1)
        return [min(max(value / largest, 0), 1) for value in values]


class Chart(NamedTuple):
    """One bar per row, in the order in which the ops run."""

    column: Column
    rows: Sequence[Row]
    logarithmic: bool = False


class ReportContent:
    """What the renderers read."""

    def __init__(
        self,
        title: str,
        figures: Sequence[Figure] = (),
        tables: Sequence[Table] = (),
        notes: Sequence[str] = (),
        chart: Chart | None = None,
    ) -> None:
        self.title, self.figures, self.tables, self.notes, self.chart = title, figures, tables, notes, chart
