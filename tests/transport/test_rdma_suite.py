"""`make test-rdma` is too slow for CI, and a change to the worker can break its stand-ins."""

import os
import subprocess
import sys

HANDOFF_OVER_TCP = """
import pathlib, sys
import tests.rdma.conftest, tests.rdma.test_verbs
from tests.rdma.fleet import APART, Router, Worker, assert_exact

folder = pathlib.Path(sys.argv[1])
workers = [Worker(role, APART, folder, require_rdma=False) for role in ("prefill", "decode")]
try:
    with Router(*workers) as router:
        assert_exact(router.submit(100, 20))
    assert workers[1].metric("kv_transfer_bytes_total") > 0
finally:
    for worker in workers:
        print(worker.log())
        worker.process.kill()
"""


def test_the_stand_ins_of_the_emulated_machine_make_a_handoff_over_tcp(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", HANDOFF_OVER_TCP, tmp_path],
        env=os.environ | {"COLLECT_RDMA": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
