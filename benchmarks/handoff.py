"""What a handoff adds to the gap between the first and the second token, in decode steps."""

import statistics
import sys

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton_cli.tools.bench.load import request


def main() -> int:
    worst = 0.0
    with Server(DEFAULT_MODEL, *sys.argv[1:]) as server:
        completed(server.client, request(100, 8))
        for length in (100, 4000):
            added = []
            for _ in range(5):
                first_s, *later_s = (
                    completed(server.client, request(length, 20)).choices[0].gaps_s()
                )
                added.append(first_s / statistics.median(later_s) - 1)
            worst = max(worst, statistics.median(added))
            print(
                f"{length:5} tokens: median {statistics.median(added):.2f}, worst {max(added):.2f}"
            )
        if server.total("recomputed_tokens_total") or server.total("kv_transfers_total") != 11:
            raise RuntimeError("the KV did not move")
    return worst > 1


if __name__ == "__main__":
    sys.exit(main())
