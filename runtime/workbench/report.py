"""A report is stated once, as figures, charts and tables, and shown as HTML, as text or as plain data."""

import json
import os
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import Any, Self

from mnnjax.frontend.errors import InputError, format_suggestion
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import ReportContent

_REPR_ROWS = 12


class Report(ReportContent):
    """`report["key"]` gives a figure's value or a table's rows."""

    def _entries(self) -> dict[str, Any]:
        figures = {figure.key: figure.value for figure in self.figures}
        return figures | {table.key: table.rows for table in self.tables} | {"notes": self.notes}

    def __getitem__(self, key: str) -> Any:
        entries = self._entries()
        if key not in entries:
            raise KeyError(f"the report has {list(entries)}, not {key!r}{format_suggestion(key, entries)}")
        return entries[key]

    def head(self, count: int) -> Self:
        """The report with at most `count` rows in each table."""
        short = copy(self)
        short.tables = [table.head(count) for table in self.tables]
        return short

    def to_dict(self) -> dict[str, Any]:
        return formats.to_json_data(self._entries())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that stands alone. The suffix chooses the format."""
        writers, path = self._writers(), Path(path)
        if path.suffix.lower() not in writers:
            raise InputError(f"can't save as {path.name!r}: the suffix must be {' or '.join(writers)}")
        with open_atomic(path) as file:
            file.write(writers[path.suffix.lower()]().encode())

    def _writers(self) -> dict[str, Callable[[], str]]:
        from mnnjax.runtime.workbench import page

        return {
            ".html": lambda: page.document(self.title, self._repr_html_()),
            ".json": lambda: json.dumps(self.to_dict()),
        }

    def _repr_html_(self) -> str:
        from mnnjax.runtime.workbench import page

        return page.fragment(self)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from mnnjax.runtime.workbench import terminal

        return terminal.renderables(self, options.ascii_only)

    def __str__(self) -> str:
        from mnnjax.runtime.workbench import terminal

        return terminal.text(self)

    def __repr__(self) -> str:
        return str(self.head(_REPR_ROWS))
