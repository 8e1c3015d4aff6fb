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
from tests.support.variants import OF_OTHER_FAMILIES

pytestmark = pytest.mark.triton

ROWS = ["1", "64", "128", "256", "512", "4096"]
ON_TENSOR_CORES = {
    "matmul._multiply",
    "quantized_matmul._multiply",
    "ops.experts._multiply",
    "ops.experts._multiply_quantized",
    "paged_attention._attend",
}
QUANTIZED = "every-quantized" if os.environ.get("COMPILE_EVERY_TILE") else "quantized"


def compiled(architecture, model, rows=()):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.cuda.compiling", architecture, model, *rows]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@functools.cache
def compiled_quantized(architecture):
    return compiled(architecture, QUANTIZED)


def names_of(kernels):
    return [kernel["name"].removeprefix("kvbaton.kernels.cuda.") for kernel in kernels]


def every_kernel():
    """A kernel, unlike a helper, opens with pdl_wait."""
    pattern = r"def (\w+)\((?:(?!\ndef ).)*?pdl_wait\(PDL\)"
    folder, names = Path(cuda.__file__).parent, set()
    for path in folder.rglob("*.py"):
        module = ".".join(path.relative_to(folder).with_suffix("").parts)
        names |= {f"{module}.{name}" for name in re.findall(pattern, path.read_text(), re.S)}
    return names


@pytest.mark.parametrize("architecture", ["80", "89", "90"])
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(architecture):
    kernels = compiled(architecture, "Llama-3.1-8B", ROWS)
    kernels += compiled(architecture, "Qwen3-30B-A3B", ["1", "4096"])
    kernels += compiled_quantized(architecture)
    for variant in OF_OTHER_FAMILIES:  # for a kernel that those do not launch
        if set(names_of(kernels)) != every_kernel():
            kernels += compiled(architecture, variant, ["1"])
    names = names_of(kernels)
    assert set(names) == every_kernel()
    for name, kernel in zip(names, kernels, strict=True):
        assert kernel["shared_bytes"] <= kernel["limit"], kernel
        assert kernel["tensor_cores"] == (name in ON_TENSOR_CORES), kernel


@pytest.mark.parametrize("architecture", ["80", "89", "90"])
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
    kernels = compiled("89", model, ["1", "4096"])
    assert any(kernel["name"].endswith("paged_attention._attend") for kernel in kernels)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= kernel["limit"], kernel
