"""What one worker of each role can do with a workload, by its step times and its memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from kvbaton.core.step_time import MIN_PREFILL_CHUNK, StepTimeModel
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.protocol.cache_groups import kv_groups, peak_blocks
from kvbaton.targets import PREFILL_ONLY_STEP_S, STEP_SHARE_OF_GAP, Targets
from kvbaton_cli.tools.plan.step_times import Batch, StepTimes
from kvbaton_cli.tools.plan.workload import Workload, mean_context, num_decodes

_HANDOFF_MESSAGES_S = 0.006  # six messages pass between the first token and the second
_USABLE_SHARE_OF_GAP = 0.9  # since steps vary around their mean
_SEARCH_PRECISION = 2e-5
_MAX_SEARCH_ROUNDS = 48


@dataclass(frozen=True)
class WorkerModel:
    """A worker in a steady state, under the scheduler's own limits on a step.

    The *size* of a mixed step is counted in requests. A step of size 0.1 computes a tenth of a mean
    request's prefill and a tenth of its decodes. If it takes 20 ms, the worker serves 5 requests/s.
    """

    step_times: StepTimes
    memory: MemoryPlan
    workload: Workload
    targets: Targets
    transfer_bytes_per_s: float  # into or out of one worker
    overlaps: bool = True  # it queues a step behind the one in flight

    @property
    def usable_gap_s(self) -> float:
        """The longest that steps may be on average."""
        return _USABLE_SHARE_OF_GAP * self.targets.token_gap_s

    # Prefill

    @cached_property
    def prefill_s(self) -> float:
        """The time that a mean prompt takes of a prefill worker that has a queue."""
        return self._prompt_s(num_streams=0, step_limit_s=self._prefill_only_step_s)

    @cached_property
    def prompt_sizes(self) -> list[float]:
        """The work of each typical prompt, over that of the mean one."""
        mean_work = self.step_times.work(self.workload.mean_prefill)
        prefills = map(self.workload.prefill_of, self.workload.typical)
        return [self.step_times.work(each) / mean_work for each in prefills]

    @property
    def _prefill_only_step_s(self) -> float:
        step_s = max(PREFILL_ONLY_STEP_S, STEP_SHARE_OF_GAP * self.targets.token_gap_s)
        # The scheduler makes no step so small that it mostly waits for the weights.
        return max(step_s, self.step_times.step_s(Batch(prefill_tokens=self._efficient_tokens)))

    @property
    def _efficient_tokens(self) -> float:
        model = StepTimeModel(self.memory.costs)
        model.work_unit_s = 1
        return model.prefill_only_work_budget(time_limit_s=0)

    def _prompt_s(self, num_streams: float, step_limit_s: float) -> float:
        """The time for a mean prompt, in steps of up to that length beside that many decodes."""
        prefill, decodes = self.workload.mean_prefill, self._decodes(num_streams)

        def step_s(num_tokens: float) -> float:
            chunk = prefill.times(num_tokens / prefill.prefill_tokens)
            return self.step_times.step_s(chunk.plus(decodes))

        max_tokens = max(1, self.memory.max_batch_tokens - num_streams)
        num_tokens = largest(lambda tokens: step_s(tokens) <= step_limit_s, max_tokens)
        num_tokens = max(num_tokens, min(MIN_PREFILL_CHUNK, max_tokens))
        return step_s(num_tokens) * prefill.prefill_tokens / num_tokens

    # Decode

    @cached_property
    def blocks_per_stream(self) -> float:
        """Long replies weigh more, since they stay longer."""
        entries, groups = self.workload.entries, self.memory.cache_groups
        blocks = [peak_blocks(groups, mean_context(each), looks_ahead=False) for each in entries]
        return fmean(blocks, weights=[max(1, num_decodes(each)) for each in entries])

    @cached_property
    def max_streams(self) -> int:
        """The decodes that the slots, the KV pool and a step's tokens have room for."""
        memory = self.memory
        by_pool = int(memory.blocks / self.blocks_per_stream)
        return max(1, min(memory.max_running, memory.max_batch_tokens, by_pool))

    def decode_step_s(self, num_streams: float) -> float:
        return self.step_times.step_s(self._decodes(num_streams))

    @cached_property
    def decode_steps_s(self) -> list[float]:
        """For one stream, for two, and so on up to `max_streams`."""
        return [self.decode_step_s(count) for count in range(1, self.max_streams + 1)]

    @cached_property
    def decode_s(self) -> float:
        """The time that a mean request takes of a decode worker whose batch is full."""
        return self.workload.mean_decode.decodes * self.decode_steps_s[-1] / self.max_streams

    def decode_streams(self, rate: float) -> float:
        """The mean batch of a decode worker that gets that many requests/s."""
        tokens_per_s = rate * self.workload.mean_decode.decodes
        return largest(
            lambda count: count <= tokens_per_s * self.decode_step_s(count), self.max_streams
        )

    def _decodes(self, num_streams: float) -> Batch:
        decode = self.workload.mean_decode
        return decode.times(num_streams / (decode.decodes or 1))

    # The handoff

    @property
    def whole_steps_in_pause(self) -> int:
        """A stream that comes to a busy worker waits for a queued step, and then for its own."""
        return 2 if self.overlaps else 1

    @cached_property
    def transfer_s(self) -> float:
        """The time that a mean prompt's KV takes of a worker's link."""
        return self._read_s(fmean(each.prompt_tokens for each in self.workload.entries))

    @cached_property
    def handoffs_s(self) -> list[float]:
        """For each typical prompt, from its first token until the destination can decode.

        KV is read while the prefill goes on, so only that of the last step is left by then.
        """
        tokens_per_s = self.workload.mean_prefill.prefill_tokens / self.prefill_s
        step_tokens = min(self.memory.max_batch_tokens, tokens_per_s * self._prefill_only_step_s)
        prefills = map(self.workload.prefill_of, self.workload.typical)
        unread = [min(step_tokens, each.prefill_tokens) for each in prefills]
        return [_HANDOFF_MESSAGES_S + self._read_s(num_tokens) for num_tokens in unread]

    def _read_s(self, num_tokens: float) -> float:
        memory = self.memory
        num_blocks = peak_blocks(
            kv_groups(memory.cache_groups), round(num_tokens), looks_ahead=False
        )
        return (num_blocks * memory.block_bytes + memory.state_bytes) / self.transfer_bytes_per_s

    # Both in one step

    @cached_property
    def mixed_capacity(self) -> float:
        """The requests/s of a mixed worker that always has a prompt waiting.

        It is 0 if even the smallest step misses the target for inter-token latency.
        """
        if not self.workload.mean_decode.decodes:
            return 1 / self.prefill_s
        return self._largest_mixed_size / self._mixed_step_s(self._largest_mixed_size)

    @property
    def mixed_runs_out_of_room(self) -> bool:
        """Whether the slots or the KV pool limit a mixed worker, and not the time of its steps."""
        num_streams = self._largest_mixed_size * self.workload.mean_decode.decodes
        return num_streams >= 0.999 * self.max_streams

    @cached_property
    def mixed_steps_s(self) -> list[float]:
        """Like `decode_steps_s`, with the share of prefill that those streams bring."""
        num_decodes = self.workload.mean_decode.decodes
        return [self._mixed_step_s(count / num_decodes) for count in range(1, self.max_streams + 1)]

    def mixed_streams(self, rate: float) -> float:
        """The mean number of decodes on a mixed worker that gets that many requests/s."""
        size = largest(
            lambda size: size <= rate * self._mixed_step_s(size), self._largest_mixed_size
        )
        return size * self.workload.mean_decode.decodes

    def mixed_prefill_s(self, num_streams: float) -> float:
        """The time from the start of a mean prompt's prefill to its end, beside those decodes."""
        beside_decodes_s = self._prompt_s(num_streams, self._mixed_step_limit_s(num_streams))
        share_with_decodes = min(1, num_streams)  # of the time
        return self.prefill_s + share_with_decodes * (beside_decodes_s - self.prefill_s)

    @cached_property
    def _largest_mixed_size(self) -> float:
        num_decodes = self.workload.mean_decode.decodes
        num_tokens = num_decodes + self.workload.mean_prefill.prefill_tokens

        def is_allowed(size: float) -> bool:
            limit_s = min(self.usable_gap_s, self._mixed_step_limit_s(size * num_decodes))
            return self._mixed_step_s(size) <= limit_s

        by_room = self.max_streams / (num_decodes or 1)
        return largest(is_allowed, min(by_room, self.memory.max_batch_tokens / num_tokens))

    def _mixed_step_s(self, size: float) -> float:
        request = self.workload.mean_prefill.plus(self.workload.mean_decode)
        return self.step_times.step_s(request.times(size))

    def _mixed_step_limit_s(self, num_streams: float) -> float:
        """How long the scheduler lets a step with a prefill be, beside that many decodes."""
        model = StepTimeModel(self.memory.costs)
        model.work_unit_s = 1  # so that its budget of work is one of seconds
        model.decode_step_s = self.decode_step_s(num_streams)
        gap_s = self.targets.token_gap_s
        return model.work_budget(STEP_SHARE_OF_GAP * gap_s, gap_s)


def largest(holds: Callable[[float], bool], most: float) -> float:
    """The largest number up to `most` for which `holds`, or 0. It must hold for smaller ones."""
    if holds(most):
        return most
    low, high = 0.0, most
    for _ in range(_MAX_SEARCH_ROUNDS):
        if high - low < _SEARCH_PRECISION * high:
            break
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
