"""Prefill finishes one prompt after another, in chunks as large as a step allows."""

from dataclasses import dataclass

from kvbaton.targets import STEP_SHARE_OF_GAP


@dataclass(frozen=True)
class PrefillPolicy:
    max_batch_tokens: int
    token_gap_s: float

    def step_s(self, *, decoding: bool, incoming: bool) -> float | None:
        # It keeps streams when decode workers are busy or gone.
        return STEP_SHARE_OF_GAP * self.token_gap_s if decoding else None
