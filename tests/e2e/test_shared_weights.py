"""The workers of `kvbaton serve` have one copy of the weights, and are forked from one process."""

import os
import re
import signal
import struct
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.server import ON_GPU, Server, has_ended, wait_for
from kvbaton import host
from kvbaton_cli.tools.admin_client import scrape
from tests.support.live import Stream, assert_same, request
from tests.support.shared_weights import flip_bit, mapped_copies, used_bytes
from tests.support.tiny_model import save_model

pytestmark = pytest.mark.skipif(ON_GPU, reason="workers on GPUs share nothing")


def private_bytes(pid):
    (kib,) = re.findall(r"Private_Dirty: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return int(kib) << 10


def memory_of(server, purpose):
    descriptors = Path(f"/proc/{server.process.popen.pid}/fd").iterdir()
    (found,) = [each for each in descriptors if f"kvbaton-{purpose}" in os.path.realpath(each)]
    return found


def fork_server_of(server):
    children = psutil.Process(server.process.popen.pid).children()
    (found,) = [child for child in children if child.name() == "fork server"]
    return found


def test_two_workers_map_one_read_only_copy_and_keep_no_other(tmp_path):
    folder = save_model(tmp_path, hidden_size=1536, intermediate_size=8192)  # 150 MB
    with Server(folder, "--kv-cache-tokens=1024", "--max-batch-tokens=16") as server:
        assert server.client.complete(request(20, 4)).error is None
        first, second = workers = server.workers()
        (copy,) = mapped_copies(first["pid"])
        assert (copy.permissions, mapped_copies(second["pid"])) == ("r--s", [copy])
        for worker in workers:
            assert private_bytes(worker["pid"]) < scrape(worker["metrics_url"])["weight_bytes"]


def test_a_worker_with_weights_of_its_own_gives_the_same_tokens(split, pods):
    worker = pods.worker("mixed", step_s=0)
    router = pods.router([worker])
    assert mapped_copies(worker.process.popen.pid) == []
    assert len({each["fingerprint"] for each in router.workers() + split.workers()}) == 1
    assert_same(split.client.complete(request(50, 20)), router.client.complete(request(50, 20)))


def test_each_worker_may_use_all_cores_and_tells_the_other_when_it_computes(split):
    board = memory_of(split, "cores")
    started_ns = time.monotonic_ns()
    assert split.client.complete(request(20, 4, cache_salt="cores")).error is None
    with board.open("rb") as file:
        assert min(struct.unpack("qq", file.read(16))) > started_ns  # until when each is busy
    for role in ("prefill", "decode"):
        split.process.expect(rf"{role}-\w+ is ready: \w+ kernels on up to {host.cores()} thread")


def test_workers_are_forked_from_a_process_without_threads_or_nixl(split):
    fork_server = fork_server_of(split)
    assert fork_server.num_threads() == 1
    assert "nixl" not in Path(f"/proc/{fork_server.pid}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{fork_server.ppid()}/maps").read_text()
    for worker in (psutil.Process(each["pid"]) for each in split.workers()):
        assert worker.cmdline() == fork_server.cmdline()
        assert (worker.ppid(), os.getpgid(worker.pid)) == (fork_server.ppid(), worker.pid)


def test_a_corrupt_copy_is_replaced_even_after_the_fork_server_has_died(tiny, assert_exact):
    with Server(tiny) as server:
        memory = memory_of(server, "weights")
        bytes_before = used_bytes(memory)
        fork_server = fork_server_of(server)
        fork_server.send_signal(signal.SIGKILL)
        wait_for(lambda: not fork_server.is_running())
        workers = server.workers()
        processes = [psutil.Process(worker["pid"]) for worker in workers]
        assert_exact(Stream(server, request(40, 9)))

        (copy,) = mapped_copies(workers[0]["pid"])
        flip_bit(memory, copy.offset)
        wait_for(lambda: all(map(has_ended, processes)))
        for worker in workers:
            server.process.expect(f"{worker['role']} 1 failed: the weights in shared memory no")
            server.process.expect(f"lost {worker['id']}")
        server.wait_for_workers(2)
        assert_exact(Stream(server, request(40, 9)))
        assert used_bytes(memory) == bytes_before
        assert fork_server_of(server) != fork_server
