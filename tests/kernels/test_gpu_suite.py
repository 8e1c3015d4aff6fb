"""The GPU check runs from a plain source tree, where the C++ extension has not been built."""

import subprocess
import sys

WITHOUT_THE_EXTENSION = """
import sys, pytest
sys.modules["kvbaton.kernels.cpu._native"] = None
import benchmarks.gpu
sys.exit(pytest.main(["--collect-only", "-q", *sys.argv[1:]]))
"""


def test_the_gpu_check_imports_without_the_extension():
    suites = ["tests/kernels/cuda", "tests/gpu", "tests/cli/test_doctor.py"]
    command = [sys.executable, "-c", WITHOUT_THE_EXTENSION, *suites]
    listing = subprocess.run(command, capture_output=True, text=True)
    assert listing.returncode == 0, listing.stdout + listing.stderr
    assert "cuda/test_matmul.py::" in listing.stdout
