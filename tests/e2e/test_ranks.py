"""Workers of several ranks: real processes, shared memory, gloo or NCCL, and NIXL."""

import asyncio
import contextlib
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
import torch

from benchmarks.server import ON_GPU, Server, has_ended, wait_for
from kvbaton.kernels.interface import Batch
from kvbaton.net.link import Link
from kvbaton.worker.ranks.group import Group
from kvbaton.worker.ranks.leader import Follower, Followers
from kvbaton.worker.ranks.messages import ReadEnded, RunBatch
from tests.support.faulty_worker import RAISE
from tests.support.live import Growth, Stream, assert_clean, post, request
from tests.support.tap import Tap

B = 16


def ranks_of(pod, count):
    leader = psutil.Process(pod.process.popen.pid)
    wait_for(lambda: len(leader.children()) == count - 1)
    return [leader, *sorted(leader.children(), key=lambda each: each.pid)]


def share_memory(pids):
    return [" /memfd:kvbaton-ranks" in Path(f"/proc/{pid}/maps").read_text() for pid in pids]


def assert_all_end(ranks, within_s=20):
    wait_for(lambda: all(map(has_ended, ranks)), within_s)


def assert_stops_cleanly(pod, ranks):
    assert pod.exit_status() == 0
    assert all(map(has_ended, ranks))
    for rank in range(1, len(ranks)):
        assert f"rank {rank} has stopped cleanly" in pod.process.log()


def test_any_ranks_hand_over_to_any_other_with_the_same_tokens(pods, assert_exact):
    """The model has two KV heads, so three and four ranks keep copies. No two pools are alike."""
    decoders = [
        pods.worker("decode", f"--decode-tp={n}", f"--kv-cache-tokens={300 * n}", step_s=0)
        for n in (1, 2, 3, 4)
    ]
    for ranks in (1, 2, 3):
        flags = (f"--prefill-tp={ranks}", "--max-batch-tokens=40")
        prefill = pods.worker("prefill", *flags, step_s=0, RANKS_APART="1")
        for seed, decode in enumerate(decoders, 10 * ranks):
            router = pods.router([prefill, decode])
            growth = Growth(router)
            assert_exact(*[Stream(router, request(n, 12, seed)) for n in (7 * B + 3, B, 5)])
            growth.assert_moved(3)
            assert len({worker["fingerprint"] for worker in router.workers()}) == 1
            assert share_memory(router.workers("prefill")[0]["rank_pids"]) == [False] * ranks
            pids = router.workers("decode")[0]["rank_pids"]
            assert set(share_memory(pids)) == {len(pids) > 1 and not ON_GPU}
            assert_clean(router)
            router.kill()
        prefill.kill()


def test_kv_goes_from_shard_to_shard_and_never_into_a_control_message(pods, assert_exact):
    workers = [pods.worker(role, f"--{role}-tp=2", step_s=0) for role in ("prefill", "decode")]
    router = pods.router(taps := [Tap(worker) for worker in workers])
    control = []
    for length in (2 * B, 200 * B):
        before, growth = sum(tap.bytes for tap in taps), Growth(router)
        assert_exact(Stream(router, request(length, 3)))
        growth.assert_moved(1)
        control.append(sum(tap.bytes for tap in taps) - before)
        assert growth["kv_read_bytes"] == growth["kv_transfer_bytes"], "a head was read twice"
    assert control[1] - control[0] < 12 * 198 * B < growth["kv_transfer_bytes"] / 30
    source, routes = router.workers("prefill")[0]["id"], router.workers("decode")[0]["transports"]
    transport = "staged_tcp" if ON_GPU else "tcp"
    assert routes == {source: transport, f"{source}.1 to rank 1": transport}
    with pytest.raises(TypeError):
        Link(None, None).send([RunBatch(Batch(torch.zeros(1), [], []))])


def test_a_read_ends_only_when_its_last_rank_can_write_no_more():
    async def scenario():
        followers = Followers(mock.Mock(), 2, on_draining=print, on_unready=print)
        followers.all = [Follower(rank, 0, "", mock.Mock()) for rank in (1, 2)]
        leader, ended = mock.Mock(), []
        group = Group(leader, followers, mock.Mock())
        group.start(lambda *end: ended.append(end), on_read_time=print, on_crash=print)
        group.read(mock.Mock(id=7))
        on_leaders_end, _ = leader.start_reader.call_args.args
        on_leaders_end(7, False)
        await asyncio.sleep(0)
        for follower in followers.all:
            assert ended == []
            followers._on_message(follower, ReadEnded(7, True))
        return ended

    assert asyncio.run(scenario()) == [(7, False)]


def test_after_every_ending_ranks_idle_work_again_and_stop_cleanly(pods, plain, assert_exact):
    worker = pods.worker("mixed", "--decode-tp=2", COLLECTIVE_TIMEOUT_S="6", RANKS_APART="1")
    router, ranks = pods.router([worker]), ranks_of(worker, 2)
    whole = plain.client.complete(request(9, 30)).choices[0]
    letter = next(each for each in whole.text[2:] if each.isalnum() and each.isascii())
    endings = [request(9, tokens) for tokens in range(1, 6)]
    endings += [request(9, 30, stop_token_ids=[whole.tokens[n]]) for n in range(4)]
    endings += [request(9, 30, stop=letter), request(9, 30, ignore_eos=False, logit_bias={1: 100})]
    for body in endings:
        assert_exact(stream := Stream(router, body))
        assert len(stream.result().choices[0].tokens) < 30
        assert_clean(router)
    with post(router, request(9, 4000, stream=True)):
        wait_for(lambda: worker.metric("runner_sequences"))
    assert_clean(router)

    def report():
        bearer = {"Authorization": f"Bearer {pods.token}"}
        return httpx.post(f"{worker.admin_url}/admin/lifecycle", headers=bearer).json()["ranks"]

    assert report() == ["ready", "ready"]
    spent_s = sum(sum(each.cpu_times()[:2]) for each in ranks)
    time.sleep(7)
    assert sum(sum(each.cpu_times()[:2]) for each in ranks) - spent_s < 2, "an idle rank spins"
    stream = Stream(router, request(9, 300)).reach(3)
    ranks[1].terminate()
    wait_for(lambda: report() == ["draining", "draining"])
    assert_exact(stream)
    assert_stops_cleanly(worker, ranks)


def test_a_drain_moves_streams_from_three_ranks_to_two(pods, assert_exact):
    leaving, staying = (pods.worker("mixed", f"--decode-tp={n}") for n in (3, 2))
    router, ranks = pods.router([leaving, staying]), ranks_of(leaving, 3)
    streams = [Stream(router, request(3 * B + seed, 300, seed)) for seed in range(4)]
    streams[-1].reach(5)
    leaving.stop()
    assert_stops_cleanly(leaving, ranks)
    assert_exact(*streams)
    assert router.total("migrations_total") == staying.metric("kv_transfers_total") > 0
    assert router.total("recomputed_tokens_total") == 0
    assert_clean(router)


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_losing_any_rank_ends_its_group_and_changes_no_stream(pods, assert_exact, victim):
    prefill = pods.worker("prefill")
    decode = pods.worker("decode", "--decode-tp=2", NO_SPARES="1")
    router = pods.router([prefill], more=[decode])
    (ranks := ranks_of(decode, 2))[victim].kill()  # while it loads
    assert_all_end(ranks)
    del decode.environment["NO_SPARES"]
    for seed, (signum, busy) in enumerate(
        [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGSTOP, True)]
    ):
        assert decode.exit_status() != 0
        decode.restart()
        router.wait_for_workers(2)
        ranks, growth = ranks_of(decode, 2), Growth(router)
        streams = [Stream(router, request(3 * B + n, 300 if busy else 5, seed)) for n in range(3)]
        wait_for(lambda growth=growth: growth["kv_transfers"] == 3)
        growth.assert_moved(3)
        if not busy:
            assert_exact(*streams)
        ranks[victim].send_signal(signum)
        assert_all_end(ranks)
        assert_exact(*streams)
        assert growth["failovers"] == 3 * busy
        router.wait_for_workers(1)
        assert_clean(router)


def test_a_step_that_raises_on_one_rank_ends_the_group_with_the_cause(pods):
    worker = pods.worker("mixed", "--decode-tp=2")
    router, ranks = pods.router([worker], "--worker-timeout=0"), ranks_of(worker, 2)
    assert router.client.complete(request(1, 5, prompt=RAISE)).error
    assert worker.exit_status() == 1
    assert_all_end(ranks)
    assert "a planted fault" in worker.process.log()


def test_cancels_and_reads_that_fail_on_one_rank_leave_both_in_step(pods, assert_exact, tmp_path):
    faults = {"BATCH_LOGS": str(tmp_path), "FAILING_READS": "3", "step_s": 0}
    decode = pods.worker("decode", "--decode-tp=2", "--kv-cache-tokens=1024", **faults)
    router, choose = pods.router([pods.worker("prefill", step_s=0), decode]), random.Random(0)
    ranks, streams = ranks_of(decode, 2), []
    for seed in range(20):
        streams.append(Stream(router, request(choose.randrange(B, 4 * B), 20, seed)))
        with contextlib.ExitStack() as clients:
            for _ in range(10):
                body = request(choose.randrange(1, 4 * B), 200, choose.random().hex(), stream=True)
                clients.enter_context(post(router, body | {"seed": 0}))
                time.sleep(choose.uniform(0, 0.02))
    assert_exact(*streams)
    assert_clean(router)
    for counter in ("kv_transfers", "kv_transfer_failures", "recomputed_tokens"):
        assert decode.metric(f"{counter}_total") > 0
    decode.stop()
    assert_stops_cleanly(decode, ranks)
    first, second = (log.read_text() for log in tmp_path.iterdir())
    assert first == second != ""


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="two ranks need two GPUs")
def test_serve_shares_out_ranks_restarts_a_group_and_leaves_nothing(tiny, assert_exact):
    with Server(tiny, "--decode-tp=2") as server:
        (first,) = server.workers("decode")
        psutil.Process(first["rank_pids"][1]).kill()
        server.wait_for_workers(2, gone=first["id"])
        growth = Growth(server)
        assert_exact(Stream(server, request(3 * B, 10)))
        growth.assert_moved(1)
        ranks = [psutil.Process(pid) for each in server.workers() for pid in each["rank_pids"]]
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        server.process.send(signal.SIGTERM)
        assert server.process.popen.wait(30) == 0
        assert all(map(has_ended, ranks))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("sys.argv += ['serve', MODEL, '--decode-tp=7', *PORTS]; main()", "at most 6 ranks"),
        ("sys.argv += ['serve', MODEL, '--ray-address=auto', *PORTS]; main()", "kvbaton[ray]"),
        ("sys.argv += ['decode', MODEL, '--ray-address=auto', *PORTS]; main()", "kvbaton[ray]"),
        ("from kvbaton_cli.ray_serve import app; app({})", "kvbaton[ray]"),
    ],
)
def test_without_ray_or_with_too_many_ranks_the_cause_is_named(tiny, code, cause):
    prelude = (
        "import sys; sys.modules['ray'] = None; from kvbaton_cli.main import main; "
        f"MODEL, PORTS = '{tiny}', ['--port=0', '--admin-port=0']; "
    )
    result = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
