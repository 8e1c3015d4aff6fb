"""Chooses the worker that starts a sequence, and the destination of a handoff."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton.targets import Targets
from kvbaton_router.supervision.adaptive import AdaptiveRoles, Roles
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule, PrefillWork
from kvbaton_router.supervision.prefixes import PrefixMatch
from kvbaton_router.supervision.state import Sequence, Worker

MOST_OF_SLOTS = 0.75  # the share of the slots that the choices of one request may take

# A start's cost is counted in queued prompt tokens.
_UNCACHED_TOKEN_COST = 8  # a token that is computed again delays this sequence and all after it
_SEQUENCE_COST = 32  # for each that the worker has
_ADAPTER_LOAD_SEQUENCES = 8  # a worker that lacks the adapter counts as having this many more
_CROWDING_MARGIN = 8  # sequences, beyond twice those of the least loaded decode worker
_MAX_SAMPLES = 4
_SEARCH_PERIOD_S = 0.1  # for the decodes that a prefill worker keeps for lack of a destination


class Placement(StrEnum):
    SPLIT = "split"  # a prefill worker computes every prompt, and a decode worker takes over
    ADAPTIVE = "adaptive"  # one worker does both where that is better; see adaptive.py


class StartDecision(NamedTuple):
    worker: Worker
    num_uncached_tokens: int  # that it will have to compute
    export: bool = False  # it is to hand the sequence off after one token
    decodes_on_prefill: bool = False  # it is a prefill worker, and is to keep the sequence
    fetches: bool = False  # it is to ask for its peers' prefixes first


class Placer:
    """Chooses workers, and leaves it to the caller to send them anything.

    It weighs a sample of a large fleet, together with the workers that have the prompt cached, so
    its cost does not grow with the fleet. The same question may thus get another answer next time.
    """

    def __init__(
        self, fleet: Fleet, placement: Placement, targets: Targets, fetch_rule: FetchRule
    ) -> None:
        self._fleet = fleet
        self._fetch_rule = fetch_rule
        self._breakers = fleet.breakers
        self._placement = placement
        self._adaptive = AdaptiveRoles(targets)

    # Where a sequence starts

    def choose_start(self, seq: Sequence) -> StartDecision | None:
        """Says where to compute a sequence from its record, or None if no worker accepts it."""
        if seq.returns_to_worker:
            # The prefix index covers only prompts, and this worker has the output's KV too.
            worker = self._fleet.workers.get(seq.last_worker_id or "")
            if worker and worker.accepts(seq) and _can_go_on_from_output(seq, worker):
                return StartDecision(worker, num_uncached_tokens=BLOCK_TOKENS)
        match = self._fleet.prefixes.match(seq)
        sibling_worker = _worker_of_siblings(seq)
        candidates = self._start_candidates(seq, match, sibling_worker)
        if not candidates:
            return None
        candidates = [each for each in candidates if not each.is_starved_for(seq)] or candidates
        decode_workers = [worker for worker in candidates if not worker.is_prefill]
        prefill_workers = [
            worker
            for worker in candidates
            if worker.is_prefill and self._can_hand_off(worker, decode_workers)
        ]
        work = PrefillWork(match, self._fetch_rule)
        rank = partial(_start_rank, seq, work, sibling_worker, _crowded_load(decode_workers))
        if not prefill_workers:
            worker = min(decode_workers or candidates, key=rank)
            return StartDecision(worker, work.on(worker), fetches=self._fetches(seq, work, worker))

        prefill = min(prefill_workers, key=rank)
        decode = min(decode_workers, key=rank)
        if self._placement is Placement.SPLIT or prefill is sibling_worker:
            roles = _roles_of_siblings(seq)
        elif decode is sibling_worker:
            roles = Roles.DECODE_ONLY
        else:
            roles = self._adaptive.choose(seq, work, prefill, decode)
        worker = decode if roles is Roles.DECODE_ONLY else prefill
        return StartDecision(
            worker,
            work.on(worker),
            export=roles is Roles.PREFILL_THEN_DECODE and seq.num_tokens_left > 1,
            decodes_on_prefill=roles is Roles.PREFILL_ONLY,
            fetches=self._fetches(seq, work, worker),
        )

    def _fetches(self, seq: Sequence, work: PrefillWork, worker: Worker) -> bool:
        if seq.num_generated:  # the match covers only its prompt
            return self._fetch_rule.fetches_at_all(worker)
        return work.num_fetchable_tokens(worker) > 0

    def _start_candidates(
        self, seq: Sequence, match: PrefixMatch, sibling_worker: Worker | None
    ) -> list[Worker]:
        candidates = self._sample_usable(seq, lambda worker: worker.accepts(seq))
        candidates += [worker for worker in self._warm_workers(seq, match) if worker.accepts(seq)]
        if sibling_worker and sibling_worker.accepts(seq):
            candidates.append(sibling_worker)
        if len(seq.crashes) > 1:
            # On a faulty host, each new worker dies of its first step, and the sequence is blamed.
            proven = [worker for worker in candidates if worker.has_served]
            return proven or candidates
        return candidates

    def _can_hand_off(self, prefill: Worker, decode_workers: list[Worker]) -> bool:
        return any(
            decode.hello.fingerprint == prefill.hello.fingerprint
            and self._breakers.allows_probe(prefill, decode, self._fleet.now)
            for decode in decode_workers
        )

    # Where a sequence moves to

    def choose_destination(
        self, seq: Sequence, source: Worker, *, may_probe: bool
    ) -> Worker | None:
        """Says where a sequence should move to. None means that it should stay, or has to.

        `may_probe` says that the source goes on with the sequence while the destination reads, so
        no stream waits for a read that hangs. This is asked at every token, and must then be cheap.
        """
        if not _should_move(seq, source):
            return None
        if source.ready and self._fleet.now < seq.stays_until:
            return None
        can_wait = may_probe and source.ready
        if can_wait and self._fleet.now < source.next_search_at:
            return None
        can_receive = partial(self._can_receive, seq, source, may_probe=may_probe)
        candidates = self._sample_usable(seq, can_receive)
        if not candidates:
            if can_wait:
                source.next_search_at = self._fleet.now + _SEARCH_PERIOD_S
            return None
        match = self._fleet.prefixes.match(seq)
        candidates += filter(can_receive, self._warm_workers(seq, match))
        decode_workers = [worker for worker in candidates if not worker.is_prefill]
        rank = partial(self._destination_rank, seq, match, source)
        return min(decode_workers or candidates, key=rank)

    def _can_receive(
        self, seq: Sequence, source: Worker, worker: Worker, *, may_probe: bool
    ) -> bool:
        if not worker.accepts(seq) or worker.hello.id in seq.rejected_by:
            return False
        if worker.hello.fingerprint != source.hello.fingerprint:
            return False
        if not source.ready:
            # In a drain any worker will do. The source decodes until the destination has a slot,
            # and if reads fail, the destination recomputes.
            return True
        if worker.is_prefill or not worker.has_free_slot or not _takes_kv_of(seq, worker):
            return False
        if worker.is_starved_for(seq):
            return False  # it would begin no read, so no breaker would open for the next stream
        if self._placement is Placement.ADAPTIVE and self._adaptive.would_stall(seq, worker):
            return False
        if may_probe:
            return self._breakers.allows_probe(source, worker, self._fleet.now)
        return not self._breakers.is_open(source, worker)

    def _destination_rank(
        self, seq: Sequence, match: PrefixMatch, source: Worker, worker: Worker
    ) -> tuple[bool, bool, bool, float]:
        """The lowest is the best."""
        # Only a drain avoids workers that are leaving. During a rollout most of them are, and they
        # must share the new work.
        is_avoided = not source.ready and (
            worker.status.leaving or self._breakers.is_open(source, worker)
        )
        recomputes = not _takes_kv_of(seq, worker)
        # What the worker has cached need not be read. Reads are cheap, so that only breaks a tie.
        share_to_read = match.num_uncached_tokens(worker) / len(seq.record.tokens)
        return (
            recomputes,
            worker.is_full_for(seq),
            is_avoided,
            _load_for(seq, worker) + share_to_read,
        )

    # Both

    def _warm_workers(self, seq: Sequence, match: PrefixMatch) -> list[Worker]:
        """Returns some that have the sequence's prefix or its adapter."""
        adapter = seq.record.adapter
        workers = self._fleet.workers
        with_tier_hits = [workers[each] for each in match.offloaded if each in workers]
        with_adapter = self._fleet.holders_of(adapter) if adapter else []
        return match.best_workers + with_tier_hits + with_adapter

    def _sample_usable(self, seq: Sequence, is_usable: Callable[[Worker], bool]) -> list[Worker]:
        """Samples until it has a good decode worker. With none at all, it searches the fleet."""
        found: list[Worker] = []
        num_samples = 1 if self._fleet.is_small() else _MAX_SAMPLES
        for _ in range(num_samples):
            found += filter(is_usable, self._fleet.sample())
            if any(_is_good_for_decode(worker, seq) for worker in found):
                return found
        if any(not worker.is_prefill for worker in found):
            return found
        return list(filter(is_usable, self._fleet.workers.values()))


def _can_go_on_from_output(seq: Sequence, last_worker: Worker) -> bool:
    """A recurrent state needs a checkpoint. The prompt's is where the prefill was, if anywhere."""
    group = last_worker.hello.cache_groups[-1]
    if not group.state_blocks:
        return True
    num_computed_tokens = len(seq.record.tokens) - 1
    return group.last_checkpoint(num_computed_tokens) > seq.record.prompt_len


def _start_rank(
    seq: Sequence,
    work: PrefillWork,
    sibling_worker: Worker | None,
    crowded_load: int,
    worker: Worker,
) -> tuple[bool, bool, int]:
    """The lowest is the best: the siblings' worker, then those with room, then the cheapest."""
    if worker.is_prefill:
        lacks_room = not worker.has_free_slot
    else:
        lacks_room = worker.load > crowded_load or worker.is_full_for(seq)
    link_is_behind = worker.send_queue.num_held > 0
    num_uncached_tokens = work.on(worker)
    cost = (
        worker.prefill_queue.delay_tokens(seq.record.age, num_uncached_tokens)
        + _UNCACHED_TOKEN_COST * num_uncached_tokens
        + _SEQUENCE_COST * _load_for(seq, worker)
    )
    return worker is not sibling_worker, lacks_room or link_is_behind, cost


def _load_for(seq: Sequence, worker: Worker) -> int:
    return worker.load + (_ADAPTER_LOAD_SEQUENCES if worker.lacks_adapter_of(seq) else 0)


def _crowded_load(decode_workers: list[Worker]) -> int:
    """Beyond this load, a popular prefix is worth computing on one more worker."""
    least_load = min((worker.load for worker in decode_workers), default=0)
    return 2 * least_load + _CROWDING_MARGIN


def _worker_of_siblings(seq: Sequence) -> Worker | None:
    """Returns a worker that is computing this prompt for other choices, and can take one more.

    Choices start together to share their prompt's KV, and so that a fatal prompt kills only once.
    """
    if len(seq.siblings) == 1:
        return None
    assignments = (sibling.assignment for sibling in seq.siblings)
    num_starting = Counter(each.worker for each in assignments if each and each.queued_tokens)
    for worker, count in num_starting.items():
        if seq.crashes or worker.is_prefill or count < MOST_OF_SLOTS * worker.hello.max_running:
            return worker
    return None


def _roles_of_siblings(seq: Sequence) -> Roles:
    """A prefill worker that keeps one choice of a prompt keeps the others too."""
    if any(sibling.decodes_on_prefill for sibling in seq.siblings if sibling.assignment):
        return Roles.PREFILL_ONLY
    return Roles.PREFILL_THEN_DECODE


def _should_move(seq: Sequence, source: Worker) -> bool:
    if seq.num_tokens_left <= 1:
        return False
    if not source.ready:
        return True
    return source.is_prefill and not seq.decodes_on_prefill


def _takes_kv_of(seq: Sequence, worker: Worker) -> bool:
    return seq.assignment is None or seq.assignment.can_hand_kv_to(worker)


def _is_good_for_decode(worker: Worker, seq: Sequence) -> bool:
    return not (worker.is_prefill or worker.status.leaving or worker.is_full_for(seq))
