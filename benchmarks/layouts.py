"""Copies of a 16-bit model in the quantised layouts that the tests can write."""

import subprocess
import sys
from pathlib import Path

# One for each kind of number and of scale. Other publishers' layouts store the same kinds.
LAYOUTS = {
    "fp8-block": "FP8 in blocks of 128 by 128",
    "ct-fp8-channel": "FP8 per channel",
    "modelopt-fp8": "FP8 per tensor",
    "ct-int8": "INT8 per channel",
    "gptq-int8": "GPTQ INT8 in groups of 64",
    "modelopt-nvfp4": "NVFP4",
    "awq": "AWQ INT4 in groups of 64",
    "ct-int4": "INT4 in groups of 64",
    "gptq": "GPTQ INT4 in groups of 64",
    "ct-mxfp4": "MXFP4",
}


def quantized_copy(model: str, layout: str, parent: Path) -> Path:
    """Writes the model in that layout to a new folder below `parent`, and returns the folder."""
    folder = parent / layout
    command = [sys.executable, "-m", "tests.support.quantizing", model, layout, str(folder)]
    subprocess.run(command, check=True)
    return folder
