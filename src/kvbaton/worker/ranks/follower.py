"""A following rank's life: it runs the leader's batches, and reads its own heads' KV."""

import asyncio
import functools
import gc
import os
from collections.abc import Callable
from typing import Any

from kvbaton.core.plan import Sampled
from kvbaton.errors import SetupError, WorkerError
from kvbaton.executor.runner import Finish
from kvbaton.kernels.interface import AsyncBackend, Batch
from kvbaton.net.link import Link, LinkError
from kvbaton.protocol.messages import Drain, Forget, Heartbeat, Message
from kvbaton.replica.orders import on_signals
from kvbaton.transport.reader import Reader
from kvbaton.worker.ranks import messages as r
from kvbaton.worker.ranks.launch import Invitation
from kvbaton.worker.ranks.rank import Rank, load_rank
from kvbaton.worker.steps import StepLoop


class LeaderFrozen(WorkerError):
    pass


async def run_follower(invitation: Invitation) -> None:
    """Returns when told to stop. Threads may remain, so end the process with `os._exit`."""
    stream = None
    try:
        async with asyncio.timeout(r.LOADING_SILENCE_S):
            stream = Link(*await asyncio.open_connection(*invitation.leader))
            await stream.authenticate([invitation.secret], dialled=True)
            stream.write(r.Joined(invitation.rank, os.getpid()))
        # The leader bounds the wait for the other ranks, and closes the stream when it ends.
        await _Follower(stream).run(await stream.read(r.RankTask))
    except (OSError, TimeoutError, LinkError) as error:
        kind = LeaderFrozen if stream and stream.fell_silent else WorkerError
        raise kind(f"lost the leading rank: {error}") from error


class _Follower:
    def __init__(self, stream: Link) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._working: tuple[StepLoop[Batch], Reader] | None = None

    async def run(self, task: r.RankTask) -> None:
        on_signals(lambda: self._send(r.Draining()))  # a signal to any rank drains the worker
        unready = self._from_thread(lambda reason: self._send(r.Unready(reason)))
        load_rank(task, unready).add_done_callback(self._on_loaded)
        obeying = asyncio.ensure_future(self._obey())
        try:
            done, _ = await asyncio.wait([obeying, self._ended], return_when="FIRST_COMPLETED")
            done.pop().result()
        except Exception as error:
            known = isinstance(error, SetupError | WorkerError)
            self._send(r.Failed(str(error) if known else repr(error)))
            raise
        finally:
            obeying.cancel()

    async def _obey(self) -> None:
        async for frame in self._stream.frames(r.ToFollower, Heartbeat, r.LOADING_SILENCE_S):
            for message in frame:
                match message, self._working:
                    case r.Step(batch), (steps, _):
                        steps.submit(batch)
                    case r.Fetch(read), (_, reader):
                        reader.read(read)
                    case Forget(peer), (_, reader):
                        reader.forget(peer)
                    case r.Ready(), _:
                        self._stream.silence_s = r.SILENCE_S
                    case Drain(), _:
                        self._send(r.Draining())
                    case r.Stop(), _:
                        return

    def _on_loaded(self, loading: "asyncio.Future[Rank]") -> None:
        if error := loading.exception():
            self._fail(error)
            return
        model, agent = rank = loading.result()

        def start(batch: Batch) -> Finish:
            logits = model.decoder.forward(batch)
            if not isinstance(model.backend, AsyncBackend):
                return list
            wait = model.backend.queue_sample(logits, [])

            def finish() -> list[Sampled]:
                wait()  # so that a GPU's fault is raised here, with its cause
                return []

            return finish

        def on_read(read_id: int, ok: bool) -> None:
            traffic = r.Traffic(dict(agent.peers), dict(agent.bytes_asked))
            self._send(traffic, r.ReadEnded(read_id, ok))

        crash = self._from_thread(self._fail)
        steps = StepLoop(start, model.backend.progress, lambda *_: None, crash)
        self._working = steps, rank.start_reader(self._from_thread(on_read), crash)
        gc.freeze()
        self._send(r.Loaded(agent.endpoint, model.fingerprint))

    def _send(self, *messages: Message) -> None:
        self._stream.send(messages)

    def _fail(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)

    def _from_thread(self, action: Callable[..., None]) -> Callable[..., Any]:
        return functools.partial(self._loop.call_soon_threadsafe, action)
