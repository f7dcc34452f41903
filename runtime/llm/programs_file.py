"""An export's compiled programs, saved beside its files. The weights stay in those files."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.frontend.options import Options
from mnnjax.lowering.kernels.target import select_target
from mnnjax.runtime.cache.compilation_cache import CompilationCache
from mnnjax.runtime.cache.fingerprint import list_host_cpus
from mnnjax.runtime.export import container
from mnnjax.runtime.export.native import create_build, get_cpu_options
from mnnjax.runtime.llm.config import Config, read_config
from mnnjax.runtime.llm.decoder import Decoder
from mnnjax.runtime.llm.network import read_network
from mnnjax.runtime.source import Source

FILE_NAME = "llm.mnnjax"


def load_decoder(
    config: Config, context_length: int, options: Options, programs: container.Contents | None = None
) -> Decoder:
    """Read the weights, packed for the instruction set of `programs` if this machine can run those."""
    cpu = programs.build.select_cpu() if programs and not programs.build.find_mismatch(options) else None
    if cpu and cpu != list_host_cpus()[0]:
        options = replace(options, cpu=cpu)
    target = select_target(options) if options.kernels == "auto" else None
    network = read_network(config, target, options.limits)
    if programs and bytes(programs.source.data) != network.source.digest.encode():
        warnings.warn(f"{FILE_NAME!r} was compiled from other weights; compiling again", stacklevel=1)
        programs = None
    cache = CompilationCache(options, network.source, programs.get_embedded() if programs else None)
    cache.add_resident_weights(matrices.words for matrices in network.matrices)
    return Decoder(
        network.graph, network.settings, network.embeddings, context_length, options, cache, bool(target)
    )


def write_programs(directory: Path, decoder: Decoder, cpus: Sequence[str]) -> Path:
    """For any CPU but the one that the decoder's weights are packed for, they are read again."""
    assert decoder.cache.source is not None
    own_cpu, digest = decoder.options.cpu or list_host_cpus()[0], decoder.cache.source.digest
    build, blobs = create_build(decoder.options, cpus), dict[str, np.ndarray]()
    for cpu in build.cpus:
        options, packed = get_cpu_options(decoder.options, cpu), decoder
        if cpu != own_cpu:
            packed = load_decoder(read_config(directory), decoder.context_length, options)
        cache = copy.copy(packed.cache)
        if not cache.source or cache.source.digest != digest:
            raise FormatError(f"expected the model that was loaded in {str(directory)!r}, got other weights")
        cache.options, cache.exported_blobs = options, blobs
        replace(packed, options=options, cache=cache).compile_programs()
    with open_atomic(directory / FILE_NAME) as file:
        container.write_container(file, container.Contents(Source(digest.encode()), {}, [], [], build, blobs))
    return directory / FILE_NAME


def read_programs(directory: Path) -> container.Contents | None:
    path = directory / FILE_NAME
    return container.read_container(path, trust=True) if path.exists() else None
