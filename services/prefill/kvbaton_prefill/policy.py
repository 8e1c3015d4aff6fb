"""The size of a prefill worker's steps."""

from dataclasses import dataclass

from kvbaton.targets import STEP_SHARE_OF_GAP


@dataclass(frozen=True)
class PrefillPolicy:
    """Finishes one prompt after another, in chunks as large as the token budget allows.

    A prefill worker also decodes when the decode workers are busy or gone. Only then does it limit
    a step's time. See `kvbaton.core.budget.Policy`.
    """

    max_batch_tokens: int
    token_gap_s: float

    def step_time_limit_s(self, *, has_decodes: bool, delays_decode: bool) -> float | None:
        return STEP_SHARE_OF_GAP * self.token_gap_s if has_decodes else None
