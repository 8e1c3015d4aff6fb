"""Whatever is wrong with the disk costs one recompute, and never a wrong byte or a long wait."""

import asyncio
import errno
import logging
import os
import random
import resource
import shutil
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from kvbaton.errors import SetupError
from kvbaton.offload import entry_file, loader, saver, tiers
from kvbaton.offload.folder import Folder
from kvbaton.offload.tiers import check_folder
from tests.offload.rig import FINGERPRINT, GIB, Worker, file_of, files_in, until


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def replaced_by(make):
    def damage(path, other_model):
        copy = path.rename(path.with_suffix(".copy"))
        make(path, copy, other_model)

    return damage


def later_format(path, _):
    with path.open("r+b") as file:
        file.seek(8)
        file.write((entry_file.FORMAT + 1).to_bytes(4, "little"))


def full_folder(path, *_):
    path.mkdir()
    (path / "theirs").touch()


DAMAGE = {
    "empty": lambda path, _: os.truncate(path, 0),
    "truncated": lambda path, _: os.truncate(path, 5000),
    "enormous": lambda path, _: os.truncate(path, 1 << 40),
    "altered data": lambda path, _: flip(path, -1),
    "altered origin": lambda path, _: flip(path, path.read_bytes().index(b"writer")),
    "later format": later_format,
    "another key's": lambda path, _: shutil.copy(file_of(path.parents[1], 0), path),
    "another model's": lambda path, other: shutil.copy(next(other.rglob(path.name)), path),
    "folder": replaced_by(full_folder),
    "fifo": replaced_by(lambda path, *_: os.mkfifo(path)),
    "link": replaced_by(lambda path, copy, _: path.symlink_to(copy)),
}


@pytest.mark.parametrize("kind", DAMAGE)
async def test_one_recompute_replaces_all_bad_files_of_a_prefix(tmp_path, kind, caplog):
    ours, other = tmp_path / "ours", tmp_path / "other"
    await Worker(ours).save(70)
    await Worker(other, fingerprint=replace(FINGERPRINT, weights="other")).save(70)
    for index in (3, 4, 69):
        DAMAGE[kind](file_of(ours, index), other)
    worker = Worker(ours)
    assert await worker.count(70) == 3
    await worker.save(70, start=3)
    assert set(worker.errors) == {"corrupt"}
    assert len(caplog.records) == 1
    reader = Worker(ours)
    assert (await reader.count(70), reader.errors) == (70, {})


async def test_no_altered_bit_goes_unnoticed(tmp_path):
    worker = Worker(tmp_path)
    await worker.save(1)
    path = file_of(tmp_path, 0)
    for offset in [*range(24), *random.Random(0).sample(range(path.stat().st_size), 60)]:
        flip(path, offset)
        assert await worker.count(1) == 0
        flip(path, offset)
    assert await worker.count(1) == 1


async def test_a_bad_file_of_other_ranks_does_not_hide_its_replacement(tmp_path):
    await Worker(tmp_path).save(3)
    flip(file_of(tmp_path, 1), -1)
    worker = Worker(tmp_path, ranks=2)
    assert await worker.count(3) == 1
    await worker.save(3, start=1)
    assert await Worker(tmp_path).count(3) == 3


@pytest.mark.parametrize("name", ["usage", "sweep.lock", "distrusted", "v1"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("nowhere")])
async def test_something_foreign_under_one_of_our_names_is_set_aside(tmp_path, name, make):
    (tmp_path / "kvbaton-kv").mkdir()
    make(tmp_path / "kvbaton-kv" / name)
    worker = Worker(tmp_path)
    worker.distrust("other")
    await worker.save(2)
    assert await worker.count(2) == 2
    assert not list(tmp_path.rglob("nowhere"))


async def test_a_folder_may_vanish_and_come_back(tmp_path):
    folder = tmp_path / "mount" / "cache"
    worker = Worker(folder)
    await worker.save(4)
    folder.parent.rename(tmp_path / "away")
    assert await worker.count(4) == 0
    await worker.save(2)
    assert await worker.count(4) == 2

    shutil.rmtree(folder.parent)
    folder.parent.touch()  # so that it cannot be made again
    await worker.save(4)
    assert (await worker.count(4), worker.errors) == (0, {"io": 1})

    folder.parent.unlink()
    (tmp_path / "away").rename(folder.parent)
    assert await worker.count(4) == 4


async def test_a_write_that_fails_halfway_leaves_nothing_behind(tmp_path):
    worker = Worker(tmp_path, host_bytes=GIB)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    logging.disable()  # the log may be a file too
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        await worker.save(4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    assert (await worker.count(4), worker.errors) == (4, {"io": 1})
    assert files_in(tmp_path) == list(tmp_path.rglob("*.tmp")) == []
    await worker.save(4)
    assert await Worker(tmp_path).count(4) == 4


async def test_a_disk_that_is_smaller_than_the_limit_still_takes_new_prefixes(small_disk):
    worker = Worker(small_disk)
    await worker.save(200)
    assert worker.errors == {"io": 1}
    await worker.save(5, prompt=1)
    assert await worker.count(5, prompt=1) == 5


async def test_a_read_only_disk_still_serves(small_disk):
    worker = Worker(small_disk)
    await worker.save(3)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    await worker.save(5)
    assert (await worker.count(5), worker.errors) == (3, {"io": 1})
    with pytest.raises(SetupError, match=r"--kv-offload-dir .* Read-only"):
        check_folder(str(small_disk), is_restart=False)


async def test_writers_of_the_same_entries_never_show_a_reader_half_a_file(tmp_path):
    workers = [Worker(tmp_path, ranks=ranks) for ranks in (1, 1, 2)]
    reader = Worker(tmp_path)
    for prompt in range(5):
        counts = [await worker.copy(40, prompt) for worker in workers]
        commits = [each.commit([True] * n) for each, n in zip(workers, counts, strict=True)]
        writing = asyncio.gather(*commits)
        while not writing.done():
            await reader.load(40, prompt)
        assert await reader.count(40, prompt) == 40
    assert [each.errors for each in (*workers, reader)] == [{}] * 4


class Hang:
    """Makes a call of `os` wait while its first argument lies in the folder."""

    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self._folder = monkeypatch, str(folder)
        self.over = threading.Event()
        self.num_waiting = 0

    def at(self, call, name="", for_s=None):
        real = getattr(os, call)

        def hanging(path, *arguments, **options):
            if str(path).startswith(self._folder) and name in str(path):
                self.num_waiting += 1
                self.over.wait(for_s)
            return real(path, *arguments, **options)

        self._monkeypatch.setattr(os, call, hanging)


@pytest.fixture
def hang(monkeypatch, tmp_path):
    made = Hang(monkeypatch, tmp_path)
    yield made
    made.over.set()


async def test_a_load_gives_up_on_a_hung_disk_and_writes_nothing_later(tmp_path, hang, monkeypatch):
    monkeypatch.setattr(loader, "REST_S", 0.5)
    worker = Worker(tmp_path)
    await worker.save(100)
    hang.at("open", file_of(tmp_path, 70).name)
    loading = asyncio.ensure_future(worker.count(100))
    await until(lambda: hang.num_waiting)
    assert await worker.count(100, prompt=1) == 0
    assert not loading.done()  # so a miss does not wait for a load
    assert (await loading, worker.errors) == (64, {"slow": 1})

    hang.over.set()
    assert await worker.count(100) == 0
    await asyncio.sleep(0.5)
    assert not worker.ranks[0].pool.any()
    assert await worker.count(100) == 100


async def test_a_slow_disk_is_used_only_while_it_beats_computing(tmp_path, hang, monkeypatch):
    monkeypatch.setattr(loader, "PATIENCE_S", 0.2)
    monkeypatch.setattr(loader, "_BATCH_ENTRIES", 1)
    worker = Worker(tmp_path)
    await worker.save(60)
    hang.at("open", ".kv", for_s=0.02)
    assert await worker.count(60, token_s=0.1) == 60
    assert await worker.count(60, token_s=1e-6) < 60
    assert worker.errors == {"slow": 1}


async def test_a_hung_disk_stops_neither_saves_nor_the_host_tier(tmp_path, hang, monkeypatch):
    monkeypatch.setattr(loader, "PATIENCE_S", 0.05)
    monkeypatch.setattr(loader, "REST_S", 0)
    monkeypatch.setattr(saver, "PATIENCE_S", 0.05)
    worker = Worker(tmp_path, host_bytes=GIB)
    hang.at("listdir")
    for prompt in range(12):
        await worker.save(3, prompt)
        assert (await worker.load(5, prompt)).tiers == ("host",) * 3
    assert hang.num_waiting <= 5
    assert worker.errors["slow"] <= 12 + 6  # once its threads are all stuck, no load waits

    monkeypatch.undo()
    hang.over.set()
    await until(worker.tiers.saver._disk_job.done)
    await worker.save(3)
    assert await Worker(tmp_path).count(3) == 3


def test_a_hung_thread_does_not_hold_up_the_exit():
    program = "import time; from kvbaton.offload.threads import Threads\n"
    program += "Threads('disk', 1).submit(lambda: time.sleep(600)); time.sleep(0.05)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_folder_that_cannot_be_written_stops_only_a_first_start(tmp_path, caplog):
    check_folder(str(tmp_path / "new"), is_restart=False)
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "kvbaton-kv"]
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--kv-offload-dir .*file cannot be written"):
        check_folder(str(tmp_path / "file"), is_restart=False)
    check_folder(str(tmp_path / "file"), is_restart=True)
    assert "cannot be written" in caplog.text


def test_a_full_or_hung_disk_only_warns_at_the_start(tmp_path, hang, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "CHECK_TIMEOUT_S", 0.3)
    hang.at("open")
    check_folder(str(tmp_path), is_restart=False)
    assert "has not answered" in caplog.text

    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Folder, "try_writing", full)
    check_folder(str(tmp_path), is_restart=False)
    assert "No space left" in caplog.text
