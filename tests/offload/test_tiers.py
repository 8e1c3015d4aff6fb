"""Saves and loads when nothing goes wrong, and the host tier."""

import itertools
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from kvbaton.core.tier_actions import Loaded
from kvbaton.executor.pool_copies import PoolCopier
from kvbaton.offload.entries import Key
from kvbaton.offload.host_tier import ENTRY_OVERHEAD_BYTES
from tests.offload.rig import (
    FILE_BYTES,
    FINGERPRINT,
    GIB,
    HEAD_BYTES,
    KV_HEADS,
    Worker,
    file_of,
    files_in,
    hashes,
)

BLOCK_BYTES = KV_HEADS * HEAD_BYTES
RECORDED = Path(__file__).parent / "recorded"


@pytest.fixture(params=["host", "disk"])
def tier(request):
    return request.param


@pytest.fixture
def only(tier, tmp_path):
    return {"host_bytes": GIB} if tier == "host" else {"folder": tmp_path}


async def test_a_load_brings_the_longest_prefix_that_was_saved(tier, only):
    worker = Worker(**only, ranks=2)
    assert await worker.load(200) == Loaded()
    await worker.save(150, origins=("prefill",))
    assert worker.saved_bytes == 150 * BLOCK_BYTES
    assert await worker.load(200) == Loaded(150, (tier,) * 150, frozenset({"prefill", "writer"}))
    assert await worker.count(7) == 7
    assert await worker.load(200, prompt=1) == Loaded()
    assert worker.errors == {}


async def test_nothing_enters_a_tier_before_the_commit_or_against_it(only):
    worker = Worker(**only)
    await worker.copy(5)
    assert await worker.count(5) == 0
    await worker.commit([True, True, False, True, True])
    assert await worker.count(5) == 2


async def test_an_entry_that_a_tier_has_is_not_copied_again(only):
    worker = Worker(**only)
    await worker.save(5)
    with mock.patch.object(PoolCopier, "read", autospec=True, side_effect=PoolCopier.read) as read:
        await worker.save(7)
    assert [len(call.args[1]) for call in read.call_args_list] == [2]
    assert await worker.count(7) == 7


async def test_a_hit_needs_the_last_window_and_a_checkpoint(only):
    worker = Worker(**only, hybrid=True, ranks=2)
    await worker.save(8)
    await worker.save(14, start=8)  # no hit can end there, between two checkpoints' positions
    loaded = await worker.load(20)
    assert (loaded.end, len(loaded.tiers)) == (8, 8 + 2 + 1)
    assert await worker.load(7) == Loaded()


@pytest.mark.parametrize(("writers", "readers"), list(itertools.permutations([1, 2, 3, 5], 2)))
async def test_any_number_of_ranks_reads_what_any_other_wrote(tmp_path, writers, readers):
    await Worker(tmp_path, ranks=writers, hybrid=True).save(4)
    reader = Worker(tmp_path, ranks=readers, hybrid=True, host_bytes=GIB)
    assert (await reader.load(4)).tiers == ("disk",) * 7
    assert (await reader.load(4)).tiers == ("host",) * 7
    before = files_in(tmp_path)
    await reader.save(4)
    assert files_in(tmp_path) == before


async def test_one_prefix_may_come_from_writers_with_different_ranks(tmp_path):
    await Worker(tmp_path, ranks=2, name="first").save(3)
    await Worker(tmp_path, ranks=3, name="second").save(6)
    assert await Worker(tmp_path).load(6) == Loaded(6, ("disk",) * 6, {"first", "second"})


async def test_a_load_ends_where_the_first_rank_has_a_miss(tmp_path):
    worker = Worker(tmp_path, ranks=2)
    await worker.save(6)
    file_of(next(tmp_path.rglob("kv-1-3")), 4).unlink()
    assert await worker.count(6) == 4


@pytest.mark.parametrize("field", FINGERPRINT.__struct_fields__)
async def test_another_fingerprint_misses(tmp_path, field):
    await Worker(tmp_path).save(1)
    other = Worker(tmp_path, fingerprint=replace(FINGERPRINT, **{field: "other"}))
    assert (await other.count(1), other.errors) == (0, {})


async def test_the_host_tier_evicts_the_least_recently_used_prefix_from_its_end():
    worker = Worker(host_bytes=10 * (BLOCK_BYTES + ENTRY_OVERHEAD_BYTES))
    assert worker.tiers.num_blocks == 10
    await worker.save(4, prompt=0)
    await worker.save(4, prompt=1)
    await worker.load(4, prompt=0)
    await worker.save(4, prompt=2)
    assert [await worker.count(4, prompt) for prompt in range(3)] == [4, 2, 4]
    assert worker.tiers.host.used_bytes == worker.tiers.host.max_bytes


async def test_ranks_divide_the_host_tier_and_the_larger_tier_is_stated(tmp_path):
    host_bytes = 3 * 5 * (HEAD_BYTES + ENTRY_OVERHEAD_BYTES)
    worker = Worker(host_bytes=host_bytes, ranks=3)
    await worker.save(9)
    assert await worker.count(9) == worker.tiers.num_blocks == 5
    assert (
        Worker(tmp_path, host_bytes=host_bytes, disk_bytes=50 * FILE_BYTES).tiers.num_blocks == 50
    )


async def test_a_tier_that_is_smaller_than_an_entry_keeps_nothing(tmp_path):
    worker = Worker(tmp_path, host_bytes=100, disk_bytes=100)
    await worker.save(2)
    assert (await worker.count(2), worker.saved_bytes, files_in(tmp_path)) == (0, 0, [])


async def test_altered_host_memory_costs_one_recompute():
    worker = Worker(host_bytes=GIB)
    await worker.save(100)
    for index in (3, 90):
        worker.tiers.host.get(Key(0, hashes(100)[index], is_state=False)).data[77] ^= 1
    assert (await worker.count(100), worker.errors) == (3, {"corrupt": 1})
    await worker.save(100, start=3)
    assert await worker.count(100) == 100


async def test_only_this_user_can_read_the_files_which_may_lie_in_its_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    umask = os.umask(0)
    try:
        await Worker("~/new/cache").save(2)
    finally:
        os.umask(umask)
    made = list((tmp_path / "new/cache").rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}


async def test_the_files_of_format_1_are_still_read(tmp_path):
    """Two ranks of the first release with tiers wrote them. Never record them again."""
    shutil.copytree(RECORDED / "format-1", tmp_path, dirs_exist_ok=True)
    loaded = await Worker(tmp_path).load(2)
    assert loaded == Loaded(1, ("disk",), {"decode-0a1b2c3d", "prefill-4e5f6a7b"})
