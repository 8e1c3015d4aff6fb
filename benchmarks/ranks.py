"""One worker on 1, 2 and 3 ranks: each rank's memory, and what the collectives add to a step."""

import argparse
import statistics

import psutil

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.models.config import ModelConfig
from kvbaton_cli.tools.bench.load import request

_POOL_TOKENS = 16384


def _measure(model: str, ranks: int) -> tuple[float, float, float]:
    """The largest rank's MiB (PSS), and milliseconds for a decode step and for a prompt of 512."""
    flags = ("--mixed=1", f"--decode-tp={ranks}", f"--kv-cache-tokens={_POOL_TOKENS}")
    with Server(model, *flags) as server:
        prompts = [completed(server.client, request(512, 1)) for _ in range(3)]
        prompt_s = statistics.median(each.choices[0].times[0] - each.sent_at for each in prompts)
        step_s = statistics.median(completed(server.client, request(128, 64)).choices[0].gaps_s())
        pids = server.workers()[0]["rank_pids"]
        memory = [psutil.Process(pid).memory_full_info() for pid in pids]
    return max(each.pss for each in memory) / 2**20, step_s * 1e3, prompt_s * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    gathers = 4 * ModelConfig.read(Checkpoint.find(model)).architecture.num_hidden_layers + 2
    print(f"{host.cores()} cores, shared out; {gathers} gathers in a step")
    figures = {ranks: _measure(model, ranks) for ranks in (1, 2, 3)}
    for ranks, (mib, step_ms, prompt_ms) in figures.items():
        added_ms = step_ms - figures[1][1]
        print(
            f"{ranks} ranks: {mib:,.0f} MiB each; a step {step_ms:.1f} ms, of which collectives "
            f"{added_ms:.1f} ({added_ms / gathers:.2f} each); a prompt of 512 {prompt_ms:,.0f} ms"
        )


if __name__ == "__main__":
    main()
