"""Object code in the cache directory. A model compiles only the kernels that no other has used."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from mnnjax.lowering.kernels.object_store import object_store
from mnnjax.runtime.cache import blobs, fingerprint
from mnnjax.runtime.cache.directory import CacheDirectory
from mnnjax.runtime.cache.serialization import serialize_value


@contextmanager
def cache_kernels(path: Path) -> Iterator[None]:
    """Read the kernels that the block needs from the cache at `path`. Then write those that it compiled."""
    import llvmlite

    prefix = fingerprint.hash_key((fingerprint.SOFTWARE, llvmlite.__version__))
    compiled: dict[str, np.ndarray] = {}

    def read_or_compile(description: Hashable, compile_module: Callable[[], bytes]) -> bytes:
        name = fingerprint.hash_key(serialize_value(description, lambda buffer: bytes(buffer).hex()))
        with suppress(Exception):  # a missing or corrupt entry is compiled
            return blobs.from_blobs(name, CacheDirectory(path, prefix).read)
        compiled.update(blobs.to_blobs(name, object_code := compile_module()))
        return object_code

    with object_store.set(read_or_compile):
        yield
    if compiled and fingerprint.is_code_unchanged():
        CacheDirectory(path, prefix).write(compiled.copy(), overwrite=True)
