"""The two collectives that ranks need, on torch.distributed: gloo on a CPU, NCCL on a GPU."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from kvbaton.errors import SetupError, WorkerError
from kvbaton.models.shard import WHOLE, Shard

# A rank may wait for another's download. Heartbeats and the stall timeout end a group far sooner.
TIMEOUT = timedelta(hours=6)
# torch 2.13 renames them.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class Collectives(Protocol):
    """One rank's way to the others. All ranks must make the same calls, in the same order."""

    shard: Shard
    device: torch.device
    # Whether the ranks should try to exchange activations through shared memory. All must agree.
    may_share_memory: bool

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        """Fills `out` with every rank's `own`, in order. Both are flat.

        It raises a WorkerError if a rank is lost.
        """

    def reduce_scatter(self, parts: Tensor, out: Tensor) -> None:
        """Fills `out` with the sum over all ranks of this rank's share of `parts`. Both are flat.

        It raises a WorkerError if a rank is lost.
        """


class SingleRank:
    shard = WHOLE
    device = torch.device("cpu")
    may_share_memory = False

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        out.copy_(own)

    def reduce_scatter(self, parts: Tensor, out: Tensor) -> None:
        out.copy_(parts)


class Distributed:
    def __init__(
        self,
        shard: Shard,
        own_host: str,
        store: socket.socket | tuple[str, int],
        gpu: int | None,
        *,
        may_share_memory: bool = False,
    ) -> None:
        """Ranks meet at `store`, where the leader listens. A process can have only one."""
        self.shard = shard
        self.may_share_memory = may_share_memory
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # else they go by the host name
            os.environ.setdefault(name, _interface_of(own_host))
        if gpu is not None:
            torch.cuda.set_device(gpu)
        try:
            distributed.init_process_group(
                "gloo" if gpu is None else "nccl",
                store=_open(store),
                rank=shard.rank,
                world_size=shard.ranks,
                timeout=TIMEOUT,
                device_id=None if gpu is None else self.device,
            )
        except RuntimeError as error:
            raise SetupError(f"the ranks cannot connect to one another: {error}") from error

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        self._run(_all_gather, own, out)

    def reduce_scatter(self, parts: Tensor, out: Tensor) -> None:
        self._run(_reduce_scatter, parts, out)

    def _run(
        self, collective: Callable[[Tensor, Tensor], object], own: Tensor, out: Tensor
    ) -> None:
        try:
            collective(out, own)
        except RuntimeError as error:
            raise WorkerError(f"rank {self.shard.rank} lost another rank: {error}") from error


def gather_numbers(collectives: Collectives, number: int) -> list[int]:
    """Returns every rank's number, which must be from 0 to 2**63."""
    own = torch.tensor([number], dtype=torch.int64, device=collectives.device)
    out = own.new_zeros(collectives.shard.ranks)
    collectives.all_gather(own, out)
    return out.tolist()


def _open(store: socket.socket | tuple[str, int]) -> TCPStore:
    if isinstance(store, tuple):
        return TCPStore(*store)
    # Left to itself, the store would listen on every interface.
    host, port = store.getsockname()[:2]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=store.detach()
    )


def _interface_of(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return name
    raise SetupError(f"no network interface has the address {host}")
