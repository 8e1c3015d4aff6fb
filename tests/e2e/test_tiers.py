"""Prefixes from host memory and from a disk, through real workers of one and two ranks."""

import os
import shutil

import pytest

from benchmarks.server import by_label, wait_for
from kvbaton.protocol.record import BLOCK_TOKENS as B
from tests.support.adapters import save_adapter
from tests.support.disks import small_disk  # noqa: F401
from tests.support.families.nemotron import NEMOTRON_H
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.pods import Pods
from tests.support.tiny_model import save_model
from tests.support.variants import DEEPSEEK_V3, GEMMA3

NO_PEERS = "--no-prefix-fetch"
BLOCKS = 20  # of a usual prompt, which has a few more tokens
PROMPT_BYTES = BLOCKS * B * 2 * 2 * 2 * 24 * 2  # 2 layers, K and V, 2 heads of 24, in 16 bits
SMALL_POOL = f"--kv-cache-tokens={(BLOCKS + 2) * B}"


def labelled(worker, metric):
    return dict(by_label(f"{worker.admin_url}/metrics", metric))


def files_in(folder):
    return set(folder.rglob("*.kv"))


def usual(seed, **fields):
    """Its output fills no further block."""
    return request(BLOCKS * B + 3, 8, seed, **fields)


class Served:
    """One worker, behind a router of its own."""

    def __init__(self, pods, worker, *router_flags):
        self.worker = worker
        self.router = pods.router([worker], *router_flags)

    def complete(self, body, *, host=0, disk=0):
        """Asserts that the tiers gave that many tokens, and that all others were computed."""
        before, growth = labelled(self.worker, "prefix_fetched_tokens"), Growth(self.router)
        result = self.router.client.complete(body)
        after = labelled(self.worker, "prefix_fetched_tokens")
        fetched = {tier: after[tier] - before[tier] for tier in after}
        assert fetched == {"peer": 0, "host": host, "disk": disk}
        assert result.usage["prompt_tokens_details"]["cached_tokens"] == host + disk
        assert growth["computed_tokens"] == result.usage["total_tokens"] - 1 - host - disk
        return result

    def save(self, body, num_bytes):
        """Computes the prompt, and waits until the tiers have taken that much more."""
        before = self.saved_bytes()
        result = self.complete(body)
        wait_for(lambda: self.saved_bytes() == before + num_bytes, 20)
        return result

    def restart(self):
        """A worker that drains first finishes its saves."""
        (before,) = self.router.workers()
        self.worker.stop()
        assert self.worker.exit_status() == 0
        self.worker.restart()
        self.router.wait_for_workers(1, gone=before["id"])

    def saved_bytes(self):
        return self.worker.metric("kv_offload_saved_bytes_total")

    def errors(self):
        return labelled(self.worker, "kv_offload_errors")

    def empty_the_pool(self):
        """A prompt that fills the pool and shares no block with any other."""
        body = request((BLOCKS + 2) * B - 2, 1, cache_salt=os.urandom(8).hex())
        self.router.client.complete(body)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tier") / "cache"


@pytest.fixture(scope="module")
def fleet(tiny, folder, tmp_path_factory):
    """Two workers that share only the folder, and one that has only host memory."""
    adapter = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny, adapter)
    on_disk = f"--kv-offload-dir={folder}"
    with Pods(tiny) as pods:
        workers = {
            "one rank": pods.worker("mixed", on_disk, step_s=0),
            "two ranks": pods.worker("mixed", on_disk, "--decode-tp=2", step_s=0),
            "host": pods.worker(
                "mixed", "--kv-host-gib=0.01", "--decode-tp=2", SMALL_POOL, step_s=0
            ),
        }
        with_adapter = ("--lora-modules", f"tuned={adapter}")
        yield {name: Served(pods, worker, *with_adapter) for name, worker in workers.items()}


def test_an_evicted_prefix_comes_back_from_host_memory(fleet):
    served = fleet["host"]
    cold = served.save(usual(0), PROMPT_BYTES)
    served.empty_the_pool()
    assert_same(served.complete(usual(0), host=BLOCKS * B), cold)
    assert served.errors() == {"corrupt": 0, "io": 0, "slow": 0}
    assert_clean(served.router)


def test_one_rank_and_two_read_each_others_files(fleet):
    one, two = fleet["one rank"], fleet["two ranks"]
    for seed, (writer, reader) in enumerate([(one, two), (two, one)], 1):
        cold = writer.save(usual(seed), PROMPT_BYTES)
        assert_same(reader.complete(usual(seed), disk=BLOCKS * B), cold)
        assert_clean(reader.router)


def test_only_the_same_salt_and_adapter_hit(fleet):
    writer, reader = fleet["one rank"], fleet["two ranks"]
    bodies = [usual(3), usual(3, cache_salt="salt"), usual(3, model="tuned")]
    colds = [writer.save(body, PROMPT_BYTES) for body in bodies]
    assert colds[2].choices != colds[0].choices
    for body, cold in zip(bodies, colds, strict=True):
        assert_same(reader.complete(body, disk=BLOCKS * B), cold)


def test_damaged_files_and_a_vanished_folder_cost_one_recompute(fleet, folder):
    one, two = fleet["one rank"], fleet["two ranks"]
    others = files_in(folder)
    cold = one.save(usual(4), PROMPT_BYTES)
    for number, path in enumerate(sorted(files_in(folder) - others)):
        data = path.read_bytes()
        path.write_bytes(data[:-9] if number % 2 else data[:-1] + bytes([data[-1] ^ 1]))
    assert_same(two.save(usual(4), PROMPT_BYTES), cold)
    assert two.errors()["corrupt"] >= 2
    one.restart()
    assert_same(one.complete(usual(4), disk=BLOCKS * B), cold)

    cold = one.save(usual(5), PROMPT_BYTES)
    shutil.rmtree(folder)
    assert_same(two.save(usual(5), PROMPT_BYTES), cold)
    assert len(files_in(folder)) == 2 * BLOCKS
    assert_clean(two.router)


def test_a_full_disk_costs_only_a_recompute(pods, fleet, small_disk):  # noqa: F811
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    worker = pods.worker("mixed", f"--kv-offload-dir={small_disk}", SMALL_POOL, step_s=0)
    served = Served(pods, worker)
    cold = served.complete(usual(6))
    wait_for(lambda: served.errors()["io"], 20)
    assert_same(cold, fleet["host"].complete(usual(6)))
    assert worker.process.log().count("KV offload") == 1

    served.empty_the_pool()
    (small_disk / "filler").unlink()
    served.complete(usual(6))
    served.restart()
    assert_same(served.complete(usual(6), disk=BLOCKS * B), cold)


def test_a_failover_computes_only_what_the_disk_lacks(pods, tmp_path, fleet):
    workers = [pods.worker("mixed", f"--kv-offload-dir={tmp_path}", step_s=0.02) for _ in range(2)]
    router = pods.router(workers, NO_PEERS)
    body = request(100 * B, 100)
    stream = Stream(router, body).reach(B + 2)
    wait_for(lambda: len(files_in(tmp_path)) > 100, 20)
    victim, heir = sorted(workers, key=lambda each: -each.metric("computed_tokens_total"))
    victim.freeze()
    saved_tokens = len(files_in(tmp_path)) * B
    victim.kill()
    assert_same(stream.result(), fleet["one rank"].complete(body))
    assert labelled(heir, "prefix_fetched_tokens")["disk"] == saved_tokens
    assert heir.metric("computed_tokens_total") == 100 * B + 100 - 1 - saved_tokens


@pytest.mark.parametrize(
    ("model", "flags", "hit_tokens"),
    [
        (GEMMA3, ["--kv-dtype=fp8"], BLOCKS * B),
        (DEEPSEEK_V3, [], BLOCKS * B),
        (NEMOTRON_H, [], 256),
    ],
    ids=["windows in fp8", "latents", "recurrent state"],
)
def test_every_kind_of_cache_outlives_its_worker_and_its_ranks(tmp_path, model, flags, hit_tokens):
    flags = [*flags, f"--kv-offload-dir={tmp_path / 'cache'}"]
    with Pods(save_model(tmp_path / "model", **model)) as pods:
        workers = [pods.worker("mixed", *flags, f"--decode-tp={n}", step_s=0) for n in (2, 1)]
        two, one = (Served(pods, worker) for worker in workers)
        cold = two.complete(usual(0))

        two.worker.stop()
        assert two.worker.exit_status() == 0
        assert_same(one.complete(usual(0), disk=hit_tokens), cold)
        assert one.errors() == {"corrupt": 0, "io": 0, "slow": 0}
        assert_clean(one.router)


def test_a_worker_that_cannot_have_its_tier_says_which_flag_to_change(pods, tmp_path):
    (tmp_path / "file").touch()
    flags = {"--kv-offload-dir": tmp_path / "file", "--kv-host-gib": 99999}
    workers = {flag: pods.worker("mixed", f"{flag}={value}") for flag, value in flags.items()}
    for flag, worker in workers.items():
        assert worker.exit_status(60) == 1
        assert flag in worker.process.log()
        assert "Traceback" not in worker.process.log()
