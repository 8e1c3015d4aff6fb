"""Learns how long steps take, so that a prefill chunk can be sized in seconds.

A step's time is taken to be proportional to its *work*. One unit of work is what one token costs in
the layers' matrix multiplications. Attention and the logits add to that, as `Costs` says.
"""

import math
from dataclasses import dataclass

from kvbaton.core.plan import Chunk

MIN_PREFILL_CHUNK = 16  # tokens; a step with no chunk this long is timed as a decode step
# Until a worker has timed a prefill, costs are those of a small model on a CPU.
PRIOR_TOKEN_S = 0.002
_UNMEASURED_WORK_BUDGET = 64  # until the first prefill has been timed
_MIN_EFFICIENT_WORK = 64  # a smaller step spends much of its time on reading the weights
_MIN_YIELDING_WORK = 16  # of the decodes that take turns beside protected ones
_MAX_SHARE_OF_GAP = 0.75  # of the inter-token latency target, for a step that prefill lengthens
_MIN_PREFILL_SHARE = 0.25  # of the decodes' time
_SMOOTHING = 0.25  # the latest step's weight in a moving average
_MAX_OUTLIER = 4  # times the moving average


@dataclass(frozen=True)
class Costs:
    """What a model's other operations cost, in units of work."""

    key: float = 0.0  # for one token to attend to one key
    logits: float = 0.0  # for one token's logits
    # A key costs a decode this many times more than a prefill, if it has to wait for memory.
    decode_factor: float = 4.0
    # A step with many tokens reads this many times the bytes of a dense 16-bit model with the same
    # work for a token. It reads all experts, of which each token uses only a few.
    weights_factor: float = 1.0


def prefill_work(start: int, length: int, key_cost: float) -> float:
    """Returns the work of a prefill of `length` tokens that follow `start` computed ones."""
    mean_context_len = start + length / 2
    return length * (1 + key_cost * mean_context_len)


class StepTimeModel:
    """Keeps moving averages of this worker's speed. Each is 0 until a step has measured it."""

    def __init__(self, costs: Costs) -> None:
        self.work_unit_s = 0.0  # the time for one unit of work, in a step with a prefill
        self.decode_step_s = 0.0  # the time of a step that only decodes
        self._costs = costs
        self._last_decode_work = 0.0  # in the latest step
        self._usual_work = 0.0  # a moving average over the steps with a prefill

    def chunk_work(self, start: int, length: int) -> float:
        """Returns the work of computing `length` tokens that follow `start` computed ones."""
        if length == 1:
            return 1 + self._costs.logits + self._costs.decode_factor * self._costs.key * start
        return prefill_work(start, length, self._costs.key)

    def token_s(self, start: int) -> float:
        """Estimates the time for one token of a prefill, after `start` computed ones."""
        return (self.work_unit_s or PRIOR_TOKEN_S) * prefill_work(start, 1, self._costs.key)

    def max_chunk_len(self, start: int, work: float) -> int:
        """Inverts `chunk_work`: returns the length of the longest prefill chunk within `work`."""
        work = max(work, 0)
        key = self._costs.key
        first_token_work = 1 + key * start
        # This form of the quadratic formula also holds when keys cost nothing.
        root = math.sqrt(first_token_work * first_token_work + 2 * key * work)
        return int(2 * work / (first_token_work + root))

    def work_budget(self, time_limit_s: float, token_gap_s: float) -> float:
        """Returns the work that a step with a prefill may have, its decodes included.

        That is what fits in `time_limit_s`. But if the decodes take most of that time, prefill
        would starve, so it gets as much time as they do. While the decodes can still meet the
        inter-token latency target, `token_gap_s`, prefill gets as little as a quarter of that.
        """
        if not self.work_unit_s:
            return _UNMEASURED_WORK_BUDGET
        fair_step_s = 2 * self.decode_step_s
        if self.decode_step_s < token_gap_s:
            shortest_step_s = (1 + _MIN_PREFILL_SHARE) * self.decode_step_s
            fair_step_s = min(fair_step_s, max(_MAX_SHARE_OF_GAP * token_gap_s, shortest_step_s))
        return max(time_limit_s, fair_step_s) / self.work_unit_s

    def prefill_only_work_budget(self, time_limit_s: float) -> float:
        """Returns the work that a step may have if no decode waits for it.

        That is what fits in `time_limit_s`, unless so small a step would lose throughput.
        """
        if not self.work_unit_s:
            return _UNMEASURED_WORK_BUDGET
        efficient_work = _MIN_EFFICIENT_WORK * self._costs.weights_factor
        return max(efficient_work, time_limit_s / self.work_unit_s)

    def yielding_work_budget(self, time_limit_s: float, protected_work: float) -> float:
        """Returns the work that more decodes may add to the protected ones, within that time.

        They always get some. On a worker too slow for the limit, they get enough to be efficient.
        """
        if not self.work_unit_s:
            return math.inf
        work = time_limit_s / self.work_unit_s
        least_work = _MIN_YIELDING_WORK * self._costs.weights_factor
        if work < least_work / 2:
            return _MIN_EFFICIENT_WORK * self._costs.weights_factor
        return max(least_work, work - protected_work)

    def observe_step(self, chunks: list[Chunk], took_s: float) -> None:
        if not chunks:
            return
        decodes = [chunk for chunk in chunks if chunk.is_decode]
        decode_work = sum(self.chunk_work(chunk.start, 1) for chunk in decodes)
        if any(chunk.num_known_tokens >= MIN_PREFILL_CHUNK for chunk in chunks):
            work = sum(self.chunk_work(chunk.start, chunk.length) for chunk in chunks)
            self._observe_speed(work, took_s)
            self._infer_decode_step_s(decode_work)
        else:
            self.decode_step_s = _moving_average(self.decode_step_s, took_s)
        self._last_decode_work = decode_work

    def _observe_speed(self, work: float, took_s: float) -> None:
        """A step counts in proportion to its work.

        On a GPU a small step's time is mostly fixed, so it says little about that of a large one.
        """
        usual_work = self._usual_work or work
        self._usual_work = usual_work + _SMOOTHING * (work - usual_work)
        weight = _SMOOTHING * work / self._usual_work
        self.work_unit_s = _moving_average(self.work_unit_s, took_s / work, weight)

    def _infer_decode_step_s(self, decode_work: float) -> None:
        """While prefills keep coming, no step only decodes, so its time must follow the work."""
        share_left = min(1, decode_work / (self._last_decode_work or 1))
        self.decode_step_s = max(self.decode_step_s * share_left, self.work_unit_s * decode_work)


def _moving_average(average: float, sample: float, weight: float = _SMOOTHING) -> float:
    if not average:
        return sample
    # One step during which the process was paused must not count for much.
    sample = min(sample, _MAX_OUTLIER * average)
    return average + weight * (sample - average)
