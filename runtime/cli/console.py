"""Results go to standard output. Progress, warnings and errors go to standard error, as plain text."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from mnnjax.frontend.errors import Error
from mnnjax.runtime.workbench import terminal
from mnnjax.runtime.workbench.formats import escape_controls
from mnnjax.runtime.workbench.report import Report

_LONGEST_MESSAGE = 2000


def show(report: Report) -> None:
    if sys.stdout.isatty():
        Console().print(report)
    else:
        print(terminal.text(report, sys.stdout.encoding or "utf-8"))


def print_diagnostic(kind: str, message: object) -> None:
    line = escape_controls(" ".join(str(message).split())[:_LONGEST_MESSAGE])
    print(f"mnnjax: {kind}: {line}", file=sys.stderr)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner with the time so far, in a terminal only."""
    columns = SpinnerColumn("line"), TextColumn(activity), TimeElapsedColumn()
    hidden = not sys.stderr.isatty()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, disable=hidden
    ) as spinner:
        spinner.add_task(activity, total=None)
        yield


@contextmanager
def reporting_errors() -> Iterator[None]:
    """One line for each warning, and one line and a status of 1 for an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
        try:
            yield
        except BrokenPipeError:  # typer ends quietly
            raise
        except (Error, OSError, MemoryError) as error:
            print_diagnostic("error", str(error) or "out of memory")
            raise typer.Exit(1) from None
