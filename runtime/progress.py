"""Progress bars on standard error, shown in a terminal or a notebook only."""

from collections.abc import Iterable

from rich import progress
from rich.console import Console


def track_progress[T](items: Iterable[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    is_visible = console.is_terminal or console.is_jupyter
    return progress.track(items, description, console=console, transient=True) if is_visible else items
