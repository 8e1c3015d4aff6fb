"""Sets up the memory through which the ranks of a worker on one host exchange an activation."""

import contextlib
import mmap
import os

import msgspec
import torch
from torch import Tensor

from kvbaton.executor.collectives import TIMEOUT, Collectives, gather_numbers
from kvbaton.kernels.exchange import SIGNAL_FLOATS, SharedExchange
from kvbaton.shared_memory import SharedMemory

_ADDRESS_BYTES = 256  # holds a SharedMemory as JSON


def share_exchange(collectives: Collectives, buffer: Tensor) -> SharedExchange[Tensor] | None:
    """Returns the exchange for a float32 buffer, or None on all ranks if any is out of its reach.

    It is a collective call.
    """
    if not collectives.may_share_memory:
        return None
    shard = collectives.shard
    sizes = [shard.ranks * SIGNAL_FLOATS, 2 * buffer.numel()]
    mapping = _map_on_all_ranks(collectives, sum(sizes) * torch.float32.itemsize)
    if mapping is None:
        return None
    signals, copies = torch.frombuffer(mapping, dtype=torch.float32).split(sizes)
    return SharedExchange(
        signals=signals.view(shard.ranks, SIGNAL_FLOATS),
        copies=copies.view(-1, buffer.shape[1]),
        rank=shard.rank,
        timeout_s=TIMEOUT.total_seconds(),
    )


def _map_on_all_ranks(collectives: Collectives, size: int) -> mmap.mmap | None:
    created = SharedMemory.create("ranks", size) if collectives.shard.rank == 0 else None
    memory = _broadcast(collectives, created)
    mapping = None
    with contextlib.suppress(OSError):  # this rank is on another host, or in another container
        mapping = memory.map()
    all_have_it = all(gather_numbers(collectives, int(mapping is not None)))
    if created:
        os.close(created.descriptor)
    return mapping if all_have_it else None


def _broadcast(collectives: Collectives, leaders: SharedMemory | None) -> SharedMemory:
    encoded = bytearray(msgspec.json.encode(leaders).ljust(_ADDRESS_BYTES))
    received = torch.zeros(collectives.shard.ranks * _ADDRESS_BYTES, dtype=torch.uint8)
    collectives.all_gather(torch.frombuffer(encoded, dtype=torch.uint8), received)
    return msgspec.json.decode(received[:_ADDRESS_BYTES].numpy().tobytes(), type=SharedMemory)
