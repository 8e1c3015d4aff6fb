"""The size of a decode or mixed worker's steps."""

from dataclasses import dataclass

from kvbaton.targets import STEP_SHARE_OF_GAP


@dataclass(frozen=True)
class DecodePolicy:
    """Protects inter-token latency: a step with a prefill takes only a part of that target.

    A decode worker keeps to the limit even while nothing decodes, since a handoff may come at any
    time. A mixed worker seldom gets one, so it does not. See `kvbaton.core.budget.Policy`.
    """

    max_batch_tokens: int
    token_gap_s: float
    mixed: bool = False

    def step_time_limit_s(self, *, has_decodes: bool, delays_decode: bool) -> float | None:
        limit_s = STEP_SHARE_OF_GAP * self.token_gap_s
        if delays_decode:
            return limit_s / 2  # that sequence waits for two steps: this one, and then its own
        if self.mixed and not has_decodes:
            return None
        return limit_s
