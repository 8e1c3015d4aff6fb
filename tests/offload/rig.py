"""Workers that have real tiers and pools, but no engine and no model."""

import asyncio
import dataclasses
import hashlib
import math
import random
from pathlib import Path

import numpy as np
import torch

from kvbaton.core.actions import Actions
from kvbaton.core.tier_actions import CommitSave, Load, Save
from kvbaton.executor.pool_copies import PoolCopier
from kvbaton.offload.entries import Part, Parts
from kvbaton.offload.settings import TierSettings
from kvbaton.offload.tiers import RankTiers
from kvbaton.protocol.cache_groups import FULL, ONE_FULL_GROUP, CacheGroup
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.prefix_query import PrefixQuery
from kvbaton.state_layout import page_bytes, state_heads
from kvbaton.worker.ranks.tier_jobs import start_job
from kvbaton.worker.ranks.tiers import GroupTiers, TierEvents

FINGERPRINT = Fingerprint(*Fingerprint.__struct_fields__)
KV_HEADS, HEAD_BYTES = 3, 1200  # a block is no whole number of a state's runs
STATE_HEADS, STATE_HEAD_BYTES = 5, 2560
FILE_BYTES = 8192  # what a block counts toward the limit
GIB = 1 << 30


def hashes(length, prompt=0):
    return [hashlib.sha256(f"{prompt}-{index}".encode()).digest() for index in range(length)]


def true_bytes(entry, part):
    """What a model would have computed for those heads."""
    seed = entry.block_hash + bytes([entry.group])
    heads = [random.Random(seed + bytes([head])).randbytes(part.head_bytes) for head in part.heads]
    return np.frombuffer(b"".join(heads), np.uint8)


def files_in(folder):
    return sorted(Path(folder).rglob("*.kv"))


def file_of(folder, index, prompt=0):
    (path,) = Path(folder).rglob(f"{hashes(index + 1, prompt)[index].hex()}-0.kv")
    return path


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


class Rank:
    def __init__(self, rank, ranks, settings, fingerprint):
        first = KV_HEADS * rank // ranks
        heads = range(first, max(first + 1, KV_HEADS * (rank + 1) // ranks))
        self.parts = Parts(
            Part(heads=heads, num_heads=KV_HEADS, head_bytes=HEAD_BYTES),
            Part(
                heads=state_heads(STATE_HEADS, rank, ranks),
                num_heads=STATE_HEADS,
                head_bytes=STATE_HEAD_BYTES,
            ),
        )
        cache = torch.zeros(400, len(heads), HEAD_BYTES, dtype=torch.float8_e4m3fn)
        self.pool = cache.view(torch.uint8).flatten(1).numpy()
        copier = PoolCopier(cache, self.parts, lambda: None)
        self.tiers = RankTiers(settings, copier, self.parts, fingerprint, num_ranks=ranks)

    @property
    def tier_counts(self):
        return self.tiers.stats.counts()

    def places(self, entry):
        """Yields each part of the pool that the entry fills, with the bytes that belong there."""
        data = true_bytes(entry, self.parts.of(is_state=entry.is_state))
        size = page_bytes(self.pool.shape[1]) if entry.is_state else len(data)
        for block, start in zip(entry.blocks, range(0, len(data), size), strict=False):
            piece = data[start : start + size]
            yield self.pool[block, : len(piece)], piece


class Followers:
    def __init__(self, ranks):
        self.all = ranks

    def start_tier_job(self, job):
        return [start_job(rank.tiers, job) for rank in self.all]

    def send(self, distrust):
        for rank in self.all:
            rank.tiers.distrust(distrust.origins)


class Worker:
    def __init__(
        self,
        folder=None,
        *,
        host_bytes=0,
        disk_bytes=GIB,
        ranks=1,
        hybrid=False,
        name="writer",
        fingerprint=FINGERPRINT,
    ):
        folder = folder and str(folder)
        settings = TierSettings(host_bytes=host_bytes, folder=folder, disk_bytes=disk_bytes)
        self.ranks = [Rank(rank, ranks, settings, fingerprint) for rank in range(ranks)]
        self.name = name
        self.tiers = self.ranks[0].tiers
        self.groups = ONE_FULL_GROUP
        if hybrid:
            state_blocks = max(
                math.ceil(rank.parts.state.num_bytes / page_bytes(rank.parts.kv.num_bytes))
                for rank in self.ranks
            )
            state = CacheGroup(state_blocks=state_blocks, checkpoint_interval=64)
            self.groups = (FULL, CacheGroup(window=21), state)
        self._saves, self._loads = asyncio.Queue(), {}
        events = TierEvents(
            on_copied=lambda: self._saves.put_nowait("copied"),
            on_saved=lambda: self._saves.put_nowait("saved"),
            on_loaded=lambda load_id, loaded: self._loads.pop(load_id).set_result(loaded),
        )
        self.group = GroupTiers(self.tiers, Followers(self.ranks[1:]), events, self._crash)

    @property
    def errors(self):
        return dict(self.group.counts().errors)

    @property
    def saved_bytes(self):
        return self.group.counts().saved_bytes

    def distrust(self, *names):
        self.group.carry_out(Actions(distrusted=list(names)))

    async def copy(self, length, prompt=0, origins=(), start=0):
        """Computes a prompt's blocks from `start` on, and begins to save them."""
        entries = self._load_of(length, prompt, start).entries(length)
        entries = [dataclasses.replace(entry, origins=(*origins, self.name)) for entry in entries]
        for rank in self.ranks:
            for entry in entries:
                for place, data in rank.places(entry):
                    place[:] = data
        self.group.carry_out(Actions(save=Save(entries)))
        assert await asyncio.wait_for(self._saves.get(), 10) == "copied"
        for rank in self.ranks:
            rank.pool[:] = 0
        return len(entries)

    async def commit(self, is_valid):
        self.group.carry_out(Actions(commit_save=CommitSave(is_valid)))
        assert await asyncio.wait_for(self._saves.get(), 10) == "saved"

    async def save(self, length, prompt=0, origins=(), start=0):
        await self.commit([True] * await self.copy(length, prompt, origins, start))

    async def load(self, length, prompt=0, token_s=0.0):
        """Checks every byte that the load claims to have brought."""
        load = self._load_of(length, prompt, token_s=token_s)
        self._loads[load.id] = ended = asyncio.get_running_loop().create_future()
        self.group.carry_out(Actions(loads=[load]))
        loaded = await asyncio.wait_for(ended, 10)
        for rank in self.ranks:
            for entry in load.entries(loaded.end)[: len(loaded.tiers)] if loaded.end else ():
                for place, data in rank.places(entry):
                    assert np.array_equal(place, data)
                    place[:] = 0
        return loaded

    async def count(self, length, prompt=0, token_s=0.0):
        return len((await self.load(length, prompt, token_s)).tiers)

    def _load_of(self, length, prompt, start=0, token_s=0.0):
        blocks = random.Random(prompt).sample(range(400), 400)
        query = PrefixQuery(hashes(length, prompt), self.groups, start)
        return Load(prompt, query, blocks, token_s)

    def _crash(self, error):
        self._saves.put_nowait(error)
        for ended in self._loads.values():
            ended.set_exception(error)
