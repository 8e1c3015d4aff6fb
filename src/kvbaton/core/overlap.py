"""Says when a step may be planned while the one before it still runs."""

from kvbaton.core.budget import TokenBudget
from kvbaton.core.config import EngineConfig
from kvbaton.core.destination import Destination
from kvbaton.core.scheduler import Scheduler


class OverlapRule:
    """A queued step keeps the device busy, but whatever arrives next must wait for both steps."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler,
        budget: TokenBudget,
        destination: Destination,
    ) -> None:
        self._is_enabled = config.overlap and not config.speculative_tokens
        self._steps_in_flight = scheduler.steps_in_flight
        self._budget = budget
        self._destination = destination

    def allows_another_step(self) -> bool:
        steps = self._steps_in_flight
        if not steps:
            return True
        if len(steps) > 1 or not self._is_enabled:
            return False
        if self._budget.is_long_prefill(steps[0]):
            return False  # a newcomer would wait for both steps, and overlap would gain little
        if self._budget.expects_handoffs and self._budget.is_too_long_before_handoff(steps[0]):
            return False  # a handoff comes unannounced, and its stream would wait for both steps
        if not self._destination.imports:
            return True
        # A queued step would lengthen the pause of a sequence that is about to move here.
        # Behind a step with a prefill, which is long, overlap would also gain little.
        has_prefill = any(chunk.length > 1 for _, chunk in steps[0])
        return not has_prefill and not self._destination.expects_decode()
