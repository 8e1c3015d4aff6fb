"""The limit on the folder's size, and the sweep."""

import asyncio
import os
import time

import pytest

from kvbaton.offload import quota
from kvbaton.offload.folder import Folder
from kvbaton.offload.quota import Quota
from tests.offload.rig import FILE_BYTES, Worker, file_of, files_in

LIMIT = 32 * FILE_BYTES


def age(paths, by_s):
    for path in paths:
        os.utime(path, (time.time() - by_s,) * 2, follow_symlinks=False)


def planted(path, size=FILE_BYTES, age_s=10**6):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)
    age([path], age_s)
    return path


@pytest.mark.parametrize("use", ["load", "save"])
async def test_a_sweep_deletes_the_least_recently_used_down_to_seven_eighths(tmp_path, use):
    worker = Worker(tmp_path, disk_bytes=LIMIT)
    for prompt in range(8):
        await worker.save(4, prompt)
        age([file_of(tmp_path, index, prompt) for index in range(4)], 100 - prompt)
    await getattr(worker, use)(4, 0)
    await worker.save(1, prompt=8)
    assert [await worker.count(4, prompt) for prompt in range(9)] == [4, 0, 4, 4, 4, 4, 4, 4, 1]


async def test_writers_keep_the_limit_together_at_every_moment(tmp_path, monkeypatch):
    counts, rename = [], os.rename

    def counting(*paths):
        rename(*paths)
        names = [name for _, _, names in os.walk(tmp_path) for name in names]
        counts.append(sum(name.endswith(".kv") for name in names))

    async def write(number):
        worker = Worker(tmp_path, disk_bytes=LIMIT)
        for turn in range(8):
            await worker.save(7, prompt=10 * number + turn)
        assert worker.errors == {}

    monkeypatch.setattr(os, "rename", counting)
    await asyncio.gather(*map(write, range(3)))
    assert len(counts) > 100
    assert 28 <= max(counts) <= 32


def test_a_sweep_leaves_room_for_a_writer_until_it_is_taken_for_dead(tmp_path, monkeypatch):
    first, second = (Quota(Folder(str(tmp_path)), LIMIT) for _ in range(2))
    assert first.reserve(LIMIT - FILE_BYTES)
    assert not second.reserve(2 * FILE_BYTES)
    monkeypatch.setattr(quota, "STALE_S", 0)
    assert second.reserve(2 * FILE_BYTES)


async def test_a_save_that_is_larger_than_the_limit_keeps_its_beginning(tmp_path):
    worker = Worker(tmp_path, disk_bytes=LIMIT)
    await worker.save(50)
    assert await worker.count(50) == len(files_in(tmp_path)) == 32


@pytest.mark.parametrize("text", [None, b"", b"\xff\x00", b'{"is_counted": true}', b"[" * 10**6])
async def test_a_counter_that_is_lost_is_counted_again(tmp_path, text):
    await Worker(tmp_path).save(60)
    usage = tmp_path / "kvbaton-kv/usage"
    usage.unlink()
    if text is not None:
        usage.write_bytes(text)
    await Worker(tmp_path, disk_bytes=LIMIT).save(2, prompt=1)
    assert len(files_in(tmp_path)) == 28 + 2


async def test_a_sweep_covers_all_formats_and_models_but_only_our_own_files(tmp_path):
    root, name = tmp_path / "kvbaton-kv", f"{'a' * 64}-0.kv"
    later = root / "v2" / ("b" * 32) / "kv-0-1/aa"
    ours = [planted(later / name), planted(root / f"v1/{'c' * 16}.tmp")]
    ours.append(planted(root / "v1" / name, size=1 << 40, age_s=0))
    theirs = [tmp_path / name, root / "notes.tmp", root / "mine" / name, tmp_path / "linked" / name]
    kept = [*map(planted, theirs), planted(root / f"v1/{'d' * 16}.tmp", size=0, age_s=1)]
    (root / "v3").symlink_to(tmp_path / "linked")
    worker = Worker(tmp_path, disk_bytes=LIMIT)
    await worker.save(1)
    assert [path.exists() for path in ours] == [True, False, False]
    await worker.save(32, prompt=1)
    assert not (root / "v2").exists()
    assert all(path.exists() for path in kept)
