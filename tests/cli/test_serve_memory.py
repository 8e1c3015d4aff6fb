"""How `serve` divides the host's memory among ranks that each plan for their own weights."""

import pytest

from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.models.config import ModelConfig
from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.local_workers import memory_per_rank

HOST_BYTES = 12 << 30


@pytest.mark.parametrize(
    ("flags", "num_ranks", "num_copies"),
    [
        ({}, 3, 1),
        ({"prefill_tp": 2}, 4, 2),
        ({"prefill_tp": 2, "decode_tp": 2}, 6, 1),
        ({"kernels": "reference"}, 3, 3),
        ({"device": "cuda"}, 3, 3),
    ],
)
def test_a_shared_copy_counts_once(tiny, monkeypatch, flags, num_ranks, num_copies):
    monkeypatch.setattr(host, "memory_bytes", lambda: HOST_BYTES)
    config = ModelConfig.read(Checkpoint(tiny))
    weight_bytes = 2 * config.graph.num_parameters
    roles = ["prefill", "decode", "mixed"]
    worker = WorkerFlags(**{"device": "cpu"} | flags)
    granted = num_ranks * memory_per_rank([config], roles, worker, CommonFlags())[0]
    beside_weights = granted - len(roles) * weight_bytes
    assert HOST_BYTES - num_ranks < beside_weights + num_copies * weight_bytes <= HOST_BYTES
