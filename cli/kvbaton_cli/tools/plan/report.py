"""A plan as text for people, and as JSON."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rich.console import RenderableType
from rich.table import Column, Table

from kvbaton_cli.tools.plan.memory import Fit, RankUse, reserved_bytes
from kvbaton_cli.tools.plan.sizing import MAX_WORKERS, Comparison, FleetPlan, SizedFleet
from kvbaton_cli.tools.plan.worker_model import WorkerModel

_GIB = 1 << 30


def memory_table(fits: Sequence[Fit]) -> Table:
    figures = ("Weights", "KV pool", "The rest", "Total", "Tokens of KV", "Longest sequence")
    table = _table("Device", "Ranks", *figures)
    for fit in fits:
        if fit.plan is None:
            table.add_row(fit.machine.name, str(fit.ranks), "does not fit")
            continue
        use = RankUse.of(fit)
        sizes = [f"{each / _GIB:.2f}" for each in (*use, sum(use))]
        tokens = [f"{each:,}" for each in (fit.plan.pool_tokens, fit.plan.max_len)]
        table.add_row(fit.machine.name, str(fit.ranks), *sizes, *tokens)
    return table


def describe_fewest(fewest: Sequence[Fit]) -> str:
    """`fewest` is what `MemoryPlanner.fewest_ranks` gives, for a model that fits."""
    first, last = fewest[0], fewest[-1]
    assert first.plan is not None
    if first.holds_context:
        return f"The fewest ranks: {first.ranks}."
    text = (
        f"The fewest ranks: {first.ranks}, with room for a sequence of {first.plan.max_len:,} of "
        f"the context's {first.plan.context:,} tokens."
    )
    return f"{text} A whole one needs {last.ranks}." if last.holds_context else text


def describe_host_tier(size_bytes: int, *, is_gpu: bool) -> str:
    size = f"{size_bytes / _GIB:g} GiB"
    if is_gpu:
        return f"Each worker also needs {size} of its host's memory for --kv-host-gib."
    return f'"The rest" includes --kv-host-gib, which is {size} for all ranks of a worker together.'


def fit_as_json(fit: Fit) -> dict[str, Any]:
    described = {"device": fit.machine.name, "ranks": fit.ranks, "fits": fit.plan is not None}
    if fit.plan is None:
        return described | {"problem": fit.problem}
    use = RankUse.of(fit)
    return described | {
        "weight_bytes": use.weights,
        "kv_pool_bytes": use.kv_pool,
        "other_bytes": use.rest,
        "total_bytes": sum(use),
        "reserved_bytes": reserved_bytes(fit),
        "host_tier_bytes": fit.host_tier_bytes,
        "kv_tokens": fit.plan.pool_tokens,
        "longest_sequence": fit.plan.max_len,
    }


def describe_load(worker: WorkerModel, rate: float) -> str:
    entries, targets = worker.workload.entries, worker.targets
    prompt_tokens = fmean(each.prompt_tokens for each in entries)
    output_tokens = fmean(each.output_tokens for each in entries)
    return (
        f"{rate_text(rate)} requests/s of {prompt_tokens:,.0f} tokens in and {output_tokens:,.0f} "
        f"out, with targets of {targets.first_token_s:g} s to the first token and "
        f"{1000 * targets.token_gap_s:g} ms between tokens"
    )


def fleet_report(
    worker: WorkerModel, plan: FleetPlan, ranks: int, unit: str
) -> list[RenderableType]:
    """`unit` is what a rank takes, in the plural."""
    layouts = _table("Layout", "Workers", unit, "Goodput")
    reasons = []
    for name, sized in (("Mixed", plan.mixed), ("Split", plan.split)):
        if sized:
            num_ranks = ranks * sized.fleet.num_workers
            layouts.add_row(name, str(sized.fleet), str(num_ranks), rate_text(sized.goodput))
            reasons.append(f"{name}: {sized.reason}.")
        else:
            layouts.add_row(name, "none")
            reasons.append(f"{name}: {why_none(worker, is_split=name == 'Split')}.")
    sizes = _table("Workers", unit, "Mixed", "Split", "Best split", "Split / mixed")
    for each in plan.comparisons:
        sizes.add_row(
            str(each.num_workers),
            str(ranks * each.num_workers),
            rate_text(each.mixed_goodput),
            rate_text(each.split_goodput),
            str(each.split) if each.split_goodput else "",
            f"{each.split_goodput / each.mixed_goodput:.2f}" if each.mixed_goodput else "",
        )
    return [
        f"\nWorkers for {describe_load(worker, plan.rate)}:\n",
        layouts,
        "\n" + "\n".join(reasons),
        "\nEstimated goodput: the requests/s at which 90% meet both targets.\n",
        sizes,
        f"\n{verdict(plan)}",
    ]


def verdict(plan: FleetPlan) -> str:
    choice, compared = plan.choice, plan.at_planned_size
    if choice is None:
        return "No fleet meets the targets."
    text = "Splitting pays" if choice is plan.split else "Splitting does not pay"
    if compared.mixed_goodput:
        ratio = compared.split_goodput / compared.mixed_goodput
        text += f": with {compared.num_workers} workers it has {ratio:.2f} times the goodput"
    if compared.splitting_pays and choice is not plan.split:
        text += ", but it needs more workers for its headroom"
    return f"{text}. Use {choice.fleet}."


def why_none(worker: WorkerModel, *, is_split: bool) -> str:
    """Says what makes a layout miss the targets, however many workers it has."""
    step_s, gap_s = worker.decode_step_s(1), worker.usable_gap_s
    decodes = worker.workload.mean_decode.decodes
    tenth = -1 - len(worker.prompt_sizes) // 10  # the shortest of the prompts that must not miss
    prefill_s = worker.prompt_sizes[tenth] * worker.prefill_s
    pause_s = worker.handoffs_s[tenth] + (worker.whole_steps_in_pause + 1) * step_s
    if decodes and step_s > gap_s:
        return f"one sequence's step takes {1000 * step_s:.3g} ms, too long for --token-gap-target"
    if prefill_s > 0.9 * worker.targets.first_token_s:
        return f"a long prompt's prefill takes {prefill_s:.2g} s, too long for --first-token-target"
    if decodes and is_split and pause_s > worker.targets.token_gap_s:
        return (
            f"a handoff pauses a stream for up to {1000 * pause_s:.0f} ms, "
            "too long for --token-gap-target"
        )
    return f"even {MAX_WORKERS:,} workers would miss the targets"


def fleet_as_json(plan: FleetPlan) -> dict[str, Any]:
    return {
        "rate": plan.rate,
        "mixed": _sized_as_json(plan.mixed),
        "split": _sized_as_json(plan.split),
        "splitting_pays": plan.split is not None and plan.choice is plan.split,
        "goodput": [_comparison_as_json(each) for each in plan.comparisons],
    }


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _sized_as_json(sized: SizedFleet | None) -> dict[str, Any] | None:
    if sized is None:
        return None
    return {**sized.fleet._asdict(), "goodput": sized.goodput, "reason": sized.reason}


def _comparison_as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "workers": comparison.num_workers,
        "mixed": comparison.mixed_goodput,
        "split": comparison.split_goodput,
        "prefill_workers": comparison.split.prefill,
        "decode_workers": comparison.split.decode,
    }


def _table(first: str, *others: str) -> Table:
    columns = [Column(title, justify="right", no_wrap=True) for title in others]
    return Table(Column(first, no_wrap=True), *columns, box=None, pad_edge=False)
