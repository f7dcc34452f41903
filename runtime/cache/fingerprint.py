"""What a stored program depends on besides its model: the software, the CPU and the options."""

import functools
import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from mnnjax import frontend, lowering, runtime
from mnnjax.frontend.options import Options
from mnnjax.frontend.passes import RULES
from mnnjax.runtime.interface.options import serialize_options


def hash_key(key: object, byte_count: int = 16) -> str:
    """Return a hexadecimal digest of `repr(key)`."""
    return blake3(repr(key).encode()).hexdigest(byte_count)


_SOURCE_PATHS = [
    str(path)
    for package in (frontend, lowering, runtime)
    for path in sorted(Path(package.__path__[0]).rglob("*.py"))
]


def _stat_code() -> list[tuple[int, int]]:
    return [(status.st_ctime_ns, status.st_size) for status in map(os.stat, _SOURCE_PATHS)]


def _hash_code() -> str:
    return blake3(b"".join(Path(path).read_bytes() for path in _SOURCE_PATHS)).hexdigest(8)


_IMPORTED_STATUS = _stat_code()
# The part of the fingerprint that needs no JAX.
SOFTWARE = {"system": f"{sys.platform}-{platform.machine()}", "mnnjax build": _hash_code()}


def is_code_unchanged() -> bool:
    """Return False after an edit or upgrade of mnnjax, when this process may mix old and new modules."""
    try:
        return _stat_code() == _IMPORTED_STATUS
    except FileNotFoundError:
        return False


@functools.cache
def describe_cpu() -> str:
    """Return a name that only CPUs with the features of this one share."""
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as lines:
            features = next((line for line in lines if line.lower().startswith(("flags", "features"))), "")
    elif sys.platform == "darwin":
        features = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    else:
        features = platform.processor()
    return f"native-{hash_key(features, 8)}"


def list_host_cpus() -> list[str]:
    """Return the names under which an export can hold code for this machine, fastest first."""
    from mnnjax.lowering.kernels.target import find_host_targets

    return [target.name for target in find_host_targets()] or [describe_cpu()]


def _get_version(package: str) -> str:
    """Return the version in use, or else the installed one. Importing JAX takes longer than a warm start."""
    from importlib.metadata import version

    return getattr(sys.modules.get(package), "__version__", None) or version(package)


def compute_fingerprint(options: Options) -> dict[str, str]:
    """Return all that must be equal for a stored program to be used, but for the CPU and the limits."""
    return {
        **{package: _get_version(package) for package in ("jax", "jaxlib")},
        **SOFTWARE,
        "merge rules": hash_key(list(RULES), 8),
        "options": repr(serialize_options(replace(options, threads=None, cpu=None))),
    }
