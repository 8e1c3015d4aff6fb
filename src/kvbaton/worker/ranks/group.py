"""A worker's ranks as one unit: they load together, run the same batches and share each read."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.core.actions import LoadAdapter, Read
from kvbaton.errors import SetupError
from kvbaton.kernels.interface import Batch
from kvbaton.models.shard import Shard
from kvbaton.net.sockets import is_loopback, listen
from kvbaton.protocol.lifecycle import Role
from kvbaton.protocol.messages import Endpoint, Forget
from kvbaton.transport.agent import Reach
from kvbaton.transport.routes import Route, Transport
from kvbaton.worker.ranks.leader import Followers
from kvbaton.worker.ranks.messages import RankTask, RunBatch
from kvbaton.worker.ranks.rank import Rank, load_rank, worker_of
from kvbaton.worker.settings import WorkerSettings


class _PendingRead(NamedTuple):
    source_name: str
    started_at: float
    parts_ok: list[bool]  # one entry for each rank that has ended its part


class Group:
    """Lets the driver treat all ranks of a worker as one.

    Each rank holds some of the KV heads of every block, so a read has one part for each rank. The
    group starts all parts, and reports the read as ended when the last part has ended.

    It lives in the leader's process, and only the event loop may call it. Call `start` once,
    before any `read` or `forget`.
    """

    def __init__(self, leader: Rank, followers: Followers, endpoint: Endpoint) -> None:
        self.model = leader.model
        self.followers = followers
        self.leader_tiers = leader.tiers
        self.endpoint = endpoint  # what another worker needs to read from all of these ranks
        self._leader = leader
        self._pending_reads: dict[int, _PendingRead] = {}  # by id
        self._loop = asyncio.get_running_loop()

    def start(
        self,
        on_read: Callable[[int, bool], None],
        on_read_time: Callable[[Transport, float], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """Starts the leader's reader thread, and the one that checks shared weights.

        `on_read(read_id, ok)` is called on the event loop, once no rank's part of the read can
        write any more. If the read succeeded, `on_read_time(transport, seconds)` comes first.
        `on_crash` is called on either thread, if that thread fails.
        """
        self._on_read = on_read
        self._on_read_time = on_read_time

        def on_own_part_end(read_id: int, ok: bool) -> None:
            self._loop.call_soon_threadsafe(self._on_part_end, read_id, ok)

        self._reader = self._leader.start_reader(on_own_part_end, on_crash)
        self._leader.start_checking_weights(on_crash)

    def read(self, read: Read) -> None:
        """Starts to read KV from another worker, on every rank."""
        self._pending_reads[read.id] = _PendingRead(read.source.name, time.monotonic(), [])
        self.followers.read(read, partial(self._on_part_end, read.id))
        self._reader.read(read)

    def install_adapter(
        self, load: LoadAdapter, content: bytearray, on_end: Callable[[str | None], None]
    ) -> None:
        """Each follower must have been sent the pieces. `on_end` gets a rank's fault, or None."""
        faults: list[str | None] = []

        def on_rank_end(fault: str | None) -> None:
            faults.append(fault)
            if len(faults) == 1 + len(self.followers.all):
                on_end(next(filter(None, faults), None))

        self.followers.install_adapter(load, on_rank_end)
        self._leader.install_adapter(load, content, on_rank_end)

    def forget(self, peer: str) -> None:
        """Has every rank disconnect from a worker that has gone, once its reads have ended."""
        self.followers.send(Forget(peer))
        self._reader.forget(peer)
        for follower in self.followers.all:
            if traffic := follower.traffic:
                routes = traffic.peers.items()
                traffic.peers = {name: route for name, route in routes if worker_of(name) != peer}

    def peers(self) -> Mapping[str, Route]:
        """How KV comes here from each rank of other workers. The mapping is never changed later."""
        peers = self._leader.agent.peers
        for follower in self.followers.all:
            if follower.traffic:
                routes = follower.traffic.peers.items()
                own = {f"{name} to rank {follower.rank}": route for name, route in routes}
                peers = {**peers, **own}
        return peers

    def bytes_asked(self) -> Counter[Transport]:
        """The bytes in all reads that any rank has begun."""
        total = Counter(self._leader.agent.bytes_asked)
        for follower in self.followers.all:
            if follower.traffic:
                total.update(follower.traffic.bytes_asked)
        return total

    def _on_part_end(self, read_id: int, part_ok: bool) -> None:
        read = self._pending_reads[read_id]
        read.parts_ok.append(part_ok)
        num_ranks = 1 + len(self.followers.all)
        if len(read.parts_ok) < num_ranks:
            return
        del self._pending_reads[read_id]
        ok = all(read.parts_ok)
        route = self._leader.agent.peers.get(read.source_name)
        if ok and route:
            self._on_read_time(route.transport, time.monotonic() - read.started_at)
        self._on_read(read_id, ok)


async def load_group(
    settings: WorkerSettings, role: Role, followers: Followers, on_unready: Callable[[str], None]
) -> Group:
    """Starts the followers, and loads the model on all ranks.

    Raises SetupError if the leader cannot load, or if the ranks' fingerprints differ. It may wait
    for ever if a follower is lost, so wait for `followers.lost` beside it. `on_unready` is called
    on the loading thread.
    """
    await followers.start()
    hosts = [settings.launcher.host, *(follower.host for follower in followers.all)]
    store_listener = listen(hosts[0], 0, "") if followers.all else None
    store_address = store_listener.getsockname()[:2] if store_listener else ("", 0)
    worker_id = f"{role}-{secrets.token_hex(4)}"  # a restarted worker is a new peer
    own_task, *follower_tasks = _make_tasks(settings, worker_id, hosts, store_address)
    followers.send_tasks(follower_tasks)
    loop = asyncio.get_running_loop()

    def broadcast(batch: Batch) -> None:
        if followers.all:
            loop.call_soon_threadsafe(followers.send, RunBatch(batch))

    leader = await load_rank(own_task, on_unready, settings.on_progress, store_listener, broadcast)
    reports = await followers.wait_until_loaded()
    for rank, report in enumerate(reports, 1):
        if differences := report.fingerprint.differences(leader.model.fingerprint):
            raise SetupError(f"rank {rank} differs from rank 0 in {', '.join(differences)}")
    follower_endpoints = tuple(report.endpoint for report in reports)
    return Group(leader, followers, replace(leader.agent.endpoint, followers=follower_endpoints))


def _make_tasks(
    settings: WorkerSettings, worker_id: str, hosts: list[str], store_address: tuple[str, int]
) -> list[RankTask]:
    """One task for each rank. `hosts` has each rank's address, the leader's first."""
    spans_hosts = settings.launcher.spans_hosts
    # Ray accounts for the cores of its ranks itself.
    lends_cores = not spans_hosts and settings.local_world_size > len(hosts)
    return [
        RankTask(
            worker_id=worker_id,
            model=settings.model,
            revision=settings.revision,
            options=settings.options,
            tiers=settings.tiers,
            shard=Shard(rank, len(hosts)),
            threads=settings.threads,
            core_board=settings.core_board if lends_cores else None,
            host_cores=settings.host_cores,
            weights_memory=settings.weights_memory,
            is_restart=settings.is_restart,
            memory_bytes=settings.memory_bytes if host == hosts[0] else None,
            num_ranks_on_host=hosts.count(host),
            shares_host_with_previous_rank=rank > 0 and hosts[rank - 1] == host,
            local_rank=0 if spans_hosts else settings.first_local_rank + rank,
            local_world_size=1 if spans_hosts else settings.local_world_size,
            host=host,
            store_address=store_address,
            reach=_reach(settings),
            rdma_timeout_s=settings.transfer_timeout_s if settings.require_rdma else None,
        )
        for rank, host in enumerate(hosts)
    ]


def _reach(settings: WorkerSettings) -> Reach:
    """A worker whose control port is on loopback does not open its KV pool to the network."""
    if settings.launcher.spans_hosts or not is_loopback(settings.control):
        return Reach.EVERYWHERE
    return Reach.LOOPBACK_AND_RDMA if settings.require_rdma else Reach.LOOPBACK
