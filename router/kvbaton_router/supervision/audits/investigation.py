"""The reasoning of one audit: whether there is a mismatch, and which worker is at fault."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import Hello
from kvbaton.protocol.origins import generation_of, worker_id_of
from kvbaton.protocol.record import MAX_PRIORITY, Record
from kvbaton_router.supervision.audits.computation import (
    Computation,
    arrival_time,
    known_answer_test,
    rescoring,
)
from kvbaton_router.supervision.audits.trail import Leg, Scores, Trail, describe_path
from kvbaton_router.supervision.state import Worker

_MAX_EXAMINED_ORIGINS = 4


class Result(StrEnum):
    """The values are labels of a metric."""

    MATCH = "match"
    MISMATCH = "mismatch"
    SKIPPED = "skipped"


class Suspect(NamedTuple):
    origin: str  # of the KV that is in doubt
    name: str  # its worker's, with the place if that is known

    @property
    def id(self) -> str:
        return worker_id_of(self.origin)


@dataclass(frozen=True, slots=True)
class Finding:
    result: Result
    # The rest is for a mismatch.
    suspects: tuple[Suspect, ...] = ()
    is_proven: bool = False  # each of them is at fault, and not only one
    reason: str = ""
    position: int = 0  # of the first token whose logprobs differ
    kv_path: str = ""
    checked_on: tuple[str, ...] = ()

    @property
    def at_fault(self) -> str:
        names = ", ".join(suspect.name for suspect in self.suspects)
        return names if self.is_proven or len(self.suspects) == 1 else f"one of {names}"


class _Verdict(NamedTuple):
    suspects: list[Suspect]
    is_proven: bool
    reason: str


# It yields computations, and goes on when all of them have ended, complete or not.
Steps = Generator[list[Computation], None, Finding]
_VerdictSteps = Generator[list[Computation], None, _Verdict]


class Investigation:
    """Decides what to compute next from the results so far. It sends nothing and changes no worker.

    Only the first computation has the lowest priority. The others follow a mismatch, which is rare
    and should not wait for an idle fleet.
    """

    def __init__(
        self,
        record: Record,
        trail: Trail,
        fingerprint: Fingerprint,
        workers: Mapping[str, Worker],
    ) -> None:
        """`workers` is by id, and is read whenever the investigation goes on."""
        self._record = record
        self._trail = trail
        self._fingerprint = fingerprint
        self._workers = workers
        self._num_tokens = trail.num_tokens_by_worker()
        self._hosts = {leg.worker.node for leg in trail.legs}
        self._involved = {leg.worker.id for leg in trail.legs}
        self._involved.update(*(map(worker_id_of, leg.origins) for leg in trail.legs))
        self._checked_on: list[str] = []

    def steps(self) -> Steps:
        check = yield from self._compute_afresh(MAX_PRIORITY, avoided_id=None)
        if not check.is_complete:
            return Finding(Result.SKIPPED)
        checker = _hello_of(check)
        position = check.first_difference(self._trail.scores)
        if position is not None:
            verdict = yield from self._explain(check, position)
        elif self._involved == {checker.id}:  # its own bad weights would give the same bits again
            verdict = yield from self._test_known_answers([checker.id], MAX_PRIORITY)
            position = min(self._trail.scores)
        if position is None or not verdict.suspects:
            return Finding(Result.MATCH)
        return Finding(
            Result.MISMATCH,
            suspects=tuple(verdict.suspects),
            is_proven=verdict.is_proven,
            reason=verdict.reason,
            position=position,
            kv_path=describe_path(self._trail.legs_up_to(position)),
            checked_on=tuple(self._checked_on),
        )

    def _explain(self, check: Computation, position: int) -> _VerdictSteps:
        """A third computation says whether the request or the check was wrong."""
        legs = self._trail.legs_up_to(position)
        third = yield from self._compute_afresh(0, avoided_id=_hello_of(check).id)
        if not third.is_complete:
            suspects = [_sampler_of(legs), _suspect(check)]
            return _one_of(suspects, "no third computation could be made")
        if third.first_difference(check.scores) is None:
            ids = [legs[-1].worker.id]
            if third.worker is check.worker:  # there was no other, and it may have erred twice
                ids.append(_hello_of(check).id)
            verdict = yield from self._test_known_answers(ids)
            if verdict.suspects:
                return verdict
            return (yield from self._trace_bad_kv(legs, check.scores))
        agrees_with_request = third.first_difference(self._trail.scores) is None
        if agrees_with_request and _hello_of(third).id not in self._involved:
            return _Verdict([_suspect(check)], True, "it alone differs from the request")
        # A worker that was part of the request cannot vouch for it.
        ids = [_hello_of(check).id, _hello_of(third).id, legs[-1].worker.id]
        verdict = yield from self._test_known_answers(ids)
        if verdict.suspects:
            return verdict
        return _one_of([_suspect(check), _suspect(third)], "two computations with no cache differ")

    def _trace_bad_kv(self, legs: list[Leg], right_scores: Scores) -> _VerdictSteps:
        """The request was wrong. Each worker that its KV came from scores it from its own cache."""
        last = legs[-1]
        origins = last.origins - {last.own_origin}
        holders = [each for each in self._workers.values() if each.origin in origins]
        examinations = [self._compute_from_cache(each) for each in holders[:_MAX_EXAMINED_ORIGINS]]
        yield examinations
        complete = [each for each in examinations if each.is_complete and each.origin in origins]
        wrong = [each for each in complete if each.first_difference(right_scores) is not None]
        if wrong:
            return _first_to_be_wrong(wrong, _sampler_of(legs))
        # Only now, since a worker may have lost its cache during its examination.
        if dropped := sorted(filter(self._has_been_dropped, origins)):
            suspects = [self._suspect_by_origin(each) for each in dropped]
            return _Verdict(suspects, False, "an earlier audit had put its KV in doubt")
        unproven = origins - _known_to_be_right(legs, complete)
        suspects = [_sampler_of(legs), *map(self._suspect_by_origin, sorted(unproven))]
        return _one_of(suspects, "two computations with no cache agree against the request")

    def _has_been_dropped(self, origin: str) -> bool:
        worker = self._workers.get(worker_id_of(origin))
        return worker is not None and generation_of(origin) < worker.status.cache_generation

    def _test_known_answers(self, worker_ids: Iterable[str], priority: int = 0) -> _VerdictSteps:
        workers = [
            self._workers[each] for each in dict.fromkeys(worker_ids) if each in self._workers
        ]
        answers = {each: each.status.known_answer for each in workers if each.status.known_answer}
        tests = [known_answer_test(each, arrival_time(self._record), priority) for each in answers]
        yield tests
        suspects = [
            _suspect(test)
            for test, answer in zip(tests, answers.values(), strict=True)
            if test.is_complete and test.digest() != answer
        ]
        return _Verdict(suspects, True, "it no longer computes a fixed prompt as it first did")

    def _compute_afresh(
        self, priority: int, avoided_id: str | None
    ) -> Generator[list[Computation], None, Computation]:
        computation = rescoring(self._record, self._fingerprint, priority)
        computation.rank = partial(self._independence, avoided_id)
        yield [computation]
        if computation.is_complete:
            self._checked_on.append(_hello_of(computation).id_and_place)
        return computation

    def _compute_from_cache(self, worker: Worker) -> Computation:
        computation = rescoring(self._record, self._fingerprint, priority=0, uses_cache=True)
        computation.worker = worker
        return computation

    def _independence(self, avoided_id: str | None, worker: Worker) -> tuple[int, ...]:
        """The lowest is the best: on another host, else uninvolved, else the least involved."""
        hello = worker.hello
        shares_host = hello.node in self._hosts
        is_involved = hello.id in self._involved
        return hello.id == avoided_id, shares_host, is_involved, self._num_tokens[hello.id]

    def _suspect_by_origin(self, origin: str) -> Suspect:
        worker = self._workers.get(worker_id_of(origin))
        return Suspect(origin, worker.hello.id_and_place if worker else worker_id_of(origin))


def _first_to_be_wrong(wrong: list[Computation], sampler: Suspect) -> _Verdict:
    """A worker whose bad KV may have come from another that has it is not proven to be at fault."""
    bad_origins = {sampler.origin, *(each.origin for each in wrong)}
    sources = [
        each
        for each in wrong
        if each.started and (bad_origins - {each.origin}).isdisjoint(each.started.origins)
    ]
    reason = "it gave the request KV, and is wrong from its own cache too"
    if sources:
        return _Verdict([_suspect(each) for each in sources], True, reason)
    return _one_of([sampler, *map(_suspect, wrong)], reason)


def _known_to_be_right(legs: list[Leg], examinations: list[Computation]) -> set[str]:
    """Returns the origins whose KV has given right logprobs, in the request or since."""
    *earlier, last = legs
    right = set()
    for leg, following in zip(earlier, legs[1:], strict=True):
        if leg.first_position < following.first_position:  # so it has sampled a token
            right |= {leg.own_origin, *leg.origins}
    for each in examinations:
        # One that has since evicted the KV proves nothing. Nor does its copy vouch for the disk's.
        has_kv = each.started and each.started.cached_tokens >= last.num_cached_tokens
        if has_kv and not last.has_used_disk:
            right.add(each.origin)
    return right


def _one_of(suspects: list[Suspect], reason: str) -> _Verdict:
    distinct = list({suspect.origin: suspect for suspect in suspects}.values())
    return _Verdict(distinct, len(distinct) == 1, reason)


def _hello_of(computation: Computation) -> Hello:
    assert computation.worker
    return computation.worker.hello


def _suspect(computation: Computation) -> Suspect:
    return Suspect(computation.origin, _hello_of(computation).id_and_place)


def _sampler_of(legs: list[Leg]) -> Suspect:
    leg = legs[-1]
    return Suspect(leg.own_origin, leg.worker.id_and_place)
