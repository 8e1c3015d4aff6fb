"""What audits cost, and that the drill's faults make them raise no false alarm."""

import contextlib
import statistics
import sys
import time
from collections import Counter

from benchmarks.in_turns import mean_and_error, throughput_ratios
from benchmarks.server import KVBATON, Process, Server, wait_for
from benchmarks.table import Table, new_parser, progress, report
from kvbaton.errors import SetupError
from kvbaton_cli.tools.bench.load import request

_LOW_RATE = 0.01
_LOW_RATE_TARGET = 0.98  # of the throughput without audits
_MAX_DRILLS = 20


def _wait_for_audits(server: Server) -> None:
    wait_for(lambda: not any(each["running"] or each["waiting"] for each in server.workers()))


def cost(table: Table, model: str, num_requests: int, rounds: int) -> None:
    """A low rate costs less than the host's noise, so its cost is computed from that of all."""
    with (
        Server(model, "--placement=adaptive", "--audit-rate=0") as plain,
        Server(model, "--placement=adaptive", "--audit-rate=1") as audited,
    ):
        shares = throughput_ratios(
            {"plain": plain, "audited": audited},
            lambda: [request(64, 32) for _ in range(num_requests)],
            rounds,
            _wait_for_audits,
        )["audited"]
        if audited.audits()["match"] < rounds * num_requests:
            raise RuntimeError(f"not every request was audited: {dict(audited.audits())}")
    name = "Throughput with every request audited, divided by that with none"
    table.add(name, mean_and_error(shares), "")
    extra_time = 1 / statistics.mean(shares) - 1
    share = 1 / (1 + _LOW_RATE * extra_time)
    name = f"The same with {_LOW_RATE:.0%} audited, computed from that"
    table.add(name, f"{share:.2f}", f"At least {_LOW_RATE_TARGET}", met=share >= _LOW_RATE_TARGET)


def _drill(server: Server, num_faults: int, seed: int, totals: Counter[str]) -> None:
    """Adds up the audits meanwhile. Those of a killed router's last moment are only in its log."""
    ports = [f"--port={server.client.port}", f"--admin-port={server.admin_port}"]
    flags = [*ports, f"--faults={num_faults}", "--clients=16", "--tokens=24", f"--seed={seed}"]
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


def false_alarms(table: Table, model: str, faults_per_drill: int, wanted_audits: int) -> None:
    totals: Counter[str] = Counter()
    num_faults = 0
    with Server(model, "--prefill=1", "--decode=2", "--audit-rate=1") as server:
        for seed in range(_MAX_DRILLS):
            _drill(server, faults_per_drill, seed, totals)
            num_faults += faults_per_drill
            progress(f"After {num_faults} faults: {dict(totals)}")
            if totals["match"] >= wanted_audits:
                break
        else:
            raise RuntimeError(f"fewer than {wanted_audits} audits matched: {dict(totals)}")
        num_mismatches = max(totals["mismatch"], server.process.log().count("audit mismatch"))
    result = (
        f"{totals['match']:,} matched, {num_mismatches} mismatched, {totals['skipped']} skipped"
    )
    table.add(f"Audits during {num_faults} faults", result, "No mismatch", met=not num_mismatches)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--only", choices=["cost", "false-alarms"])
    parser.add_argument("--rounds", type=int, default=4, help="of the cost; at least 2")
    parser.add_argument("--requests", type=int, default=48, help="in each turn")
    parser.add_argument("--faults", type=int, default=10, help="in each drill")
    parser.add_argument("--audits", type=int, default=400, help="drills go on until so many match")
    given = parser.parse_args()
    table = Table(["What", "Result", "Target"])
    if given.only != "false-alarms":
        cost(table, given.model, given.requests, given.rounds)
    if given.only != "cost":
        false_alarms(table, given.model, given.faults, given.audits)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
