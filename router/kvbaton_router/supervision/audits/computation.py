"""One further computation of a sequence's logprobs, on one worker."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.protocol.features import Feature
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import Started, Token
from kvbaton.protocol.record import PRIORITY_STEP_S, Record, Sampling
from kvbaton_router.supervision.audits.trail import Scores
from kvbaton_router.supervision.state import Worker

_FORCING_BIAS = 100.0
_KNOWN_ANSWER_TOKENS = [*range(1, 17), *range(16, 0, -1)]  # ids that every vocabulary has


@dataclass(eq=False, slots=True)
class Computation:
    """Scores all tokens from `first_position` on, in one pass, as the logprobs of a prompt.

    It runs on `worker` if that is set at first, and otherwise on the best one by `rank`.
    """

    record: Record
    last_token: int  # which the record leaves out, and makes the sampler choose
    fingerprint: Fingerprint
    worker: Worker | None = None
    rank: Callable[[Worker], tuple[int, ...]] | None = None

    # Of its latest attempt
    epoch: int | None = None  # while a worker has it
    origin: str = ""  # the worker's, when it began
    started: Started | None = None
    scores: Scores = field(default_factory=dict)

    num_attempts: int = 0
    has_ended: bool = False
    is_complete: bool = False  # it has ended with all of its scores

    def fits(self, worker: Worker) -> bool:
        return worker.can_run(self.record) and worker.hello.fingerprint == self.fingerprint

    def add_token(self, token: Token) -> None:
        is_last = token.position == len(self.record.tokens)
        if token.logprob is not None and (not is_last or token.token == self.last_token):
            self.scores[token.position] = token.logprob
        if is_last:
            self.has_ended = self.is_complete = True

    def digest(self) -> int:
        logprobs = array("d", (self.scores[position] for position in sorted(self.scores)))
        return int.from_bytes(hashlib.sha256(logprobs).digest()[:7])

    def first_difference(self, scores: Scores) -> int | None:
        """Returns the first position for which both have a logprob, and not the same one."""
        both = self.scores.keys() & scores.keys()
        return min((each for each in both if self.scores[each] != scores[each]), default=None)


def arrival_time(record: Record) -> float:
    deadline, _ = record.age
    return deadline if record.arrived_at is None else record.arrived_at


def rescoring(
    original: Record, fingerprint: Fingerprint, priority: int, *, uses_cache: bool = False
) -> Computation:
    """The last token is sampled, so that the record is no longer than the original."""
    *tokens, last_token = original.tokens
    _, tie_breaker = original.age
    arrived_at = arrival_time(original)
    needs = (Feature.AUDITS.value, *([Feature.ADAPTERS.value] if original.adapter else []))
    record = Record(
        age=(arrived_at + priority * PRIORITY_STEP_S, f"{tie_breaker}-audit"),
        tokens=tokens,
        prompt_len=len(tokens),
        sampling=Sampling(max_tokens=1, logit_bias=((last_token, _FORCING_BIAS),), logprobs=0),
        cache_salt=original.cache_salt,
        unscored=len(tokens) - original.prompt_len,
        needs=needs,
        arrived_at=arrived_at,
        adapter=original.adapter,
        priority=priority,
        is_audit=not uses_cache,
    )
    return Computation(record, last_token, fingerprint)


def known_answer_test(worker: Worker, arrived_at: float, priority: int) -> Computation:
    """Scores a fixed prompt. If a worker's result changes, its weights or device have gone bad."""
    tokens = _KNOWN_ANSWER_TOKENS[: worker.hello.max_len]
    original = Record((arrived_at, "known-answer"), tokens, 1, Sampling(max_tokens=len(tokens)))
    computation = rescoring(original, worker.hello.fingerprint, priority)
    computation.worker = worker
    return computation
