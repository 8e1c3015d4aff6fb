"""What a handoff adds to the gap between the first and the second token, in decode steps.

Other flags go to `serve`.
"""

import statistics
import sys

from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.tools.bench.load import request

_PROMPT_LENGTHS = (100, 4000)
_TARGET_STEPS = 1


def _added_steps(server: Server, prompt_tokens: int) -> float:
    first_s, *later_s = completed(server.client, request(prompt_tokens, 20)).choices[0].gaps_s()
    return first_s / statistics.median(later_s) - 1


def measure(server: Server, rounds: int) -> Table:
    table = Table(["Prompt tokens", "Median", "Worst", "Target for the median"])
    completed(server.client, request(100, 8))
    for length in _PROMPT_LENGTHS:
        added = [_added_steps(server, length) for _ in range(rounds)]
        median = statistics.median(added)
        cells = (f"{length:,}", f"{median:.1f}", f"{max(added):.1f}", _TARGET_STEPS)
        table.add(*cells, met=median <= _TARGET_STEPS)
    all_moved = server.total("kv_transfers_total") == 1 + rounds * len(_PROMPT_LENGTHS)
    if server.total("recomputed_tokens_total") or not all_moved:
        raise RuntimeError("the KV did not move")
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    given, flags = parser.parse_known_args()
    with Server(given.model, *flags) as server:
        table = measure(server, given.rounds)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
