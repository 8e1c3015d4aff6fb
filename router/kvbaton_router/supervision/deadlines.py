"""Sets a sequence's age: the virtual deadline by which routers and workers order their work."""

from kvbaton.core.step_time import PRIOR_TOKEN_S, prefill_work
from kvbaton.protocol.messages import Status
from kvbaton.protocol.record import PRIORITY_STEP_S, Record

# Newcomers can pass a prompt for this many times as long as its own prefill takes. That must
# outlast a queue of several long prompts on a worker that is slowed by other work.
DELAY_PER_COST = 10
# The speed is averaged over about this many reports. If it followed each one, prompts of equal
# length would pass each other.
_NUM_REPORTS_AVERAGED = 200


class Deadlines:
    """Gives a record the age `arrival + DELAY_PER_COST * cost`, and keeps its arrival beside it.

    The cost is the time that the prompt's uncached tokens take on a worker of the fleet's average
    speed. It never depends on `max_tokens`, which says little about a reply's length.

    A short prompt thus passes a long one that arrived a little earlier. But no sequence passes one
    whose deadline was over when it arrived, so none starves. A priority moves the age as it moves
    the arrival.
    """

    def __init__(self) -> None:
        self._token_s = PRIOR_TOKEN_S
        self._key_cost = 0.0
        self._num_reports = 0

    def on_status(self, status: Status) -> None:
        self._key_cost = status.key_cost or self._key_cost  # an earlier release states none
        if status.prompt_token_s:
            self._num_reports = min(self._num_reports + 1, _NUM_REPORTS_AVERAGED)
            self._token_s += (status.prompt_token_s - self._token_s) / self._num_reports

    def set_age(self, record: Record, arrived_at: float, num_cached_tokens: int) -> None:
        """`arrived_at` is by the workers' clocks. No worker may have the record yet."""
        _, tie_breaker = record.age
        record.age = (arrived_at + self._delay_s(record, num_cached_tokens), tie_breaker)
        record.arrived_at = arrived_at

    def _delay_s(self, record: Record, num_cached_tokens: int) -> float:
        num_uncached_tokens = record.prompt_len - num_cached_tokens
        work = prefill_work(num_cached_tokens, num_uncached_tokens, self._key_cost)
        cost_s = work * self._token_s
        return DELAY_PER_COST * cost_s + record.priority * PRIORITY_STEP_S
