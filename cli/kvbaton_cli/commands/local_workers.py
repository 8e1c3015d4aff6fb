"""Which workers `serve` starts, and how it divides the host's memory among their ranks."""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton.models.adapters.targets import Targets
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import adapter_capacity, plan_memory
from kvbaton.models.precision import VALUE_BYTES, choose_precision
from kvbaton.models.shard import Shard
from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.model_flags import parse_lora_module


def count_workers(
    given: dict[str, int | None], data_parallel_size: int | None, flags: WorkerFlags
) -> dict[str, int | None]:
    """Returns the number of workers of each role. vLLM's flags take the GPUs that they do there."""
    if any(count is not None for count in given.values()):
        if (data_parallel_size or 1) > 1:
            raise SetupError("give either --data-parallel-size, or --prefill, --decode and --mixed")
        return given
    if data_parallel_size and data_parallel_size > 1:
        if flags.enable_expert_parallel:
            num_ranks = data_parallel_size * flags.num_ranks("mixed")
            raise SetupError(
                "data-parallel workers do not share their experts; to spread those over the same "
                f"GPUs, use --tensor-parallel-size {num_ranks} in place of --data-parallel-size"
            )
        return {"mixed": data_parallel_size}
    # A model that was sized for those GPUs may not fit on them twice.
    if flags.wants_gpu and (flags.tensor_parallel_size or data_parallel_size):
        return {"mixed": 1}
    return {"prefill": 1, "decode": 1}


def name_workers(counts: dict[str, int | None]) -> dict[str, str]:
    """Each worker's role, by a name for messages, such as "decode 2"."""
    roles = {f"{role} {i + 1}": role for role, count in counts.items() for i in range(count or 0)}
    if not roles:
        raise SetupError("there are no workers; raise --prefill, --decode or --mixed")
    return roles


def num_local_ranks(flags: WorkerFlags, role: str) -> int:
    """On Ray, only a worker's leading rank is sure to run on this host."""
    return 1 if flags.ray_address else flags.num_ranks(role)


def num_ranks_on_host(roles: Iterable[str], flags: WorkerFlags) -> int:
    return sum(num_local_ranks(flags, role) for role in roles)


def memory_per_rank(
    configs: list[ModelConfig], roles: Collection[str], flags: WorkerFlags, common: CommonFlags
) -> list[int]:
    """Gives the ranks of each model room for its weights, and an equal share of the rest.

    Each rank plans as if its weights were its own, so what sharing saves is granted on top.
    """
    num_ranks = num_ranks_on_host(roles, flags)
    if flags.wants_gpu or flags.kernels == "reference":
        return [host.memory_bytes() // (num_ranks * len(configs))] * len(configs)
    num_copies = 0.0  # on this host, as the workers' plans count them
    num_real_copies = 0.0  # workers with the same number of ranks have one between them
    for ranks_of_worker, num_workers in Counter(map(flags.num_ranks, roles)).items():
        local_share = 1 / ranks_of_worker if flags.ray_address else 1
        num_copies += num_workers * local_share
        num_real_copies += local_share
    options = dataclasses.replace(flags.model_options(common), kv_cache_tokens=None)
    sizes = [plan_memory(config, options, sys.maxsize).weight_bytes for config in configs]
    spare_bytes = (host.memory_bytes() - num_real_copies * sum(sizes)) / len(configs)
    return [int(spare_bytes + num_copies * size) // num_ranks for size in sizes]


def check_model_fits(
    config: ModelConfig,
    roles: Iterable[str],
    rank_memory_bytes: int,
    flags: WorkerFlags,
    common: CommonFlags,
) -> None:
    """Raises SetupError if the model cannot be sharded, or needs more memory."""
    for role in dict.fromkeys(roles):
        num_ranks = flags.num_ranks(role)
        Shard(0, num_ranks).check(config.architecture)
        if not flags.wants_gpu:
            plan_memory(config, flags.model_options(common), rank_memory_bytes, ranks=num_ranks)


def check_adapters_fit(configs: list[ModelConfig], flags: WorkerFlags, common: CommonFlags) -> None:
    """Raises SetupError if one of --lora-modules is too large for the workers of every model."""
    for module in map(parse_lora_module, common.lora_modules or []):
        files = PeftAdapter.find(module.path, module.revision)
        needs_mib = [_adapter_mib_needed(files, config, flags, common) for config in configs]
        needs_mib_of_bases = [mib for mib in needs_mib if mib is not None]
        if needs_mib_of_bases and min(needs_mib_of_bases) > 0:
            raise SetupError(
                f"the adapter {module.name!r} is larger than a worker's memory for adapters; "
                f"raise --lora-cache-mib to {min(needs_mib_of_bases)} or more"
            )


def _adapter_mib_needed(
    files: PeftAdapter, config: ModelConfig, flags: WorkerFlags, common: CommonFlags
) -> int | None:
    """Returns 0 if the adapter fits as it is, and None if it does not suit this model."""
    targets = Targets(config.graph)
    updates = files.updates(targets, interleaves_experts=config.family.interleaves_experts)
    try:
        num_values = targets.num_values({update.module: update.rank for update in updates})
    except SetupError:
        return None  # the router chooses the base model, and says why if there is none
    options = flags.model_options(common)
    widened = flags.kernels == "reference"
    dtype = choose_precision(config, options, gpu=flags.wants_gpu, widened=widened).dtype
    if num_values <= adapter_capacity(targets, options, dtype):
        return 0
    return math.ceil(num_values * VALUE_BYTES[dtype] / (1 << 20))
