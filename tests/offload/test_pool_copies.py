"""The GPU's way to copy, through pinned memory. Without a GPU, stand-ins replace its streams."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from kvbaton.core.tier_actions import TierEntry
from kvbaton.executor import pool_copies
from kvbaton.executor.pool_copies import PoolCopier
from kvbaton.offload.entries import Part, Parts

PARTS = Parts(
    Part(heads=range(2), num_heads=2, head_bytes=600),
    Part(heads=range(3), num_heads=3, head_bytes=1536),
)


def staged_on_cpu(cache):
    empty = torch.empty
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(torch, "empty", lambda *shape, dtype, **_: empty(*shape, dtype=dtype)),
    ):
        return PoolCopier(cache, PARTS, lambda: None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_staged_copies_equal_direct_ones_and_touch_no_other_block(device, monkeypatch):
    monkeypatch.setattr(pool_copies, "_STAGING_BYTES", 7 * 1200)
    generator = torch.Generator().manual_seed(0)
    original = torch.randint(256, (64, 2, 600), dtype=torch.uint8, generator=generator)
    cache = original.to(device, copy=True)
    if device == "cpu":
        monkeypatch.setattr(torch, "cuda", mock.MagicMock())
        copier = staged_on_cpu(cache.view(torch.float16))
    else:
        copier = PoolCopier(cache.view(torch.float16), PARTS, lambda: None)
    blocks = random.Random(0).sample(range(64), 40)
    entries = [TierEntry(0, b"", [block]) for block in blocks[5:]]
    entries.insert(9, TierEntry(1, b"", blocks[:5], is_state=True))

    arrays = copier.read(entries)
    expected = PoolCopier(original, PARTS, lambda: None).read(entries)
    assert all(map(np.array_equal, arrays, expected))

    inverted = [~array for array in arrays]
    copier.write(entries, inverted)
    after = cache.cpu()
    assert all(map(np.array_equal, PoolCopier(after, PARTS, lambda: None).read(entries), inverted))
    others = [block for block in range(64) if block not in blocks]
    assert torch.equal(after[others], original[others])
