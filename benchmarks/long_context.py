"""What a longer context costs recurrent layers and sparse attention, and what exactness costs.

It times single operations of the random models' first layers, on the C++ kernels. The timings
that are compared take turns, so that a noisy machine favours none.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.in_turns import take_turns
from benchmarks.random_models import add_layers_flags, layers_of
from benchmarks.table import Table, digits, new_parser, report
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor.loading import Model, load_model
from kvbaton.kernels.interface import Batch, Span, SpanState
from kvbaton.kernels.ops import LatentAttention, Op
from kvbaton.kernels.recurrent_ops import LinearAttention
from kvbaton.kernels.select import load_cpu_backend
from kvbaton.kernels.sparse_ops import Indexer, SparseLatentAttention
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.protocol.record import blocks_for

# Each model, and its first recurrent layer in transformers.
_RECURRENT = {
    "Qwen3.5-35B-A3B-4-layers": "model.layers.0.linear_attn",
    "Nemotron-3-Nano-4-layers": "model.layers.0.mixer",
}
_TITLES = {
    "Qwen3.5-35B-A3B-4-layers": "Gated delta net",
    "Nemotron-3-Nano-4-layers": "Mamba-2",
    "GLM-5-1-layer": "GLM-5",
}
_CHUNK_TOKENS = 512  # of a prefill step
_DECODE_ROUNDS_FACTOR = 10  # a decode step is short, so it is timed this much more often

Timer = Callable[[], float]  # does the work once, and returns its seconds
Figures = dict[str, list[float]]  # by what was measured: a figure for each context


def load(folder: Path, pool_tokens: int) -> Model:
    files = Checkpoint(folder)
    config = ModelConfig.read(files)
    options = ModelOptions(kv_cache_tokens=pool_tokens, max_batch_tokens=_CHUNK_TOKENS)
    plan = plan_memory(config, options, 1 << 40)
    return load_model(files, config, plan, load_cpu_backend("auto", host.cores(), narrow=True))


def batch_at(model: Model, position: int, num_tokens: int, sequence: int = 0) -> Batch:
    """The sequences 0 and 1 have states of their own, at the end of the pool, and share KV."""
    plan = model.memory_plan
    span = Span(position, num_tokens, list(range(blocks_for(position + num_tokens))))
    end = plan.blocks - sequence * plan.state_blocks
    states = [SpanState(list(range(end - plan.state_blocks, end)))] if plan.state_blocks else []
    tokens = torch.randint(model.config.architecture.vocab_size, [num_tokens]).tolist()
    return Batch(tokens, [span], [], states=states)


def timer(model: Model, ops: Sequence[Op[Tensor]], batch: Batch) -> Timer:
    """Times these operations. The model's earlier ones run first, to give them their inputs."""
    all_ops = list(model.decoder.ops)
    first = next(index for index, op in enumerate(all_ops) if _is_same_step(op, ops[0]))
    inputs, program = model.backend.lower(all_ops[:first]), model.backend.lower(ops)

    def run() -> float:
        if first:
            inputs.run(batch)
        return _seconds(partial(program.run, batch))

    return run


def median_ms(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    take_turns(timers, 1)  # to warm up
    times_s = take_turns(timers, rounds)
    return {name: 1e3 * statistics.median(times_s[name]) for name in timers}


def ms_at_contexts(
    model: Model,
    contexts: Sequence[int],
    ops: Sequence[Op[Tensor]],
    rounds: int,
    num_tokens: int = 1,
) -> list[float]:
    timers = {
        f"sequence {sequence}": timer(model, ops, batch_at(model, context, num_tokens, sequence))
        for sequence, context in enumerate(contexts)
    }
    return list(median_ms(timers, rounds).values())


def recurrent_contexts(model: Model, contexts: Sequence[int], rounds: int) -> Figures:
    """Each context has a sequence, whose first layer really takes in that many tokens."""
    recurrence, layer = _first_recurrent_layer(model)
    advance = model.backend.lower([recurrence])
    written_mib = []
    for sequence, context in enumerate(contexts):
        before = model.cache.clone()
        timer(model, [recurrence], batch_at(model, 0, _CHUNK_TOKENS, sequence))()
        for start in range(0, context, _CHUNK_TOKENS):
            advance.run(batch_at(model, start, min(_CHUNK_TOKENS, context - start), sequence))
        written_mib.append(_num_changed_blocks(before, model.cache) * model.cache[0].nbytes / 2**20)

    decode_rounds = rounds * _DECODE_ROUNDS_FACTOR
    ms = partial(ms_at_contexts, model, contexts)
    return {
        "MiB of state": written_mib,
        "ms to decode: the whole layer": ms(layer, decode_rounds),
        "ms to decode: the recurrence": ms([recurrence], decode_rounds),
        f"ms to prefill {_CHUNK_TOKENS} tokens: the recurrence": ms(
            [recurrence], rounds, _CHUNK_TOKENS
        ),
    }


def cost_of_exactness(model: Model, folder: Path, rounds: int) -> str:
    recurrence, _ = _first_recurrent_layer(model)
    batch = batch_at(model, 0, _CHUNK_TOKENS)
    timers = {
        "recurrence": timer(model, [recurrence], batch),
        "model": timer(model, model.decoder.ops, batch),
        "chunked": _chunked_scan_timer(folder),
    }
    ms = median_ms(timers, rounds)
    all_recurrences_ms = len(model.config.graph.recurrent_ops) * ms["recurrence"]
    return (
        f"the recurrences take {all_recurrences_ms / ms['model']:.0%} of a prefill step, and the "
        f"chunked scan of transformers takes {ms['chunked'] / ms['recurrence']:.1f} times as long."
    )


def sparse_contexts(model: Model, contexts: Sequence[int], rounds: int) -> Figures:
    """The cache has random keys, so the chosen ones are spread over the whole context."""
    model.cache.normal_()
    ops = model.decoder.ops
    indexer = next(op for op in ops if isinstance(op, Indexer))
    sparse = next(op for op in ops if isinstance(op, SparseLatentAttention))
    fields = dataclasses.fields(LatentAttention)
    dense = LatentAttention[Tensor](**{field.name: getattr(sparse, field.name) for field in fields})
    parts: dict[str, Sequence[Op[Tensor]]] = {
        "the whole layer": ops[:-1],
        "the indexer": [indexer],
        "attention to the chosen keys": [sparse],
        "attention to all keys instead": [dense],
    }
    decode_rounds = rounds * _DECODE_ROUNDS_FACTOR
    return {
        f"ms to decode: {name}": ms_at_contexts(model, contexts, part, decode_rounds)
        for name, part in parts.items()
    }


def _first_recurrent_layer(model: Model) -> tuple[Op[Tensor], Sequence[Op[Tensor]]]:
    """Returns the recurrence, and all operations from the embedding's to the output projection."""
    ops = model.decoder.ops
    index = next(index for index, op in enumerate(ops) if isinstance(op, LinearAttention))
    return ops[index], ops[1 : index + 2]


def _is_same_step(op: Op[Tensor], other: Op[Tensor]) -> bool:
    """Dense latent attention stands in for sparse."""
    return op is other or (isinstance(op, type(other)) and isinstance(op, LatentAttention))


def _num_changed_blocks(before: Tensor, after: Tensor) -> int:
    differs = before.view(torch.uint8) != after.view(torch.uint8)
    return int(differs.flatten(1).any(1).sum())


class _Constant(torch.nn.Module):
    """Stands in for a projection, whose time is not to count."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._result = torch.randn(1, _CHUNK_TOKENS, width)

    def forward(self, _: Tensor) -> Tensor:
        return self._result


def _chunked_scan_timer(folder: Path) -> Timer:
    """Like our recurrence, it includes the convolution before the scan and the norm after it."""
    from transformers import AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    layer = peer.get_submodule(_RECURRENT[folder.name])
    for name, child in list(layer.named_children()):
        if isinstance(child, torch.nn.Linear):
            setattr(layer, name, _Constant(child.out_features))
    layer.float()
    x = torch.randn(1, _CHUNK_TOKENS, peer.config.hidden_size)

    def run() -> float:
        torch.set_num_threads(host.cores())
        with torch.inference_mode():
            took_s = _seconds(partial(layer, x))
        torch.set_num_threads(1)
        time.sleep(0.2)  # until torch's threads have stopped spinning
        return took_s

    return run


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> int:
    parser = new_parser(__doc__, model=None)
    add_layers_flags(parser)
    parser.add_argument("--contexts", type=int, nargs=2, default=[4000, 40000])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    table = Table(["Layer", "What", *(f"At {each:,} tokens" for each in given.contexts), "Ratio"])
    sentences = []
    for name, title in _TITLES.items():
        with layers_of(name, given) as folder:
            model = load(folder, max(given.contexts) + _CHUNK_TOKENS)
            if name in _RECURRENT:
                figures = recurrent_contexts(model, given.contexts, given.rounds)
                sentences.append(f"{title}: {cost_of_exactness(model, folder, given.rounds)}")
            else:
                figures = sparse_contexts(model, given.contexts, given.rounds)
        for what, (short, long) in figures.items():
            table.add(title, what, digits(short), digits(long), f"{long / short:.2f}")
    table.note = " ".join(sentences)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
