"""A rank takes the cores that the other ranks on its host leave idle."""

import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from msgspec.structs import replace

from benchmarks.server import wait_for
from kvbaton.kernels import ops
from kvbaton.kernels.core_board import CoreBoard
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.shared_memory import SharedMemory
from kvbaton.worker.ranks.loading import _open_board
from tests.kernels.running import assert_same_bits, rows_batch

BUSY = 2**63 - 1
ROWS = 60


def product(backend, repeats=1):
    """Returns a function that computes it."""
    random = torch.Generator().manual_seed(0)
    x, weights = torch.randn(ROWS, 256, generator=random), torch.randn(512, 256, generator=random)
    matrix, out = backend.new_matrix(512, 256, torch.float32), torch.zeros(ROWS, 512)
    backend.fill(matrix, 0, weights)
    program = backend.lower([ops.Linear(x=x, weight=matrix, out=out)] * repeats)

    def compute():
        out.zero_()
        program.run(rows_batch(ROWS))
        return out

    return compute


@pytest.mark.parametrize(
    ("cores", "busy", "shares"),
    [
        (2, [False, False], [2, 2]),
        (2, [True, True], [1, 1]),
        (8, [True, False, True], [4, 3, 4]),
        (8, [True, True, True], [3, 3, 2]),
        (2, [True, True, True], [1, 1, 1]),
    ],
)
def test_the_busy_ranks_divide_the_cores(cores, busy, shares):
    entries = torch.zeros(len(busy), dtype=torch.int64)
    ranks = [CpuBackend(cores, board=CoreBoard(entries, i, cores)) for i in range(len(busy))]
    entries[busy] = BUSY
    assert [rank.allowed_threads() for rank in ranks] == shares


def test_a_rank_is_busy_for_as_long_as_it_computes():
    memory = SharedMemory.create("cores", 4096)
    first, second = (CpuBackend(2, board=CoreBoard.open(memory, i, 2, 2)) for i in range(2))
    compute, stop = product(first, repeats=20), threading.Event()

    def keep_computing():
        while not stop.is_set():
            compute()

    thread = threading.Thread(target=keep_computing)
    thread.start()
    try:
        wait_for(lambda: second.allowed_threads() == 1)
    finally:
        stop.set()
        thread.join()
    wait_for(lambda: second.allowed_threads() == 2)


def test_a_restarted_rank_gives_back_the_cores_that_it_died_with():
    entries = torch.tensor([0, BUSY])
    survivor = CpuBackend(2, board=CoreBoard(entries, 0, 2))
    assert survivor.allowed_threads() == 1
    CpuBackend(2, board=CoreBoard(entries, 1, 2))
    assert survivor.allowed_threads() == 2


def test_a_rank_that_cannot_reach_the_board_does_without(caplog):
    unreachable = replace(SharedMemory.create("cores", 4096), name="of another process")
    task = mock.Mock(core_board=unreachable, local_rank=0, local_world_size=2, host_cores=2)
    assert _open_board(task) is None
    assert "keeping to its own cores" in caplog.text


def test_a_helper_runs_only_while_its_core_is_lent():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    entries, before = torch.tensor([0, BUSY]), thread_ids()
    backend = CpuBackend(2, board=CoreBoard(entries, 0, 2))
    (helper,) = map(psutil.Process, thread_ids() - before)
    compute = product(backend, repeats=5)

    def helper_wakes():
        wait_for(lambda: helper.status() == psutil.STATUS_SLEEPING)
        time.sleep(0.05)  # its status changes a moment before its switch is counted
        switches = helper.num_ctx_switches()
        compute()
        wait_for(lambda: helper.status() == psutil.STATUS_SLEEPING)
        time.sleep(0.05)
        return helper.num_ctx_switches() != switches

    assert not helper_wakes()
    entries[1] = 0
    assert helper_wakes()


def test_cores_that_come_and_go_during_a_step_change_no_bit():
    expected = product(CpuBackend(1))()
    entries, stop = torch.zeros(3, dtype=torch.int64), threading.Event()
    compute = product(CpuBackend(6, board=CoreBoard(entries, 0, 6)))

    def come_and_go():
        others = entries.numpy()[1:]
        while not stop.is_set():
            for state in ([BUSY, 0], [BUSY, BUSY], [0, 0]):
                others[:] = state
                time.sleep(0)

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        for _ in range(200):
            assert_same_bits(compute(), expected)
    finally:
        stop.set()
        thread.join()
