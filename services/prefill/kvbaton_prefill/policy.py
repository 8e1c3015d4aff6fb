"""The size of a prefill worker's steps."""

from dataclasses import dataclass

from kvbaton.targets import STEP_SHARE_OF_GAP


@dataclass(frozen=True)
class PrefillPolicy:
    """Finishes one prompt after another, in steps as long as any prefill-only step may be.

    A prefill worker also decodes when the decode workers are busy or gone. Only then do its steps
    keep to the inter-token latency target. See `kvbaton.core.budget.Policy`.
    """

    max_batch_tokens: int
    token_gap_s: float

    def step_time_limit_s(self, *, has_decodes: bool, delays_decode: bool) -> float | None:
        return STEP_SHARE_OF_GAP * self.token_gap_s if has_decodes else None
