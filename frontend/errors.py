"""Every error that a file or an input can cause."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that a file or an input can cause."""


class FormatError(Error):
    """The file is missing, corrupt or not a model."""


class UnsupportedError(Error):
    """The model is valid but uses something that mnnjax does not implement."""


class GraphError(Error):
    """An op's attributes and inputs are inconsistent."""


class InputError(Error):
    """The caller's arrays, names or options don't match the model."""


class LimitError(Error):
    """The model or its input exceeds one of the `Limits`."""


@contextmanager
def annotate_errors(node: object) -> Iterator[None]:
    """Prefix the message of an `Error` in the block with `node`."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{node}: {error}") from error.__cause__


def check_name(name: str, known: Collection[str], problem: str) -> None:
    """Raise InputError unless `name` is in `known`. The message is `problem`, the name and any close ones."""
    if name not in known:
        raise InputError(f"{problem} {name!r}{format_suggestion(name, known)}")


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return a "did you mean" clause for an unknown `name`, or an empty string."""
    close = get_close_matches(str(name), list(known))
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
