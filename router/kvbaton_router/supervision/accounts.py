"""What each flow has open on this router, and the output that it has yet to be charged for."""

from dataclasses import dataclass

from kvbaton.protocol.record import Flow, Record
from kvbaton_router.supervision.state import Sequence

_PRIOR_OUTPUT_TOKENS = 1024
_SMOOTHING = 0.1  # the latest output's weight in the moving average
# A debt is spread over several requests, so that it reaches each worker's queue.
_MAX_SETTLED_TOKENS = 4096


@dataclass(slots=True)
class _Account:
    weight: float
    num_sequences: int = 0
    usual_output: float = _PRIOR_OUTPUT_TOKENS
    debt: int = 0  # the output of its ended sequences, less what they were charged for


class Accounts:
    """Sets `Record.output_charge`, so that a flow's charges add up to the tokens that it got.

    A worker charges a sequence when it starts it, before anyone knows how long the output will be,
    or on which worker it will be computed. So the charge is a guess, and the flow's later requests
    settle the difference. An account is forgotten with its flow's last sequence.
    """

    def __init__(self) -> None:
        self._accounts: dict[Flow, _Account] = {}

    def open(self, seq: Sequence) -> None:
        record = seq.record
        account = self._accounts.setdefault(record.flow, _Account(record.weight))
        account.weight = record.weight
        account.num_sequences += 1
        seq.has_rivals = len(self._accounts) > 1
        if record.tenant:  # a flow without one has no rival at its priority
            seq.expected_output = min(record.sampling.max_tokens, round(account.usual_output))
            settled = max(-seq.expected_output, min(account.debt, _MAX_SETTLED_TOKENS))
            account.debt -= settled
            record.output_charge = seq.expected_output + settled

    def close(self, seq: Sequence, *, was_started: bool) -> None:
        record = seq.record
        account = self._accounts[record.flow]
        account.num_sequences -= 1
        if not account.num_sequences:
            del self._accounts[record.flow]
        elif not was_started:  # and so no worker has charged it
            account.debt += record.output_charge - seq.expected_output
        else:
            account.debt += seq.num_generated_here - seq.expected_output
            account.usual_output += _SMOOTHING * (seq.num_generated - account.usual_output)

    def has_precedence(self, record: Record, num_more: int) -> bool:
        """Whether its flow is more urgent than another, or even with more would be far lighter."""
        own = self._accounts.get(record.flow) or _Account(record.weight)
        own_load = (own.num_sequences + num_more) / record.weight
        for flow, other in self._accounts.items():
            is_far_heavier = other.num_sequences / other.weight >= 2 * own_load
            if flow.priority > record.priority:
                return True
            if flow.priority == record.priority and flow != record.flow and is_far_heavier:
                return True
        return False
