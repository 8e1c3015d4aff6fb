"""A real model in the simulator, with every feature at once and faults at random."""

import functools
import math
from collections import Counter

import torch

from kvbaton.executor.runner import Runner
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.text.grammars import json_value
from tests.sim import invariants
from tests.sim.chaos import COUNTERS, FLEETS
from tests.sim.devices import ModelDevice, plain_prompt_logprobs, plain_run
from tests.sim.world import World
from tests.support.adapters import RankAdapters, content_of, install, save_adapter
from tests.support.templates import SCHEMA
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import EOS, load, save_model
from tests.support.variants import VARIANTS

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
        self.state_blocks = self.state_bytes = 0  # its reads copy whole KV heads, and no state
        self.runner = Runner(self, leader.backend, self.guides, num_cache_groups=len(self.windows))
        self.adapters = RankAdapters(self._models, contents)
        self.poison(slice(None))

    def forward(self, batch):
        return self._ranks.run(lambda each: self._models[each.shard.rank].decoder.forward(batch))[0]

    def read(self, block):
        heads = {h: m.cache[block, i] for m in self._models for i, h in enumerate(m.kv_heads)}
        return torch.stack([heads[head] for head in sorted(heads)])

    def write(self, block, data):
        for model in self._models:
            model.cache[block] = data[model.kv_heads.start : model.kv_heads.stop]

    def poison(self, block):
        for model in self._models:
            model.cache[block] = math.nan


@functools.cache
def adapters_of(base):
    folders = [base.with_name(f"{base.name} adapter {seed}") for seed in range(2)]
    for seed, folder in enumerate(folders):
        save_adapter(base, folder, seed=seed)
    return folders


def story(models, seed):
    world = World(seed, jitter=0.01)
    choose = world.random
    folder, weights, trained_on = models[seed % len(models)]
    reference = load(folder, **weights)
    folders = adapters_of(trained_on)
    contents = dict(content_of(each, reference.config) for each in folders)

    def start(role):
        blocks, ranks = choose.choice([8, 32]), choose.randint(1, 3)
        device = ShardedDevice(folder, ranks, contents, kv_cache_tokens=16 * blocks, **weights)
        blocks *= len(device.windows)
        options = {"budget": choose.choice([16, 40]), "speculative_tokens": choose.choice([0, 5])}
        options |= {"max_adapters": choose.choice([1, 2]), "adapter_values": 1 << 22}
        world.add_worker(role, device=device, blocks=blocks, on_exit=replace, **options)

    def replace(worker):
        world.after(0.2, start, worker.hello.role)

    def submit():
        prompt, kind = stem[: choose.choice([5, 33, 70])], choose.choice(KINDS)
        common = {"max_tokens": 30, "temperature": 1.0, "seed": seed, "logprobs": 2}
        common["prompt_logprobs"] = choose.random() < 0.3
        common |= {"adapter": choose.choice([None, *contents]), "priority": choose.choice([0, 1])}
        router.submit_choices(prompt, choose.choice([1, 2]), **common, **kind)

    def inject(fault):
        worker = max(world.workers, key=lambda each: each.alive * len(each.engine.sequences))
        getattr(worker, fault)()

    for role in choose.choice(FLEETS[:-1]):
        start(role)
    router = world.add_router(choose.choice(list(Placement)))
    stem = choose.choices(range(258), k=70)
    world.connect()
    for _ in range(4):
        world.after(choose.uniform(0, 0.2), submit)
    for fault in ("kill", "drain"):
        world.after(choose.uniform(0.05, 0.5), inject, fault)
    world.run_for(0.5)
    world.finish(clean_within_s=30)

    reference = ModelDevice(install(reference, *folders))
    for seq in router.submitted:
        prompt, sampling = stem[: seq.record.prompt_len], seq.record.sampling
        slot = list(contents).index(seq.record.adapter) if seq.record.adapter else None
        assert invariants.output(seq) == plain_run(reference, prompt, sampling, slot), seed
        if seq in router.with_prompt_logprobs:
            expected = plain_prompt_logprobs(reference, prompt, sampling, slot)
            assert invariants.prompt_logprobs(seq) == expected, seed
    return Counter({name: world.total(name) for name in (*COUNTERS, "kv_transfer_bytes")})


def test_ranks_formats_adapters_schemas_drafts_placement_and_faults_change_no_bit(
    tiny, tmp_path, quantized, quantizable
):
    experts = save_model(tmp_path / "experts", **VARIANTS["qwen3 moe, dense layers, window"])
    fp8, _ = quantized("fp8-block", "qwen3 moe", kv_scales="head")
    awq, _ = quantized("awq")
    models = [
        (each, {"quantization": q}, each) for each in (tiny, experts) for q in ("none", "int8")
    ]
    models += [(fp8, {"kv_dtype": "fp8"}, quantizable("qwen3 moe"))]
    models += [(awq, {"kv_dtype": "fp8"}, quantizable("llama"))]
    reached = sum((story(models, seed) for seed in range(12)), Counter())
    assert set(reached) == {*COUNTERS, "kv_transfer_bytes"}


def test_nor_do_they_with_window_groups_or_a_latent_cache(tmp_path):
    names = ("gemma3", "gpt-oss", "deepseek v3")
    folders = [save_model(tmp_path / name, **VARIANTS[name]) for name in names]
    models = [(folder, {}, folder) for folder in folders]
    models.append((folders[0], {"kv_dtype": "fp8"}, folders[0]))
    reached = sum((story(models, seed) for seed in range(8)), Counter())
    assert set(reached) == {*COUNTERS, "kv_transfer_bytes"}
