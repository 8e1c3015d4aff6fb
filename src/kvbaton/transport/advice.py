"""Why reads between hosts do not go by RDMA, and how to mend that."""

import os
from collections.abc import Sequence

from kvbaton.transport.devices import Port
from kvbaton.transport.routes import Transport

RAISE_LOCKED_MEMORY = (
    "Lift the limit with `ulimit -l unlimited`, docker's --ulimit memlock=-1, or the "
    "capability IPC_LOCK in Kubernetes."
)
_LIMITING_VARIABLES = ("UCX_TLS", "UCX_NET_DEVICES", "UCX_MODULES", "UCX_ZCOPY_THRESH")


def advise(
    transport: Transport, ports: Sequence[Port], memlock_bytes: int | None, *, gpu: bool
) -> str:
    """The likeliest reason that reads between hosts go by `transport` and not RDMA, with a remedy.

    `ports` and `memlock_bytes` come from `rdma_ports` and `locked_memory_limit`.
    """
    if not ports:
        return "This host has no RDMA device: fit a card and load its driver."
    if not any(port.state == "ACTIVE" for port in ports):
        return "No RDMA port is active: check the cable, the switch and the subnet manager."
    if not any(port.usable for port in ports):
        return (
            "This process cannot open /dev/infiniband: load ib_uverbs, and give a container the "
            "devices (docker --device, or the RDMA device plugin's resource in Kubernetes)."
        )
    if transport is Transport.STAGED_RDMA and gpu:
        return (
            "The card cannot reach GPU memory: load nvidia_peermem, or use NVIDIA's open "
            "driver on Linux 5.12 or newer, which has dma-buf."
        )
    limits = [name for name in _LIMITING_VARIABLES if name in os.environ]
    if limits:
        settings = " and ".join(f"{name}={os.environ[name]}" for name in limits)
        return f"{settings} may rule out RDMA: try without."
    if transport is Transport.STAGED_RDMA:
        return "The card or its driver offers UCX no RDMA reads into this memory."
    if memlock_bytes is not None:
        return f"Locked memory is limited to {memlock_bytes >> 10:,} KiB. {RAISE_LOCKED_MEMORY}"
    return (
        "UCX does not use the card. NIXL's own libibverbs may lack its driver: install "
        "ibverbs-providers, and preload the system's library as docs/transport.md shows."
    )
