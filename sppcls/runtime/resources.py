"""The CPU and memory limits of this process. In a container or a cluster job they are lower than the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    """Return the number of usable CPUs, given the affinity mask and any cgroup quota."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_read_limits("cpu", "cpu.max"), *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([affinity_count, *(math.ceil(quota / period) for quota, period in quotas)])


def get_memory_limit() -> int:
    """Return the usable memory in bytes: the physical memory, or a lower cgroup limit."""
    limits = [*_read_limits("memory", "memory.max"), *_read_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` of `controller`, for this process's cgroup and each ancestor with a limit."""
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in (controllers or controller).split(","):  # cgroup v2 has one unnamed hierarchy
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):  # "max" and −1 mean unlimited
                    directory = CGROUP_ROOT / controllers / group.relative_to("/")
                    values = [int(token) for name in file_names for token in (directory / name).read_text().split()]
                    if min(values) > 0:
                        yield values
