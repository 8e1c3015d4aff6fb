"""A leading rank's hold on the ranks that follow it. They share one fate: losing one ends all."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from kvbaton.errors import SetupError, WorkerError
from kvbaton.net.link import HANDSHAKE_TIMEOUT_S, Link, LinkError
from kvbaton.net.sockets import listen
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.messages import Heartbeat, Message
from kvbaton.worker.ranks import messages as r
from kvbaton.worker.ranks.launch import Invitation, Launcher

log = logging.getLogger(__name__)

_JOIN_S = 600.0  # on Ray, a node may have to be started first
_EXIT_S = 10.0


@dataclass(eq=False)
class Follower:
    rank: int
    pid: int
    host: str
    stream: Link
    state: State = State.STARTING
    loaded: r.Loaded | None = None
    traffic: r.Traffic | None = None


class Followers:
    def __init__(self, launcher: Launcher, count: int) -> None:
        self.all: list[Follower] = []  # by rank, once they have joined
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # only raises
        self.on_read: Callable[[int, bool], None] = lambda *_: None
        self.on_signal: Callable[[], None] = lambda: None
        self.on_unready: Callable[[str], None] = lambda _: None
        self._launcher = launcher
        self._count = count
        self._secret = secrets.token_hex(16)
        self._endings: dict[int, asyncio.Future[str | None]] = {}
        self._listening: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._stopping = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Followers"]:
        """However the block ends, so do they."""
        try:
            yield self
            await self._stop()
        finally:
            self._stopping = True
            self._launcher.kill()
            if self._endings:
                await asyncio.wait(self._endings.values(), timeout=_EXIT_S)
            self.lost.cancel() or self.lost.exception()

    async def gather(self) -> None:
        """Starts them, and returns when all have joined."""
        if not self._count:
            return
        listener = listen(self._launcher.host, 0, "")
        server = await asyncio.start_server(self._accept, sock=listener)
        for rank in range(1, self._count + 1):
            invitation = Invitation(listener.getsockname()[:2], self._secret, rank)
            self._endings[rank] = ending = self._launcher.start(invitation)
            ending.add_done_callback(lambda _, rank=rank: self._on_ending(rank))  # type: ignore[misc]
        try:
            async with asyncio.timeout(_JOIN_S):
                await self._until(lambda: len(self.all) == self._count)
        except TimeoutError:
            missing = self._count - len(self.all)
            raise SetupError(f"{missing} ranks have not started within {_JOIN_S:g} s") from None
        finally:
            server.close()
        self.all.sort(key=lambda each: each.rank)

    def assign(self, follower: Follower, task: r.RankTask) -> None:
        follower.stream.write(task)
        self._listening.append(asyncio.create_task(self._listen(follower)))

    async def loaded(self) -> list[r.Loaded]:
        await self._until(lambda: all(each.loaded for each in self.all))
        self.send(r.Ready())
        for follower in self.all:
            follower.stream.silence_s = r.SILENCE_S
            follower.state = follower.state.toward(State.READY)
        return [each.loaded for each in self.all if each.loaded]

    def send(self, message: Message) -> None:
        for follower in self.all:
            follower.stream.send([message])

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Link(reader, writer)
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await stream.authenticate([self._secret], dialled=False)
                joined: r.Joined = await stream.read(r.Joined)
        except (LinkError, TimeoutError):
            stream.abort("it is not a rank")
            return
        host = writer.get_extra_info("peername")[0]
        self.all.append(Follower(joined.rank, joined.pid, host, stream))
        self._changed.set()

    async def _listen(self, follower: Follower) -> None:
        try:
            async for frame in follower.stream.frames(r.ToLeader, Heartbeat, r.LOADING_SILENCE_S):
                for message in frame:
                    self._on_message(follower, message)
        except LinkError as error:
            self._lose(WorkerError(f"lost rank {follower.rank}: {error}"))

    def _on_message(self, follower: Follower, message: r.ToLeader) -> None:
        match message:
            case r.ReadEnded(read_id, ok):
                self.on_read(read_id, ok)
            case r.Traffic():
                follower.traffic = message
            case r.Loaded():
                follower.loaded = message
                self._changed.set()
            case r.Draining():
                follower.state = follower.state.toward(State.DRAINING)
                self.on_signal()
            case r.Unready(reason):
                try:
                    self.on_unready(f"rank {follower.rank}: {reason}")
                except SetupError as error:
                    self._lose(error)
            case r.Failed(reason):
                self._lose(WorkerError(f"rank {follower.rank} failed: {reason}"))

    def _on_ending(self, rank: int) -> None:
        # A follower that has its assignment gives the cause on its stream, or closes that.
        if not self._listening:
            self._lose(SetupError(f"rank {rank} {self._endings[rank].result()} as it started"))

    def _lose(self, error: Exception) -> None:
        if not (self._stopping or self.lost.done()):
            self.lost.set_exception(error)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
            self._changed.clear()

    async def _stop(self) -> None:
        self._stopping = True
        if not self.all or any(each.state is State.STARTING for each in self.all):
            return  # there is nothing to finish, and a load cannot be interrupted
        self.send(r.Stop())
        await asyncio.wait(self._endings.values(), timeout=_EXIT_S)
        for rank, ending in self._endings.items():
            if fault := ending.result() if ending.done() else "did not stop when told to":
                raise WorkerError(f"rank {rank} {fault}")
            self.all[rank - 1].state = State.STOPPED
            log.info("rank %d has stopped cleanly", rank)
