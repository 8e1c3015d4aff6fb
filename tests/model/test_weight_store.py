"""The store of shared weights. Each WeightStore has locks of its own, as a process has."""

import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvbaton.executor import weight_store
from kvbaton.executor.weight_store import WeightStore
from kvbaton.shared_memory import SharedMemory
from tests.support.shared_weights import flip_bit, mapped_copies, path_of, used_bytes

SIZE = 6 << 20
# It packs a part, and then waits: for ever, or to say that the copy is corrupt.
USER = f"""
import os, sys, msgspec
from kvbaton.executor.weight_store import WeightStore
from kvbaton.shared_memory import SharedMemory

def pack(copy):
    copy.data[:4] = b"half"
    copy.report_progress(0.5)
    if sys.argv[2] == "stall":
        print("packing", flush=True)
        sys.stdin.read()
    return b"theirs"

store = WeightStore(msgspec.json.decode(sys.argv[1], type=SharedMemory), "files")
copy = store.get("key", {SIZE}, pack, print)
print("ready", flush=True)
sys.stdin.readline()
copy.start_checking(lambda error: (print(error, flush=True), os._exit(1)))
sys.stdin.read()
"""


@pytest.fixture
def memory():
    created = SharedMemory.create("weights")
    yield created
    os.close(created.descriptor)


@pytest.fixture
def start_user(memory):
    started = []

    def start(mode):
        command = [sys.executable, "-c", USER, msgspec.json.encode(memory), mode]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, **pipes))
        assert started[-1].stdout.readline() in ("packing\n", "ready\n")
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def get(memory, *, key="key", files="files", on_progress=lambda _: None):
    def pack(copy):
        assert bytes(copy.data) == bytes(SIZE)
        copy.data[-4:] = b"ours"
        return b"ours"

    return WeightStore(memory, files).get(key, SIZE, pack, on_progress)


def kill(process):
    process.kill()
    process.wait()


def test_a_copy_outlives_its_packer_and_serves_only_its_key(memory, start_user):
    kill(start_user("finish"))
    assert get(memory, key="other").note == b"ours"
    copy = get(memory)
    assert (copy.note, copy.data[:4]) == (b"theirs", b"half")


def test_whoever_waits_for_a_killed_packer_starts_again_from_zeros(memory, start_user):
    packer, waiting = start_user("stall"), threading.Event()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(get, memory, on_progress=lambda _: waiting.set())
        was_waiting = waiting.wait(60) and not result.done()
        kill(packer)
        assert was_waiting
        assert result.result(60).note == b"ours"
    assert used_bytes(path_of(memory)) < 2 * SIZE


def test_nobody_waits_for_ever_for_a_stalled_packer(memory, start_user, monkeypatch):
    start_user("stall")
    monkeypatch.setattr(weight_store, "_STALL_TIMEOUT_S", 0.1)
    with pytest.raises(TimeoutError, match="has stalled"):
        get(memory)


def test_a_corrupt_page_is_found_at_mapping_and_stops_the_user(
    memory, start_user, monkeypatch, caplog
):
    monkeypatch.setattr(weight_store, "_CORRUPT_USERS_TIMEOUT_S", 0)
    user = start_user("finish")
    (mapped,) = mapped_copies(user.pid)
    flip_bit(path_of(memory), mapped.offset + SIZE // 2)
    assert get(memory).note == b"ours"
    assert "no longer match their checksum" in caplog.text

    flip_bit(
        path_of(memory), mapped.offset + SIZE // 2
    )  # so the user's own check would find nothing
    print(file=user.stdin, flush=True)
    assert user.wait(60) == 1
    assert "no longer match their checksum" in user.stdout.read()
    assert used_bytes(path_of(memory)) > 2 * SIZE
    assert get(memory).note == b"ours"
    assert used_bytes(path_of(memory)) < 2 * SIZE


def test_the_periodic_check_passes_a_good_copy_and_reaches_its_last_byte(memory, monkeypatch):
    periods, errors = queue.Queue(), queue.Queue()
    copy = get(memory)
    (mapped,) = mapped_copies(os.getpid(), memory.name)

    class Clock:
        """Spoils the copy after three passes, each of which takes two periods."""

        def sleep(self, _):
            periods.put(None)
            if periods.qsize() == 7:
                flip_bit(path_of(memory), mapped.offset + SIZE - 1)

    monkeypatch.setattr(weight_store, "time", Clock())
    copy.start_checking(errors.put)
    assert "no longer match their checksum" in str(errors.get(timeout=60))
    assert periods.qsize() == 8


def test_a_copy_of_older_files_is_freed_only_after_its_last_user(memory, start_user):
    user = start_user("finish")
    assert get(memory, files="newer").note == b"ours"
    assert used_bytes(path_of(memory)) > 2 * SIZE
    kill(user)
    get(memory, files="newer")
    assert used_bytes(path_of(memory)) < 2 * SIZE
