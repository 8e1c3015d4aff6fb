"""The items of the GPU check. The table in docs/gpu.md has the same rows."""

import enum
import shlex
from typing import NamedTuple

MODELS = "{models}"  # in a command, the item's own folder for random checkpoints

# A few real-sized layers of large models, by item. `benchmarks.random_models` has their shapes.
FLAGSHIPS = {
    "deepseek": "DeepSeek-V3-2-layers",
    "gpt-oss": "gpt-oss-20b-4-layers",
    "qwen3.5": "Qwen3.5-35B-A3B-4-layers",
    "glm-5": "GLM-5-3-layers",
    "nemotron": "Nemotron-3-Nano-4-layers",
}


class Need(enum.Enum):
    """What an item needs beyond one GPU. Where that is missing, the item is skipped."""

    LARGE_CARD = "80 GB"
    TWO_GPUS = "two GPUs"
    CHECKPOINT = "--checkpoint"
    NAMESPACES = "isolate.sh"


class Command(NamedTuple):
    """`python -m module arguments`, with these variables added to the environment."""

    module: str
    arguments: list[str]
    environment: dict[str, str]


class Item(NamedTuple):
    name: str
    minutes: int  # on an H100 with nothing compiled yet. It is an estimate, and not a measurement.
    covers: str
    commands: list[Command]  # in order; a later one runs even if an earlier one fails
    need: Need | None = None


def _run(module, arguments, **environment):
    return Command(module, shlex.split(arguments), environment)


def _tests(arguments, **environment):
    return _run("pytest", arguments, **environment)


def _accuracy_tests(arguments, **environment):
    """The errors that they print are shown even if they pass."""
    return _tests(f"-rfEsP --show-capture=stdout {arguments}", **environment)


def _kernel_tests(names):
    """Compiling is most of these tests' time, so they run side by side."""
    files = " ".join(f"tests/kernels/cuda/test_{name}.py" for name in names.split())
    return _tests(f"-n 8 {files} -k 'not (quantized or fp8)'", OMP_NUM_THREADS="1")


def _end_to_end(names, keywords=""):
    """Starting workers is most of these tests' time, so the files run side by side."""
    files = [f"tests/e2e/test_{name}.py" for name in names.split()]
    jobs = f"-n {min(len(files), 4)} --dist=loadfile" if len(files) > 1 else ""
    return _tests(f"{jobs} {' '.join(files)} -k '{keywords}'", SERVE_ON="cuda")


def _shape(name, minutes, shape, covers):
    commands = [
        _accuracy_tests(f"tests/gpu/test_shapes.py -k {shape}"),
        _run("benchmarks.gpu", f"{MODELS} --models {shape}"),
    ]
    return Item(name, minutes, covers, commands, Need.LARGE_CARD)


def _flagship(name, covers):
    """The benchmark compiles the kernels, so that the workers after it start in time."""
    shape = FLAGSHIPS[name]
    accuracy = [_accuracy_tests(f"tests/gpu/test_flagships.py -k {shape}")]
    served = [
        _run("benchmarks.gpu", f"{MODELS} --flagships {shape}"),
        _tests(f"tests/gpu/test_handoff.py -k {shape}"),
    ]
    served_covers = "Their steps' times; a handoff, a drain and a kill"
    return [
        Item(name, 6, covers, accuracy, Need.LARGE_CARD),
        Item(f"{name}-served", 5, served_covers, served, Need.LARGE_CARD),
    ]


def _fp8_speed(layout, covers):
    command = _run("benchmarks.gpu", f"{MODELS} --models Llama-3.1-8B --fp8 {layout}")
    return Item(f"{layout}-speed", 6, covers, [command], Need.LARGE_CARD)


def _tile_sweep(num_rows, covers):
    command = _run("tests.gpu.sweep_tiles", f"'w8a8 by row' --rows {num_rows}")
    return Item(f"tiles-{num_rows}", 4, covers, [command])


def _on_llama(name, minutes, covers, benchmark, arguments):
    commands = [
        _run("tests.gpu.write_checkpoint", f"Llama-3.1-8B {MODELS}"),
        _run(benchmark, f"--model {MODELS}/Llama-3.1-8B {arguments}", SERVE_ON="cuda"),
    ]
    return Item(name, minutes, covers, commands, Need.LARGE_CARD)


_BASIC = [
    Item(
        "kernels",
        4,
        "Single kernels, with attention sinks, partial rope and routing by sigmoids; CUDA graphs",
        [_kernel_tests("attention matmul experts gates sampler graphs host_work sequence_state")],
    ),
    Item(
        "layer-kernels",
        4,
        "The kernels of latent and sparse attention, gated delta nets, Mamba-2 and adapters",
        [_kernel_tests("latent_attention sparse_attention recurrent adapters")],
    ),
    Item(
        "families",
        5,
        "A tiny model of each family against transformers, with Gemma 3 and Phi-3",
        [_kernel_tests("model")],
    ),
    _shape(
        "llama",
        5,
        "Llama-3.1-8B",
        "Llama-3.1-8B's shape on the present code, with state on the device; its figures",
    ),
    _shape("qwen3", 3, "Qwen3-0.6B", "The same for Qwen3-0.6B"),
    _shape("qwen3-moe", 5, "Qwen3-30B-A3B-8-layers", "The same for 8 layers of Qwen3-30B-A3B"),
    Item(
        "handoff",
        3,
        "A handoff, a drain and a kill over CUDA IPC on the present code; `kvbaton doctor`",
        [_tests("-m gpu tests/cli/test_doctor.py tests/gpu/test_handoff.py -k 'doctor or 16-bit'")],
        Need.LARGE_CARD,
    ),
    Item(
        "tiers",
        3,
        "Copies between a GPU's pool and the host and disk tiers, while steps run",
        [_tests("-m gpu tests/offload tests/gpu/test_tiers.py")],
        Need.LARGE_CARD,
    ),
]

_QUANTIZED = [
    Item(
        "quantized-kernels",
        5,
        "The kernels of every weight format, of FP8 activations and of FP8 KV",
        [
            _tests(
                "-n 8 tests/kernels/cuda --ignore=tests/kernels/cuda/test_compiling.py "
                "-k 'quantized or fp8'",
                OMP_NUM_THREADS="1",
            )
        ],
    ),
    Item(
        "quantized-layers",
        6,
        "Two real-sized layers in FP8, AWQ, GPTQ, NVFP4, MXFP4 and int8",
        [_accuracy_tests("-n 4 tests/gpu/test_quantized.py", OMP_NUM_THREADS="2")],
        Need.LARGE_CARD,
    ),
    Item(
        "quantized-handoff",
        4,
        "A handoff, a drain and a kill with FP8 weights and KV",
        [_tests("tests/gpu/test_handoff.py -k quantized")],
        Need.LARGE_CARD,
    ),
]

_FLAGSHIPS = [
    *_flagship("deepseek", "2 layers of DeepSeek V3 with 32 experts, in 16 bits and block FP8"),
    *_flagship("gpt-oss", "4 layers of gpt-oss-20b, in 16 bits and MXFP4"),
]

_LONG_CONTEXT = [
    *_flagship("qwen3.5", "4 layers of Qwen3.5-35B-A3B with 32 experts, in 16 bits and block FP8"),
    *_flagship("glm-5", "3 layers of GLM-5 with 16 experts and a shared indexer, likewise"),
    *_flagship("nemotron", "4 layers of Nemotron 3 Nano with 32 experts, in 16 bits"),
]

_SPEED = [
    _fp8_speed("fp8-channel", "Llama-3.1-8B's steps in compressed-tensors' per-channel FP8"),
    _fp8_speed("fp8-block", "The same in DeepSeek's block FP8"),
    _tile_sweep(1, "Other tiles for FP8 matrices at 1 row: their times, and that no bit changes"),
    _tile_sweep(64, "The same at 64 rows"),
    _tile_sweep(4096, "The same at 4,096 rows"),
    _on_llama(
        "adapters-speed",
        5,
        "The throughput with eight adapters in each batch",
        "benchmarks.adapters",
        "--mixed=1",
    ),
    _on_llama(
        "plan-memory",
        3,
        "The memory that `kvbaton plan` predicts, against `nvidia-smi`",
        "benchmarks.planning",
        "--parts memory",
    ),
    _on_llama(
        "plan-goodput",
        7,
        "`kvbaton profile`, and the planned goodput against `kvbaton bench`",
        "benchmarks.planning",
        "--parts goodput --lengths 4096 64 --seconds 20",
    ),
]

# Tests that start a worker of several ranks through `serve`, which gives each rank its own GPU.
_SERVED_RANKS = "serve_shares_out_ranks or drill_injects or states_and_other_ranks"
_LOST_RANKS = "losing_any_rank or raises_on_one_rank or fail_on_one_rank"
_TWO_HOSTS = "two_hosts or host_that_is_cut_off"
_DRAINS = "terminated or drain or order_to_stop"

_END_TO_END = [
    Item(
        "api",
        5,
        "The APIs, prompt logprobs, schemas with the present masks, and tools",
        [_end_to_end("api echo structured tool_formats vllm_fields responses messages bad_input")],
    ),
    Item(
        "scheduling",
        5,
        "Preemption, adaptive placement with speculation, priorities, `--max-num-seqs` above 256",
        [_end_to_end("engine admission tenants")],
    ),
    Item("drains", 4, "Drains and stops", [_end_to_end("lifecycle", _DRAINS)]),
    Item(
        "faults",
        5,
        "Stalls, crashes and overload; streams that resume on another router",
        [_end_to_end("lifecycle resuming", f"not ({_DRAINS} or {_SERVED_RANKS})")],
    ),
    Item(
        "handoff-faults",
        7,
        "A killed or frozen end of a handoff; restarts under load",
        [_end_to_end("handoff_faults", f"not ({_TWO_HOSTS})")],
    ),
    Item(
        "partitions",
        3,
        "A cut cable between two hosts, which are network namespaces",
        [_end_to_end("handoff_faults", _TWO_HOSTS)],
        Need.NAMESPACES,
    ),
    Item(
        "drill",
        4,
        "`kvbaton drill`: dropped links, waves of kills, and killed routers",
        [_tests("tests/cli/test_drill.py -k no_stream", SERVE_ON="cuda")],
    ),
    Item(
        "ranks",
        6,
        "Handoffs and drains between any counts of ranks, which share the card",
        [_end_to_end("ranks", f"not ({_LOST_RANKS} or {_SERVED_RANKS})")],
    ),
    Item("lost-ranks", 6, "A killed, frozen or failing rank", [_end_to_end("ranks", _LOST_RANKS)]),
    Item(
        "expert-parallel",
        7,
        "Expert parallelism over NCCL, with four flagships' published formats",
        [_end_to_end("expert_parallel")],
    ),
    Item(
        "caches",
        6,
        "Handoffs and tiers of windows, latents and recurrent state; prefixes from a peer",
        [_end_to_end("cache_groups tiers fleet_cache", f"not ({_SERVED_RANKS})")],
    ),
    Item(
        "adapters",
        4,
        "Adapters and their CUDA graphs through every move; two models on one card",
        [_end_to_end("adapters")],
    ),
    Item("audits", 3, "Audits, with corrupted KV and weights", [_end_to_end("audits")]),
    Item(
        "crossed",
        6,
        "The drill with three models, formats, adapters, tenants, a disk tier and audits at once",
        [_tests("tests/gpu/test_crossed.py", SERVE_ON="cuda")],
    ),
    Item(
        "trained",
        5,
        "A trained checkpoint: its logprobs against transformers, and a handoff",
        [_accuracy_tests("tests/gpu/test_trained.py")],
        Need.CHECKPOINT,
    ),
]

_TWO_GPUS = [
    Item(
        "two-gpus-handoff",
        3,
        "A handoff, a drain and a kill between two cards",
        [_tests("tests/gpu/test_handoff.py -k 16-bit")],
        Need.TWO_GPUS,
    ),
    Item(
        "two-gpus-ranks",
        6,
        "NCCL between two cards under `serve`: a lost rank, a peer's prefix, and the drill",
        [_end_to_end("ranks lifecycle fleet_cache", _SERVED_RANKS)],
        Need.TWO_GPUS,
    ),
    Item(
        "two-gpus-crossed",
        7,
        "The item `crossed`, with two ranks in each prefill worker and expert parallelism",
        [_end_to_end("crossed")],
        Need.TWO_GPUS,
    ),
]

GROUPS = {
    "basic": _BASIC,
    "quantized": _QUANTIZED,
    "flagships": _FLAGSHIPS,
    "long-context": _LONG_CONTEXT,
    "speed": _SPEED,
    "end-to-end": _END_TO_END,
    "two-gpus": _TWO_GPUS,
}
ITEMS = {item.name: item for group in GROUPS.values() for item in group}
