"""The flags that only `plan` has."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.tools.flags import Divide, Trace

MAX_FLEET_SIZE = 1024


def parse_fleet_sizes(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip(" ,"))
    sizes = [int(word) for word in words if re.fullmatch(r"[0-9]{1,4}", word)]
    if (
        len(sizes) < len(words)
        or len(sizes) > 32
        or not 2 <= min(sizes) <= max(sizes) <= MAX_FLEET_SIZE
    ):
        raise typer.BadParameter(
            f"it needs up to 32 numbers from 2 to {MAX_FLEET_SIZE}, as in 8,16"
        )
    return sizes


def _check_fleet_sizes(text: str) -> str:
    parse_fleet_sizes(text)
    return text


@dataclass(frozen=True)
class MachineFlags:
    gpu: Annotated[
        str | None,
        flag(
            "gpu",
            "The card, such as H100, H200 or L40S.",
            show_default="every known card",
            metavar="NAME",
        ),
    ] = None
    gpu_memory_gib: Annotated[
        float | None,
        flag(
            "gpu-memory-gib",
            "The memory of a card that is not known by name.",
            min=1,
            max=1 << 16,
            metavar="GIB",
        ),
    ] = None
    memory_gib: Annotated[
        float | None,
        flag(
            "memory-gib",
            "The memory of a worker on a CPU.",
            min=0.1,
            max=1 << 20,
            show_default="with --device cpu, what this host has free",
            metavar="GIB",
        ),
    ] = None


@dataclass(frozen=True)
class LoadFlags:
    profile: Annotated[
        Path | None, flag("profile", "One worker's step times, from `kvbaton profile`.")
    ] = None
    rate: Annotated[
        float | None,
        flag(
            "rate",
            "The requests per second to plan for.",
            min=0.001,
            max=1e6,
            show_default="the trace's busiest minute",
        ),
    ] = None
    trace: Trace = None
    divide: Divide = 1
    prompt_tokens: Annotated[
        int | None,
        flag(
            "prompt-tokens",
            "Each prompt's length, without --trace.",
            min=1,
            max=1 << 24,
            metavar="TOKENS",
        ),
    ] = None
    output_tokens: Annotated[
        int | None,
        flag(
            "output-tokens",
            "Each reply's length, without --trace.",
            min=1,
            max=1 << 24,
            metavar="TOKENS",
        ),
    ] = None
    prefix_hit_rate: Annotated[
        float,
        flag(
            "prefix-hit-rate",
            "The share of prompt tokens that are cached, from 0 to 1.",
            min=0,
            max=1,
            metavar="SHARE",
        ),
    ] = 0
    transfer_gbps: Annotated[
        float | None,
        flag(
            "transfer-gbps",
            "The speed at which a rank transfers KV, in Gbit/s.",
            min=0.01,
            max=1e5,
            show_default="200 on a GPU, 10 on a CPU",
        ),
    ] = None
    fleet_sizes: Annotated[
        str,
        flag(
            "fleet-sizes",
            "The numbers of workers at which to compare split and mixed fleets.",
            callback=_check_fleet_sizes,
            metavar="N,...",
        ),
    ] = "2,4,8,16,32,64"
