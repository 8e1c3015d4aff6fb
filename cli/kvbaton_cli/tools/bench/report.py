"""Results as JSON, as a table and as a plot."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.load import Run
from kvbaton_cli.tools.bench.workloads import Result

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_TITLES = {"first_token_ms": "First token, ms", "token_gap_ms": "Token gap, ms"}


def _times_ms(run: Run) -> dict[str, list[float]]:
    good = [each for each in run.outcomes if not each.error]
    return {
        "first_token_ms": sorted(1000 * each.first_token_s for each in good),
        "token_gap_ms": sorted(1000 * gap_s for each in good for gap_s in each.gaps_s),
    }


def _percentiles(sorted_times: list[float]) -> dict[str, float]:
    """By the nearest rank, so each is a time that was measured."""
    if not sorted_times:
        return {}
    return {
        name: sorted_times[math.ceil(share * len(sorted_times)) - 1]
        for name, share in _PERCENTILES.items()
    }


def summarize(result: Result, targets: Targets) -> dict[str, Any]:
    """One workload's part of the JSON file, from which the table is made too."""
    run = result.run
    percentiles = {kind: _percentiles(times) for kind, times in _times_ms(run).items()}
    return {
        "figure": result.figure,
        "unit": result.unit,
        "requests": len(run.outcomes),
        "errors": Counter(each.error for each in run.outcomes if each.error),
        "share_within_targets": run.share_within(targets),
        "share_of_prompts_cached": run.total("cached_tokens") / max(run.total("prompt_tokens"), 1),
        **percentiles,
    }


def table(summaries: dict[str, dict[str, Any]]) -> Table:
    made = Table(Column(no_wrap=True), *summaries, box=None)

    def row(title: str, cells: list[str]) -> None:
        made.add_row(title, *cells)

    columns = summaries.values()
    row("Figure", [f"{each['figure']:,.2f}" for each in columns])
    row("", [each["unit"] for each in columns])
    row("Requests, failed", [f"{each['requests']}, {each['errors'].total()}" for each in columns])
    row("Within the targets", [f"{each['share_within_targets']:.0%}" for each in columns])
    row("Prompt tokens cached", [f"{each['share_of_prompts_cached']:.0%}" for each in columns])
    for kind, title in _TITLES.items():
        for percentile in _PERCENTILES:
            cells = [f"{each[kind][percentile]:,.0f}" if each[kind] else "" for each in columns]
            row(f"{title}, {percentile}", cells)
    return made


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (kind, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        for number, (name, result) in enumerate(results.items()):
            if times := _times_ms(result.run)[kind]:
                axes.ecdf(times, label=name, color=f"C{number}")
        axes.set(xlabel=title, ylabel="Share at or below", xscale="log")
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path)
