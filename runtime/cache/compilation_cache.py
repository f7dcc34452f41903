"""Finds one model's compiled programs: in memory, in its exported file, or in the cache directory."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from cachetools import cached

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.io.derivation import DerivationLog, log_derivations
from mnnjax.frontend.options import Options
from mnnjax.runtime import extensions
from mnnjax.runtime.cache import blobs, fingerprint
from mnnjax.runtime.cache.directory import CacheDirectory, cache_folder
from mnnjax.runtime.cache.embedded import EmbeddedEntries
from mnnjax.runtime.cache.kernel_cache import cache_kernels
from mnnjax.runtime.cores import get_core_count
from mnnjax.runtime.source import Signature, Source

_MIN_DERIVING_BYTES = 1 << 20  # a smaller model reads its packed weights faster than it imports the packers


class CompilationCache:
    """The stored values of one model. A key must have the same `repr` in every process."""

    def __init__(
        self, options: Options, source: Source | None = None, embedded: EmbeddedEntries | None = None
    ) -> None:
        self.options, self.source, self.embedded = options, source, embedded
        # An export sets this to collect the blobs of all entries, which are then compiled anew.
        self.exported_blobs: dict[str, np.ndarray] | None = None
        files = [source.data, *(data for _, data in source.list_weight_files())] if source else []
        self._buffers = [np.frombuffer(data, np.uint8) for data in files]  # entries refer to their bytes
        self._share = cached(WeakValueDictionary(), key=lambda key, _: key, condition=threading.Condition())(
            lambda _, compute: compute()
        )
        self._signature_name = fingerprint.hash_key(("signature", fingerprint.SOFTWARE, options.limits))
        self._has_signature = False

    @property
    def is_exporting(self) -> bool:
        return self.exported_blobs is not None

    def get[V](self, key: Hashable, compute: Callable[[], V], is_private: bool = False) -> V:
        """Return the stored value for `key`, or else compute and store it.

        A value that `is_private` holds a caller's data, and is never written to the cache directory.
        """
        if self.exported_blobs is not None:
            name = fingerprint.hash_key((self.options.cpu or fingerprint.describe_cpu(), key))
            with log_derivations() as log:
                self.exported_blobs |= self._to_blobs(name, value := compute(), log)
            return value
        if (stored := self._read_embedded(key)) is not None:
            return stored
        return compute() if is_private else self._read_or_compute(key, compute)

    def get_shared[V](self, key: Hashable, compute: Callable[[], V], is_private: bool) -> V:
        """Like `get`, but all callers and threads receive one object for as long as any of them holds it."""
        return self._share((key, extensions.version), lambda: self.get(key, compute, is_private))

    def add_resident_weights(self, arrays: Iterable[np.ndarray]) -> None:
        """Declare weights that the caller holds and rebuilds at each start. Entries only refer to them."""
        self._buffers += [array.reshape(-1, copy=False).view(np.uint8) for array in arrays]

    def _to_blobs(self, name: str, value: Any, log: DerivationLog | None) -> dict[str, np.ndarray]:
        return blobs.to_blobs(name, value, self._buffers, log)

    def _from_blobs(self, name: str, read: Callable[[str], np.ndarray]) -> Any:
        thread_count = min(self.options.threads or get_core_count(), get_core_count())
        return blobs.from_blobs(name, read, self._buffers, thread_count)

    def read_signature(self) -> Signature | None:
        """Return the signature, if stored. It is stored only after a successful parse under equal limits."""
        with suppress(Exception):  # a missing or corrupt entry costs a parse
            if self.embedded and self._signature_name in self.embedded.blobs:
                read_blob = self.embedded.blobs.__getitem__
            elif directory := self._open_directory():
                read_blob = directory.read
            else:
                return None
            signature = blobs.from_blobs(self._signature_name, read_blob)
            self._has_signature = True
            return signature
        return None

    def write_signature(self, signature: Signature) -> None:
        """Store the model's inputs and outputs, so that the next start needn't parse its ops."""
        if self.exported_blobs is not None:
            self.exported_blobs |= blobs.to_blobs(self._signature_name, signature)
        elif (
            not self._has_signature
            and (directory := self._open_directory())
            and fingerprint.is_code_unchanged()
        ):
            directory.write(blobs.to_blobs(self._signature_name, signature), overwrite=True)
        self._has_signature = True

    def _read_embedded(self, key: Hashable) -> Any:
        if (embedded := self.embedded) is None:
            return None
        mismatch = problem = embedded.build.find_mismatch(self.options)
        name = fingerprint.hash_key((embedded.build.select_cpu(), key))
        if not mismatch and name in embedded.blobs:
            try:
                return self._from_blobs(name, embedded.blobs.__getitem__)
            except Exception as error:
                problem = f"can't be loaded ({error})"
        if not embedded.allow_compile:
            problem = problem or "doesn't cover this call's input shapes, pinned values or outputs"
            raise UnsupportedError(f"allow_compile is False, but the export's native code {problem}")
        if mismatch:
            self.embedded = None
        if problem:
            warnings.warn(
                f"the export's native code {problem}; compiling from its portable form", stacklevel=1
            )
        return None

    def _read_or_compute[V](self, key: Hashable, compute: Callable[[], V]) -> V:
        extensions_version = extensions.version
        if not (directory := self._open_directory()):
            return compute()
        # The last three change what the compiler would produce, though an older executable would still run.
        settings = (
            fingerprint.compute_fingerprint(self.options),
            fingerprint.describe_cpu(),
            self.options.cpu,
            self.options.threads,
            get_core_count(),
            os.environ.get("XLA_FLAGS"),
        )
        name = fingerprint.hash_key((key, settings))
        if exists := directory.contains(name):
            with suppress(Exception):  # a corrupt entry is rebuilt
                return self._from_blobs(name, directory.read)
        is_small = sum(map(len, self._buffers)) < _MIN_DERIVING_BYTES
        with log_derivations() as log, cache_kernels(directory.path):
            value = compute()
            if extensions.version == extensions_version and fingerprint.is_code_unchanged():
                directory.write(self._to_blobs(name, value, None if is_small else log), overwrite=exists)
        return value

    def _open_directory(self) -> CacheDirectory | None:
        """Entries may hold weights, so only a model that is on disk already is cached there."""
        if (
            self.source
            and self.source.is_on_disk
            and not extensions.has_extensions()
            and (path := cache_folder())
        ):
            return CacheDirectory(path, self.source.digest)
        return None
