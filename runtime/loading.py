"""Opens a model from a path, from bytes or from a built graph."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnjax.frontend.errors import InputError, UnsupportedError
from mnnjax.frontend.format.external import ExternalFiles
from mnnjax.frontend.format.loading import parse
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.io.files import read_file
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.options import Options
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.export import container
from mnnjax.runtime.interface.options import deserialize_options, override_options
from mnnjax.runtime.interface.symbolic_shapes import complete_sizes
from mnnjax.runtime.model import Model
from mnnjax.runtime.source import LazyGraph, Source

if TYPE_CHECKING:
    import jax


def load(
    source: str | os.PathLike[str] | bytes | Graph,
    *,
    trust: bool = False,
    allow_compile: bool = True,
    limits: Limits | None = None,
    device: str | jax.Device = "cpu",
    **options: Any,
) -> Model:
    """Read a `.mnn` file or an export. The file is not needed afterwards, and nothing is compiled yet.

    Args:
        source: A path, the bytes of a file, or a graph from `GraphBuilder`. Only a model that is loaded from
            a path uses the compile cache on disk.
        trust: Run the machine code in an export instead of compiling. Trust a file as you would a program.
        allow_compile: If False, raise UnsupportedError where a trusted export's machine code can't be used.
        limits: Bounds on the memory and work that the model may require.
        device: Where `run` computes: "cpu", another JAX platform such as "gpu", or a `jax.Device`.
        **options: `precision`, `threads`, `batch`, `layout` and `skip_rules`. They override an export's.

    Returns:
        The model.

    Raises:
        FormatError: The file is missing, corrupt or not a model.
        InputError: An option is invalid.
        LimitError: The model exceeds `limits`.
        UnsupportedError: The file uses a feature that mnnjax doesn't implement.
    """
    if not allow_compile and (trust is not True or device != "cpu"):
        raise InputError(f'allow_compile=False requires trust=True and device="cpu", got {trust=}, {device=}')
    if device != "cpu":
        from mnnjax.runtime.device_model import DeviceModel, resolve_device

        return DeviceModel(load(source, trust=trust, limits=limits, **options), resolve_device(device))
    options["limits"] = limits = limits or Limits()
    settings = override_options(Options(), options)
    if isinstance(source, Graph) and allow_compile:
        return Model(source, settings)
    if isinstance(source, Graph):
        raise InputError("allow_compile=False requires an export, got a Graph")
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"expected a path, bytes or a Graph, got a {type(source).__name__}")
    file = Path(source) if isinstance(source, str | os.PathLike) else bytes(source)
    # The path of a pipe or of an in-memory file resolves to no regular file.
    is_on_disk = isinstance(file, Path) and os.path.isfile(file) and os.path.isfile(os.path.realpath(file))
    if container.is_export(file):
        contents = container.read_container(file, trust=trust is True)
        settings = override_options(settings, deserialize_options(contents.options) | options)
        if not allow_compile and (mismatch := contents.build.find_mismatch(settings)):
            raise UnsupportedError(f"allow_compile is False, but the export's native code {mismatch}")
        embedded = contents.get_embedded(allow_compile) if trust is True else None
        model = Model._from_source(replace(contents.source, is_on_disk=is_on_disk), settings, embedded)
        model.exported_shapes = tuple(complete_sizes(model.inputs, sizes) for sizes in contents.shapes)
        return model
    data, path = (read_file(file), file) if isinstance(file, Path) else (file, None)
    if not allow_compile:
        raise InputError("allow_compile=False requires an export, got a file with no machine code")
    stored = Source(data, is_on_disk=is_on_disk)
    cache = CompilationCache(settings, stored)
    if signature := cache.read_signature():
        return Model(LazyGraph.from_source(stored, limits, signature), settings, cache)
    weight_files = ExternalFiles(path)
    graph = parse(data, weight_files, limits)
    if weight_files.contents:  # only parsing finds them, and they are part of the cache key
        cache = CompilationCache(settings, replace(stored, external=weight_files.contents))
    return Model(graph, settings, cache)
