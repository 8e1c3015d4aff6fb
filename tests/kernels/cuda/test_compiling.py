import collections
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvbaton.kernels import cuda
from tests.support.flagships import FLAGSHIPS
from tests.support.variants import OF_OTHER_FAMILIES

pytestmark = pytest.mark.triton

CARDS = ["80", "89", "90"]
ROWS = [1, 64, 128, 256, 512, 4096]
ON_TENSOR_CORES = {
    "matmul._multiply",
    "quantized_matmul._multiply",
    "grouped_matmul._multiply",
    "grouped_matmul._multiply_quantized",
    "ops.head_linear._multiply",
    "paged_attention._attend",
    "latent_attention._attend",
    "index_scores._score",
    "lora._shrink",
    "lora._expand",
}
OF_ADAPTERS = ["lora._shrink", "lora._expand", "matmul._multiply"]
OF_ATTENTION = [
    "ops.rotary_table._rotary",
    "write_kv._write_kv",
    "paged_attention._attend",
    "partial_softmax._merge",
]
OF_SPARSE_ATTENTION = [
    "write_index_keys._write_index_keys",
    "index_scores._score",
    "top_k._select",
    "latent_attention._attend",
]
OF_RECURRENT_LAYERS = [
    "convolution._convolve",
    "convolution._save_inputs",
    "scan._scan",
    "ops.linear_attention._gated_norm",
]
# These have a squared ReLU, or leave out the rotation.
WITH_NEMOTRONS_BRANCHES = ["matmul._multiply", "grouped_matmul._multiply", "write_kv._write_kv"]
HYBRIDS = ["Qwen3.5-397B-A17B-FP8", "Nemotron-3-Nano-NVFP4"]
OF_OTHER_HEAD_SIZES = ["Phi-3-mini", "Phi-4-mini"]
EVERY_TILE = bool(os.environ.get("COMPILE_EVERY_TILE"))
QUANTIZED = "every-quantized" if EVERY_TILE else "quantized"


def job(model, row_counts, **options):
    return {"model": model, "row_counts": row_counts, **options}


def compiled(architecture, *jobs):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # only a profiler reads it, and it takes time
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", architecture, json.dumps(jobs)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@functools.cache
def usual_kernels(architecture):
    """Each card takes a while, so some cases go only to the one with the least shared memory."""
    is_smallest = architecture == "89"
    # Llama has these in every tile, and for a vocabulary of about the same size.
    repeated = [] if is_smallest else ["matmul._multiply", "sampler_kernels.choose"]
    by_experts = {"ranks": 8, "expert_parallel": True, "adapters": is_smallest}
    jobs = [
        job("Llama-3.1-8B", ROWS),
        job("Qwen3-30B-A3B", [1, 4096], without=repeated),
        {"model": QUANTIZED},
        job("Llama-3.1-8B", [4096], adapters=True, only=OF_ADAPTERS),
        job("DeepSeek-V3", [4096], without=repeated, **by_experts),
        job("DeepSeek-V3.2", [1, 4096], ranks=8, only=OF_SPARSE_ATTENTION),
        job("Qwen3.5-27B", [4096], only=["paged_attention._attend"]),  # heads of 256
    ]
    for model in HYBRIDS:
        jobs += [job(model, [1, 4096], ranks=ranks, only=OF_RECURRENT_LAYERS) for ranks in (1, 8)]
    if is_smallest:
        jobs += [job(model, [1, 4096], only=OF_ATTENTION) for model in OF_OTHER_HEAD_SIZES]
        jobs.append(job("GLM-5", [4096], only=OF_SPARSE_ATTENTION))
        jobs.append(job("nemotron h, latent experts", [1], only=WITH_NEMOTRONS_BRANCHES))
    # These add any kernel that the others do not launch.
    jobs += [job(variant, [1], only_new=True) for variant in OF_OTHER_FAMILIES]
    return compiled(architecture, *jobs)


def names_of(kernels):
    return [kernel["name"] for kernel in kernels]


def every_kernel():
    """A kernel, unlike a helper, opens with pdl_wait."""
    pattern = r"def (\w+)\((?:(?!\ndef ).)*?pdl_wait\(PDL\)"
    folder, names = Path(cuda.__file__).parent, set()
    for path in folder.rglob("*.py"):
        module = ".".join(path.relative_to(folder).with_suffix("").parts)
        names |= {f"{module}.{name}" for name in re.findall(pattern, path.read_text(), re.S)}
    return names


def assert_fit_and_use_tensor_cores(kernels):
    for name, kernel in zip(names_of(kernels), kernels, strict=True):
        assert kernel["shared_bytes"] <= kernel["limit"], kernel
        assert kernel["tensor_cores"] == (name in ON_TENSOR_CORES), kernel


@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(architecture):
    kernels = usual_kernels(architecture)
    assert set(names_of(kernels)) == every_kernel()
    assert_fit_and_use_tensor_cores(kernels)


@pytest.mark.skipif(not EVERY_TILE, reason="it takes minutes; set COMPILE_EVERY_TILE")
@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("model", FLAGSHIPS)
def test_each_flagship_compiles_on_one_rank_and_on_eight(model, architecture):
    kernels = compiled(
        architecture,
        job(model, [1, 4096], kv_dtype="float8_e4m3fn"),
        job(model, [1, 64, 4096], ranks=8),
        job(model, [1, 64, 4096], ranks=8, expert_parallel=True),
        job(model, [1, 4096], adapters=True),
    )
    assert_fit_and_use_tensor_cores(kernels)


@pytest.mark.parametrize("architecture", CARDS)
def test_a_quantized_matrix_meets_the_same_instruction_in_every_tile(architecture):
    """The interpreter cannot show this. Instructions differ in how they round a sum."""
    instructions = collections.defaultdict(set)
    for kernel in usual_kernels(architecture):
        if kernel["tile_of"] and kernel["tensor_cores"]:
            instructions[kernel["tile_of"]].add(" ".join(kernel["instructions"]))
    assert ("w8a8 by block" in instructions) == (architecture != "80")
    for scheme, found in instructions.items():
        assert len(found) == 1, (scheme, found)
        assert ("e4m3" in found.pop()) == scheme.startswith("w8a8"), scheme


@pytest.mark.parametrize("model", OF_OTHER_HEAD_SIZES)
def test_other_head_sizes_compile_for_the_card_with_the_least_shared_memory(model):
    kernels = [kernel for kernel in usual_kernels("89") if kernel["model"] == model]
    assert "paged_attention._attend" in names_of(kernels)
    assert_fit_and_use_tensor_cores(kernels)


def recurrent_kernels(architecture, model):
    kernels = [kernel for kernel in usual_kernels(architecture) if kernel["model"] == model]
    return [kernel for kernel in kernels if kernel["name"] in OF_RECURRENT_LAYERS]


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("model", HYBRIDS)
def test_recurrent_layers_run_the_same_code_for_any_batch_and_ranks(model, architecture):
    """The interpreter cannot show this. A tile's layout sets the order of its sums."""
    distinct = {kernel["hash"]: kernel["name"] for kernel in recurrent_kernels(architecture, model)}
    assert sorted(distinct.values()) == sorted(OF_RECURRENT_LAYERS)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("model", HYBRIDS)
def test_a_state_stays_in_registers_and_moves_in_vectors(model, architecture):
    for kernel in recurrent_kernels(architecture, model):
        assert kernel["spilled_bytes"] == 0, kernel
        if kernel["name"] == "scan._scan":
            assert {"ld.global.v4.b32", "st.global.v4.b32", "cp.async"} <= set(kernel["accesses"])
