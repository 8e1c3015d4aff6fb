"""A real model in the simulator, with every feature at once and faults at random."""

import functools
import math
from collections import Counter

import torch

from kvbaton.executor.runner import Runner
from kvbaton.protocol.messages import Token
from kvbaton.protocol.prefix_query import Tier
from kvbaton.state_layout import page_bytes
from kvbaton_router.supervision.audits.investigation import Result
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.text.grammars import json_value
from tests.sim import invariants
from tests.sim.chaos import COUNTERS, FLEETS
from tests.sim.devices import ModelDevice, plain_prompt_logprobs, plain_run
from tests.sim.nodes import SimWorker
from tests.sim.resuming import Client, RouterFaults
from tests.sim.tiers import SimTier
from tests.sim.world import World
from tests.support.adapters import RankAdapters, content_of, install, save_adapter
from tests.support.templates import SCHEMA
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import EOS, load, save_model
from tests.support.variants import VARIANTS

COUNTED = (*COUNTERS, "kv_transfer_bytes", "restored_tokens")
EVERYTHING = {
    *COUNTED,
    "audits",
    "tokens from peers",
    "tokens from the disk",
    "expert-parallel steps",
}
KINDS = [
    {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "top_p": 0.9},
    {"logit_bias": ((7, 30.0), (8, 30.0)), "presence_penalty": 0.5},  # most draft tokens pass
    {"grammar": f"start: {json_value(SCHEMA)}", "stop_token_ids": frozenset([EOS])},
]


class ShardedDevice:
    def __init__(self, folder, ranks, contents, **options):
        self._ranks = Ranks(ranks)
        self._models = self._ranks.run(lambda each: load(folder, None, each, **options))
        leader = self._models[0]
        self.guides, self.block_bytes = leader.guides, leader.memory_plan.block_bytes
        self.vocab_size = leader.config.architecture.vocab_size
        self.windows = leader.config.graph.kv_layout.group_windows
        self.memory_plan, self.fingerprint = leader.memory_plan, leader.fingerprint
        self.state_blocks = leader.memory_plan.state_blocks
        self.state_bytes = leader.memory_plan.state_bytes
        self.runner = Runner(self, leader.backend, self.guides, num_cache_groups=len(self.windows))
        self.adapters = RankAdapters(self._models, contents)
        self.poison(slice(None))

    def forward(self, batch):
        return self._ranks.run(lambda each: self._models[each.shard.rank].decoder.forward(batch))[0]

    def read(self, block):
        heads = {h: m.cache[block, i] for m in self._models for i, h in enumerate(m.kv_heads)}
        return torch.stack([heads[head] for head in sorted(heads)])

    def read_state(self, blocks):
        """Returns the bytes of the whole state, in which the ranks' parts follow each other."""
        parts = []
        for rank, model in enumerate(self._models):
            pages = torch.cat([_page(model, block) for block in blocks])
            parts.append(pages[: len(self._state_range(rank))])
        return torch.cat(parts)

    def write_state(self, blocks, first_page, state):
        for rank, model in enumerate(self._models):
            own = self._state_range(rank)
            pages = state[own.start : own.stop].split(len(_page(model, 0)))
            for block, content in zip(blocks, pages[first_page:], strict=False):
                _page(model, block)[: len(content)] = content

    def _state_range(self, rank):
        layout = self._models[0].config.graph.state_layout
        heads = layout.heads_of(rank, len(self._models))
        return range(heads.start * layout.head_bytes, heads.stop * layout.head_bytes)

    def write(self, block, data):
        for model in self._models:
            model.cache[block] = data[model.kv_heads.start : model.kv_heads.stop]

    def poison(self, block):
        for model in self._models:
            model.cache[block] = math.nan


def _page(model, block):
    content = model.cache[block].view(-1).view(torch.uint8)
    return content[: page_bytes(len(content))]


@functools.cache
def adapters_of(base):
    folders = [base.with_name(f"{base.name} adapter {seed}") for seed in range(2)]
    for seed, folder in enumerate(folders):
        save_adapter(base, folder, seed=seed)
    return folders


class ModelStory:
    """Its workers differ in ranks and in how they share experts, and its clients resume streams."""

    def __init__(self, model, seed):
        self.folder, self.options, trained_on = model
        self.world = World(seed, jitter=0.01)
        self.random = self.world.random
        self.reference = load(self.folder, **self.options)
        self.adapter_folders = adapters_of(trained_on)
        config = self.reference.config
        self.contents = dict(content_of(each, config) for each in self.adapter_folders)
        self.usual_adapter = self.random.choice(list(self.contents))
        self.stem = self.random.choices(range(258), k=100)
        self.disk = SimTier(200)
        self.clients = []

    def run(self):
        world, choose = self.world, self.random
        for role in choose.choice(FLEETS[:-1]):
            self.start_worker(role)
        self.start_router(choose.choice(list(Placement)))
        world.connect()
        for at_s in (0, 0.1, 0.3, 0.6):
            world.after(at_s + choose.uniform(0, 0.1), self.submit)
        world.after(choose.uniform(0.05, 0.8), self.kill_busiest_worker)
        world.after(choose.uniform(0.05, 0.6), world.ambush, _is_decoded, SimWorker.drain, 5)
        router_faults = RouterFaults(world, self.clients, self.start_router)
        world.after(choose.uniform(0.3, 0.8), router_faults.kill_router)
        world.run_for(0.8)
        world.run_until(lambda: all(client.is_done for client in self.clients))
        world.finish(clean_within_s=30)
        self.check()
        return self.reached()

    def start_router(self, placement):
        self.world.add_router(placement, audit_rate=0.5)

    def start_worker(self, role):
        choose = self.random
        options = self.options | {"kv_cache_tokens": choose.choice([144, 512])}
        options["enable_expert_parallel"] = choose.random() < 0.6
        device = ShardedDevice(self.folder, choose.randint(1, 3), self.contents, **options)
        assert device.fingerprint == self.reference.fingerprint
        self.world.add_worker(
            role,
            device=device,
            blocks=device.memory_plan.blocks,
            budget=choose.choice([16, 40]),
            speculative_tokens=choose.choice([0, 5]),
            max_adapters=choose.choice([1, 2]),
            adapter_values=1 << 22,
            tier=choose.choice([None, self.disk, self.disk]),
            on_exit=lambda _: self.world.after(0.2, self.start_worker, role),
        )

    def kill_busiest_worker(self):
        alive = [worker for worker in self.world.workers if worker.alive]
        max(alive, key=lambda worker: len(worker.engine.sequences)).kill()

    def submit(self):
        choose = self.random
        prompt = self.stem[: choose.choice([5, 33, 70, 70, 70, 100])]
        sampling = {
            "max_tokens": 24,
            "temperature": 1.0,
            "seed": choose.getrandbits(32),
            "logprobs": 2,
            "prompt_logprobs": choose.random() < 0.2,
            "adapter": choose.choice([None, *self.contents, *[self.usual_adapter] * 3]),
            "priority": choose.choice([0, 1]),
            "tenant": choose.choice("ab"),
            **choose.choice(KINDS),
        }
        stream_id, n = str(len(self.clients)), choose.choice([1, 1, 2])
        self.clients.append(Client(self.world, stream_id, prompt, n, sampling))

    def check(self):
        reference = ModelDevice(install(self.reference, *self.adapter_folders))
        for client in self.clients:
            for seq, received in zip(client.sequences, client.received, strict=True):
                record = seq.record
                prompt, sampling = record.tokens[: record.prompt_len], record.sampling
                slot = list(self.contents).index(record.adapter) if record.adapter else None
                expected = plain_run(reference, prompt, sampling, slot)
                assert [token for token, *_ in received] == [token for token, *_ in expected]
                assert invariants.output(seq)[seq.num_restored :] == expected[seq.num_restored :]
                assert received == expected or not client.wants_logprobs
                if any(seq in router.with_prompt_logprobs for router in self.world.routers):
                    expected = plain_prompt_logprobs(reference, prompt, sampling, slot)
                    assert invariants.prompt_logprobs(seq) == expected

    def reached(self):
        world = self.world
        results = Counter(each.result for router in world.routers for each in router.findings)
        assert not results[Result.MISMATCH]
        by_experts = [each for each in world.workers if each.device.memory_plan.expert_parallel]
        counts = Counter({name: world.total(name) for name in COUNTED})
        counts["audits"] = results[Result.MATCH]
        counts["tokens from peers"] = world.fetched(Tier.PEER)
        counts["tokens from the disk"] = world.fetched(Tier.DISK)
        counts["expert-parallel steps"] = sum(each.engine.counters.steps for each in by_experts)
        return +counts


def _is_decoded(message):
    """A few tokens after the prompts of 5, 33 and 70, so that most of the stream is to come."""
    return isinstance(message, Token) and message.position in (10, 38, 75)


def run_stories(models, num_seeds):
    reached = Counter()
    for seed in range(num_seeds):
        try:
            reached += ModelStory(models[seed % len(models)], seed).run()
        except AssertionError as error:
            error.add_note(f"in the story with the seed {seed}")
            raise
    return set(reached)


def variant(tmp_path, name, **options):
    folder = tmp_path / name
    if not folder.exists():
        save_model(folder, **VARIANTS[name])
    return folder, options, folder


def test_no_feature_or_fault_changes_a_bit_in_any_weight_format(
    tiny, tmp_path, quantized, quantizable
):
    fp8, _ = quantized("fp8-block", "qwen3 moe", kv_scales="head")
    awq, _ = quantized("awq")
    models = [
        (tiny, {}, tiny),
        (tiny, {"quantization": "int8"}, tiny),
        variant(tmp_path, "qwen3 moe, dense layers, window"),
        variant(tmp_path, "qwen3 moe, dense layers, window", quantization="int8"),
        (fp8, {"kv_dtype": "fp8"}, quantizable("qwen3 moe")),
        (awq, {"kv_dtype": "fp8"}, quantizable("llama")),
    ]
    assert run_stories(models, num_seeds=6) == EVERYTHING


def test_nor_with_window_groups_a_latent_cache_or_a_sparse_index(tmp_path):
    models = [
        variant(tmp_path, "gemma3", kv_dtype="fp8"),
        variant(tmp_path, "gpt-oss"),
        variant(tmp_path, "deepseek v3"),
        variant(tmp_path, "deepseek v32", quantization="int8"),
        variant(tmp_path, "glm moe dsa, shared indexer", kv_dtype="fp8"),
        variant(tmp_path, "gemma3"),
    ]
    assert run_stories(models, num_seeds=6) == EVERYTHING


def test_nor_with_a_recurrent_state(tmp_path):
    models = [
        variant(tmp_path, "qwen3.5 moe"),
        variant(tmp_path, "qwen3 next, biases", quantization="int8"),
        variant(tmp_path, "nemotron h, latent experts", kv_dtype="fp8"),
    ]
    assert run_stories(models, num_seeds=9) == EVERYTHING
