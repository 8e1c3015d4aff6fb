"""After an audit has found a worker's KV wrong, no tier gives it out."""

import asyncio
import shutil
import time

import pytest

from kvbaton.offload import markers
from kvbaton.offload.disk_tier import DiskTier
from kvbaton.offload.markers import CLOCK_SKEW_S, MAX_MARKERS
from tests.offload.rig import GIB, Worker, files_in, until


@pytest.fixture(params=["host", "disk", "both"])
def tiers(request, tmp_path):
    return {
        "folder": None if request.param == "host" else tmp_path,
        "host_bytes": 0 if request.param == "disk" else GIB,
    }


@pytest.fixture
def set_clock(monkeypatch):
    now = time.time
    return lambda ahead_s: monkeypatch.setattr(time, "time", lambda: now() + ahead_s)


def markers_in(folder):
    return list(folder.glob("kvbaton-kv/distrusted/*"))


async def test_entries_with_that_origin_miss_at_once_until_they_are_computed_again(tiers):
    worker = Worker(**tiers, ranks=2)
    await worker.save(2, origins=("good",))
    await worker.save(6, origins=("good", "bad"))
    worker.distrust("bad")
    assert await worker.count(6) == 2
    await worker.save(6, start=2)
    assert (await worker.count(6), worker.errors) == (6, {})


async def test_a_save_that_began_earlier_is_distrusted_too(tiers, set_clock):
    worker = Worker(**tiers)
    await worker.copy(2)
    worker.distrust("writer")
    set_clock(60)
    await worker.commit([True, True])
    assert await worker.count(2) == 0
    await worker.save(2)
    assert await worker.count(2) == 2


async def test_a_load_that_began_earlier_brings_nothing(tmp_path, monkeypatch):
    await Worker(tmp_path).save(3)
    worker = Worker(tmp_path, host_bytes=GIB, name="reader")
    loop, read = asyncio.get_running_loop(), DiskTier.read

    def read_and_distrust(*arguments):
        contents = read(*arguments)
        loop.call_soon_threadsafe(worker.distrust, "writer")
        return contents

    monkeypatch.setattr(DiskTier, "read", read_and_distrust)
    assert (await worker.count(3), worker.tiers.host.used_bytes) == (0, 0)


async def test_other_workers_heed_a_marker_even_with_clocks_a_little_ahead(tmp_path, set_clock):
    name = "../../" + "x\0/" * 200
    bad = Worker(tmp_path, name=name)
    await bad.save(2, prompt=0)
    Worker(tmp_path).distrust(name)
    await until(lambda: markers_in(tmp_path))
    set_clock(CLOCK_SKEW_S - 2)
    await bad.save(2, prompt=1)
    set_clock(CLOCK_SKEW_S + 2)
    await bad.save(2, prompt=2)
    assert [await Worker(tmp_path).count(2, prompt) for prompt in range(3)] == [0, 0, 2]


async def test_a_marker_that_is_lost_still_holds_here_and_is_written_again(tmp_path):
    await Worker(tmp_path, name="bad").save(2)
    worker = Worker(tmp_path)
    worker.distrust("bad")
    await until(lambda: markers_in(tmp_path))
    shutil.rmtree(tmp_path / "kvbaton-kv/distrusted")
    assert await worker.count(2) == 0
    await worker.save(1, prompt=1)
    assert await Worker(tmp_path).count(2) == 0


async def test_markers_are_bounded_and_the_oldest_still_hold(tmp_path, set_clock, monkeypatch):
    monkeypatch.setattr(markers, "MAX_MARKERS", MAX_MARKERS // 32)
    await Worker(tmp_path, name="bad-0").save(2)
    for number in range(30):
        set_clock(10 * number)
        own = Worker(tmp_path).tiers.disk.markers
        own.add(f"bad-{number}")
        own.publish()
    assert len(markers_in(tmp_path)) == MAX_MARKERS // 32
    worker = Worker(tmp_path)
    assert await worker.count(2) == 0
    await worker.save(2)
    assert await worker.count(2) == 2


async def test_an_entry_is_not_written_without_all_of_its_origins(tmp_path):
    await Worker(tmp_path).save(1, origins=tuple(f"decode-{n:08x}" for n in range(300)))
    assert files_in(tmp_path) == []
