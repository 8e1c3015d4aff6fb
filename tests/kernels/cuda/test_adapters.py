"""Adapters through the Triton kernels and their graphs."""

import pytest
import torch

from kvbaton.kernels import ops
from kvbaton.kernels.interface import NO_ADAPTER, Batch, Span
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import new_backend, on
from tests.kernels.cuda.test_matmul import F16, filled
from tests.kernels.running import rows_batch, run
from tests.support.adapters import install, save_adapter
from tests.support.tiny_model import load, save_model
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.triton

PROMPT = [5, 300]
OPTIONS = {"enable_lora": True, "lora_cache_mib": 4, "dtype": "float16", "max_batch_tokens": 8}


def logits_of(model, slots):
    spans = [Span(0, len(PROMPT), [block]) for block in range(len(slots))]
    tokens = PROMPT * len(slots)
    batch = Batch(tokens, spans, range(len(tokens)), adapter_slots=slots)
    return model.decoder.forward(batch).to("cpu", copy=True).view(len(slots), len(PROMPT), -1)


@pytest.fixture(params=["latents and experts", "quantised"])
def base(request, tmp_path, quantized, quantizable):
    """Returns the folder to serve, and the one to train on."""
    if request.param == "quantised":
        return quantized("gptq-desc-act")[0], quantizable("llama")
    settings = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 2}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    return (save_model(tmp_path / "base", **VARIANTS["deepseek v3"] | settings),) * 2


def test_rows_match_the_reference_and_keep_their_bits_in_any_company(base, tmp_path):
    served, trained_on = base
    adapters = [tmp_path / "first", tmp_path / "second"]
    save_adapter(trained_on, adapters[0], r=20, lora_alpha=20)
    save_adapter(trained_on, adapters[1], seed=1, target_modules=["o_proj"])
    model = install(load(served, new_backend(), **OPTIONS), *adapters)
    reference = install(load(served, ReferenceBackend(), **OPTIONS), *adapters)
    slots = [1, 0, NO_ADAPTER, 0]
    together = logits_of(model, slots)
    expected = logits_of(reference, slots)
    assert (together - expected).abs().max() < 0.03
    assert (expected[:2] - expected[2]).abs().amax((1, 2)).min() > 0.3
    assert torch.equal(logits_of(model, [0])[0], together[3])
    of_base = model.decoder.forward(Batch(PROMPT, [Span(0, len(PROMPT), [0])], [0, 1]))
    assert torch.equal(of_base.cpu(), together[2])


def random_lora(backend, part_sizes, num_experts=1):
    """Has one adapter, whose updates have 16 ranks, and at most 32 inputs and outputs."""
    starts = 32 * torch.arange(2 * len(part_sizes) * num_experts).view(-1, 2)
    table = torch.cat([starts, torch.ones_like(starts)], dim=1).int()
    table.view(torch.float32)[:, 3] = 0.5
    values = (torch.randn(starts.numel() * 32 * ops.LORA_BLOCK) / 4).to(F16)
    return ops.Lora(
        values=on(backend, values),
        table=on(backend, table[None]),
        first_entry=0,
        part_sizes=part_sizes,
    )


def with_five_parts(backend, x):
    """Mamba's `in_proj` has as many."""
    weight = filled(backend, torch.randn(60, 32).to(F16) / 6, 60)
    lora, out = random_lora(backend, (20, 19, 9, 9, 3)), backend.zeros([2, 60], torch.float32)
    return ops.Linear(x=x, weight=weight, lora=lora, out=out)


def with_experts_that_are_not_gated(backend, x):
    return ops.ExpertsGateUp(
        x=x,
        norm=None,
        weight=filled(backend, torch.randn(2 * 24, 32).to(F16) / 6, 24, num_experts=2),
        lora=random_lora(backend, (24,), num_experts=2),
        squared_relu=True,
        router_logits=on(backend, torch.eye(2)),
        top_k=2,
        renormalize=True,
        out=backend.zeros([4, 24], backend.operand_dtype(F16)),
    )


@pytest.mark.parametrize("make_op", [with_five_parts, with_experts_that_are_not_gated])
def test_the_updates_of_nemotrons_matrices_match_the_reference(make_op):
    def result_of(backend):
        torch.manual_seed(0)
        op = make_op(backend, on(backend, torch.randn(2, 32).to(F16), backend.operand_dtype(F16)))
        run(backend, [op], rows_batch(2)._replace(adapter_slots=[0]))
        return op.out.float().cpu()

    expected = result_of(ReferenceBackend())
    torch.testing.assert_close(result_of(new_backend()), expected, rtol=0.01, atol=0.01)
