"""KV from one process's GPU memory to another's, through `kvbaton serve`."""

import os
import signal
from functools import partial

import pytest
import torch

from benchmarks.random_models import fp8_checkpoint, published_checkpoint
from benchmarks.server import Server, wait_for
from tests.gpu.items import FLAGSHIPS
from tests.support.live import Growth, Stream, assert_clean, assert_same, request

pytestmark = pytest.mark.gpu

FLAGS = ("--device=auto", "--gpu-memory-utilization=0.5")


@pytest.fixture(
    scope="module", params=["16-bit", "quantized", *(f"flagship {n}" for n in FLAGSHIPS.values())]
)
def serve(request, shaped):
    if request.param == "16-bit":
        return partial(Server, shaped("Qwen3-0.6B"), *FLAGS)
    if name := request.param.partition("flagship ")[2]:
        return partial(Server, published_checkpoint(name, shaped(name).parent), *FLAGS)
    folder = fp8_checkpoint(shaped("Qwen3-0.6B"), "fp8-block")
    return partial(Server, folder, *FLAGS, "--kv-dtype=fp8")


@pytest.fixture(scope="module")
def expected(serve):
    bodies = [request(length, 600, seed) for seed, length in enumerate([5, 300, 6000])]
    with serve("--mixed=1", "--no-overlap") as server:
        return [(body, server.client.complete(body)) for body in bodies]


@pytest.fixture
def server(serve):
    with serve("--prefill=1", "--decode=2") as started:
        assert started.process.log().count("Triton kernels") == 3
        yield started
        print(started.process.log())


def test_streams_are_unchanged_by_a_handoff_a_drain_and_a_kill(expected, server):
    def run(fault):
        streams = [Stream(server, body) for body, _ in expected]
        streams[-1].reach(20)
        victim = max(server.workers("decode"), key=lambda worker: worker["kv_blocks_used"])
        fault(victim)
        for stream, (_, result) in zip(streams, expected, strict=True):
            assert_same(stream.result(), result)
        return victim

    growth = Growth(server)
    run(lambda _: None)
    growth.assert_moved(3)
    routes = [route for w in server.workers("decode") for route in w["transports"].values()]
    assert set(routes) == {"cuda_ipc"}

    drained = run(lambda victim: server.admin.drain(victim["id"]))
    assert growth["migrations"] > 0
    assert growth["recomputed_tokens"] == 0
    server.wait_for_workers(3, gone=drained["id"])

    killed = run(lambda victim: os.kill(victim["pid"], signal.SIGKILL))
    assert growth["failovers"] > 0
    server.wait_for_workers(3, gone=killed["id"])
    assert_clean(server)

    run(lambda _: None)
    # A peer that still had the pool mapped would keep it from the worker's successor.
    (source,) = server.workers("prefill")
    free, total = torch.cuda.mem_get_info()
    os.kill(source["pid"], signal.SIGKILL)
    wait_for(
        lambda: torch.cuda.mem_get_info()[0] > free + total // 8 // torch.cuda.device_count(), 20
    )
