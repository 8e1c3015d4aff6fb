"""Handoffs over real RDMA verbs. The device's own packet counter is the proof."""

import json
import re
import subprocess
import urllib.error
import urllib.request

import pytest

from benchmarks.server import KVBATON
from kvbaton.protocol.record import BLOCK_TOKENS, blocks_for
from tests.rdma.fleet import APART, PATIENCE_S, Router, Worker, assert_exact, packets, wait_for
from tests.rdma.worker import BLOCK_BYTES

PACKETS_PER_BLOCK = BLOCK_BYTES // 4096  # at least, since that is RoCE's largest payload
LONG_BLOCKS = 100  # that take seconds to read


@pytest.fixture
def start(tmp_path):
    workers = []

    def start(*roles, transports=APART):
        workers.extend(Worker(role, transports, tmp_path) for role in roles)
        return workers[-len(roles) :]

    yield start
    for worker in workers:
        print(worker.log())
        worker.process.kill()
        worker.process.join()


class Proof:
    """That KV reached a destination by RDMA, and that nothing was computed twice."""

    COUNTERS = ("kv_transfer_bytes_total", "recomputed_tokens_total")

    def __init__(self, destination):
        self._destination = destination
        self._packets, self._before = packets(), [destination.metric(c) for c in self.COUNTERS]

    def check(self, source, least_blocks):
        destination, seen = self._destination, packets() - self._packets
        moved, recomputed = (
            destination.metric(name) - before
            for name, before in zip(self.COUNTERS, self._before, strict=True)
        )
        print(f"{moved / 2**20:g} MiB of KV in {seen} packets, {recomputed:g} tokens recomputed")
        assert moved >= least_blocks * BLOCK_BYTES
        assert seen >= moved / BLOCK_BYTES * PACKETS_PER_BLOCK
        assert recomputed == 0
        assert f"KV from {source.id} comes by rdma (" in destination.log()
        with urllib.request.urlopen(f"{destination.admin_url}/metrics") as response:
            used = re.findall(
                r'read_bytes_total{transport="(\w+)"} [1-9]', response.read().decode()
            )
        assert used == ["rdma"]


def assert_a_handoff_works(router, source, destination, length):
    proof = Proof(destination)
    assert_exact(router.submit(length, 20))
    proof.check(source, blocks_for(length))
    assert router.transports(destination)[source.id] == "rdma"


def kill_during_a_read(router, victim, length):
    before = packets()
    seq = router.submit(length, 20)
    wait_for(lambda: packets() - before > 2 * PACKETS_PER_BLOCK, period_s=0.01)
    victim.process.kill()
    victim.process.join()
    seen = packets() - before
    print(f"killed after {seen} of at least {LONG_BLOCKS * PACKETS_PER_BLOCK} packets")
    assert seen < LONG_BLOCKS * PACKETS_PER_BLOCK, "the read had ended"
    return seq


def test_require_rdma_passes_and_holds_back_a_worker_that_cannot_use_the_device(start):
    (able,), (held,) = start("decode"), start("decode", transports="tcp")
    able.expect("a trial read went by RDMA.*is ready")
    assert urllib.request.urlopen(f"{able.admin_url}/ready").status == 200
    held.expect("not ready")
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{held.admin_url}/ready")
    assert "UCX_TLS=tcp may rule out RDMA" in json.load(refusal.value)["reason"]


def test_prefill_hands_over_to_decode(start):
    source, destination = start("prefill", "decode")
    with Router(source, destination) as router:
        for length in (5, 2 * BLOCK_TOKENS, 20 * BLOCK_TOKENS + 3):
            assert_a_handoff_works(router, source, destination, length)
        assert router.supervisor.counters.handoffs == 3


def test_a_drain_moves_a_running_stream(start):
    workers = start("decode", "decode")
    with Router(*workers) as router:
        proofs = {worker: Proof(worker) for worker in workers}
        seq = router.submit(3 * BLOCK_TOKENS, 500)
        wait_for(lambda: seq.output)
        source_id = seq.assignment.worker.hello.id
        destination, source = sorted(workers, key=lambda w: w.id == source_id)
        router.call(router.dispatcher.drain_worker, source.id)
        assert_exact(seq)
        proofs[destination].check(source, 3)
        assert router.supervisor.counters.migrations == 1
    assert source.exit_status() == 0


def test_the_source_is_killed_during_a_read(start):
    source, spare, destination = start("prefill", "prefill", "decode")
    with Router(source, destination) as router:
        assert_a_handoff_works(router, source, destination, 40)
        assert_exact(kill_during_a_read(router, source, LONG_BLOCKS * BLOCK_TOKENS))
        assert destination.metric("recomputed_tokens_total") == LONG_BLOCKS * BLOCK_TOKENS
        destination.wait_until_zero("kv_blocks_used", "kv_blocks_quarantined", "kv_peers")
    with Router(spare, destination) as router:
        assert_a_handoff_works(router, spare, destination, 41)


def test_the_destination_is_killed_during_a_read(start):
    source, destination, spare = start("prefill", "decode", "decode")
    with Router(source, destination) as router:
        assert_a_handoff_works(router, source, destination, 42)
        assert_exact(kill_during_a_read(router, destination, LONG_BLOCKS * BLOCK_TOKENS))
        assert source.metric("recomputed_tokens_total") == 0
        source.wait_until_zero("kv_blocks_used", "kv_leases")
    with Router(source, spare) as router:
        assert_a_handoff_works(router, source, spare, 43)


def test_doctor_finds_rdma():
    before = packets()
    command = [*KVBATON, "doctor", "--require-rdma", "--megabytes=4", "--timeout=120"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE_S)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert re.search(r"ok +RDMA port +rxe0:1 is ACTIVE", result.stdout)
    assert re.search(r"ok +between hosts .* MB/s by rdma \(zero-copy over rc_verbs", result.stdout)
    assert packets() - before >= (4 << 20) // 4096
