"""What this host offers for RDMA."""

import os
import re
import resource
from pathlib import Path
from typing import NamedTuple

_CAP_IPC_LOCK = 14


class Port(NamedTuple):
    """One port of an RDMA card."""

    name: str  # as UCX_NET_DEVICES spells it
    state: str
    description: str
    accessible: bool  # a container sees the host's devices in /sys, but needs them in /dev

    @property
    def usable(self) -> bool:
        return self.state == "ACTIVE" and self.accessible


def rdma_ports(root: Path = Path("/")) -> list[Port]:
    """Every port that /sys shows, whether or not this process can use it."""
    device_files = {
        _read(verbs / "ibdev"): root / "dev/infiniband" / verbs.name
        for verbs in root.glob("sys/class/infiniband_verbs/uverbs*")
    }
    ports = []
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        device = port.parent.parent.name
        file = device_files.get(device)
        ports.append(
            Port(
                name=f"{device}:{port.name}",
                state=_read(port / "state").rpartition(" ")[2] or "UNKNOWN",  # of "4: ACTIVE"
                description=f"{_read(port / 'link_layer')}, {_read(port / 'rate')}",
                accessible=file is not None and os.access(file, os.R_OK | os.W_OK),
            )
        )
    return ports


def locked_memory_limit() -> int | None:
    """The bytes that this process may lock in memory, or None if no limit binds it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _has_capability(_CAP_IPC_LOCK):
        return None
    return limit


def _has_capability(bit: int) -> bool:
    found = re.search(r"CapEff:\s*(\w+)", _read(Path("/proc/self/status")))
    mask = int(found[1], 16) if found else 0
    return bool(mask & (1 << bit))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
