"""The `bench` command."""

import importlib.util
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton_cli.commands.flag_kinds import client_flag, flag
from kvbaton_cli.commands.flags import FirstTokenTarget, TokenGapTarget
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.bench import report, workloads
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.bench.workloads import FIXED, Result
from kvbaton_cli.tools.flags import ApiKey, Divide, Trace
from kvbaton_cli.tools.outputs import check_writable, write_file

_NAMES = ", ".join([*FIXED, "poisson", "replay", "goodput"])


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD...",
            help=f"Any of {_NAMES}. Default: the first four, whose loads are fixed.",
        ),
    ] = None,
    url: Annotated[
        str, flag("url", "The server's base URL.", metavar="URL")
    ] = "http://127.0.0.1:8000/v1",
    api_key: ApiKey = None,
    served_model_name: Annotated[
        str | None,
        client_flag(
            "served-model-name",
            "The model to send requests to.",
            show_default="the server's first",
            metavar="NAME",
        ),
    ] = None,
    trace: Trace = None,
    divide: Divide = 1,
    max_tokens: Annotated[
        int,
        flag(
            "max-tokens",
            "Skip the trace's requests that are longer than this.",
            min=2,
            metavar="TOKENS",
        ),
    ] = 8192,
    prompt_tokens: Annotated[
        int,
        flag(
            "prompt-tokens",
            "Each prompt's length for poisson and goodput, without --trace.",
            min=1,
            max=1 << 20,
            metavar="TOKENS",
        ),
    ] = 128,
    output_tokens: Annotated[
        int,
        flag(
            "output-tokens",
            "Each reply's length for poisson and goodput, without --trace.",
            min=1,
            metavar="TOKENS",
        ),
    ] = 128,
    requests: Annotated[
        int,
        flag(
            "requests",
            "The number of requests that poisson and replay send, and that goodput draws from.",
            min=1,
            max=100_000,
        ),
    ] = 100,
    rate: Annotated[
        float, flag("rate", "The requests per second that poisson sends.", min=0.001)
    ] = 1.0,
    speed: Annotated[
        float,
        flag(
            "speed",
            "How many times faster than the trace replay runs.",
            min=0.001,
            metavar="FACTOR",
        ),
    ] = 1.0,
    seconds: Annotated[
        float,
        flag("seconds", "How long goodput tries each rate.", min=1, max=3600, metavar="SECONDS"),
    ] = 60,
    precision: Annotated[
        float,
        flag(
            "precision", "The relative precision of goodput's search.", min=0.001, metavar="SHARE"
        ),
    ] = 0.05,
    first_token_target: FirstTokenTarget = Targets.first_token_s,
    token_gap_target: TokenGapTarget = Targets.token_gap_s,
    json_file: Annotated[
        Path | None, flag("json", "Also write the results to this JSON file.")
    ] = None,
    plot: Annotated[
        Path | None, flag("plot", "Draw the results to this .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Measure the speed of any OpenAI-compatible server.

    It streams completions for prompts of random token ids.
    """
    targets = Targets(first_token_target, token_gap_target)
    if trace:
        entries = read_trace(trace, requests, divide, max_tokens)
    else:
        entries = [Entry(prompt_tokens, output_tokens)] * requests
    known: dict[str, Callable[[Load], Result]] = FIXED | {
        "poisson": partial(workloads.poisson, entries=entries, rate=rate),
        "replay": partial(workloads.replay, entries=entries, speed=speed),
        "goodput": partial(
            workloads.goodput,
            entries=entries,
            targets=targets,
            seconds=seconds,
            precision=precision,
        ),
    }
    names = names or list(FIXED)
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"there is no workload {unknown[0]}; there are {_NAMES}")
    if "replay" in names and not trace:
        raise SetupError("replay needs --trace")
    _check_outputs(json_file, plot)

    client = CompletionsClient.at(url, api_key, served_model_name)
    warm_up = Load(client).closed([request(32, 4)], concurrency=1)
    workloads.require_success(warm_up)
    results = {name: _run(name, known[name], client) for name in names}
    summaries = {name: report.summarize(result, targets) for name, result in results.items()}
    Console(markup=False).print(report.table(summaries))
    for name, summary in summaries.items():
        for error, count in summary["errors"].most_common(3):
            print(f"{name}: {count} failed with {error[:200]!r}", file=sys.stderr)
    if json_file:
        write_file(json_file, json.dumps(summaries, indent=2) + "\n")
    if plot:
        report.plot(results, plot)


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Raises SetupError before the run if its results could not be written afterwards."""
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise SetupError("--plot needs a name that ends in .png, .svg or .pdf")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs the extra kvbaton[plot]; in a clone: pip install '.[plot]'")
    for path in filter(None, (json_file, plot)):
        check_writable(path)


def _run(name: str, workload: Callable[[Load], Result], client: CompletionsClient) -> Result:
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task(name)

        def on_progress(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        return workload(Load(client, on_progress))
