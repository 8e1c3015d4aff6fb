"""Decode protects the gap between tokens: beside streams, a prompt gets only part of the target."""

from dataclasses import dataclass

from kvbaton.targets import STEP_SHARE_OF_GAP


@dataclass(frozen=True)
class DecodePolicy:
    max_batch_tokens: int
    token_gap_s: float
    mixed: bool = False  # streams seldom come to it from other workers

    def step_s(self, *, decoding: bool, incoming: bool) -> float | None:
        # A stream that arrives waits for the step that runs, and then for its own.
        if incoming:
            return STEP_SHARE_OF_GAP * self.token_gap_s / 2
        return STEP_SHARE_OF_GAP * self.token_gap_s if decoding or not self.mixed else None
