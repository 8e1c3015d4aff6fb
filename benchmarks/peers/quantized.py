"""The speed of one model in several quantised formats, in kvbaton and in llama.cpp."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.layouts import LAYOUTS, quantized_copy
from benchmarks.peers.rounds import SHORT, Rounds, figure_cell, ratio_cell
from benchmarks.peers.systems import System
from benchmarks.table import Table, new_parser, report

_USUAL_LAYOUTS = ["fp8-block", "ct-int8", "awq", "modelopt-nvfp4"]
_WARM_UP_TOKENS = 16


def measure(given: argparse.Namespace) -> Table:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(name: str, model: str | Path) -> System:
            return stack.enter_context(System(name, model, given.peers, _WARM_UP_TOKENS))

        original = start("kvbaton", given.model)
        systems = {"kvbaton, bfloat16": original}
        for layout in given.layouts:
            copy = quantized_copy(given.model, layout, folder)
            systems[f"kvbaton, {LAYOUTS[layout]}"] = start("kvbaton", copy)
        for kind in given.llama_types:
            systems[f"llama.cpp, {kind}"] = start(f"llama.cpp {kind}", given.model)
        rounds = Rounds(list(systems.values()), {name: SHORT[name] for name in given.workloads})
        for _ in range(given.rounds):
            rounds.run_one()

    table = Table(["System", *(f"`{name}`" for name in given.workloads)], note=rounds.describe())
    for title, system in systems.items():
        cells = []
        for name in given.workloads:
            figure = rounds.median(system, name)
            ratio = ratio_cell(figure, rounds.median(original, name))
            cells.append(f"{figure_cell(figure)} ({ratio})")
        table.add(title, *cells)
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--peers", type=Path, help="the folder of install.sh")
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=_USUAL_LAYOUTS)
    parser.add_argument("--llama-types", nargs="*", default=["Q8_0", "Q4_0"])
    parser.add_argument("--workloads", nargs="+", choices=SHORT, default=list(SHORT))
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    return report(measure(given), given)


if __name__ == "__main__":
    sys.exit(main())
