"""`kvbaton plan` beside real workers: its memory, and its goodput against `kvbaton bench`.

It exits with 1 if the memory is over 5% off, or the goodput over 20%. It needs an idle machine.
With SERVE_ON=cuda it checks a GPU's memory, and the goodput of one mixed worker there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from benchmarks.server import KVBATON, ON_GPU, Front, Process, Server
from benchmarks.table import Table, new_parser, progress, report
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.plan.memory import UNFORKED_EXTRA_BYTES

MEMORY_TOLERANCE, GOODPUT_TOLERANCE = 0.05, 0.2
_MEMORY_FLAGS = [
    [],
    ["--kv-cache-tokens=8192", "--kv-dtype=fp8"],
    ["--kv-cache-tokens=16384", "--dtype=float32", "--max-batch-tokens=2048"],
    ["--quantization=int8"],
]
# Each worker keeps to one core, as in a pod. Otherwise it would borrow the other's when idle.
_ONE_CORE = [] if ON_GPU else ["--threads=1"]
_LAYOUTS = {"mixed": ["--mixed=2"], "split": ["--placement=split"]}
# An empty variable counts as unset, so that a GPU's worker gets its usual sizes.
_USUAL_SIZES = {"KVBATON_KV_CACHE_TOKENS": "", "KVBATON_MAX_BATCH_TOKENS": ""}


def run_for_json(*arguments: object, output_flag: str = "--json", token: str = "") -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [*KVBATON, *map(str, arguments), f"{output_flag}={path}"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("KVBATON_")}
        done = subprocess.run(
            command,
            env=environment | {"KVBATON_CLUSTER_TOKEN": token},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"kvbaton {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return json.loads(path.read_text())


def measure_profile(server: Front, *flags: str) -> Any:
    ports = (f"--port={server.client.port}", f"--admin-port={server.admin_port}")
    return run_for_json("profile", *ports, *flags, output_flag="--output", token=server.token)


def resident_bytes(pid: int) -> int:
    """Shared pages count in full."""
    return int(psutil.Process(pid).memory_info().rss)


def _gpu_bytes(field: str) -> int:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query, text=True)) << 20


def _device_flag() -> str:
    return f"--gpu-memory-gib={_gpu_bytes('memory.total') / 2**30}" if ON_GPU else "--device=cpu"


def _ratio(name: str, planned: float, measured: float) -> float:
    progress(f"{name}: planned {planned:,.2f}, measured {measured:,.2f}")
    return planned / measured if measured else float("inf")


def _add_ratios(table: Table, name: str, ratios: list[float], tolerance: float) -> None:
    ends = dict.fromkeys(f"{end:.2f}" for end in (min(ratios), max(ratios)))
    is_within = all(abs(ratio - 1) <= tolerance for ratio in ratios)
    table.add(name, " to ".join(ends), f"Within {tolerance:.0%}", met=is_within)


def _memory_bytes(model: str, flags: list[str]) -> dict[str, tuple[float, float]]:
    """Returns the planned and the measured size of each part.

    It measures under `serve` after some load, and on a CPU also a worker of its own, as in a pod.
    """
    rows = run_for_json("plan", model, _device_flag(), *flags)["memory"]
    planned = next(row for row in rows if row["ranks"] == 1)
    with Server(model, "--mixed=1", *flags, **_USUAL_SIZES) as server:
        Load(server.client).closed([request(2048, 2), *(request(32, 8) for _ in range(16))], 17)
        (worker,) = server.workers()
        metrics = scrape(worker["metrics_url"])
        total = _gpu_bytes("memory.used") if ON_GPU else resident_bytes(worker["pid"])
    measured = {
        "Weights": (planned["weight_bytes"], metrics["weight_bytes"]),
        "KV pool": (planned["kv_pool_bytes"], metrics["kv_pool_bytes"]),
        "A worker's total memory, under `serve`": (planned["total_bytes"], total),
    }
    if not ON_GPU:
        command = [*KVBATON, "decode", model, "--port=0", "--admin-port=0", *flags]
        alone = Process(command, {"KVBATON_CLUSTER_TOKEN": server.token})
        try:
            alone.expect(" is ready")
            expected = planned["total_bytes"] + UNFORKED_EXTRA_BYTES
            measured["A worker's total memory, alone"] = (expected, resident_bytes(alone.popen.pid))
        finally:
            alone.close()
    return measured


def check_memory(table: Table, model: str, flag_sets: list[list[str]]) -> None:
    ratios = defaultdict(list)
    for flags in flag_sets:
        for name, (planned, measured) in _memory_bytes(model, flags).items():
            title = f"{name}, in MiB, with {' '.join(flags) or 'no flags'}"
            ratios[name].append(_ratio(title, planned / 2**20, measured / 2**20))
    for name in ratios:
        _add_ratios(table, name, ratios[name], MEMORY_TOLERANCE)


def _profile_beside_a_neighbour(model: str, step_seconds: float) -> Any:
    """Two workers on a CPU share its memory bandwidth, and maybe a core, so two are run at once."""
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        servers = [
            stack.enter_context(Server(model, "--mixed=1", *_ONE_CORE, **_USUAL_SIZES))
            for _ in range(1 if ON_GPU else 2)
        ]
        flag = f"--step-seconds={step_seconds}"
        profiles = list(threads.map(lambda server: measure_profile(server, flag), servers))
    return profiles[0]


def check_goodput(table: Table, model: str, arguments: argparse.Namespace) -> None:
    load = [
        f"--prompt-tokens={arguments.lengths[0]}",
        f"--output-tokens={arguments.lengths[1]}",
        f"--first-token-target={arguments.first_token_target}",
    ]
    search = [f"--seconds={arguments.seconds}", f"--precision={arguments.precision}"]
    profile = _profile_beside_a_neighbour(model, arguments.step_seconds)
    progress(f"profile: {json.dumps(profile)}")
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(profile, file)
        file.flush()
        fleet_flags = (f"--profile={file.name}", "--rate=0.001", "--fleet-sizes=2")
        plan = run_for_json("plan", model, _device_flag(), *_ONE_CORE, *fleet_flags, *load)
    for note in plan["notes"]:
        progress(f"note: {note}")
    planned, layouts = plan["fleet"]["goodput"][0], _LAYOUTS
    if ON_GPU:  # two workers would share the card
        planned, layouts = {"mixed": plan["fleet"]["mixed"]["goodput"]}, {"mixed": ["--mixed=1"]}

    for layout in filter(layouts.__contains__, arguments.layouts):
        with Server(model, *layouts[layout], *_ONE_CORE, load[-1], **_USUAL_SIZES) as server:
            bench = run_for_json("bench", "goodput", f"--url={server.url}/v1", *load, *search)
        name = f"Goodput, {layout}"
        ratio = _ratio(name, planned[layout], bench["goodput"]["figure"])
        _add_ratios(table, name, [ratio], GOODPUT_TOLERANCE)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=["memory", "goodput"], default=["goodput"])
    parser.add_argument("--layouts", nargs="+", choices=list(_LAYOUTS), default=list(_LAYOUTS))
    parser.add_argument("--lengths", nargs=2, type=int, default=[192, 24], metavar=("IN", "OUT"))
    parser.add_argument("--first-token-target", type=float, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="for each rate")
    parser.add_argument("--precision", type=float, default=0.1)
    parser.add_argument("--step-seconds", type=float, default=1.5)
    parser.add_argument(
        "--flag-sets", type=int, default=1 if ON_GPU else len(_MEMORY_FLAGS), help="for the memory"
    )
    given = parser.parse_args()
    table = Table(["What", "The plan divided by the measurement", "Target"])
    if "memory" in given.parts:
        check_memory(table, given.model, _MEMORY_FLAGS[: given.flag_sets])
    if "goodput" in given.parts:
        check_goodput(table, given.model, given)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
