"""One model's requests, counted as vLLM counts them. `api/vllm_metrics.py` gives them its names.

To vLLM each choice is a request of its own, so a prompt with n choices counts n times here. The
buckets have vLLM's bounds, since dashboards and alerts select some by their `le`.
"""

from kvbaton_router.telemetry.buckets import Buckets
from kvbaton_router.telemetry.timeline import ENDINGS, ObservedRequest, Timeline

_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_GAP_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_S = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_CHOICES = (1, 2, 5, 10, 20)


class VllmStats:
    """Only the Observer writes it. The histograms of whole requests hold those that finished."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.preemptions = 0
        self.by_finish_reason = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.first_token_s = Buckets(_FIRST_TOKEN_S)
        self.gap_s = Buckets(_GAP_S)
        self.mean_gap_s = Buckets(_GAP_S)
        self.request_s = Buckets(_REQUEST_S)
        self.queue_s = Buckets(_REQUEST_S)
        self.inference_s = Buckets(_REQUEST_S)
        self.prefill_s = Buckets(_REQUEST_S)
        self.decode_s = Buckets(_REQUEST_S)
        self.prompt_length = Buckets(_TOKENS)
        self.uncached_length = Buckets(_TOKENS)
        self.output_length = Buckets(_TOKENS)
        self.longest_output = Buckets(_TOKENS)
        self.max_tokens = Buckets(_TOKENS)
        self.num_choices = Buckets(_CHOICES)

    def on_first_token(self, timeline: Timeline, ttft_s: float) -> None:
        self.first_token_s.observe(ttft_s)
        self.prompt_tokens += timeline.sequence.record.prompt_len
        self.cached_tokens += timeline.sequence.cached_tokens or 0

    def on_end(self, request: ObservedRequest) -> None:
        """A request that was refused has no choices, and so does not count."""
        unfinished_reason = "abort" if ENDINGS[request.ending] == "cancelled" else "error"
        lengths_by_prompt: dict[object, list[int]] = {}
        for timeline in request.timelines:
            if timeline.index not in request.finished:
                self.by_finish_reason[unfinished_reason] += 1
                continue
            finish_reason, num_tokens = request.finished[timeline.index]
            self.by_finish_reason["length" if finish_reason == "length" else "stop"] += 1
            self._count_lengths(timeline, num_tokens)
            self._count_times(timeline)
            lengths_by_prompt.setdefault(timeline.sequence.siblings[0], []).append(num_tokens)
        for lengths in lengths_by_prompt.values():
            self.num_choices.observe(len(lengths))
            self.longest_output.observe(max(lengths))

    def _count_lengths(self, timeline: Timeline, num_tokens: int) -> None:
        seq = timeline.sequence
        self.prompt_length.observe(seq.record.prompt_len)
        self.uncached_length.observe(seq.record.prompt_len - (seq.cached_tokens or 0))
        self.output_length.observe(num_tokens)
        self.max_tokens.observe(seq.record.sampling.max_tokens)

    def _count_times(self, timeline: Timeline) -> None:
        arrived_at, started_at = timeline.request.arrived_at, timeline.started_at
        first_at, last_at = timeline.first_token_at, timeline.last_token_at
        if started_at is None or first_at is None:
            return
        self.request_s.observe(last_at - arrived_at)
        self.queue_s.observe(started_at - arrived_at)
        self.inference_s.observe(last_at - started_at)
        self.prefill_s.observe(first_at - started_at)
        self.decode_s.observe(last_at - first_at)
        self.mean_gap_s.observe((last_at - first_at) / max(1, timeline.num_tokens - 1))
