"""A few real-sized layers of large models, with random weights: kvbaton beside one peer."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.rounds import SHORT, Rounds, figure_cell, ratio_cell
from benchmarks.peers.systems import System
from benchmarks.random_models import add_layers_flags, layers_of, published_checkpoint
from benchmarks.table import Table, new_parser, report

_VLLM = "vllm bfloat16 --max-model-len=4096"
_EAGER_VLLM = "vllm bfloat16 --max-model-len=2048 --enforce-eager --no-enable-prefix-caching"
_TRANSFORMERS = "transformers bfloat16"  # for what vLLM refuses on a CPU
_WARM_UP_TOKENS = 16


class _Comparison(NamedTuple):
    title: str
    peer: str  # it always runs the 16-bit weights
    is_quantized: bool = False  # kvbaton runs the publisher's format


_MODELS = {
    "DeepSeek-V3-2-layers": _Comparison(
        "DeepSeek V3: 2 in FP8, with 32 of 256 experts", _VLLM, is_quantized=True
    ),
    "gpt-oss-20b-4-layers": _Comparison(
        "gpt-oss-20b: 4 with MXFP4 experts", _VLLM, is_quantized=True
    ),
    "Qwen3.5-35B-A3B-4-layers": _Comparison(
        "Qwen3.5-35B-A3B: 3 delta nets and 1 attention, with 32 of 256 experts", _EAGER_VLLM
    ),
    "Nemotron-3-Nano-4B-3-layers": _Comparison(
        "Nemotron 3 Nano 4B: Mamba-2, attention and an MLP", _EAGER_VLLM
    ),
    "Moonlight-16B-A3B-4-layers": _Comparison("Moonlight-16B-A3B: 4", _VLLM),
    "Nemotron-3-Nano-4-layers": _Comparison(
        "Nemotron 3 Nano 30B: 2 of Mamba-2, attention, and 32 of 128 experts", _TRANSFORMERS
    ),
    "GLM-5-1-layer": _Comparison("GLM-5: 1 with its indexer and 16 of 256 experts", _TRANSFORMERS),
}
_USUAL_MODELS = list(_MODELS)[:4]


def _compare(table: Table, name: str, original: Path, given: argparse.Namespace) -> None:
    title, peer_name, is_quantized = _MODELS[name]
    own = published_checkpoint(name, original.parent, "cpu") if is_quantized else original
    with (
        System("kvbaton", own, given.peers, _WARM_UP_TOKENS) as ours,
        System(given.peer or peer_name, original, given.peers, _WARM_UP_TOKENS) as peer,
    ):
        rounds = Rounds([ours, peer], {each: SHORT[each] for each in given.workloads})
        for _ in range(given.rounds):
            rounds.run_one()
    cells = []
    for workload in given.workloads:
        figure = rounds.median(ours, workload)
        cells.append(f"{figure_cell(figure)} ({ratio_cell(figure, rounds.median(peer, workload))})")
    table.add(title, peer.version, *cells)
    if rounds.describe() not in table.note:
        table.note = f"{table.note} {rounds.describe()}".strip()


def main() -> int:
    parser = new_parser(__doc__, model=None)
    add_layers_flags(parser)
    parser.add_argument("--peers", type=Path, help="the folder of install.sh")
    parser.add_argument("--peer", help="a system with its flags, in place of each model's own peer")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=_USUAL_MODELS)
    parser.add_argument("--workloads", nargs="+", choices=SHORT, default=list(SHORT))
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    table = Table(["Layers", "Peer", *(f"`{name}`" for name in given.workloads)])
    for name in given.models:
        with layers_of(name, given) as original:
            _compare(table, name, original, given)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
