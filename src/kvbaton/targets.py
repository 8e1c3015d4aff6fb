"""The latency targets that routers, workers and the autoscaler all steer by."""

from dataclasses import dataclass

STEP_SHARE_OF_GAP = 0.5  # the rest is for steps that run long, and for the way to the client


@dataclass(frozen=True)
class Targets:
    first_token_s: float = 5.0
    token_gap_s: float = 0.25
