"""These run only under `make test-clients`, which installs CLIENTS and NODE_CLIENTS."""

import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.server import Server
from tests.support.real_model import REAL_MODEL

if "CLIENTS" not in os.environ:
    collect_ignore_glob = ["*"]

QUIET = {
    "HF_DATASETS_OFFLINE": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# guidellm drops its last result if a poll times out just as that arrives.
PATIENT = {"GUIDELLM__MP_POLL_INTERVAL": "2"}


@pytest.fixture(scope="package")
def server():
    with Server(REAL_MODEL, "--api-key=key") as started:
        yield started


@pytest.fixture
def isolated():
    if "ISOLATED" not in os.environ:
        pytest.fail("these clients contact their makers, so they need a network namespace")


@pytest.fixture
def run(isolated, server, tmp_path):
    api = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "key", "MODEL": REAL_MODEL}
    environment = os.environ | QUIET | PATIENT | api | {"HF_DATASETS_CACHE": str(tmp_path)}

    def run_client(program, *arguments, folder=tmp_path):
        command = [Path(os.environ["CLIENTS"]) / program, *map(str, arguments)]
        subprocess.run(command, env=environment, cwd=folder, check=True)

    return run_client
