"""Takes `plan` from its flags to its outputs: first the memory, and then the fleet."""

import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from rich.console import Console

from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.targets import Targets
from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.settings import tier_settings
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.outputs import check_writable, write_file
from kvbaton_cli.tools.plan import report
from kvbaton_cli.tools.plan.flags import LoadFlags, MachineFlags, parse_fleet_sizes
from kvbaton_cli.tools.plan.fleet_plot import plot_fleet
from kvbaton_cli.tools.plan.helm import helm_values
from kvbaton_cli.tools.plan.memory import (
    CARDS,
    GPUS_OF_A_HOST,
    UNFORKED_EXTRA_BYTES,
    Fit,
    Machine,
    MemoryPlanner,
    find_card,
    reserved_bytes,
)
from kvbaton_cli.tools.plan.profile import Profile, read_profile
from kvbaton_cli.tools.plan.sizing import plan_fleet
from kvbaton_cli.tools.plan.step_times import fit_step_times
from kvbaton_cli.tools.plan.worker_model import WorkerModel
from kvbaton_cli.tools.plan.workload import Workload, peak_rate, share_of_repeated_prefixes

_GIB = 1 << 30
_MAX_TRACE_REQUESTS = 200_000
_GPU_TRANSFER_GBPS = 200
_CPU_TRANSFER_GBPS = 10
_MAX_FIT_ERROR = 0.2


class Outputs(NamedTuple):
    json: Path | None
    plot: Path | None
    helm_values: Path | None


def run_plan(
    model: str,
    machine_flags: MachineFlags,
    load: LoadFlags,
    outputs: Outputs,
    common: CommonFlags,
    flags: WorkerFlags,
) -> None:
    """Raises SetupError if the model does not fit, or if no fleet meets the targets."""
    machines = _machines(machine_flags, flags)
    _check_flags(machines, load, outputs, common)
    profile = read_profile(load.profile) if load.profile else None
    config = ModelConfig.read(Checkpoint.find(model, common.revision, common.hf_overrides))
    given_ranks = _given_ranks(flags, profile)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=200)

    host_tier_bytes = tier_settings(flags).host_bytes
    threads = flags.threads_per_rank(1)  # of the whole worker
    if flags.threads:
        threads *= max(given_ranks, default=1)
    fits: list[Fit] = []
    notes: list[str] = []
    for machine in machines:
        planner = MemoryPlanner(
            config, flags.model_options(common), machine, threads, host_tier_bytes
        )
        own_fits, own_notes = _plan_memory(planner, machine, given_ranks, len(machines) == 1)
        fits += own_fits
        notes += own_notes
    if host_tier_bytes:
        notes.append(report.describe_host_tier(host_tier_bytes, is_gpu=machines[0].is_gpu))
    console.print(f"Memory for {model}, in GiB for each rank:\n", report.memory_table(fits))
    for note in notes:
        console.print(f"\n{note}")
    result: dict[str, Any] = {"model": model, "memory": list(map(report.fit_as_json, fits))}

    problem = _why_it_does_not_fit(fits, given_ranks if len(machines) == 1 else [])
    if profile and not problem:
        fit = next(each for each in fits if each.ranks == profile.ranks)
        result |= _plan_workers(console, model, fit, profile, load, outputs, common, flags)
        problem = None if "helm_values" in result else "no fleet meets the targets"
    if outputs.json:
        write_file(outputs.json, json.dumps(result, indent=2) + "\n")
    if problem:
        raise SetupError(problem)


def _machines(given: MachineFlags, flags: WorkerFlags) -> list[Machine]:
    if flags.device == "cpu" or given.memory_gib:
        if given.gpu or given.gpu_memory_gib or flags.device == "cuda":
            raise SetupError("--device cpu and --memory-gib are for a CPU; leave out the GPU")
        memory_bytes = int(given.memory_gib * _GIB) if given.memory_gib else host.memory_bytes()
        return [Machine("CPU", memory_bytes, is_gpu=False)]
    if given.gpu_memory_gib:
        name = given.gpu or f"{given.gpu_memory_gib:g} GiB GPU"
        return [Machine(name, int(given.gpu_memory_gib * _GIB))]
    return [find_card(name) for name in ([given.gpu] if given.gpu else CARDS)]


def _check_flags(
    machines: list[Machine], load: LoadFlags, outputs: Outputs, common: CommonFlags
) -> None:
    lengths = (load.prompt_tokens, load.output_tokens)
    if not load.profile:
        if load.rate or load.trace or any(lengths) or outputs.plot or outputs.helm_values:
            raise SetupError("to plan the workers it needs --profile, from `kvbaton profile`")
    elif len(machines) > 1:
        raise SetupError("say what the profile ran on: --gpu, --gpu-memory-gib or --device cpu")
    elif load.trace and any(lengths):
        raise SetupError("give either --trace, or --prompt-tokens and --output-tokens")
    elif not (load.trace or (load.rate and all(lengths))):
        raise SetupError("--profile needs --trace, or --rate, --prompt-tokens and --output-tokens")
    if not math.isfinite(common.first_token_target + common.token_gap_target):
        raise SetupError("--first-token-target and --token-gap-target must be numbers of seconds")
    if outputs.plot and outputs.plot.suffix.lower() != ".svg":
        raise SetupError("--plot needs a name that ends in .svg")
    for path in filter(None, outputs):
        check_writable(path)


def _given_ranks(flags: WorkerFlags, profile: Profile | None) -> list[int]:
    """The numbers of ranks that the flags or the profile ask for, if any."""
    is_given = flags.tensor_parallel_size or flags.prefill_tp or flags.decode_tp
    by_flags = sorted({flags.num_ranks("prefill"), flags.num_ranks("decode")}) if is_given else []
    if profile is None:
        return by_flags
    if by_flags and by_flags != [profile.ranks]:
        raise SetupError(
            f"the profile is of a worker with --tensor-parallel-size {profile.ranks}, and says "
            "nothing of the steps with other ranks; measure those, or leave out the flag"
        )
    return [profile.ranks]


def _plan_memory(
    planner: MemoryPlanner, machine: Machine, given_ranks: list[int], in_detail: bool
) -> tuple[list[Fit], list[str]]:
    """Returns the rows of the table, and the sentences to follow it."""
    if not machine.is_gpu:  # its ranks share one memory, so more of them do not help
        fits = [planner.fit(ranks) for ranks in given_ranks or [1]]
        reserved = [f"{reserved_bytes(fit) / _GIB:.2f} GiB" for fit in fits if fit.plan]
        note = (
            f"That is under `serve`. In a pod a rank holds {UNFORKED_EXTRA_BYTES / _GIB:.2f} GiB "
            f"more, and with its margin it must be given {' or '.join(reserved)}."
        )
        return fits, [note] if reserved else []
    if not in_detail:
        return [planner.fit(ranks) for ranks in given_ranks] or planner.fewest_ranks(), []
    fewest = planner.fewest_ranks()
    fits = [planner.fit(ranks) for ranks in given_ranks]
    if not fewest[0].plan:
        return fits or fewest, []
    others = fewest if given_ranks else fewest + planner.usual_ranks_from(fewest[0].ranks)
    by_ranks = {fit.ranks: fit for fit in others + fits}
    return [by_ranks[ranks] for ranks in sorted(by_ranks)], [report.describe_fewest(fewest)]


def _why_it_does_not_fit(fits: list[Fit], required_ranks: list[int]) -> str | None:
    failures = [fit for fit in fits if not fit.plan]
    required = [fit for fit in failures if fit.ranks in required_ranks]
    if not required and len(failures) < len(fits):
        return None
    fit = (required or failures)[-1]
    return f"the model does not fit on {fit.ranks} x {fit.machine.name}: {fit.problem}"


def _plan_workers(
    console: Console,
    model: str,
    fit: Fit,
    profile: Profile,
    load: LoadFlags,
    outputs: Outputs,
    common: CommonFlags,
    flags: WorkerFlags,
) -> dict[str, Any]:
    """Prints and plots the fleet's plan. Its JSON has values for Helm if a fleet was found."""
    assert fit.plan is not None
    machine = fit.machine
    entries, rate, num_too_long = _requests(load, fit.plan)
    gbps = load.transfer_gbps or (_GPU_TRANSFER_GBPS if machine.is_gpu else _CPU_TRANSFER_GBPS)
    worker = WorkerModel(
        step_times=fit_step_times(profile, fit.plan.costs),
        memory=fit.plan,
        workload=Workload(entries, load.prefix_hit_rate),
        targets=Targets(common.first_token_target, common.token_gap_target),
        transfer_bytes_per_s=gbps * 1e9 / 8 * (fit.ranks if machine.is_gpu else 1),
        overlaps=flags.overlap and not flags.speculative_tokens,
    )
    plan = plan_fleet(worker, rate, parse_fleet_sizes(load.fleet_sizes))
    source = f"{load.profile} ({profile.note})" if profile.note else load.profile
    console.print(f"\nThe steps are those of {source}. The plan holds only for that hardware.")
    for part in report.fleet_report(worker, plan, fit.ranks, "GPUs" if machine.is_gpu else "Ranks"):
        console.print(part)
    caveats = _caveats(worker, profile, num_too_long)
    if machine.is_gpu and fit.ranks > GPUS_OF_A_HOST:
        caveats.append(f"a pod needs all {fit.ranks} GPUs in one host. Across hosts, use Ray.")
    if flags.kv_offload_dir:
        caveats.append("for the disk tier, give the chart a volume in prefixCache.disk.volume.")
    for caveat in caveats:
        console.print(f"\nNote: {caveat}")
    if outputs.plot:
        subject = f"{Path(model).name}, with {fit.ranks} x {machine.name} for each worker"
        write_file(outputs.plot, plot_fleet(worker, plan, subject))

    result = {"fleet": report.fleet_as_json(plan), "notes": caveats}
    if plan.choice is None:
        return result
    values = helm_values(model, common, flags, fit, plan.choice.fleet)
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=None)
    console.print(f"\nValues for the Helm chart:\n\n{text}", end="")
    if outputs.helm_values:
        write_file(outputs.helm_values, text)
    return result | {"helm_values": values}


def _requests(load: LoadFlags, memory: MemoryPlan) -> tuple[list[Entry], float, int]:
    """The lengths, the rate, and how many requests a router would refuse as too long."""
    num_too_long = 0
    if load.trace:
        read = read_trace(load.trace, _MAX_TRACE_REQUESTS, load.divide, sys.maxsize)
        entries = [
            each for each in read if each.prompt_tokens + each.output_tokens <= memory.max_len
        ]
        num_too_long = len(read) - len(entries)
        if not entries:
            raise SetupError(f"{load.trace} has no request of up to {memory.max_len:,} tokens")
    else:
        entries = [Entry(load.prompt_tokens or 0, load.output_tokens or 0)]
        if (length := entries[0].prompt_tokens + entries[0].output_tokens) > memory.max_len:
            raise SetupError(
                f"a request has {length:,} tokens, and a worker holds at most {memory.max_len:,}"
            )
    rate = load.rate or peak_rate(entries)
    if rate is None:
        raise SetupError(f"the requests in {load.trace} all have the same time; give --rate")
    return entries, rate, num_too_long


def _caveats(worker: WorkerModel, profile: Profile, num_too_long: int) -> list[str]:
    caveats = []
    num_requests = len(worker.workload.entries) + num_too_long
    if num_too_long:
        caveats.append(
            f"{num_too_long:,} of the trace's {num_requests:,} requests have over "
            f"{worker.memory.max_len:,} tokens. This fleet would refuse them, so they are left out."
        )
    sizes = [
        (profile.weight_bytes, worker.memory.weight_bytes),
        (profile.block_bytes, worker.memory.block_bytes),
    ]
    if any(measured and measured != planned for measured, planned in sizes):
        caveats.append(
            "the profile's worker had weights or KV of another size, so these figures may be far "
            "off. Plan with its model and flags, or measure again."
        )
    if worker.step_times.worst_error > _MAX_FIT_ERROR:
        caveats.append(
            f"a step of the profile is {worker.step_times.worst_error:.0%} off the curve through "
            "them all. Measure again on an idle machine."
        )
    repeated = share_of_repeated_prefixes(worker.workload.entries)
    if repeated >= 0.01 and not worker.workload.cached_share:
        caveats.append(
            f"{repeated:.0%} of the trace's prompt tokens repeat an earlier prefix. The plan "
            "counts on none being cached, unless --prefix-hit-rate says so."
        )
    if num_requests == _MAX_TRACE_REQUESTS:
        caveats.append(f"only the trace's first {_MAX_TRACE_REQUESTS:,} requests were read.")
    return caveats
