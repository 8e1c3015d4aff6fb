"""Compiles, with no GPU, every kernel that a model of a real shape launches on a given card.

It runs as a program, since a process that uses Triton's interpreter cannot also compile.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.random_models import SHAPES
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor.adapters import AdapterStore
from kvbaton.executor.binding import bind
from kvbaton.executor.collectives import SingleRank
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.sharding import Sharder
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels import ops
from kvbaton.kernels.cuda import quantized_matmul
from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.block_tables import NO_STATE
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.cuda.matmul import Epilogue, multiply_by_cublas
from kvbaton.kernels.cuda.quantized_tiles import usable_tiles
from kvbaton.kernels.formats import INT8_BY_ROW
from kvbaton.kernels.interface import Batch, BatchLimits, SampleParams, Span
from kvbaton.kernels.ops import SWIGLU
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import weight_of
from kvbaton.models.options import ModelOptions
from kvbaton.models.precision import uses_fp8_activations
from kvbaton.models.shard import Shard
from kvbaton.models.weight_bytes import WeightBytes
from tests.kernels.cuda.quantized import BF16, SCHEMES
from tests.kernels.running import rows_batch, run
from tests.support.flagships import FLAGSHIPS, save_flagship_config
from tests.support.tiny_model import CONFIG
from tests.support.variants import VARIANTS

CARDS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10)}  # A100, L40S and H100
MODELS = {
    "Llama-3.1-8B": SHAPES["Llama-3.1-8B"],
    "Qwen3-30B-A3B": SHAPES["Qwen3-30B-A3B-8-layers"]
    | {"use_sliding_window": True, "sliding_window": 4096},
    "Phi-3-mini": {"model_type": "phi3", "sliding_window": 2047},  # heads of 96
    "Phi-4-mini": {
        "model_type": "phi3",
        "vocab_size": 200064,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
    },
}
IN_SEVERAL_TILES = ["gptq, reordered", "w8a8 by block"]
IN_ONE_TILE = ["int8 by 96", "nvfp4", "mxfp4", "fp8 by row", "w8a8 by row"]
F32 = torch.float32
_ACCESS = r"\b(?:ld|st)\.global(?:\.v\d)?\.b\d+|\bcp\.async\b"  # to global memory, in PTX


class Compiler(Device):
    name, place = "compiler", torch.device("meta")

    def __init__(self, architecture, is_wanted=lambda name: True):
        self.is_wanted = is_wanted
        self.architecture, (self.processors, self.shared_bytes) = architecture, CARDS[architecture]
        self.compiled = {}
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
            )
        )

    def launch(self, kernel, grid, **arguments):
        name = f"{kernel.module}.{kernel.__name__}".removeprefix("kvbaton.kernels.cuda.")

        def compile_only(**arguments):
            compiled = kernel.warmup(grid=grid, **arguments)
            self.compiled[compiled.hash] = name, compiled

        if self.is_wanted(name):
            super().launch({grid: compile_only}, grid, **arguments)

    def activate(self, *_):
        pass

    upload = download = activate


class NoWeights(WeightLoader):
    """It takes each matrix's format from config.json, as the memory plan does."""

    def __init__(self, config, backend, shard):
        super().__init__(None, backend, config.architecture, shard, dtype=BF16)
        self._planned = WeightBytes(config, "bfloat16", is_packed=True, to_int8=False)

    def load_vector(self, weight):
        return torch.empty(self.num_own_rows(weight), device="meta")

    def load_matrix(self, declared):
        return self.new_matrix(declared)

    def _choose_format(self, declared):
        return self._planned.format_of(weight_of(declared))


class LastRank(SingleRank):
    def __init__(self, ranks):
        self.shard = Shard(ranks - 1, ranks)

    def all_gather(self, own, out):
        pass

    reduce_scatter = all_gather


def compile_model(
    device, model, row_counts, ranks=1, expert_parallel=False, kv_dtype="float16", adapters=False
):
    with tempfile.TemporaryDirectory() as folder:
        config = ModelConfig.read(Checkpoint(save_config(Path(folder), model)))
    config = config.with_expert_parallel() if expert_parallel else config
    fp8_activations = uses_fp8_activations(config, ModelOptions())
    backend, shape = CudaBackend(device, fp8_activations=fp8_activations), config.architecture
    collectives = LastRank(ranks)
    kv_heads = len(collectives.shard.kv_heads(shape))
    real_layout = dataclasses.replace(config.graph.kv_layout, num_layers=32, windows=())
    pool = backend.zeros([9, *real_layout.block_shape(kv_heads)], getattr(torch, kv_dtype))
    scales = [op.kv_scales for op in config.graph.cache_ops if kv_dtype != "float16"]
    weights = NoWeights(config, backend, collectives.shard)
    sharder = Sharder(backend, collectives, shape, BatchLimits(4096, 256, 4096), BF16)
    plan = SimpleNamespace(adapter_values=1 << 20, max_adapters=8, dtype="bfloat16")
    store = AdapterStore(config.graph, plan, backend, collectives.shard) if adapters else None
    kv_scales = dict.fromkeys(scales, torch.ones(2, kv_heads))
    bound = bind(config.graph, weights, sharder, pool, kv_scales, store)
    decoder = Decoder(bound, backend)
    for rows in row_counts:
        blocks = [0] * rows * decoder.num_cache_groups
        batch = Batch([0] * rows, [Span(0, rows, blocks)], [0] * min(rows, 256), states=[NO_STATE])
        logits = decoder.forward(batch._replace(adapter_slots=[0] if adapters else ()))
    backend.queue_sample(logits, [SampleParams(temperature=1, output=[0], bias=[(0, 0.0)])])
    gated = backend.new_matrix(shape.intermediate_size, shape.hidden_size, BF16, gated=True)
    x, out = (backend.zeros([1, n], BF16) for n in (shape.hidden_size, shape.intermediate_size))
    multiply_by_cublas(device, x, gated, out, 1, Epilogue(glu=SWIGLU))


def save_config(folder, model):
    """A flagship keeps a layer of each kind. `model` may also be a variant, with small shapes."""
    if model in FLAGSHIPS:
        return save_flagship_config(folder, model, num_hidden_layers=6)
    if model in MODELS:
        settings = MODELS[model] | {"num_hidden_layers": 1}
    else:
        settings = CONFIG | VARIANTS[model] | {"model_type": VARIANTS[model]["family"]}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def compile_quantized(device, everything):
    """Compiles the kernels for quantised weights and KV, at Llama-8B's sizes.

    It returns, for each scheme, the kernels that differ only in their tile. Compiling `everything`
    takes minutes; without it, each branch of the kernels is compiled at least once.
    """
    shape = SHAPES["Llama-3.1-8B"]
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    tiles_of = {}
    for name in SCHEMES if everything else IN_SEVERAL_TILES + IN_ONE_TILE:
        scheme = SCHEMES[name]
        if scheme.fp8_activations and not device.has_fp8:
            continue
        backend = CudaBackend(device, fp8_activations=scheme.fp8_activations)
        new_matrix = partial(backend.new_matrix, dtype=scheme.dtype, weight_format=scheme.format)
        x, gated = backend.zeros([64, hidden], F32), backend.zeros([128, inner], scheme.dtype)
        down = ops.Linear(x=gated, weight=new_matrix(hidden, inner), out=x, accumulate=True)
        tiles = usable_tiles(device, backend._workspace.packing_of(down.weight))
        if not everything:
            tiles = [tiles[0], tiles[-1]] if name in IN_SEVERAL_TILES else [tiles[1]]
        before = set(device.compiled)
        for tile in tiles:
            with patch.object(quantized_matmul, "choose_quantized_tile", return_value=tile):
                run(backend, [down], rows_batch(1))
        tiles_of[name] = set(device.compiled) - before
        if everything or name in IN_SEVERAL_TILES:
            experts = ops.ExpertsGateUp(
                x=x,
                norm=ops.RmsNorm(torch.ones(hidden), 1e-5),
                router_logits=backend.zeros([64, 8], F32),
                weight=new_matrix(inner, hidden, gated=True, num_experts=8),
                top_k=2,
                renormalize=True,
                out=gated,
            )
            for num_rows in [1, 32, 64, 4096] if everything else [4096]:
                run(backend, [experts], rows_batch(num_rows))

    table = backend.new_matrix(shape["vocab_size"], hidden, BF16, weight_format=INT8_BY_ROW)
    attention = ops.Attention(
        qkv=backend.zeros([64, 48 * 128], F32),
        cos_sin=backend.zeros([64, 128], F32),
        kv_cache=backend.zeros([9, 8, 32, 2, 16 * 128], torch.float8_e4m3fn)[:, :, 0],
        kv_scales=torch.ones(2, 8),
        out=backend.zeros([64, hidden], BF16),
    )
    run(backend, [ops.Embedding(table=table, out=x), attention], rows_batch(1))
    return tiles_of


def instructions_of(kernel):
    """Names what sets the order of a sum: each tensor core instruction, and how it is fed."""
    pattern = r"\b(w?g?mma)\.\S*m\d+n\d+(k\d+)\S*\.(\w+)\.(?:f32 |(?:b?f16|e4m3) )"
    found = {" ".join(parts) for parts in re.findall(pattern, kernel.asm["ptx"])}
    return sorted(found | set(re.findall(r"kWidth = \d+", kernel.asm["ttgir"])))


def spilled_bytes(kernel):
    """Counts those of one thread's stack, which holds what did not fit into its registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_job(architecture, done, model, only=None, without=(), only_new=False, **options):
    """Yields facts about each kernel. The options are arguments of `compile_model`.

    `only` names the kernels to compile, and `without` those to leave out. `only_new` leaves out
    those whose names are in `done` too.
    """

    def is_wanted(name):
        is_left_out = name in without or (only_new and name in done)
        return (only is None or name in only) and not is_left_out

    device, tiles_of = Compiler(architecture, is_wanted), {}
    if model in ("quantized", "every-quantized"):
        tiles_of = compile_quantized(device, everything=model == "every-quantized")
    else:
        compile_model(device, model, **options)
    for key, (name, kernel) in device.compiled.items():
        yield {
            "name": name,
            "model": model,
            "hash": key,
            "limit": device.shared_bytes,
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": spilled_bytes(kernel),
            "tensor_cores": "mma" in kernel.asm["ptx"],
            "instructions": instructions_of(kernel),
            "accesses": sorted(set(re.findall(_ACCESS, kernel.asm["ptx"]))),
            "tile_of": next((scheme for scheme, keys in tiles_of.items() if key in keys), None),
        }


def main(architecture, jobs_json):
    """All of a card's jobs share one process, since starting it takes seconds."""
    done = set()
    for job in json.loads(jobs_json):
        for facts in compile_job(int(architecture), frozenset(done), **job):
            done.add(facts["name"])
            print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
