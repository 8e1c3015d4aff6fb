import httpx
import openai
import pytest

from benchmarks.server import Server
from tests.support.forking import ForkedServer
from tests.support.live import assert_same
from tests.support.pods import Pods


@pytest.fixture(scope="package")
def split(tiny):
    with Server(tiny, "--served-model-name=tiny", "--max-batch-tokens=40") as server:
        yield server


@pytest.fixture(scope="package")
def plain(tiny):
    """One worker, no overlap and no chunks, for one request at a time."""
    flags = ("--mixed=1", "--no-overlap", "--max-batch-tokens=8192", "--threads=1")
    with ForkedServer(tiny, "--served-model-name=tiny", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(split):
    with httpx.Client(base_url=split.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(split):
    with openai.OpenAI(base_url=f"{split.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def assert_exact(plain):
    def check(*streams):
        for stream in streams:
            assert_same(stream.result(), plain.client.complete(stream.body))

    return check


@pytest.fixture
def pods(tiny):
    with Pods(tiny) as started:
        yield started
