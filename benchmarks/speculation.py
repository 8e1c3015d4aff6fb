"""How much faster one stream is with speculative decoding, whose output must be the same."""

import statistics
import sys
from functools import partial
from pydoc_data.topics import topics

from benchmarks.in_turns import ratios, take_turns
from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.completions import Choice
from kvbaton_cli.tools.bench.load import Body

_PASSAGE = topics["assignment"][:1200]
_TASKS: dict[str, Body] = {
    "Copying a text": {
        "prompt": f"{_PASSAGE}\n\nHere is the same text again.\n\n{_PASSAGE[:60]}",
        "temperature": 0,
    },
    "Writing a story, with sampling": {
        "prompt": "Once upon a time, in a lighthouse at the end of the world,",
        "temperature": 0.8,
    },
}


def _reply(server: Server, body: Body) -> Choice:
    return completed(server.client, body).choices[0]


def _speedup(plain: Server, speculating: Server, body: Body, rounds: int) -> float:
    turns = {server: partial(_reply, server, body) for server in (plain, speculating)}
    replies = take_turns(turns, rounds)
    if replies[plain] != replies[speculating]:
        raise RuntimeError("speculation changed the output")
    times_s = {server: [sum(reply.gaps_s()) for reply in replies[server]] for server in replies}
    return statistics.median(ratios(times_s[plain], times_s[speculating]))


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    given = parser.parse_args()
    fields = {"max_tokens": given.tokens, "ignore_eos": True, "seed": 0, "logprobs": 0}
    table = Table(["Task", "Speed with speculation, divided by that without"])
    with (
        Server(given.model, "--mixed=1") as plain,
        Server(given.model, "--mixed=1", "--speculative-tokens=8") as speculating,
    ):
        for name, task in _TASKS.items():
            table.add(name, f"{_speedup(plain, speculating, task | fields, given.rounds):.2f}")
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
