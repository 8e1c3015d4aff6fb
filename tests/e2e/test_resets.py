"""A firewall that resets the connections which carry KV, while the control links stay up."""

import contextlib
import itertools
import os
import signal
import subprocess
import time

import pytest

from benchmarks.server import wait_for
from tests.support.live import Growth, Stream, assert_clean, request
from tests.support.pods import HOST_A, HOST_B
from tests.support.programs import program
from tests.support.tap import Tap

KV_PORTS = "20000-20009"


@pytest.fixture
def resets():
    """Answers each packet of a KV connection with a reset, as it enters or leaves this host."""
    if not os.environ.get("ISOLATED"):
        pytest.skip("needs the private network of tests/rigs/isolate.sh")
    nft = program("nft")

    @contextlib.contextmanager
    def reject(hook):
        rules = "".join(
            f"tcp {port} {KV_PORTS} tcp flags & rst == 0 reject with tcp reset;"
            for port in ("sport", "dport")
        )
        chain = f"chain kv {{ type filter hook {hook} priority 0; {rules} }};"
        subprocess.run([nft, f"table ip resets {{ {chain} }}"], check=True)
        try:
            yield
        finally:
            subprocess.run([nft, "delete table ip resets"], check=True)

    return reject


def kv_connections():
    """Between this host and the second one."""
    first, last = KV_PORTS.split("-")
    ports = " or ".join(f"( {end} >= {first} and {end} <= {last} )" for end in ("sport", "dport"))
    wanted = f"dst {HOST_B} and ( {ports} )"
    command = [program("ss"), "--tcp", "--no-header", "state", "established", wanted]
    return len(subprocess.check_output(command).splitlines())


def test_streams_finish_the_same_whether_or_not_ucx_aborts_the_source(resets, pods, assert_exact):
    ports = {"UCX_TCP_PORT_RANGE": KV_PORTS}
    destination = pods.worker("decode", host=HOST_B, UCX_NET_DEVICES="veth1", **ports)
    destination.process.expect("fingerprint")
    source = pods.worker("prefill", host=HOST_A, UCX_NET_DEVICES="veth0", **ports)
    tap, seeds = Tap(source), itertools.count()
    router = pods.router([tap, destination])

    def new_stream():
        return Stream(router, request(200, 20, next(seeds)))

    def kv_moves():
        growth = Growth(router)
        assert_exact(new_stream())
        return growth["kv_transfers"] == 1 and growth["recomputed_tokens"] == 0

    # While the source stands still, a read's request arrives, and its acknowledgement is met with a
    # reset. The source then finds a request that it cannot answer, and UCX 1.23 aborts on that.
    wait_for(kv_moves)
    connections = kv_connections()
    tap.on(source.freeze, "Lease", final=True)
    with resets("output"):
        stream = new_stream()
        with tap.feigning_life():
            wait_for(lambda: kv_connections() < connections)
        source.thaw()
        assert source.exit_status(60) == -signal.SIGABRT, "rewrite this limit in docs/transport.md"
        assert "Fatal: unexpected error: Endpoint timeout" in source.process.log()
        assert_exact(stream)
    assert destination.metric("recomputed_tokens_total") > 0
    source.restart()
    wait_for(lambda: router.workers("prefill"))
    wait_for(kv_moves)

    # Under load, it is a race whether a reset falls between a request and its reply.
    streams = [new_stream() for _ in range(8)]
    with resets("input"):
        for _ in range(10):
            streams.append(new_stream())
            time.sleep(0.2)
    assert_exact(*streams)
    assert destination.metric("kv_transfer_failures_total") > 0
    assert_clean(router, 60)
