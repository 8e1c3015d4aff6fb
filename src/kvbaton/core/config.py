"""The settings of one worker's engine."""

from dataclasses import dataclass, field

from kvbaton.core.step_time import Costs
from kvbaton.protocol.cache_groups import ONE_FULL_GROUP, CacheGroups
from kvbaton.protocol.features import FEATURES
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import DEFAULT_MAX_RUNNING


@dataclass(frozen=True, slots=True)
class EngineConfig:
    fingerprint: Fingerprint
    blocks: int  # in the KV pool
    block_bytes: int
    max_len: int  # of one sequence, prompt and output together
    vocab_size: int
    costs: Costs = field(default_factory=Costs)
    cache_groups: CacheGroups = ONE_FULL_GROUP
    state_bytes: int = 0  # of one sequence's recurrent state, over all ranks
    overlap: bool = True  # plan a step while the one before it runs
    speculative_tokens: int = 0  # the most draft tokens for one sequence in one step
    max_sequences: int = 4096  # running and waiting together
    max_running: int = DEFAULT_MAX_RUNNING  # the number of slots
    max_adapters: int = 0  # that are resident at once
    adapter_values: int = 0  # the size of the memory for those
    worker_id: str = ""
    has_tiers: bool = False  # the worker carries out saves and loads
    features: tuple[str, ...] = FEATURES
    lease_timeout_s: float = 30.0  # from a handoff's cut until its source goes on by itself
    transfer_timeout_s: float = 10.0  # for one read
    quarantine_timeout_s: float = 30.0  # for which quarantine may starve the worker
