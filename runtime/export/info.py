"""Describes an export from its manifest, without reading its machine code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.options import Options
from mnnjax.runtime.export import container
from mnnjax.runtime.interface.options import deserialize_options, override_options
from mnnjax.runtime.interface.symbolic_shapes import Sizes


@dataclass(frozen=True)
class ExportInfo:
    """The result of `inspect_export`."""

    shapes: tuple[Sizes, ...]
    constraints: tuple[str, ...]
    cpus: tuple[str, ...]  # the instruction sets that it holds machine code for
    threads: int | None  # the number that the code's work is divided for
    build: Mapping[str, str]  # the versions, system and options that the code was compiled for
    mismatch: str | None  # why this process can't run that code

    @property
    def is_compatible(self) -> bool:
        return self.mismatch is None


def inspect_export(path: str | os.PathLike[str]) -> ExportInfo:
    """Return an export's shapes and build, and whether this process can run its machine code.

    Raises FormatError unless `path` is an intact export in the "mnnjax" format.
    """
    if not container.is_export(Path(path)):
        raise FormatError(f'expected an export in the "mnnjax" format, got {os.fspath(path)!r}')
    contents = container.read_container(Path(path), trust=False)
    build = contents.build
    mismatch = build.find_mismatch(override_options(Options(), deserialize_options(contents.options)))
    return ExportInfo(
        tuple(contents.shapes),
        tuple(contents.constraints),
        build.cpus,
        build.thread_count,
        build.fingerprint,
        mismatch and f"the native code {mismatch}",
    )
