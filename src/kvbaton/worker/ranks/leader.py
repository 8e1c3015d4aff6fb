"""The leading rank's side of its links to the followers. Losing one rank ends the whole worker."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from kvbaton.core.actions import LoadAdapter, Read
from kvbaton.core.tier_actions import Loaded
from kvbaton.errors import SetupError, WorkerError
from kvbaton.net.link import HANDSHAKE_TIMEOUT_S, Link, LinkError
from kvbaton.net.sockets import listen
from kvbaton.offload.stats import Counts
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.messages import Heartbeat, Message
from kvbaton.worker.ranks import messages
from kvbaton.worker.ranks.launch import Invitation, Launcher
from kvbaton.worker.ranks.messages import LOADING_SILENCE_S, SILENCE_S, RankTask, ToLeader

log = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 600.0  # on Ray, a node may have to be started first
_EXIT_TIMEOUT_S = 10.0


@dataclass(eq=False)
class Follower:
    """What the leader knows of one following rank."""

    rank: int
    pid: int
    host: str
    link: Link
    state: State = State.STARTING
    loaded: messages.Loaded | None = None
    traffic: messages.Traffic | None = None  # as of the end of its latest read
    # For each read that it has not finished, by id, what to call when it has.
    pending_reads: dict[int, Callable[[bool], None]] = field(default_factory=dict)
    on_adapter_installed: Callable[[str | None], None] | None = None  # while it installs one
    tier_jobs: dict[int, "asyncio.Future[Loaded]"] = field(default_factory=dict)  # by id
    tier_counts: Counts = field(default_factory=Counts)


class Followers:
    """Owns a worker's following ranks, of which there may be none, and the links to them.

    Within `running()`, call `start`, `send_tasks` and `wait_until_loaded` in that order. None of
    them raises when a follower fails, exits or falls silent. The future `lost` gets the error
    instead, so wait for it beside any of them.

    Only the event loop may call it, and its callbacks come there too.
    """

    def __init__(
        self,
        launcher: Launcher,
        count: int,
        *,
        on_draining: Callable[[], None],
        on_unready: Callable[[str], None],
    ) -> None:
        """`on_draining` is called when a follower confirms a drain, or has had a signal.

        `on_unready` is given the reason why a follower cannot become ready. If it raises
        SetupError, `lost` gets that error.
        """
        self.all: list[Follower] = []  # in the order of their ranks, once `start` has returned
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._launcher = launcher
        self._count = count
        self._on_draining = on_draining
        self._on_unready = on_unready
        self._secret = secrets.token_hex(16)
        self._exits: dict[int, asyncio.Future[str | None]] = {}  # by rank
        self._listeners: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._stopping = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Followers"]:
        """Ends the followers when the block ends: by `Stop` if it ends normally, or else by a kill.

        Raises WorkerError if a follower that was sent `Stop` does not exit cleanly.
        """
        try:
            yield self
            await self._stop()
        finally:
            self._stopping = True
            self._launcher.kill()
            if self._exits:
                await asyncio.wait(self._exits.values(), timeout=_EXIT_TIMEOUT_S)
            if self.lost.done():
                self.lost.exception()  # or asyncio would log it as never retrieved
            else:
                self.lost.cancel()

    async def start(self) -> None:
        """Launches the followers and waits until all have joined. Raises SetupError if too late."""
        if not self._count:
            return
        listener = listen(self._launcher.host, 0, "")
        server = await asyncio.start_server(self._accept, sock=listener)
        for rank in range(1, self._count + 1):
            invitation = Invitation(listener.getsockname()[:2], self._secret, rank)
            self._exits[rank] = self._launcher.start(invitation)
            self._exits[rank].add_done_callback(functools.partial(self._on_exit, rank))
        try:
            async with asyncio.timeout(_JOIN_TIMEOUT_S):
                await self._wait_until(lambda: len(self.all) == self._count)
        except TimeoutError:
            num_missing = self._count - len(self.all)
            raise SetupError(
                f"{num_missing} ranks have not started within {_JOIN_TIMEOUT_S:g} s"
            ) from None
        finally:
            server.close()
        self.all.sort(key=lambda follower: follower.rank)

    def send_tasks(self, tasks: list[RankTask]) -> None:
        """Tells each follower what to load, from rank 1 up, and starts to read its messages."""
        for follower, task in zip(self.all, tasks, strict=True):
            follower.link.write(task)
            self._listeners.append(asyncio.create_task(self._listen(follower)))

    async def wait_until_loaded(self) -> list[messages.Loaded]:
        """Returns each follower's report. Call it only once the leader has loaded too."""
        await self._wait_until(lambda: all(follower.loaded for follower in self.all))
        self.send(messages.Ready())
        for follower in self.all:
            follower.link.silence_s = SILENCE_S
            follower.state = follower.state.toward(State.READY)
        return [follower.loaded for follower in self.all if follower.loaded]

    def send(self, message: Message) -> None:
        for follower in self.all:
            follower.link.send([message])

    def read(self, read: Read, on_part_end: Callable[[bool], None]) -> None:
        """Has each follower read its own heads. `on_part_end(ok)` is called as each one ends."""
        for follower in self.all:
            follower.pending_reads[read.id] = on_part_end
        self.send(messages.StartRead(read))

    def install_adapter(self, load: LoadAdapter, on_end: Callable[[str | None], None]) -> None:
        """`on_end` is called for each follower, with its fault or None."""
        for follower in self.all:
            follower.on_adapter_installed = on_end
        self.send(messages.InstallAdapter(load))

    def start_tier_job(self, job: messages.TierJob) -> list["asyncio.Future[Loaded]"]:
        """Returns a future for each follower's result."""
        for follower in self.all:
            follower.tier_jobs[job.id] = asyncio.get_running_loop().create_future()
        self.send(job)
        return [follower.tier_jobs[job.id] for follower in self.all]

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await link.authenticate([self._secret], dialled=False)
                joined: messages.Joined = await link.read(messages.Joined)
        except (LinkError, TimeoutError):
            link.abort("it is not a rank")
            return
        host = writer.get_extra_info("peername")[0]
        self.all.append(Follower(joined.rank, joined.pid, host, link))
        self._changed.set()

    async def _listen(self, follower: Follower) -> None:
        try:
            async for frame in follower.link.frames(ToLeader, Heartbeat, LOADING_SILENCE_S):
                for message in frame:
                    self._on_message(follower, message)
        except LinkError as error:
            self._lose(WorkerError(f"lost rank {follower.rank}: {error}"))

    def _on_message(self, follower: Follower, message: ToLeader) -> None:
        match message:
            case messages.ReadEnded(read_id, ok):
                on_part_end = follower.pending_reads.pop(read_id)
                on_part_end(ok)
            case messages.AdapterInstalled(fault) if on_end := follower.on_adapter_installed:
                follower.on_adapter_installed = None
                on_end(fault)
            case messages.TierJobEnded(job_id, loaded, counts):
                follower.tier_counts = counts
                result = follower.tier_jobs.pop(job_id)
                if not result.cancelled():  # as it is when the worker ends
                    result.set_result(loaded)
            case messages.Traffic():
                follower.traffic = message
            case messages.Loaded():
                follower.loaded = message
                self._changed.set()
            case messages.Draining():
                follower.state = follower.state.toward(State.DRAINING)
                self._on_draining()
            case messages.Unready(reason):
                try:
                    self._on_unready(f"rank {follower.rank}: {reason}")
                except SetupError as error:
                    self._lose(error)
            case messages.Failed(reason):
                self._lose(WorkerError(f"rank {follower.rank} failed: {reason}"))

    def _on_exit(self, rank: int, exited: "asyncio.Future[str | None]") -> None:
        # Once the followers have their tasks, their links report an exit, and with a better cause.
        if not self._listeners:
            self._lose(SetupError(f"rank {rank} {exited.result()} as it started"))

    def _lose(self, error: Exception) -> None:
        if not (self._stopping or self.lost.done()):
            self.lost.set_exception(error)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
            self._changed.clear()

    async def _stop(self) -> None:
        self._stopping = True
        if not self.all or any(follower.state is State.STARTING for follower in self.all):
            return  # there is nothing to finish, and a load cannot be interrupted
        self.send(messages.Stop())
        await asyncio.wait(self._exits.values(), timeout=_EXIT_TIMEOUT_S)
        for rank, exited in self._exits.items():
            fault = exited.result() if exited.done() else "did not stop when told to"
            if fault:
                raise WorkerError(f"rank {rank} {fault}")
            self.all[rank - 1].state = State.STOPPED
            log.info("rank %d has stopped cleanly", rank)
