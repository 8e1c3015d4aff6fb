"""Adaptive placement: when one worker should do both the prefill and the decode of a sequence.

Each role takes on the other's work as far as the other is the busier.
"""

from enum import Enum, auto

from kvbaton.targets import Targets
from kvbaton_router.supervision.fleet_cache.fetch_rule import PrefillWork
from kvbaton_router.supervision.state import Sequence, Worker

_SHORT_PREFILL_TOKENS = 64  # a handoff would save its decode worker less than one small chunk
_BUSY_SHARE_OF_GAP = 0.15  # of the inter-token latency target, for a step that only decodes
_STALLING_SHARE_OF_GAP = 0.2  # likewise; with a prefill such a step takes twice as long
_LATE_SHARE_OF_TTFT = 0.25  # of the TTFT target, for the wait on a prefill worker
_USUAL_OUTPUT_TOKENS = 1024  # a chat without a limit may fill the context, and seldom does
_LONG_QUEUE = 8  # sequences of one tenant


class Roles(Enum):
    """Which workers a sequence is to run on."""

    PREFILL_THEN_DECODE = auto()
    DECODE_ONLY = auto()
    PREFILL_ONLY = auto()


class AdaptiveRoles:
    """Weighs the best prefill worker for a sequence against the best decode worker.

    It changes nothing. Waits are measured in the prompt tokens that a prefill worker computes in
    that time.
    """

    def __init__(self, targets: Targets) -> None:
        self._targets = targets

    def choose(self, seq: Sequence, work: PrefillWork, prefill: Worker, decode: Worker) -> Roles:
        on_prefill = work.on(prefill)
        on_decode = work.on(decode)
        if _joins_decode_queue(seq, prefill, decode):
            return Roles.DECODE_ONLY
        if decode.is_full_for(seq):
            can_keep = _can_keep(prefill, seq)
            return Roles.PREFILL_ONLY if can_keep else Roles.PREFILL_THEN_DECODE
        if prefill.is_full_for(seq):
            return Roles.DECODE_ONLY

        decode_has_more_cached = on_decode + _SHORT_PREFILL_TOKENS < on_prefill
        spares_decode = (
            self._is_busier(decode, prefill)
            and not decode.hello.wants_whole_batch
            and not decode_has_more_cached
            and _can_keep(prefill, seq)
        )
        prefill_wait = self._wait(seq, prefill, on_prefill)
        decode_wait = _correct_for_speed(self._wait(seq, decode, on_decode), prefill, decode)
        if on_decode <= _SHORT_PREFILL_TOKENS or 2 * on_decode <= on_prefill:
            # A handoff would gain little, so it takes a reason not to go straight to decode.
            if not spares_decode and decode_wait <= prefill_wait + _SHORT_PREFILL_TOKENS:
                return Roles.DECODE_ONLY
        elif decode_wait < prefill_wait and self._needs_help(prefill, prefill_wait, decode):
            return Roles.DECODE_ONLY
        return Roles.PREFILL_ONLY if spares_decode else Roles.PREFILL_THEN_DECODE

    def would_stall(self, seq: Sequence, destination: Worker) -> bool:
        """Whether another flow may have made the steps there too long for a handoff."""
        return seq.has_rivals and self._decode_share_of_gap(destination) > _STALLING_SHARE_OF_GAP

    def _is_busier(self, decode: Worker, prefill: Worker) -> bool:
        is_busy = self._decode_share_of_gap(decode) >= _BUSY_SHARE_OF_GAP
        return is_busy and decode.load > prefill.load

    def _needs_help(self, prefill: Worker, prefill_wait: float, decode: Worker) -> bool:
        """Whether prefill has a queue, which is long or which an idle decode worker could share."""
        wait_s = prefill_wait * prefill.status.prompt_token_s
        is_late = wait_s > _LATE_SHARE_OF_TTFT * self._targets.first_token_s
        return prefill.prefill_queue.num_tokens > 0 and (is_late or not decode.load)

    def _wait(self, seq: Sequence, worker: Worker, num_tokens: int) -> float:
        """Estimates the wait for the first token. Decodes take up to half of each step."""
        prefill_share_of_step = max(0.5, 1 - 2 * self._decode_share_of_gap(worker))
        num_queued_tokens = worker.prefill_queue.delay_tokens(seq.record.age, num_tokens)
        return (num_queued_tokens + num_tokens) / prefill_share_of_step

    def _decode_share_of_gap(self, worker: Worker) -> float:
        """Returns the share of the inter-token latency target that the worker's decodes take."""
        if not worker.load:
            return 0.0
        return worker.status.decode_step_s / self._targets.token_gap_s


def _joins_decode_queue(seq: Sequence, prefill: Worker, decode: Worker) -> bool:
    """A tenant that has to wait queues on both workers, since each shares out only its own time."""
    flow = seq.record.flow
    num_on_prefill = prefill.start_queues.count(flow) if flow.tenant else 0
    has_to_wait = num_on_prefill >= _LONG_QUEUE or prefill.is_full_for(seq)
    return has_to_wait and decode.start_queues.count(flow) < num_on_prefill


def _correct_for_speed(decode_wait: float, prefill: Worker, decode: Worker) -> float:
    """Scales a wait on the decode worker by how much slower than the other it computes prompts."""
    if not (prefill.status.prompt_token_s and decode.status.prompt_token_s):
        return decode_wait
    slowness = decode.status.prompt_token_s / prefill.status.prompt_token_s
    # A short prompt takes one step anywhere, and may be all that the decode worker has ever timed.
    beyond_one_step = max(0, decode_wait - _SHORT_PREFILL_TOKENS)
    return decode_wait + beyond_one_step * (slowness - 1)


def _can_keep(prefill: Worker, seq: Sequence) -> bool:
    """Half of its pool and slots must stay for prompts, which cannot preempt earlier decodes."""
    if prefill.load >= prefill.hello.max_running // 2:
        return False
    expected_len = len(seq.record.tokens) + min(seq.num_tokens_left, _USUAL_OUTPUT_TOKENS)
    num_blocks = prefill.status.kv_blocks_used + prefill.blocks_needed(seq, expected_len)
    return num_blocks <= prefill.hello.endpoint.blocks // 2
