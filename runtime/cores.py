"""The number of CPU cores that this process may use."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The files that hold "QUOTA PERIOD", in cgroup v2 and in v1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def get_core_count() -> int:
    """Return the number of cores in the affinity mask, capped by the CPU quota of a container or service."""
    return min([os.process_cpu_count() or 1, *_read_cgroup_quotas()])


@functools.cache
def _read_cgroup_quotas() -> list[int]:
    """Return the CPU quotas of this process's cgroups and their ancestors, in cores, rounded up."""
    directories: list[Path] = []
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            directories += (_CGROUP_ROOT / controllers / path for path in (group, *group.parents))
    quotas = []
    for directory in directories:
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no such file, or the quota "max"
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                quotas.append(math.ceil(quota / period))
    return [quota for quota in quotas if quota > 0]
