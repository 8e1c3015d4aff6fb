"""A worker's ranks as one: they are loaded together, run the same batches and share each read."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.core.actions import Read
from kvbaton.errors import SetupError
from kvbaton.kernels.interface import Batch
from kvbaton.models.shard import Shard
from kvbaton.net.sockets import is_loopback, listen
from kvbaton.protocol.lifecycle import Role
from kvbaton.protocol.messages import Endpoint, Forget
from kvbaton.transport.agent import Reach
from kvbaton.transport.routes import Route, Transport
from kvbaton.worker.ranks import messages as r
from kvbaton.worker.ranks.leader import Followers
from kvbaton.worker.ranks.rank import Rank, load_rank
from kvbaton.worker.settings import WorkerSettings


class _Reading(NamedTuple):
    source: str
    started_at: float
    parts: list[bool]  # how it has ended so far, rank by rank


class Group:
    def __init__(self, leader: Rank, followers: Followers, endpoint: Endpoint) -> None:
        self.model, self.followers, self.endpoint = leader.model, followers, endpoint
        self._leader = leader
        self.on_read_time: Callable[[Transport, float], None] = lambda *_: None
        self._reads: dict[int, _Reading] = {}
        self._loop = asyncio.get_running_loop()

    def start(
        self, on_read: Callable[[int, bool], None], on_crash: Callable[[BaseException], None]
    ) -> None:
        """`on_read` is called on the event loop, once no rank's part of the read can write."""

        def on_part(read_id: int, ok: bool) -> None:
            (reading := self._reads[read_id]).parts.append(ok)
            if len(reading.parts) > len(self.followers.all):
                del self._reads[read_id]
                if all(reading.parts) and (route := self._leader.agent.peers.get(reading.source)):
                    self.on_read_time(route.transport, time.monotonic() - reading.started_at)
                on_read(read_id, all(reading.parts))

        soon: Callable[..., object] = self._loop.call_soon_threadsafe
        self.followers.on_read = on_part
        self._reader = self._leader.start_reader(partial(soon, on_part), on_crash)

    def read(self, read: Read) -> None:
        self._reads[read.id] = _Reading(read.source.name, time.monotonic(), [])
        self.followers.send(r.Fetch(read))
        self._reader.read(read)

    def forget(self, peer: str) -> None:
        self.followers.send(Forget(peer))
        self._reader.forget(peer)
        for traffic in (each.traffic for each in self.followers.all if each.traffic):
            traffic.peers = {n: to for n, to in traffic.peers.items() if n.split(".")[0] != peer}

    def peers(self) -> Mapping[str, Route]:
        """How KV comes from each rank of other workers."""
        peers = self._leader.agent.peers
        for follower in self.followers.all:
            routes = follower.traffic.peers.items() if follower.traffic else ()
            peers = {**peers, **{f"{name} to rank {follower.rank}": to for name, to in routes}}
        return peers

    def bytes_asked(self) -> Counter[Transport]:
        total = Counter(self._leader.agent.bytes_asked)
        for traffic in (each.traffic for each in self.followers.all if each.traffic):
            total.update(traffic.bytes_asked)
        return total


async def load_group(
    settings: WorkerSettings, role: Role, followers: Followers, on_unready: Callable[[str], None]
) -> Group:
    await followers.gather()
    hosts = [settings.launcher.host, *(each.host for each in followers.all)]
    store = listen(hosts[0], 0, "") if followers.all else None
    name = f"{role}-{secrets.token_hex(4)}"  # a restarted worker is a new peer
    tasks = _assign(settings, name, hosts, store.getsockname()[:2] if store else ("", 0))
    followers.on_unready = on_unready
    for follower, task in zip(followers.all, tasks[1:], strict=True):
        followers.assign(follower, task)
    loop = asyncio.get_running_loop()

    def broadcast(batch: Batch) -> None:
        if followers.all:
            loop.call_soon_threadsafe(followers.send, r.Step(batch))

    leader = await load_rank(tasks[0], on_unready, settings.on_progress, store, broadcast)
    others = await followers.loaded()
    for rank, other in enumerate(others, 1):
        if differences := ", ".join(other.fingerprint.differences(leader.model.fingerprint)):
            raise SetupError(f"rank {rank} differs from rank 0 in {differences}")
    endpoint = replace(leader.agent.endpoint, followers=tuple(each.endpoint for each in others))
    return Group(leader, followers, endpoint)


def _assign(
    settings: WorkerSettings, name: str, hosts: list[str], store: tuple[str, int]
) -> list[r.RankTask]:
    spans_hosts, (first_seat, seats) = settings.launcher.spans_hosts, settings.seat
    reach = Reach.LOOPBACK_AND_RDMA if settings.require_rdma else Reach.LOOPBACK
    if spans_hosts or not is_loopback(settings.control):
        reach = Reach.EVERYWHERE
    return [
        r.RankTask(
            name=name,
            model=settings.model,
            revision=settings.revision,
            options=settings.options,
            shard=Shard(rank, len(hosts)),
            threads=settings.threads,
            memory_bytes=settings.memory_bytes if host == hosts[0] else None,
            neighbours=hosts.count(host),
            seat=(0, 1) if spans_hosts else (first_seat + rank, seats),
            host=host,
            store=store,
            reach=reach,
            rdma_timeout_s=settings.transfer_timeout_s if settings.require_rdma else None,
        )
        for rank, host in enumerate(hosts)
    ]
