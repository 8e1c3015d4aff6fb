"""Chooses workers. It weighs a sample of a large fleet, so its cost does not grow with that."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from kvbaton.protocol.record import blocks_for
from kvbaton.targets import Targets
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.prefixes import Match
from kvbaton_router.supervision.state import Sequence, Worker

_SHORT_TOKENS = 64  # a handoff would save its decode worker less than one small chunk
# In queued prompt tokens. A token that is computed again delays this sequence and all after it.
_UNCACHED_WEIGHT, _STREAM_WEIGHT = 8, 32
_SPARE_STREAMS = 8
_MOST_SAMPLES = 4
_SEARCH_PERIOD_S = 0.1  # for the streams that a prefill worker keeps for lack of a destination
MOST_OF_SLOTS = 0.75  # that the choices of one request may take
_USUAL_OUTPUT = 1024  # a chat without a limit may fill the context, and seldom does
_BUSY = 0.15  # of the gap's target, in a step that only decodes


class Placement(StrEnum):
    SPLIT = "split"
    ADAPTIVE = "adaptive"


class Start(NamedTuple):
    worker: Worker
    tokens: int  # that it will have to compute
    export: bool = False  # hand the sequence on after one token
    lent: bool = False  # a prefill worker that is to keep it


class Placer:
    def __init__(self, fleet: Fleet, placement: Placement, targets: Targets) -> None:
        self._fleet = fleet
        self._breakers = fleet.breakers
        self._adaptive = placement is Placement.ADAPTIVE
        self._targets = targets

    def start(self, seq: Sequence) -> Start | None:
        """Where to compute a sequence from its record."""
        match = self._fleet.prefixes.match(seq)
        beside = _worker_of_siblings(seq)
        usable = self._candidates(lambda worker: _can_start(worker, seq), seq)
        usable += [w for w in (*match.best, beside) if w and _can_start(w, seq)]
        if len(seq.crashes) > 1:  # a sick host, whose worker dies of any step, must not frame it
            usable = [worker for worker in usable if worker.has_served] or usable
        decoders = [worker for worker in usable if not worker.prefills]
        # Past this, a popular prefix is worth computing on one more worker.
        crowded = 2 * min((worker.load for worker in decoders), default=0) + _SPARE_STREAMS

        def rank(worker: Worker) -> tuple[bool, bool, int]:
            if worker.prefills:
                avoided = not worker.has_free_slot
            else:
                avoided = worker.load > crowded or _is_full(worker, seq)
            avoided = avoided or worker.send_queue.num_held > 0
            return worker is not beside, avoided, worker.queued_tokens + _weigh(worker, match)

        paired = [w for w in usable if w.prefills and self._has_partner(w, decoders)]
        if not (direct := min(decoders or usable, key=rank, default=None)):
            return None
        if not (prefill := min(paired, key=rank, default=None)):
            return Start(direct, match.uncached(direct))
        if self._adaptive and prefill is not beside:
            if direct is beside:
                return Start(direct, match.uncached(direct))
            return self._adapt(seq, match, direct, prefill)
        lent = any(each.lent for each in seq.siblings if each.source)
        return Start(prefill, match.uncached(prefill), not lent and seq.remaining > 1, lent)

    def destination(self, seq: Sequence, source: Worker, *, may_probe: bool) -> Worker | None:
        """Where a sequence should move to, if anywhere.

        `may_probe`: the source goes on with the sequence while the destination reads.
        """
        if seq.remaining <= 1 or (source.ready and (seq.lent or not source.prefills)):
            return None

        now = self._fleet.now
        keeps_stream = may_probe and source.ready
        if keeps_stream and now < source.next_search_at:
            return None  # this is asked at every token

        def is_cut_off(worker: Worker) -> bool:
            return self._breakers.is_open(source.hello.id, worker.hello.id)

        def can_receive(worker: Worker) -> bool:
            if not _can_start(worker, seq) or worker.hello.id in seq.rejected_by:
                return False
            if worker.hello.fingerprint != source.hello.fingerprint:
                return False
            if not source.ready:
                # It decodes until there is a slot, and recompute ends a drain if reads fail.
                return True
            if worker.prefills or not worker.has_free_slot:
                return False
            if may_probe:
                return self._breakers.allows_probe(source.hello.id, worker.hello.id, now)
            return not is_cut_off(worker)

        if not (usable := self._candidates(can_receive, seq)):
            if keeps_stream:
                source.next_search_at = now + _SEARCH_PERIOD_S
            return None
        match = self._fleet.prefixes.match(seq)
        usable += filter(can_receive, match.best)
        decoders = [worker for worker in usable if not worker.prefills]

        def rank(worker: Worker) -> tuple[bool, bool, float]:
            # During a rollout most workers are leaving, and they must share the new work.
            avoided = not source.ready and (worker.status.leaving or is_cut_off(worker))
            # What it has cached need not be read, which saves far less than computing it would.
            cost = worker.load + match.uncached(worker) / len(seq.record.tokens)
            return _is_full(worker, seq), avoided, cost

        return min(decoders or usable, key=rank)

    def _has_partner(self, prefill: Worker, decoders: list[Worker]) -> bool:
        return any(
            decode.hello.fingerprint == prefill.hello.fingerprint
            and self._breakers.allows_probe(prefill.hello.id, decode.hello.id, self._fleet.now)
            for decode in decoders
        )

    def _adapt(self, seq: Sequence, match: Match, decode: Worker, prefill: Worker) -> Start:
        """Each side lends itself to the other's work, as far as that side is the busier."""
        here, there = match.uncached(decode), match.uncached(prefill)
        wait_here, wait_there = self._wait(decode, here), self._wait(prefill, there)
        if prefill.status.prompt_token_s and decode.status.prompt_token_s:
            # A short prompt takes one step anywhere, and may be all that decode has ever timed.
            slowness = decode.status.prompt_token_s / prefill.status.prompt_token_s
            wait_here += max(0, wait_here - _SHORT_TOKENS) * (slowness - 1)
        busy = self._share_of_streams(decode) >= _BUSY and prefill.load < decode.load
        busy = busy and there <= here + _SHORT_TOKENS  # or decode's cache is worth more
        lent = (busy or _is_full(decode, seq)) and _can_spare(prefill, seq)
        if here <= _SHORT_TOKENS or 2 * here <= there:
            direct = not lent and wait_here <= wait_there + _SHORT_TOKENS
        else:
            late = wait_there * prefill.status.prompt_token_s > self._targets.first_token_s / 4
            behind = prefill.queued_tokens > 0 and wait_here < wait_there
            direct = behind and (late or not decode.load)
        if (direct or _is_full(prefill, seq)) and not _is_full(decode, seq):
            return Start(decode, here)
        return Start(prefill, there, not lent and seq.remaining > 1, lent)

    def _wait(self, worker: Worker, tokens: int) -> float:
        """Until the first token, in prompt tokens. Streams take up to half of each step."""
        return (worker.queued_tokens + tokens) / max(0.5, 1 - 2 * self._share_of_streams(worker))

    def _share_of_streams(self, worker: Worker) -> float:
        """Of the target for the gap between tokens."""
        return bool(worker.load) * worker.status.decode_step_s / self._targets.token_gap_s

    def _candidates(self, is_usable: Callable[[Worker], bool], seq: Sequence) -> list[Worker]:
        found: list[Worker] = []
        for _ in range(1 if self._fleet.is_small() else _MOST_SAMPLES):
            found += filter(is_usable, self._fleet.sample())
            if any(not (w.prefills or w.status.leaving or _is_full(w, seq)) for w in found):
                break
        if any(not worker.prefills for worker in found):
            return found
        return list(filter(is_usable, self._fleet.workers.values()))


def _worker_of_siblings(seq: Sequence) -> Worker | None:
    """Choices start together: they share their prompt's KV, and if it is fatal, their victims."""
    if len(seq.siblings) == 1:
        return None
    starting = (each.source for each in seq.siblings if each.source and each.source.queued_tokens)
    for worker, count in Counter(stay.worker for stay in starting).items():
        if seq.crashes or worker.prefills or count < MOST_OF_SLOTS * worker.hello.max_running:
            return worker
    return None


def _can_start(worker: Worker, seq: Sequence) -> bool:
    return worker.accepts_more and worker.fits(seq)


def _weigh(worker: Worker, match: Match) -> int:
    return _UNCACHED_WEIGHT * match.uncached(worker) + _STREAM_WEIGHT * worker.load


def _can_spare(prefill: Worker, seq: Sequence) -> bool:
    """Half of its pool and slots stay for prompts, which cannot preempt the older streams."""
    if prefill.load >= prefill.hello.max_running // 2:
        return False
    needed = blocks_for(len(seq.record.tokens) + min(seq.remaining, _USUAL_OUTPUT))
    return prefill.status.kv_blocks_used + needed <= prefill.hello.endpoint.blocks // 2


def _is_full(worker: Worker, seq: Sequence) -> bool:
    free = worker.hello.endpoint.blocks - worker.status.kv_blocks_used
    return free <= blocks_for(len(seq.record.tokens)) or not worker.has_free_slot
