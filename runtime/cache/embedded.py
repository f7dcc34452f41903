"""The compiled programs in an exported file, and whether this process can run them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mnnjax.frontend.options import Options
from mnnjax.runtime import extensions
from mnnjax.runtime.cache import fingerprint


@dataclass(frozen=True)
class Build:
    """What an export's machine code was compiled for."""

    fingerprint: Mapping[str, str]  # of the software and the options; empty if there is no code
    cpus: tuple[str, ...] = ()
    thread_count: int | None = None  # that the work was divided for; the code runs on any number

    def select_cpu(self) -> str | None:
        """Return the fastest of `cpus` that this process can run."""
        return next((name for name in fingerprint.list_host_cpus() if name in self.cpus), None)

    def find_mismatch(self, options: Options) -> str | None:
        """Return why the code can't run in this process, or None if it can."""
        if not self.fingerprint:
            return "is missing"
        if extensions.has_extensions():
            return "doesn't include the ops or rules that this program has registered"
        expected = fingerprint.compute_fingerprint(options)
        parts = [part for part, value in expected.items() if self.fingerprint.get(part) != value]
        if "mnnjax build" in parts:  # another build describes the other parts in its own way
            parts = ["mnnjax build"]
        differences = [f"{part} {self.fingerprint.get(part)!r}, not {expected[part]!r}" for part in parts]
        if not differences and not self.select_cpu():
            differences = [f"the CPUs {list(self.cpus)}, not {fingerprint.list_host_cpus()[0]!r}"]
        return f"was built for {'; '.join(differences)}" if differences else None


@dataclass(frozen=True)
class EmbeddedEntries:
    """The cache entries in an exported file that the user trusts."""

    build: Build
    blobs: Mapping[str, np.ndarray]
    allow_compile: bool = True  # if False, a missing or unusable entry is an error
