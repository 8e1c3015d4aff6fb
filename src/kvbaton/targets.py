"""The latency targets that routers, workers and the autoscaler all steer by."""

from dataclasses import dataclass

# A step is planned to take this share of the inter-token latency target. The rest is for steps that
# run long, and for the way to the client.
STEP_SHARE_OF_GAP = 0.5
# A step for which no decode waits is planned to take this long. A short prompt that arrives just
# after such a step began thus has its first token within a second, even if the speed halves.
PREFILL_ONLY_STEP_S = 0.25


@dataclass(frozen=True)
class Targets:
    first_token_s: float = 5.0  # time to first token (TTFT)
    token_gap_s: float = 0.25  # inter-token latency: the longest gap between two tokens
