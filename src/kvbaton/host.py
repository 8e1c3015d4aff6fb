"""The cores, memory and GPUs that this process may really use, a container's limits included."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvbaton.errors import SetupError

_MEMORY_REQUEST = "KVBATON_MEMORY_REQUEST"
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max")
        words += _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            # Rounded down: a thread beyond the quota gets every thread throttled.
            limits.append(math.floor(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def memory_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def requested_memory_bytes() -> int | None:
    """What this pod requests, if it has no limit. No control group shows that, so it is told."""
    value = os.environ.get(_MEMORY_REQUEST) or "0"
    if not value.isdecimal():
        raise SetupError(f"{_MEMORY_REQUEST} must be a number of bytes, not {value!r}")
    return int(value) or None


def allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is less than a router's streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def has_gpu() -> bool:
    """By NVIDIA's driver alone, which is much quicker than asking torch."""
    return Path("/dev/nvidiactl").exists()


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, under cgroup v1 or v2."""
    for line in _words(_MEMBERSHIP):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if path and (not controllers or controller in controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
