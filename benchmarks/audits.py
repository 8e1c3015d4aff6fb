"""What audits cost, and that the drill's faults make them raise no false alarm."""

import argparse
import contextlib
import statistics
import sys
import time
from collections import Counter

from benchmarks.in_turns import describe, throughput_ratios
from benchmarks.server import DEFAULT_MODEL, KVBATON, Process, Server, wait_for
from kvbaton.errors import SetupError
from kvbaton_cli.tools.bench.load import request

_REQUESTS = 100  # in a round, so that a rate of 1% audits about one
_WANTED_AUDITS = 1000
_MAX_DRILLS = 20


def _wait_for_audits(server: Server) -> None:
    wait_for(lambda: not any(each["running"] or each["waiting"] for each in server.workers()))


def cost(model: str, rounds: int) -> bool:
    """A turn includes the audits of its requests. The rate of 100% shows the cost above noise."""
    rates = {"none": 0, "1%": 0.01, "100%": 1}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(model, "--placement=adaptive", f"--audit-rate={rate}"))
            for name, rate in rates.items()
        }
        ratios = throughput_ratios(
            servers, lambda: [request(64, 32) for _ in range(_REQUESTS)], rounds, _wait_for_audits
        )
        for name, each in ratios.items():
            print(
                f"Throughput with {name} audited: {describe(each)}; {dict(servers[name].audits())}"
            )
    return statistics.mean(ratios["1%"]) < 0.98


def _drill(server: Server, seed: int, totals: Counter[str]) -> None:
    """Adds up the audits meanwhile. Those of a killed router's last moment are only in its log."""
    ports = [f"--port={server.client.port}", f"--admin-port={server.admin_port}"]
    flags = [*ports, "--faults=10", "--clients=16", "--tokens=24", f"--seed={seed}"]
    drill = Process([*KVBATON, "drill", *flags], {"KVBATON_CLUSTER_TOKEN": server.token})
    try:
        before = server.audits()
        while drill.popen.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(SetupError):  # the router is down
                now = server.audits()
                totals += now - before if now >= before else now
                before = now
        if drill.popen.returncode:
            raise RuntimeError(f"the drill failed:\n{drill.log()}")
    finally:
        drill.close()


def false_alarms(model: str) -> bool:
    totals: Counter[str] = Counter()
    with Server(model, "--prefill=1", "--decode=2", "--audit-rate=1") as server:
        for seed in range(_MAX_DRILLS):
            _drill(server, seed, totals)
            print(f"After {10 * (seed + 1)} faults: {dict(totals)}", flush=True)
            if totals["match"] >= _WANTED_AUDITS:
                break
        num_logged = server.process.log().count("audit mismatch")
    print(f"False alarms in the log: {num_logged}")
    return num_logged > 0 or totals["mismatch"] > 0 or totals["match"] < _WANTED_AUDITS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "false-alarms"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=12, help="of the cost")
    given = parser.parse_args()
    missed = False
    if given.only != "false-alarms":
        missed |= cost(given.model, given.rounds)
    if given.only != "cost":
        missed |= false_alarms(given.model)
    return missed


if __name__ == "__main__":
    sys.exit(main())
