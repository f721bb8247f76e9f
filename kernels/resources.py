"""The cores and the memory that this process may use, within its affinity and its container's limits."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
PROC = Path("/proc")
# Of versions 2 and 1. In version 1, only the keys with `total_` count a group's children, as its usage does.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def usable_cores() -> int:
    """The CPU affinity, cut to the container's quota. It reads files: keep it out of inner loops."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        share = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(share) == 2 and share[0].isdigit():
            cores = min(cores, math.ceil(int(share[0]) / int(share[1])))
    return max(cores, 1)


def available_memory() -> int:
    """The bytes that can still be allocated without swapping, within the container's limit and `ulimit`."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # macOS does not say how much is free, and a laptop has other work.
    available = 1024 * _figure(PROC / "meminfo", "MemAvailable:") or physical // 2
    for group in _control_groups("memory"):
        for limit, usage, cache_keys in _MEMORY_FILES:
            figures = _words(group / limit, group / usage)
            if len(figures) == 2 and figures[0].isdigit():
                # Usage includes the file cache, which the kernel gives back on demand.
                cache = sum(_figure(group / "memory.stat", key) for key in cache_keys)
                available = min(available, int(figures[0]) - int(figures[1]) + cache)
    for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):  # ulimit -v, -d
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            available = min(available, most - 1024 * _figure(PROC / "self/status", used))
    return max(available, 0)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's groups (version 2 or 1) and their ancestors, any of which may set a limit."""
    for entry in _words(PROC / "self/cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            group = Path(path.lstrip("/"))
            yield from (root / ancestor for ancestor in (group, *group.parents))


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []


def _figure(file: Path, key: str) -> int:
    words = _words(file)
    return int(words[words.index(key) + 1]) if key in words else 0
