"""The compile cache on disk: a private directory of bounded size, whose files are written atomically."""

import os
import re
import stat
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.frontend.io.memory import BlockAllocator

_FALSE_VALUES = ("off", "0", "false", "no", "n", "none", "disable", "disabled")
_TRUE_VALUES = ("", "on", "1", "true", "yes", "y", "enable", "enabled")
_DEFAULT_MEGABYTES = 4096
_MIN_FILE_BYTES = 1 << 18  # each file counts as at least this, which bounds their number too
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}|\.mnnjax-[0-9a-f]{16}")


def cache_folder() -> Path | None:
    """Return the directory of the compile cache, or None if the cache is disabled.

    The environment variable `MNNJAX_CACHE` names another directory, or disables the cache with "off".
    """
    import platformdirs

    setting = os.environ.get("MNNJAX_CACHE", "").strip()
    if setting.lower() in _FALSE_VALUES:
        return None
    if setting.lower() in _TRUE_VALUES:
        setting = platformdirs.user_cache_dir("mnnjax", appauthor=False)
    return Path(os.path.expanduser(setting), "programs")


def clear_cache() -> int:
    """Empty the compile cache, and return the number of bytes freed."""
    directory = cache_folder()
    return _evict_files(directory, 0) if directory and directory.is_dir() else 0


class CacheDirectory:
    """One model's files. Any process may remove any of them at any time; that costs a compile."""

    def __init__(self, directory: Path, model_digest: str) -> None:
        self.path, self._prefix = directory, model_digest[:32]
        self._allocator = BlockAllocator()

    def read(self, name: str) -> np.ndarray:
        path = self._get_path(name)
        if not _is_private(self.path.stat()):
            raise PermissionError(self.path)
        with path.open("rb") as file:
            if not _is_private(status := os.fstat(file.fileno())):
                raise PermissionError(path)
            with suppress(OSError):
                os.utime(path)
            return self._allocator.read(file, status.st_size)

    def write(self, blobs: Mapping[str, np.ndarray], *, overwrite: bool) -> None:
        """Write `blobs`. Existing files are kept unless `overwrite` is set, as when one is corrupt."""
        capacity = _read_capacity()
        if sum(max(len(blob), _MIN_FILE_BYTES) for blob in blobs.values()) > capacity:
            return
        with suppress(OSError, InputError):  # a full disk or a read-only home
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(self.path.stat()):
                warnings.warn(
                    f"the compile cache is off, because others can write to {self.path}", stacklevel=1
                )
                return
            try:
                for name, blob in blobs.items():
                    if overwrite or not self._get_path(name).exists():
                        with open_atomic(self._get_path(name), mode=0o600, durable=False) as file:
                            file.write(blob.data)
                    else:
                        os.utime(self._get_path(name))
            finally:
                _evict_files(self.path, capacity)

    def contains(self, name: str) -> bool:
        return os.path.exists(self._get_path(name))

    def _get_path(self, name: str) -> Path:
        return self.path / f"{self._prefix}-{name}"


def _read_capacity() -> int:
    setting = os.environ.get("MNNJAX_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise InputError(f"MNNJAX_CACHE_MB must be an integer number of megabytes, not {setting!r}")
    return int(setting) << 20


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can change the file. On Windows, the profile's access list does."""
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not shared)


def _evict_files(directory: Path, capacity: int) -> int:
    """Remove the least recently used files until the rest fit, and return the number of bytes freed."""
    files = []
    for entry in list(os.scandir(directory)):
        with suppress(FileNotFoundError):
            if _ENTRY_NAME.fullmatch(entry.name):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    kept = freed = 0
    for _, size, path in sorted(files, reverse=True):
        kept += max(size, _MIN_FILE_BYTES)
        if kept > capacity:
            with suppress(OSError):
                os.unlink(path)
                freed += size
    return freed
