"""Handoffs that go wrong, over real NIXL by TCP, where a frozen source makes a read hang."""

import ctypes
import os
import signal
import socket
import subprocess
import time

import psutil
import pytest

from benchmarks.server import wait_for
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, post, request
from tests.support.pods import BY_TCP, HOST_A, HOST_B
from tests.support.tap import Tap

B = 16
# Each is a message on the source's or the destination's stream, in the order of a handoff.
STEPS = [
    ("source", "Run", {}),
    ("source", "Started", {}),
    ("destination", "Lease", {"tokens": range(2 * B, 5 * B)}),  # two steps may end in one lease
    ("source", "Token", {}),
    ("destination", "Lease", {"final": True}),
    ("destination", "Fetched", {"final": True}),
    ("source", "Commit", {}),
    ("source", "Committed", {}),
]


def tapped(pods, source_flags=(), destination_flags=()):
    source = pods.worker("prefill", f"--max-batch-tokens={2 * B}", *source_flags)
    destination = pods.worker("decode", *destination_flags)
    taps = {"source": Tap(source), "destination": Tap(destination)}
    return source, destination, taps, pods.router(list(taps.values()))


def assert_a_handoff_works(router, assert_exact, seed):
    growth = Growth(router)
    assert_exact(Stream(router, request(3 * B + 5, 8, 1000 + seed)))
    growth.assert_moved(1)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_source_may_fail_at_any_step_while_other_streams_flow(pods, assert_exact, fault):
    source, destination, taps, router = tapped(pods, (), ["--transfer-timeout=600"])
    for seed, (side, kind, fields) in enumerate(STEPS):
        growth = Growth(router)
        neighbour = Stream(router, request(9, 200, seed)).reach(3)
        growth.assert_moved(1)
        sprung = taps[side].on(getattr(source, fault), kind, **fields)
        stream = Stream(router, request(5 * B + 3, 20, seed))
        # No deadline can free a neighbour that waits for the frozen worker, however slow the host.
        with taps["source"].feigning_life():
            assert sprung.wait(20), kind
            assert_exact(neighbour)
            assert fault == "kill" or router.workers("prefill")
        assert_exact(stream)
        if fault == "kill":
            wait_for(lambda: not destination.metric("kv_peers"), 5)
        source.restart() if fault == "kill" else source.thaw()
        wait_for(lambda: router.workers("prefill"))
        assert_clean(router, 15)
    assert_a_handoff_works(router, assert_exact, 0)


def test_the_destination_may_die_at_any_step_and_nothing_is_computed_twice(pods, assert_exact):
    source = pods.worker("prefill", f"--max-batch-tokens={2 * B}")
    doomed = pods.worker("decode")
    tap = Tap(doomed)
    router = pods.router([source, tap])
    steps = [("Receive", {}), ("Lease", {"final": True}), ("Fetched", {"final": True})]
    for seed, (kind, fields) in enumerate(steps):
        sprung = tap.on(doomed.kill, kind, **fields)
        stream = Stream(router, request(5 * B + 3, 20, seed))
        assert_exact(stream)
        assert sprung.is_set()
        assert_clean(router)
        if kind != "Fetched":  # after that one, the source may have let go
            assert source.metric("recomputed_tokens_total") == 0
        doomed.restart()
        router.wait_for_workers(2)
    assert_a_handoff_works(router, assert_exact, 0)


def hold_a_read(source, destination, taps, router, body):
    """Freezes the source under a read, and lets the client leave."""
    sprung = taps["destination"].on(source.freeze, "Lease", final=True)
    with post(router, body):
        assert sprung.wait(20)
        wait_for(lambda: destination.metric("kv_reads"))
    wait_for(lambda: destination.metric("kv_blocks_quarantined"), 3)


def test_an_abandoned_read_ends_when_its_source_dies(pods, assert_exact):
    source, destination, taps, router = tapped(pods)
    assert_a_handoff_works(router, assert_exact, 0)
    hold_a_read(source, destination, taps, router, request(B + 1, 99))
    source.kill()
    router.wait_for_workers(1)
    assert_clean(router)
    wait_for(lambda: not destination.metric("kv_peers"), 5)


def test_an_abandoned_read_lands_late_and_harms_nobody(pods, assert_exact):
    pool = f"--kv-cache-tokens={12 * B}"
    source, other = pods.worker("prefill"), pods.worker("prefill")
    destination = pods.worker("decode", pool, step_s=0.02)
    taps = {"destination": Tap(destination)}
    router = pods.router([source, taps["destination"]])
    assert_a_handoff_works(router, assert_exact, 0)
    hold_a_read(source, destination, taps, router, request(2 * B, 99))

    # The router now gives the source up, but the read's peer must stay for as long as the read.
    wait_for(lambda: not router.workers("prefill"))
    second = pods.router([other, destination])
    growth = Growth(second)
    stream = Stream(second, request(2 * B, 7 * B, seed=1)).reach(5)
    assert (destination.metric("kv_blocks_quarantined"), destination.metric("kv_peers")) == (2, 2)
    source.thaw()
    wait_for(lambda: not destination.metric("kv_blocks_quarantined"))
    stream.reach(stream.tokens + 1)
    assert_exact(stream)
    growth.assert_moved(1)
    assert_clean(second)


def test_an_abandoned_read_does_not_delay_an_exit(pods, assert_exact):
    source, destination, taps, router = tapped(pods)
    assert_a_handoff_works(router, assert_exact, 0)
    hold_a_read(source, destination, taps, router, request(B + 1, 99))
    destination.stop()
    assert destination.exit_status() == 0


def test_a_read_of_blocks_that_the_source_has_reused_is_never_used(pods, assert_exact):
    flags = (f"--kv-cache-tokens={4 * B}", "--lease-timeout=0.2")
    source, _, taps, router = tapped(pods, flags)
    second = pods.router([source])

    def let_the_lease_lapse_and_the_blocks_be_reused():
        assert_exact(stream, Stream(second, request(4 * B - 1, 1, seed=5)))

    growth, stream = Growth(router), None
    sprung = taps["destination"].on(
        let_the_lease_lapse_and_the_blocks_be_reused, "Lease", final=True
    )
    stream = Stream(router, request(2 * B - 1, 10))
    assert sprung.wait(20)
    assert_clean(router)
    assert (growth["lease_revocations"], growth["kv_transfer_bytes"]) == (1, 0)
    growth = Growth(router)
    assert_exact(Stream(router, stream.body))  # a cached stale block would change this
    assert growth["kv_transfer_bytes"] == 2 * source.metric("kv_pool_bytes") / 4


def test_a_broken_connection_is_made_again(pods, assert_exact):
    source, destination = pods.worker("prefill"), pods.worker("decode")
    router = pods.router([source, destination])
    assert_a_handoff_works(router, assert_exact, 0)
    ours, theirs = (psutil.Process(pod.process.popen.pid) for pod in (destination, source))
    source_ends = {each.laddr for each in theirs.net_connections()}
    links = [each.fd for each in ours.net_connections() if each.raddr in source_ends]
    assert links
    process = os.pidfd_open(ours.pid)
    for fd in links:
        if (copy := ctypes.CDLL(None).syscall(438, process, fd, 0)) < 0:  # pidfd_getfd
            pytest.skip("this user may not borrow a child's socket")
        with socket.socket(fileno=copy) as link:
            link.shutdown(socket.SHUT_RDWR)
    os.close(process)
    assert_exact(Stream(router, request(3 * B, 8, seed=1)))  # this one may recompute
    assert_a_handoff_works(router, assert_exact, 1)
    assert_clean(router)


def test_workers_restart_at_the_same_address_under_load(tiny, plain):
    body = request(5 * B, 30)
    expected = plain.client.complete(body).choices
    with ForkedServer(tiny, UCX_TLS=BY_TCP) as server:
        for index, role in enumerate(["prefill"] * 20 + ["decode"] * 2):
            (victim,), survivors = server.workers(role), {w["id"] for w in server.workers()}
            streams = [Stream(server, body | {"cache_salt": f"{index}-{i}"}) for i in range(6)]
            time.sleep(index * 0.002)
            os.kill(victim["pid"], signal.SIGKILL)
            assert [stream.result().choices for stream in streams] == [expected] * 6
            server.wait_for_workers(2, gone=victim["id"])
            assert server.workers(role)[0]["address"] == victim["address"]
            assert len(survivors & {w["id"] for w in server.workers()}) == 1
            growth = Growth(server)
            assert server.client.complete(body | {"cache_salt": str(index)}).choices == expected
            growth.assert_moved(1)
        assert_clean(server)


def test_workers_that_differ_are_never_paired_and_the_log_names_the_field(pods, tiny_copy):
    (tiny_copy / "tokenizer.json").write_text(
        (tiny_copy / "tokenizer.json").read_text().replace("</s>", "</t>")
    )
    kinds = {"prefill": "float16", "decode": "bfloat16"}
    workers = [pods.worker(role, f"--kv-dtype={kind}") for role, kind in kinds.items()]
    router = pods.router([*workers, pods.worker("decode", model=tiny_copy)], expect=2)
    router.process.expect(r"will not be paired: kv_dtype \(b?float16 against b?float16\)")
    router.process.expect("differs from this router in its tokenizer")
    assert router.client.complete(request(3 * B, 8)).error is None
    assert router.total("kv_transfers_total") + router.total("kv_transfer_failures_total") == 0
    assert_clean(router)


@pytest.fixture
def cable():
    """Sets the link to the second host up or down."""
    if not os.environ.get("ISOLATED"):
        pytest.skip("needs the second host of tests/rigs/isolate.sh")

    def set_link(state):
        # With the far end down packets vanish; the near end would refuse them instead.
        subprocess.run(["ip", "-n", "b", "link", "set", "veth1", state], check=True)

    yield set_link
    set_link("up")


def test_a_partition_under_a_read_between_two_hosts(pods, cable, assert_exact):
    source = pods.worker("prefill", host=HOST_B, UCX_NET_DEVICES="veth1")
    destination = pods.worker("decode", host=HOST_A, UCX_NET_DEVICES="veth0")
    tap = Tap(destination)
    router = pods.router([source, tap])
    assert_a_handoff_works(router, assert_exact, 0)

    sprung = tap.on(lambda: cable("down"), "Lease", final=True)
    assert_exact(Stream(router, request(3 * B, 20)))
    assert sprung.is_set()
    router.process.expect("lost prefill-.* silent")
    assert destination.metric("recomputed_tokens_total") == 3 * B
    assert destination.metric("kv_blocks_quarantined") == 3
    assert_exact(Stream(router, request(3 * B, 20, seed=1)))

    cable("up")
    router.wait_for_workers(2)
    assert_clean(router, 60)
    assert_exact(Stream(router, request(3 * B, 20, seed=2)))
    assert_a_handoff_works(router, assert_exact, 1)


def test_streams_leave_a_host_that_is_cut_off(pods, cable, assert_exact):
    near = pods.worker("prefill", host=HOST_A, UCX_NET_DEVICES="veth0")
    far = pods.worker("decode", host=HOST_B, UCX_NET_DEVICES="veth1")
    router = pods.router([near, far])
    growth = Growth(router)
    streams = [Stream(router, request(3 * B, 400, seed)).reach(10) for seed in range(3)]
    growth.assert_moved(3)
    cable("down")
    assert_exact(*streams)
    assert router.total("failovers_total") == 3
    cable("up")
    router.wait_for_workers(2)
    assert_clean(router, 30)
    assert_a_handoff_works(router, assert_exact, 0)
