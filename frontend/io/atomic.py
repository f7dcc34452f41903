"""Atomic file writes: a failure or a kill leaves the previous contents intact."""

import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mnnjax.frontend.errors import InputError


@contextmanager
def open_atomic(
    path: str | os.PathLike[str], *, mode: int = 0o666, durable: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, with its permissions, when the block succeeds."""
    target = Path(os.path.realpath(path))
    prefix = f".mnnjax-{zlib.crc32(os.fsencode(target.name)):08x}-"
    temporary = target.parent / (prefix + secrets.token_hex(8))
    obsolete = [temporary]
    try:
        old_mode = _check_writable(target, os.fspath(path))
        earlier = list(target.parent.glob(f"{prefix}*"))  # from writers that were killed, or are running
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            if old_mode is not None:
                temporary.chmod(old_mode & 0o777 & (mode | 0o111))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        try:
            temporary.replace(target)
        except FileNotFoundError:
            if not target.exists():  # otherwise a later writer has finished first, and its contents stand
                raise
        obsolete += earlier
    except OSError as error:
        raise InputError(f"can't write {os.fspath(path)!r}: {error.strerror}") from None
    finally:
        for each in obsolete:
            with suppress(OSError):
                each.unlink()


def _check_writable(target: Path, name: str) -> int | None:
    """Return the mode of `target` if it exists. A rename alone would ignore its permissions."""
    if not os.path.exists(target):
        return None
    mode = target.stat().st_mode
    if not stat.S_ISREG(mode):
        raise InputError(f"can't write {name!r}: it is a directory or a device, not a file")
    if not mode & 0o222:
        raise InputError(f"can't write {name!r}: the file is read-only")
    os.close(os.open(target, os.O_WRONLY))
    return mode
