import functools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.exchange import SIGNAL_FLOATS, GatherColumns, SharedExchange
from kvbaton.kernels.interface import Batch, Span, SpanState
from kvbaton.kernels.ops import ExpertsGateUp, HostCall
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.models.shard import Shard
from kvbaton.protocol.messages import Endpoint
from kvbaton.shared_memory import SharedMemory
from tests.kernels.running import assert_same_bits, rows_batch
from tests.support.published import PUBLISHED, save_published
from tests.support.real_model import REAL_MODEL
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import load, save_model
from tests.support.variants import VARIANTS

TOKENS = [(7 * i) % 301 for i in range(50)]


def batches(decoder):
    """They use the blocks from 1 to `4 * num_groups` for KV, and the next ones for states."""
    num_groups, states = decoder.num_cache_groups, []
    if size := decoder.state_blocks:
        starts = (1 + 4 * num_groups, 1 + 4 * num_groups + size)
        states = [SpanState(list(range(start, start + size))) for start in starts]
    first, second = range(1, 1 + 3 * num_groups), range(1 + 3 * num_groups, 1 + 4 * num_groups)
    return [
        Batch(TOKENS[:40], [Span(0, 40, list(first))], [], states=states[:1]),
        Batch(
            TOKENS[40:], [Span(40, 1, list(first)), Span(0, 9, list(second))], [0, 9], states=states
        ),
    ]


def run(folder, ranks, new_backend, *, share_memory=False, **options):
    """Each rank's model and logits."""

    def work(collectives):
        model = load(folder, new_backend(), collectives, **options)
        model.cache.zero_()  # of the start-up probe's state, whose pages depend on the ranks
        steps = batches(model.decoder)
        return model, [model.decoder.forward(batch).clone() for batch in steps][-1]

    return Ranks(ranks, share_memory=share_memory).run(work)


def assert_ranks_change_no_bit(folder, counts, new_backend=lambda: CpuBackend(1), **options):
    ((whole, expected),) = run(folder, 1, new_backend, **options)
    for ranks in counts:
        for model, logits in run(folder, ranks, new_backend, **options):
            assert_same_bits(logits, expected)
            heads = slice(model.kv_heads.start, model.kv_heads.stop)
            used = slice(1, 1 + 4 * model.decoder.num_cache_groups)
            assert_same_bits(model.cache[used], whole.cache[used, heads])
            assert model.fingerprint == whole.fingerprint


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_kv_and_fingerprint_are_the_same_for_any_number_of_ranks(variant, tmp_path):
    folder = save_model(tmp_path, **VARIANTS[variant])
    num_state_heads = ModelConfig.read(Checkpoint(tmp_path)).architecture.num_state_heads
    assert_ranks_change_no_bit(folder, sorted({2, 3, min(5, num_state_heads or 5)}))


@pytest.mark.parametrize("variant", ["float16, tied", "qwen3 moe"])
def test_so_they_are_with_int8_weights(variant, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    assert_ranks_change_no_bit(tmp_path, (2, 3), quantization="int8")


@pytest.mark.parametrize(
    "layout", ["fp8-block", "ct-int8-asym", "awq", "gptq-desc-act", "ct-nvfp4"]
)
@pytest.mark.parametrize("model", ["qwen2", "qwen3 moe"])
def test_so_they_are_with_quantised_checkpoints_and_fp8_kv(quantized, layout, model):
    folder, _ = quantized(layout, model, kv_scales="head")
    assert_ranks_change_no_bit(folder, (2, 3), lambda: CpuBackend(2, narrow=True), kv_dtype="fp8")


@pytest.mark.parametrize("name", PUBLISHED)
def test_so_they_are_in_each_published_format_with_slices_of_experts_or_whole_ones(name, tmp_path):
    folder, _ = save_published(tmp_path, name)
    new_backend = functools.partial(CpuBackend, 1, narrow=True)
    assert_ranks_change_no_bit(folder, (2, 3), new_backend)
    assert_ranks_change_no_bit(folder, (2, 3), new_backend, enable_expert_parallel=True)


@pytest.mark.parametrize("share_memory", [False, True], ids=["collectives", "shared memory"])
@pytest.mark.parametrize("variant", ["mixtral", "qwen3 moe", "deepseek v3", "gpt-oss"])
def test_with_expert_parallelism_each_rank_has_some_experts_whole(variant, share_memory, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    options = {"enable_expert_parallel": True, "share_memory": share_memory}
    assert_ranks_change_no_bit(tmp_path, (2, 3), **options)
    models = [model for model, _ in run(tmp_path, 3, lambda: CpuBackend(1), **options)]
    experts = models[0].config.architecture.experts
    matrices = [
        next(op.weight for op in model.decoder.ops if isinstance(op, ExpertsGateUp))
        for model in models
    ]
    assert {matrix.num_outputs for matrix in matrices} == {experts.intermediate_size}
    assert sum(matrix.num_experts for matrix in matrices) == experts.num_experts
    assert bool(host_calls(models[0])) != share_memory


def test_expert_parallelism_needs_an_expert_for_each_rank(tmp_path):
    config = ModelConfig.read(Checkpoint(save_model(tmp_path, **VARIANTS["mixtral"])))
    with pytest.raises(SetupError, match="at most 4 ranks, not 5"):
        plan_memory(config, ModelOptions(enable_expert_parallel=True), 1 << 40, ranks=5)


def test_so_they_are_with_bfloat16_activations(tiny):
    assert_ranks_change_no_bit(tiny, (2, 3), lambda: CpuBackend(1, narrow=True))


def host_calls(model):
    return [op for op in model.decoder.ops if isinstance(op, HostCall)]


@pytest.mark.parametrize("variant", ["float16, tied", "qwen3 moe", "gemma3", "minimax m2"])
def test_so_they_are_through_shared_memory_with_no_python_in_the_step(variant, tmp_path):
    save_model(tmp_path, **VARIANTS[variant])
    new_backend = functools.partial(CpuBackend, 2, narrow=True)
    assert_ranks_change_no_bit(tmp_path, (2, 3, 5), new_backend, share_memory=True)
    for model, _ in run(tmp_path, 2, new_backend, share_memory=True):
        assert not host_calls(model)


def test_if_one_rank_cannot_reach_the_shared_memory_all_use_the_collectives(tiny, monkeypatch):
    map_memory, first_thread = SharedMemory.map, {}

    def map_on_one_thread(memory):
        if first_thread.setdefault(memory, threading.get_ident()) != threading.get_ident():
            memory = replace(memory, name="of another host")
        return map_memory(memory)

    monkeypatch.setattr(SharedMemory, "map", map_on_one_thread)
    ((_, expected),) = run(tiny, 1, lambda: CpuBackend(1))
    for model, logits in run(tiny, 2, lambda: CpuBackend(1), share_memory=True):
        assert host_calls(model)
        assert_same_bits(logits, expected)


def test_a_rank_stops_waiting_for_one_that_never_comes():
    exchange = SharedExchange(
        signals=torch.zeros(2, SIGNAL_FLOATS), copies=torch.zeros(2, 8), rank=0, timeout_s=0
    )
    op = GatherColumns(
        own=torch.zeros(1, 4), first_column=0, exchange=exchange, out=torch.zeros(1, 8)
    )
    with pytest.raises(RuntimeError, match="did not reach an all-gather"):
        CpuBackend(1).lower([op]).run(rows_batch(1))


def test_the_reference_shares_a_model_too(tmp_path):
    save_model(tmp_path, **VARIANTS["mixtral"])
    (_, whole), (_, shared) = (
        run(tmp_path, ranks, ReferenceBackend, kv_dtype="float32")[0] for ranks in (1, 3)
    )
    torch.testing.assert_close(shared, whole, atol=1e-4, rtol=0)


def test_each_rank_reads_only_its_share_of_the_weights(tiny, monkeypatch):
    read, counts = WeightLoader._read, {}

    def counting(loader, *arguments):
        values = read(loader, *arguments)
        counts[loader] = counts.get(loader, 0) + values.numel()
        return values

    monkeypatch.setattr(WeightLoader, "_read", counting)
    (model, _), _ = run(tiny, 2, lambda: CpuBackend(1))
    shares = [count / model.config.graph.num_parameters for count in counts.values()]
    assert shares == pytest.approx([0.5, 0.5], abs=0.03)


def test_a_weight_that_only_the_last_rank_holds_is_in_the_fingerprint(tiny, tiny_copy):
    tensors = load_file(path := tiny_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    save_file(tensors, path)
    (a, _), (b, _) = (run(each, 3, lambda: CpuBackend(1))[0] for each in (tiny, tiny_copy))
    assert a.fingerprint.weights != b.fingerprint.weights


def test_ranks_with_different_checkpoints_have_different_fingerprints(tiny, tiny_copy):
    tensors = load_file(path := tiny_copy / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.1  # as a merged adapter would
    save_file(tensors, path)
    a, b = Ranks(2).run(lambda each: load([tiny, tiny_copy][each.shard.rank], None, each))
    assert a.fingerprint.weights != b.fingerprint.weights


@given(kv_heads=st.integers(1, 9), group=st.integers(1, 8), data=st.data())
def test_every_head_has_an_owner_and_a_source_under_any_two_splits(tiny, kv_heads, group, data):
    architecture = ModelConfig.read(Checkpoint(tiny)).architecture
    architecture = replace(
        architecture, num_key_value_heads=kv_heads, num_attention_heads=kv_heads * group
    )
    sources, readers = (
        Shard(0, data.draw(st.integers(1, kv_heads * group))).everyone() for _ in range(2)
    )
    assert [q for each in sources for q in each.query_heads(architecture)] == [
        *range(kv_heads * group)
    ]
    for each in sources:
        assert {q // group for q in each.query_heads(architecture)} == set(
            each.kv_heads(architecture)
        )
    spans = [each.kv_heads(architecture) for each in sources]
    first, *others = (Endpoint("", b"", 0, 1, None, (s.start, s.stop)) for s in spans)
    for wanted in (each.kv_heads(architecture) for each in readers):
        found = list(replace(first, followers=tuple(others)).pools_with(wanted))
        assert [head for _, heads in found for head in heads] == list(wanted)
        assert all(pool.heads[0] <= h.start < h.stop <= pool.heads[1] for pool, h in found)


@given(total=st.integers(1, 5000), ranks=st.integers(1, 40))
def test_every_output_has_one_owner_and_every_rank_has_some(total, ranks):
    parts = [each.even_part(total) for each in Shard(0, min(ranks, total)).everyone()]
    assert all(parts)
    assert [output for part in parts for output in part] == list(range(total))


def test_ranks_fit_a_model_that_one_cannot_hold_and_too_many_are_refused():
    config, options = ModelConfig.read(Checkpoint.find(REAL_MODEL)), ModelOptions()
    with pytest.raises(SetupError, match="a worker needs"):
        plan_memory(config, options, 700 << 20)
    assert plan_memory(config, options, 700 << 20, ranks=3).blocks >= 64
    with pytest.raises(SetupError, match="at most 9 ranks, not 10"):
        plan_memory(config, options, 1 << 40, ranks=10)
