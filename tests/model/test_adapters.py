"""Adapters on the CPU's kernels and the reference: peft's results, and the same bits anywhere."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.core.actions import LoadAdapter
from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.interface import NO_ADAPTER, Batch, Span, SpanState
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.protocol.record import blocks_for
from tests.support.adapters import content_of, install, save_adapter
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import auto_model, edit_json, load, save_model
from tests.support.variants import OF_OTHER_FAMILIES, VARIANTS

PROMPT = random.Random(0).choices(range(301), k=29)
EXACT = {"kv_dtype": "float32", "enable_lora": True, "lora_cache_mib": 8}


def logits_of(model, slots, start=0, end=29):
    """Computes a part of the prompt once for each slot, all in one batch."""
    size = blocks_for(len(PROMPT)) * model.decoder.num_cache_groups
    spans = [Span(start, end - start, range(i * size, (i + 1) * size)) for i in range(len(slots))]
    tokens = PROMPT[start:end] * len(slots)
    first, pages = size * len(slots), model.decoder.state_blocks
    states = [
        SpanState(range(first + i * pages, first + (i + 1) * pages)) for i in range(len(slots))
    ]
    batch = Batch(tokens, spans, range(len(tokens)), (), slots, states if pages else ())
    return model.decoder.forward(batch).clone().view(len(slots), end - start, -1)


def assert_agrees(model, oracle, tolerance=1e-3):
    with torch.no_grad():
        expected = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(1)
    adapted, base = logits_of(model, [0, NO_ADAPTER]).log_softmax(2)
    assert (adapted - expected).abs().max() < tolerance
    assert (base - expected).abs().max() > 100 * tolerance, "the adapter changes too little"


@pytest.mark.parametrize("variant", ["llama, biases", "qwen3 moe", "mixtral", *OF_OTHER_FAMILIES])
def test_an_adapter_on_every_projection_agrees_with_peft(variant, tmp_path):
    save_model(tmp_path / "base", **VARIANTS[variant])
    oracle = save_adapter(tmp_path / "base", tmp_path / "adapter")
    for backend in (CpuBackend(2), ReferenceBackend()):
        model = install(load(tmp_path / "base", backend, **EXACT), tmp_path / "adapter")
        assert_agrees(model, oracle)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"], "r": 16, "dtype": torch.bfloat16},
        {"target_modules": ["up_proj"], "layers_to_transform": [1], "dtype": torch.float16},
        {"r": 40, "use_rslora": True, "spread": 0.03},
        {"rank_pattern": {"k_proj": 17}, "alpha_pattern": {r"1\.mlp\..*": 0.5, "k_proj": 30}},
    ],
    ids=["q and v", "one matrix", "rslora", "patterns"],
)
def test_so_do_pefts_other_settings(settings, tiny, tmp_path):
    oracle = save_adapter(tiny, tmp_path, **settings)
    assert_agrees(install(load(tiny, CpuBackend(2), **EXACT), tmp_path), oracle)


@pytest.mark.parametrize(
    ("layout", "model"), [("awq", "llama"), ("gptq-desc-act", "llama"), ("fp8-block", "qwen3 moe")]
)
def test_so_does_one_on_a_quantised_base(layout, model, quantized, quantizable, tmp_path):
    """peft gets the base's weights as they are after quantisation."""
    folder, weights = quantized(layout, model)
    plain = tmp_path / "plain"
    auto_model().from_pretrained(quantizable(model)).config.save_pretrained(plain)
    save_file(
        {name: each.contiguous() for name, each in weights.items()}, plain / "model.safetensors"
    )
    oracle = save_adapter(plain, tmp_path / "adapter")
    assert_agrees(install(load(folder, CpuBackend(2), **EXACT), tmp_path / "adapter"), oracle, 2e-3)


def test_so_does_one_in_bfloat16_as_closely_as_its_base_does(tmp_path):
    save_model(tmp_path / "base", **VARIANTS["bfloat16"])
    oracle = save_adapter(tmp_path / "base", tmp_path / "adapter", r=20)
    with torch.no_grad():
        expected = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(1)
        with oracle.disable_adapter():
            of_base = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(1)
    model = install(load(tmp_path / "base", CpuBackend(2, narrow=True)), tmp_path / "adapter")
    adapted, base = logits_of(model, [0, NO_ADAPTER]).log_softmax(2)
    error = (adapted - expected).abs().mean()
    assert error < 2 * (base - of_base).abs().mean()
    assert 20 * error < (base - expected).abs().mean()


def test_experts_may_be_saved_one_by_one_or_as_earlier_releases_of_peft_did(tmp_path):
    save_model(tmp_path / "base", **VARIANTS["qwen3 moe"])
    save_adapter(tmp_path / "base", tmp_path / "adapter")
    model = load(tmp_path / "base", **EXACT)
    path = tmp_path / "adapter/adapter_model.safetensors"
    expected, tensors = logits_of(install(model, path.parent), [0]), load_file(path)
    one_by_one = {name: each.clone() for name, each in tensors.items() if ".experts." not in name}
    transposed = dict(one_by_one)
    for name in (name for name in tensors if ".experts." in name and "lora_A" in name):
        a = tensors[name].unflatten(0, (10, -1))
        b = tensors[name.replace("_A", "_B")].unflatten(1, (-1, 10)).permute(2, 0, 1)
        transposed[name] = b.mT.flatten(0, 1)
        transposed[name.replace("_A", "_B")] = a.permute(2, 1, 0).flatten(1)
        modules = ["gate_proj", "up_proj"] if "base_layer" in name else ["down_proj"]
        for expert in range(10):
            for module, up in zip(modules, b[expert].chunk(len(modules)), strict=True):
                own = f"{name.partition('.experts.')[0]}.experts.{expert}.{module}"
                one_by_one |= {f"{own}.lora_A.weight": a[expert], f"{own}.lora_B.weight": up}
    for form, version in ((one_by_one, "0.22.0"), (transposed, "0.18.1")):
        save_file({name: each.clone().contiguous() for name, each in form.items()}, path)
        edit_json(path.parent / "adapter_config.json", peft_version=version)
        assert torch.equal(logits_of(install(model, path.parent), [0]), expected)


@pytest.fixture(scope="module", params=["bfloat16", "deepseek v3"])
def adapted(request, tmp_path_factory):
    """A base, and three adapters that differ in their rank and their modules."""
    folder = tmp_path_factory.mktemp("adapted")
    save_model(folder / "base", **VARIANTS[request.param])
    for seed, settings in enumerate([{}, {"r": 20}, {"target_modules": ["o_proj"]}]):
        save_adapter(folder / "base", folder / str(seed), seed=seed, **settings)
    return folder / "base", [folder / str(seed) for seed in range(3)]


def test_no_row_depends_on_its_batch_its_slot_its_chunk_the_threads_or_the_processor(adapted):
    base, adapters = adapted
    model = install(load(base), *adapters)
    alone = torch.cat([logits_of(model, [slot]) for slot in range(3)])
    of_base = model.decoder.forward(Batch(PROMPT, [Span(0, len(PROMPT), [0, 1])], range(29)))
    expected = torch.cat([alone, of_base[None]])
    assert len({each.numpy().tobytes() for each in expected}) == 4
    for threads, isa in enumerate(instruction_sets(), 1):
        other = install(load(base, threads=threads, kernels=isa), *adapters[::-1])
        slots = [2, 1, 0, NO_ADAPTER] * 2
        chunks = [logits_of(other, slots, *each) for each in [(0, 17), (17, 18), (18, 29)]]
        assert torch.equal(torch.cat(chunks, 1), expected.repeat(2, 1, 1)), isa


@pytest.mark.parametrize(("ranks", "expert_parallel"), [(2, False), (3, True)])
def test_nor_on_the_number_of_ranks(adapted, ranks, expert_parallel):
    base, adapters = adapted
    slots = [0, NO_ADAPTER, 1, 2]
    expected = logits_of(install(load(base), *adapters), slots)

    def work(collectives):
        whole_experts = expert_parallel and "deepseek" in (base / "config.json").read_text()
        model = load(base, None, collectives, enable_expert_parallel=whole_experts)
        return logits_of(install(model, *adapters), slots)

    assert all(torch.equal(each, expected) for each in Ranks(ranks).run(work))


def test_content_that_is_damaged_or_for_another_model_is_not_installed(adapted, tmp_path):
    base, adapters = adapted
    model = load(base)
    adapter, content = content_of(adapters[0], model.config)
    other = load(save_model(tmp_path, hidden_size=48))
    with pytest.raises(ValueError, match="does not suit"):
        other.adapters.install(LoadAdapter(adapter, 0, 0, 0), content)
    content[len(content) // 2] ^= 1
    with pytest.raises(ValueError, match="digest"):
        model.adapters.install(LoadAdapter(adapter, 0, 0, 0), content)
