"""What a worker's memory plan would be on a machine that need not be at hand."""

import math
import re
import sys
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.errors import NotEnoughMemory, SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import MemoryPlan, plan_memory
from kvbaton.models.options import ModelOptions

# Each card's memory in MiB, as nvidia-smi shows it.
CARDS = {
    "L4": 23_034,
    "A10G": 23_028,
    "L40S": 46_068,
    "A100-40GB": 40_960,
    "A100": 81_920,
    "H100": 81_559,
    "H100-NVL": 95_830,
    "H200": 143_771,
    "B200": 183_359,
}
MAX_RANKS = 64
_USUAL_RANKS = (1, 2, 4, 8, 16, 32, 64)
GPUS_OF_A_HOST = 8
# What a CPU's rank really holds of the plan's allowance for its process, if `serve` forked it.
_CPU_PROCESS_BYTES = 265 << 20
UNFORKED_EXTRA_BYTES = 75 << 20  # mostly the libraries' pages that only their imports touch


class Machine(NamedTuple):
    name: str
    memory_bytes: int  # of one GPU, or of all ranks of a CPU worker
    is_gpu: bool = True


def find_card(name: str) -> Machine:
    """Takes any case, and a name such as "NVIDIA H100 80GB HBM3", as nvidia-smi gives it."""
    words = set(re.split(r"[\s_-]+", name.upper()))
    matches = [card for card in CARDS if words.issuperset(card.split("-"))]
    card = max(matches, key=len, default=None)
    stated_gb = [int(word[:-2]) for word in words if re.fullmatch(r"[0-9]{1,4}GB", word)]
    if card is None or any(abs(CARDS[card] / 1024 / each - 1) > 0.1 for each in stated_gb if each):
        raise SetupError(
            f"--gpu {name!r:.60} is not one of {', '.join(CARDS)}. For another NVIDIA GPU, from "
            "Ampere on, give its memory with --gpu-memory-gib"
        )
    return Machine(card, CARDS[card] << 20)


@dataclass(frozen=True)
class Fit:
    """A worker with that many ranks on that machine. It has either a plan or a problem."""

    machine: Machine
    ranks: int
    plan: MemoryPlan | None
    problem: str = ""
    lacks_memory: bool = False  # the other problem is a model that cannot be cut into those parts
    host_tier_bytes: int = 0  # each rank's part of --kv-host-gib

    @property
    def holds_context(self) -> bool:
        """Whether its KV pool has room for one sequence of the whole context."""
        return self.plan is not None and self.plan.max_len == self.plan.context


class RankUse(NamedTuple):
    """The bytes that the largest rank is expected to hold on its device."""

    weights: int
    kv_pool: int
    rest: int

    @classmethod
    def of(cls, fit: Fit) -> "RankUse":
        """On a GPU the rest is the whole allowance, since its real use has not been measured."""
        assert fit.plan is not None
        rank = fit.plan.largest_rank
        process_bytes = rank.process if fit.machine.is_gpu else _CPU_PROCESS_BYTES
        rest_bytes = rank.buffers + process_bytes + _host_tier_bytes_on_device(fit)
        return cls(rank.weights, rank.kv_pool, rest_bytes)


def reserved_bytes(fit: Fit) -> int:
    """What a rank must be given of its device's memory to make this plan, with a margin."""
    assert fit.plan is not None
    rank = fit.plan.largest_rank
    planned_bytes = rank.weights + rank.kv_pool + rank.buffers + rank.process
    return planned_bytes + _host_tier_bytes_on_device(fit)


def _host_tier_bytes_on_device(fit: Fit) -> int:
    return 0 if fit.machine.is_gpu else fit.host_tier_bytes


class MemoryPlanner:
    """Calls a worker's own `plan_memory`, with the memory that the worker would find.

    The constructor raises SetupError for flags that no machine could honour.
    """

    def __init__(
        self,
        config: ModelConfig,
        options: ModelOptions,
        machine: Machine,
        threads: int,
        host_tier_bytes: int = 0,
    ) -> None:
        if not machine.is_gpu and host_tier_bytes >= machine.memory_bytes:
            raise SetupError("--kv-host-gib would take all of the worker's memory")
        self._config = config
        self._options = options
        self._machine = machine
        self._threads = threads  # of the whole worker, as is the next
        self._host_tier_bytes = host_tier_bytes
        self._weight_bytes = self._plan(1, sys.maxsize).weight_bytes

    def fit(self, ranks: int) -> Fit:
        try:
            plan = self._plan(ranks, self._rank_memory_bytes(ranks))
        except SetupError as error:
            return Fit(self._machine, ranks, None, str(error), isinstance(error, NotEnoughMemory))
        return Fit(self._machine, ranks, plan, host_tier_bytes=self._host_tier_bytes // ranks)

    def fewest_ranks(self) -> list[Fit]:
        """The fewest ranks that start, and the fewest that hold the context if those are more.

        If none start, it gives one failure: that of the most ranks that the model can be cut into.
        """
        least = math.ceil(self._weight_bytes / max(1, self._rank_memory_bytes(1)))
        if least > GPUS_OF_A_HOST and (most := self.fit(MAX_RANKS)).lacks_memory:
            return [most]  # a large model's plan is slow to make, so not every count is tried
        found: list[Fit] = []
        failures: list[Fit] = []
        for ranks in range(min(least, MAX_RANKS), MAX_RANKS + 1):
            fit = self.fit(ranks)
            if fit.holds_context:
                return [*found, fit]
            if fit.plan and not found:
                found.append(fit)
            elif not fit.plan:
                failures.append(fit)
        too_small = [each for each in failures if each.lacks_memory]
        return found or (too_small or [self.fit(1)])[-1:]

    def usual_ranks_from(self, fewest: int) -> list[Fit]:
        """The powers of two that fill up to one host, or else the next one."""
        larger = [ranks for ranks in _USUAL_RANKS if ranks >= fewest]
        chosen = [ranks for ranks in larger if ranks <= GPUS_OF_A_HOST] or larger[:1]
        return [fit for fit in map(self.fit, chosen) if fit.plan]

    def _rank_memory_bytes(self, ranks: int) -> int:
        if self._machine.is_gpu:
            return int(self._machine.memory_bytes * self._options.gpu_memory_utilization)
        return (self._machine.memory_bytes - self._host_tier_bytes) // ranks

    def _plan(self, ranks: int, memory_bytes: int) -> MemoryPlan:
        return plan_memory(
            self._config,
            self._options,
            memory_bytes,
            widened=self._options.kernels == "reference" and not self._machine.is_gpu,
            gpu=self._machine.is_gpu,
            ranks=ranks,
            threads=max(1, self._threads // ranks),
        )
