"""The cores, memory and GPUs that this process may really use, a container's limits included."""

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
    """The cores that this process can keep busy, by its affinity and its cgroups' quotas."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroup_folders("cpu"):
        # Either version gives a quota and a period. With no limit, the quota is "max" or -1.
        words = _read_words(group / "cpu.max")
        words += _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quota_us, period_us = map(int, words)
            # Rounded down: a thread beyond the quota gets every thread throttled.
            limits.append(quota_us // period_us)
    return max(1, min(limits))


def memory_bytes() -> int:
    """The host's available memory, or this process's lowest cgroup limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroup_folders("memory"):
        words = _read_words(group / "memory.max") + _read_words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def requested_memory_bytes() -> int | None:
    """This pod's memory request, if it has no limit. No cgroup shows it, so the chart sets it."""
    value = os.environ.get(_MEMORY_REQUEST) or "0"
    if not value.isdecimal():
        raise SetupError(f"{_MEMORY_REQUEST} must be a number of bytes, not {value!r}")
    return int(value) or None


def allow_many_sockets() -> None:
    """Raises the limit on open files, since the usual 1,024 is less than a router's streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def has_gpu() -> bool:
    """Whether NVIDIA's driver is present, which is much quicker to learn than torch's answer."""
    return Path("/dev/nvidiactl").exists()


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    for line in _read_words(_MEMBERSHIP):
        # A line is like "4:cpu,cpuacct:/pod". Under v2 it names no controllers.
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
