"""Finds flags that are valid alone, but cannot work or have no effect together.

A flag that has no effect gets only a warning, since one set of variables or of the chart's values
may be meant for several kinds of process. A flag counts as given if it differs from its default.
"""

import logging
from collections.abc import Collection

from kvbaton.errors import SetupError
from kvbaton_cli.commands.flags import CommonFlags, RouterFlags, WorkerFlags
from kvbaton_router.supervision.placement import Placement

log = logging.getLogger(__name__)


def check_router_flags(flags: RouterFlags, *, has_store: bool) -> None:
    if not has_store:
        limits = ("store_retention_days", "store_max_response_mib", "store_max_tenant_mib")
        _warn_if_given(flags, *limits, when="without --store")


def check_worker_flags(flags: WorkerFlags, common: CommonFlags, roles: Collection[str]) -> None:
    """`roles` are those of the workers that get these flags."""
    if not flags.kv_offload_dir:
        _warn_if_given(flags, "kv_offload_gib", when="without --kv-offload-dir")
    if all(flags.num_ranks(role) == 1 for role in roles):
        _warn_if_given(flags, "enable_expert_parallel", when="with one rank for each worker")
    if not flags.wants_gpu:
        _warn_if_given(flags, "gpu_memory_utilization", "numerics", when="on a CPU")
    if flags.wants_gpu and not flags.model_options(common).enable_lora:
        sizes = ("max_loras", "max_lora_rank", "lora_cache_mib")
        _warn_if_given(flags, *sizes, when="on a GPU without --enable-lora")
    elif flags.lora_cache_mib:
        _warn_if_given(flags, "max_lora_rank", when="with --lora-cache-mib")


def check_fleet_flags(router: RouterFlags, worker: WorkerFlags, roles: Collection[str]) -> None:
    """For a command that starts both a router and its workers. Raises SetupError."""
    if router.audit_rate and (inexact_flag := _inexact_flag(worker)):
        raise SetupError(
            f"--audit-rate cannot work with {inexact_flag}, whose results vary with the batch; "
            "leave one of them out"
        )
    has_prefill = "prefill" in roles
    has_decode = "decode" in roles or "mixed" in roles
    if not has_prefill:
        _warn_if_given(worker, "prefill_tp", when="without prefill workers")
    if not has_decode:
        _warn_if_given(worker, "decode_tp", when="without decode or mixed workers")
    if router.placement is Placement.SPLIT and not (has_prefill and has_decode):
        _warn_if_given(router, "placement", when="unless there are prefill and decode workers")
    if worker.threads:
        _warn_if_given(worker, "cores", when="with a fixed number of --threads")


def _inexact_flag(flags: WorkerFlags) -> str | None:
    if flags.kernels == "reference":
        return "--kernels reference"
    if flags.numerics == "fast" and flags.wants_gpu:
        return "--numerics fast"
    return None


def _warn_if_given(flags: RouterFlags | WorkerFlags, *fields: str, when: str) -> None:
    for field in fields:
        if getattr(flags, field) != getattr(type(flags), field):
            log.warning("--%s has no effect %s", field.replace("_", "-"), when)
