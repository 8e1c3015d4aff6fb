"""The chart's values for a planned fleet."""

import dataclasses
import json
import math
from typing import Any

from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.model_flags import parse_lora_module
from kvbaton_cli.tools.plan.goodput import Fleet
from kvbaton_cli.tools.plan.memory import Fit, reserved_bytes

# The workers' flags that are not passed as arguments. The chart has a value for most of them.
_MODEL_VALUES = {
    "kv_dtype": "kvDtype",
    "activation_dtype": "activationDtype",
    "enable_lora": "enableLora",
}
_RANKS = ("tensor_parallel_size", "prefill_tp", "decode_tp")
_TIERS = ("kv_host_gib", "kv_offload_dir", "kv_offload_gib")
_NOT_ARGUMENTS = {*_MODEL_VALUES, *_RANKS, *_TIERS, "enable_expert_parallel", "device", "cores"}
# For each GPU, as in the chart's examples.
_CPUS = 4
_MEMORY_GIB = 16


def helm_values(
    model: str,
    common: CommonFlags,
    flags: WorkerFlags,
    fit: Fit,
    fleet: Fleet,
) -> dict[str, Any]:
    """They hold the plan's flags too, since other flags would give another plan."""
    changed = {
        name: value
        for name, value in dataclasses.asdict(flags).items()
        if value != getattr(WorkerFlags, name)
    }
    model_values = _model_values(model, common)
    model_values |= {key: changed[name] for name, key in _MODEL_VALUES.items() if name in changed}
    values: dict[str, Any] = {
        "model": model_values,
        "targets": {
            "firstTokenSeconds": common.first_token_target,
            "tokenGapSeconds": common.token_gap_target,
        },
    }

    arguments = [
        _argument(name, value) for name, value in changed.items() if name not in _NOT_ARGUMENTS
    ]
    workers = {"args": arguments, "expertParallel": flags.enable_expert_parallel}
    if any(workers.values()):
        values["workers"] = {key: value for key, value in workers.items() if value}
    if prefix_cache := _prefix_cache_values(flags):
        values["prefixCache"] = prefix_cache
    if fleet.prefill:
        values["router"] = {"args": ["--placement=split"]}
    for role, replicas in fleet._asdict().items():
        values[role] = {"replicas": replicas}
        if replicas:
            values[role] |= {"ranks": fit.ranks, "resources": _resources(fit, flags)}
    return values


def _model_values(model: str, common: CommonFlags) -> dict[str, Any]:
    adapters = map(parse_lora_module, common.lora_modules or [])
    values = {
        "name": model,
        "revision": common.revision,
        "servedName": common.served_model_name,
        "maxLen": common.max_model_len,
        "hfOverrides": json.loads(common.hf_overrides or "{}"),
        "adapters": {
            each.name: {"path": each.path, "revision": each.revision}
            if each.revision
            else each.path
            for each in adapters
        },
    }
    return {key: value for key, value in values.items() if value}


def _prefix_cache_values(flags: WorkerFlags) -> dict[str, Any]:
    """A pod's disk tier is on a volume, which a folder's name does not tell."""
    values: dict[str, Any] = {}
    if flags.kv_host_gib:
        values["hostGiB"] = flags.kv_host_gib
    if flags.kv_offload_dir:
        values["disk"] = {"sizeGiB": flags.kv_offload_gib}
    return values


def _argument(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _resources(fit: Fit, flags: WorkerFlags) -> dict[str, Any]:
    ranks = fit.ranks
    if fit.machine.is_gpu:
        gib = _MEMORY_GIB * ranks + math.ceil(flags.kv_host_gib)
        requests = {"cpu": _CPUS * ranks, "memory": f"{gib}Gi"}
        return {"requests": requests, "limits": {"nvidia.com/gpu": ranks}}
    mib = math.ceil(ranks * reserved_bytes(fit) / (1 << 20))
    return {"requests": {"cpu": ranks * flags.threads_per_rank(ranks), "memory": f"{mib}Mi"}}
