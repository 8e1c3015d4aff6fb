"""`make test-rdma` is too slow for CI, and a new import in the worker can break it."""

import os
import subprocess
import sys


def test_the_worker_imports_with_the_stand_ins_of_the_emulated_machine():
    options = ["--collect-only", "-q", "--confcutdir=tests/rdma", "-W", "ignore"]
    listing = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/rdma", *options],
        env=os.environ | {"COLLECT_RDMA": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert listing.returncode == 0, listing.stdout
    assert "test_doctor_finds_rdma" in listing.stdout
