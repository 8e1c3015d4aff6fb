"""Asks the workers what they have kept of a stream that another request began."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvbaton.protocol import messages as m
from kvbaton.protocol.features import Feature
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Sequence, Worker

_ANSWER_TIMEOUT_S = 0.5  # a worker that takes longer was probably lost together with the router


@dataclass(frozen=True, kw_only=True)
class EarlierOutput:
    """How far a choice came before its stream was resumed. It goes on from there."""

    fingerprint: Fingerprint
    cached_tokens: int  # of its prompt, as its client was told or will be
    tokens: list[m.Token]  # its first ones. Those that are missing are generated again
    worker_id: str | None = None  # one that probably has their KV in its prefix cache


@dataclass(eq=False, slots=True)
class Recall:
    """What one request for a resumable stream has heard from the workers about that stream."""

    stream_id: str
    billed: m.Billed  # it can grow until the recall is closed
    awaited: set[str] = field(default_factory=set)  # the ids of the workers that have yet to answer
    deadline: float = 0.0  # for those
    answers: list[tuple[Worker, m.Recalled]] = field(default_factory=list)

    def earlier_output(
        self,
        choice: int,
        fingerprint: Fingerprint,
        cached_tokens: int,
        *,
        prompt_len: int,
        limit: int,
    ) -> EarlierOutput:
        """Returns up to `limit` tokens of the longest answer. They come without logprobs."""
        output: list[int] = []
        worker_id = None
        # Of two workers that know as much, the handoff's destination is the one to go on.
        for worker, answer in sorted(self.answers, key=lambda each: each[0].is_prefill):
            kept = answer.outputs.get(choice, [])
            if worker.hello.fingerprint == fingerprint and len(kept) > len(output):
                output = kept
                worker_id = worker.hello.id
        numbered = enumerate(output[:limit], prompt_len)
        return EarlierOutput(
            fingerprint=fingerprint,
            cached_tokens=cached_tokens,
            tokens=[m.Token(0, position, token) for position, token in numbered],
            worker_id=worker_id,
        )


class Recalls:
    """Sends each recall to all workers, since a stream may have moved since its client last heard.

    A recall is *answered* once every worker has answered or is lost, or its deadline has passed.
    Whoever opens one must close it, at the end of the request.
    """

    def __init__(self, fleet: Fleet, outbox: Outbox) -> None:
        self.by_stream: dict[str, list[Recall]] = {}  # all that are open
        self._unanswered: list[Recall] = []
        self._fleet = fleet
        self._outbox = outbox

    def open(self, stream_id: str, now: float) -> Recall:
        workers = _keeping_streams(self._fleet.workers.values())
        for worker in workers:
            self._outbox.send(worker, m.Recall(stream_id))
        recall = self.listen(stream_id)
        recall.awaited = {worker.hello.id for worker in workers}
        recall.deadline = now + _ANSWER_TIMEOUT_S
        self._unanswered.append(recall)
        return recall

    def listen(self, stream_id: str) -> Recall:
        """For a stream's first request, which asks nothing, but may end after a later one."""
        recall = Recall(stream_id, m.Billed(stream_id))
        self.by_stream.setdefault(stream_id, []).append(recall)
        return recall

    def close(self, recall: Recall) -> None:
        recall.awaited.clear()
        self.by_stream[recall.stream_id].remove(recall)
        if not self.by_stream[recall.stream_id]:
            del self.by_stream[recall.stream_id]

    def on_recalled(self, worker: Worker, answer: m.Recalled) -> None:
        for recall in self.by_stream.get(answer.stream_id, ()):
            if worker.hello.id in recall.awaited:
                recall.awaited.remove(worker.hello.id)
                recall.answers.append((worker, answer))

    def on_billed(self, billed: m.Billed) -> None:
        for recall in self.by_stream.get(billed.stream_id, ()):
            recall.billed = recall.billed.merged_with(billed)

    def on_worker_lost(self, worker_id: str) -> None:
        for recall in self._unanswered:
            recall.awaited.discard(worker_id)

    def take_answered(self, now: float) -> list[Recall]:
        """Returns each recall once."""
        if not self._unanswered:
            return []
        for recall in self._unanswered:
            if now >= recall.deadline:
                recall.awaited.clear()
        answered = [recall for recall in self._unanswered if not recall.awaited]
        self._unanswered = [recall for recall in self._unanswered if recall.awaited]
        return answered

    def report_billed(self, billed: m.Billed, sequences: Iterable[Sequence]) -> None:
        """Tells the workers that keep the stream, or any other if those are gone."""
        workers = self._fleet.workers
        worker_ids = dict.fromkeys(seq.last_worker_id for seq in sequences)
        keepers = _keeping_streams(workers[each] for each in worker_ids if each in workers)
        for worker in keepers or _keeping_streams(workers.values())[:1]:
            self._outbox.send(worker, billed)


def _keeping_streams(workers: Iterable[Worker]) -> list[Worker]:
    return [worker for worker in workers if Feature.KEPT_STREAMS in worker.hello.features]
