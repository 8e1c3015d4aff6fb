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
    "lora._shrink",
    "lora._expand",
}
EVERY_TILE = bool(os.environ.get("COMPILE_EVERY_TILE"))
QUANTIZED = "every-quantized" if EVERY_TILE else "quantized"


def compiled(architecture, model, rows=(), **options):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", architecture, model]
    command.append(json.dumps({"row_counts": rows, **options}))
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@functools.cache
def compiled_quantized(architecture):
    return compiled(architecture, QUANTIZED)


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
    kernels = compiled(architecture, "Llama-3.1-8B", ROWS)
    kernels += compiled(architecture, "Qwen3-30B-A3B", [1, 4096])
    kernels += compiled_quantized(architecture)
    of_adapters = ["lora._shrink", "lora._expand", "matmul._multiply"]
    kernels += compiled(architecture, "Llama-3.1-8B", [4096], adapters=True, only=of_adapters)
    # Each card takes a while, so only the one with the least shared memory has adapters here.
    options = {"ranks": 8, "expert_parallel": True, "adapters": architecture == "89"}
    kernels += compiled(architecture, "DeepSeek-V3", [4096], **options)
    for variant in OF_OTHER_FAMILIES[::-1]:  # for a kernel that those do not launch
        if missing := every_kernel() - set(names_of(kernels)):
            kernels += compiled(architecture, variant, [1], only=sorted(missing))
    assert set(names_of(kernels)) == every_kernel()
    assert_fit_and_use_tensor_cores(kernels)


@pytest.mark.skipif(not EVERY_TILE, reason="it takes minutes; set COMPILE_EVERY_TILE")
@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("model", FLAGSHIPS)
def test_each_flagship_compiles_on_one_rank_and_on_eight(model, architecture):
    kernels = compiled(architecture, model, [1, 4096], kv_dtype="float8_e4m3fn")
    kernels += compiled(architecture, model, [1, 64, 4096], ranks=8)
    kernels += compiled(architecture, model, [1, 64, 4096], ranks=8, expert_parallel=True)
    kernels += compiled(architecture, model, [1, 4096], adapters=True)
    assert_fit_and_use_tensor_cores(kernels)


@pytest.mark.parametrize("architecture", CARDS)
def test_a_quantized_matrix_meets_the_same_instruction_in_every_tile(architecture):
    """The interpreter cannot show this. Instructions differ in how they round a sum."""
    instructions = collections.defaultdict(set)
    for kernel in compiled_quantized(architecture):
        if kernel["tile_of"] and kernel["tensor_cores"]:
            instructions[kernel["tile_of"]].add(" ".join(kernel["instructions"]))
    assert ("w8a8 by block" in instructions) == (architecture != "80")
    for scheme, found in instructions.items():
        assert len(found) == 1, (scheme, found)
        assert ("e4m3" in found.pop()) == scheme.startswith("w8a8"), scheme


@pytest.mark.parametrize("model", ["Phi-3-mini", "Phi-4-mini"])
def test_other_head_sizes_compile_for_the_card_with_the_least_shared_memory(model):
    kernels = compiled("89", model, [1, 4096])
    assert any(kernel["name"].endswith("paged_attention._attend") for kernel in kernels)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= kernel["limit"], kernel
