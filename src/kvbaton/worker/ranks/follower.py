"""A following rank's process: it runs the leader's batches, and reads the KV of its own heads."""

import asyncio
import functools
import gc
import os
from collections.abc import Awaitable, Callable
from typing import Any

from kvbaton.core.plan import Sampled
from kvbaton.core.tier_actions import Loaded
from kvbaton.errors import SetupError, WorkerError
from kvbaton.executor.batch_deltas import DeltaDecoder
from kvbaton.executor.loading import Model
from kvbaton.executor.runner import Finish
from kvbaton.kernels.interface import Batch
from kvbaton.net.link import Link, LinkError
from kvbaton.offload.tiers import RankTiers
from kvbaton.protocol.messages import AdapterPiece, Drain, Forget, Heartbeat, Message
from kvbaton.replica.orders import on_signals
from kvbaton.transport.reader import Reader
from kvbaton.worker.ranks import messages
from kvbaton.worker.ranks.launch import Invitation
from kvbaton.worker.ranks.messages import LOADING_SILENCE_S, SILENCE_S, RankTask, ToFollower
from kvbaton.worker.ranks.rank import Rank, load_rank
from kvbaton.worker.ranks.tier_jobs import Tasks, start_job
from kvbaton.worker.steps import StepLoop


class LeaderFrozen(WorkerError):
    """The leader's link is still open but silent, so its process may still hold its device."""


async def run_follower(invitation: Invitation) -> None:
    """Joins the leader, and works for it until it sends `Stop`.

    Raises WorkerError if the leader is lost, and otherwise whatever loading or a step raised.
    Threads may remain in any case, so end the process with `os._exit`.
    """
    link = None
    try:
        async with asyncio.timeout(LOADING_SILENCE_S):
            reader, writer = await asyncio.open_connection(*invitation.leader)
            link = Link(reader, writer)
            await link.authenticate([invitation.secret], dialled=True)
            link.write(messages.Joined(invitation.rank, os.getpid()))
        # This needs no timeout: the leader closes the link if the other ranks do not join in time.
        task = await link.read(RankTask)
        await _FollowingRank(link).run(task)
    except (OSError, TimeoutError, LinkError) as error:
        error_type = LeaderFrozen if link and link.fell_silent else WorkerError
        raise error_type(f"lost the leading rank: {error}") from error


class _FollowingRank:
    """Passes the leader's messages to this rank's step loop, reader and tiers, and reports back.

    All of its methods run on the event loop.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = self._loop.create_future()  # it never has a result
        # These exist once the rank has loaded. The leader sends no work before that.
        self._steps: StepLoop[Batch] | None = None
        self._reader: Reader | None = None
        self._rank: Rank | None = None
        self._tiers: RankTiers | None = None
        self._tier_jobs = Tasks(self._fail)
        self._adapter_content = bytearray()  # as far as it has come

    async def run(self, task: RankTask) -> None:
        on_signals(self._report_draining)  # a signal to any rank drains the whole worker
        loading = load_rank(task, self._from_thread(self._report_unready))
        loading.add_done_callback(self._on_loaded)
        obeying = asyncio.ensure_future(self._obey_leader())
        try:
            done, _ = await asyncio.wait([obeying, self._failure], return_when="FIRST_COMPLETED")
            done.pop().result()
        except Exception as error:
            is_readable = isinstance(error, SetupError | WorkerError)
            self._send(messages.Failed(str(error) if is_readable else repr(error)))
            raise
        finally:
            obeying.cancel()

    async def _obey_leader(self) -> None:
        async for frame in self._link.frames(ToFollower, Heartbeat, LOADING_SILENCE_S):
            for message in frame:
                match message:
                    case messages.RunBatch(batch) if self._steps:
                        self._steps.submit(batch)
                    case messages.StartRead(read) if self._reader:
                        self._reader.read(read)
                    case AdapterPiece():
                        self._adapter_content[message.offset :] = message.data
                    case messages.InstallAdapter(load) if self._rank:
                        content, self._adapter_content = self._adapter_content, bytearray()
                        self._rank.install_adapter(load, content, self._report_installed)
                    case messages.CopyEntries() | messages.CommitEntries() | messages.LoadEntries():
                        self._start_tier_job(message)
                    case messages.DistrustOrigins(origins) if self._tiers:
                        self._tiers.distrust(origins)
                    case Forget(peer) if self._reader:
                        self._reader.forget(peer)
                    case messages.Ready():
                        self._link.silence_s = SILENCE_S
                    case Drain():
                        self._report_draining()
                    case messages.Stop():
                        return

    def _on_loaded(self, loading: "asyncio.Future[Rank]") -> None:
        if error := loading.exception():
            self._fail(error)
            return
        rank = self._rank = loading.result()
        model, agent = rank.model, rank.agent
        self._tiers = rank.tiers

        def on_read_end(read_id: int, ok: bool) -> None:
            traffic = messages.Traffic(dict(agent.peers), dict(agent.bytes_asked))
            self._send(traffic, messages.ReadEnded(read_id, ok))

        on_crash = self._from_thread(self._fail)
        start_step = functools.partial(_start_step, model, DeltaDecoder())
        self._steps = StepLoop(start_step, model.backend.progress, lambda *_: None, on_crash)
        self._reader = rank.start_reader(self._from_thread(on_read_end), on_crash)
        rank.start_checking_weights(on_crash)
        gc.freeze()  # a full collection over torch's objects would stall a step
        self._send(messages.Loaded(agent.endpoint, model.fingerprint))

    def _start_tier_job(self, job: messages.TierJob) -> None:
        tiers = self._tiers
        assert tiers

        async def report(work: Awaitable[Loaded]) -> None:
            loaded = await work
            self._send(messages.TierJobEnded(job.id, loaded, tiers.stats.counts()))

        self._tier_jobs.start(report(start_job(tiers, job)))

    def _report_draining(self) -> None:
        self._send(messages.Draining())

    def _report_installed(self, fault: str | None) -> None:
        self._send(messages.AdapterInstalled(fault))

    def _report_unready(self, reason: str) -> None:
        self._send(messages.Unready(reason))

    def _send(self, *frame: Message) -> None:
        self._link.send(frame)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    def _from_thread(self, action: Callable[..., None]) -> Callable[..., Any]:
        """Returns a function that any thread may call to have `action` run on the event loop."""
        return functools.partial(self._loop.call_soon_threadsafe, action)


def _start_step(model: Model, deltas: DeltaDecoder, delta: Batch) -> Finish:
    """Runs or queues this rank's part of a forward pass. Only the leader samples."""
    logits = model.decoder.forward(deltas.decode(delta))
    wait_for_device = model.backend.queue_sample(logits, [])

    def finish() -> list[Sampled]:
        wait_for_device()  # so that a GPU's fault is raised here, with its cause
        return []

    return finish
