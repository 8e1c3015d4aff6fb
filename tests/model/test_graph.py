"""A family can compose its layers in ways of its own, with no change to the executor."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm, silu

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.kernels import ops
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.kernels.interface import Batch, Span
from kvbaton.models.architecture import FamilySettings
from kvbaton.models.config import ModelConfig
from kvbaton.models.families import FAMILIES, llama
from tests.kernels.running import assert_same_bits
from tests.support.fixed_model import save_fixed_model
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import edit_json, load

TOKENS = [5, 300, 17, 5]


@pytest.fixture
def family(monkeypatch, tmp_path):
    """Saves a model whose forward pass is the one given."""

    def save(forward, read_architecture=llama.read_architecture, **settings):
        changed = dataclasses.replace(
            llama.FAMILY, class_name="Toy", forward=forward, read_architecture=read_architecture
        )
        monkeypatch.setitem(FAMILIES, "toy", changed)
        return save_fixed_model(tmp_path, "toy", dtype="float32", **settings)

    return save


def logits_of(folder, ranks=1):
    def work(collectives):
        model = load(folder, CpuBackend(1), collectives)
        batch = Batch(TOKENS, [Span(0, len(TOKENS), [1])], range(len(TOKENS)))
        return model.decoder.forward(batch).clone()

    return Ranks(ranks).run(work)[-1]


def parallel_mlps(model):
    """Only the last layer has attention. The others have two MLPs that read the same input."""
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        if layer.index == model.architecture.num_hidden_layers - 1:
            llama.self_attention(layer, hidden, cos_sin)
            continue
        x = layer.rms_norm(hidden, "norm")
        gated = {name: layer.swiglu_linear(x, f"{name}.g", f"{name}.u", size=40) for name in "ab"}
        for name, each in gated.items():
            layer.linear(each, f"{name}.d", add_to=hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def test_activations_that_live_together_keep_their_own_buffers(family):
    folder = family(parallel_mlps, num_hidden_layers=3)
    weights = load_file(folder / "model.safetensors")

    def apply(x, name):
        weight = weights[f"{name}.weight"]
        return rms_norm(x, [72], weight, 1e-6) if weight.ndim == 1 else linear(x, weight)

    hidden = weights["model.embed_tokens.weight"][TOKENS[0]]
    for at in ("model.layers.0", "model.layers.1"):
        x = apply(hidden, f"{at}.norm")
        for name in (f"{at}.a", f"{at}.b"):
            gated = silu(apply(x, f"{name}.g")) * apply(x, f"{name}.u")
            hidden = hidden + apply(gated, f"{name}.d")
    # A first token attends only to itself, so each query head gets the value of its KV head.
    values = apply(
        apply(hidden, "model.layers.2.input_layernorm"), "model.layers.2.self_attn.v_proj"
    )
    heads = values.view(2, 24).repeat_interleave(3, dim=0).flatten()
    hidden = hidden + apply(heads, "model.layers.2.self_attn.o_proj")
    expected = apply(apply(hidden, "model.norm"), "lm_head")

    torch.testing.assert_close(logits_of(folder)[0], expected, rtol=0, atol=1e-4)
    assert_same_bits(logits_of(folder, ranks=3), logits_of(folder))


def test_sizes_follow_from_the_layers(family):
    folder = family(parallel_mlps, num_hidden_layers=3)
    graph = ModelConfig.read(Checkpoint(folder)).graph
    norms, tables = 4 * 72, 2 * 301 * 72
    assert graph.multiplications_per_token == 2 * 2 * 3 * 40 * 72 + (2 * 6 + 2 * 2) * 24 * 72
    assert graph.num_parameters == graph.multiplications_per_token + norms + tables
    assert load(folder).fingerprint.block_layout == "2x1x2x384"


def test_an_activation_is_gathered_only_when_it_is_about_to_be_read(family):
    folder = family(parallel_mlps, num_hidden_layers=2)
    model = Ranks(2).run(lambda collectives: load(folder, CpuBackend(1), collectives))[0]
    gathers = [op for op in model.decoder.ops if isinstance(op, ops.HostCall)]
    # The embedding, two gated results, one sum of both MLPs, attention's two, and the logits.
    assert len(gathers) == 7


class Toy(FamilySettings):
    mlp_width: int = 40


def toy_forward(model):
    width = model.family_settings(Toy).mlp_width
    hidden = model.embedding("model.embed_tokens")
    layer = next(model.layers("model.layers"))
    llama.self_attention(layer, hidden, model.rotary_table())
    gated = layer.swiglu_linear(layer.rms_norm(hidden, "norm"), "both", size=width)
    layer.linear(gated, "down", add_to=hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def read_toy(config):
    return config.architecture(windows=config.no_windows(), family_settings=Toy)


def test_a_familys_own_setting_shapes_its_layers_and_its_fingerprint(family):
    usual, stated, wider = (
        load(family(toy_forward, read_toy, **settings))
        for settings in ({}, {"mlp_width": 40}, {"mlp_width": 41})
    )
    assert wider.config.graph.num_parameters - usual.config.graph.num_parameters == 3 * 72
    assert usual.fingerprint.config == stated.fingerprint.config != wider.fingerprint.config
    with pytest.raises(SetupError, match="mlp_width"):
        family(toy_forward, read_toy, mlp_width="wide")


def test_other_families_ignore_a_familys_own_setting(family):
    plain = load(family(llama.forward)).fingerprint
    stray = {"mlp_width": 41, "family_settings": {"mlp_width": 41}}
    assert load(family(llama.forward, **stray)).fingerprint == plain


def test_an_operation_on_the_logits_must_say_so_and_is_not_part_of_a_layer(family):
    def graph_of(**fields):
        def forward(model):
            hidden = model.embedding("model.embed_tokens")
            logits = model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")
            model.add(ops.HostCall(action=print, out=logits, **fields))

        return ModelConfig.read(Checkpoint(family(forward))).graph

    assert graph_of(logits_only=True).multiplications_per_token == 0
    with pytest.raises(TypeError, match="must agree on logits_only"):
        graph_of()


def test_more_layers_take_no_more_buffers(family):
    def buffers(num_layers):
        model = load(family(llama.forward, num_hidden_layers=num_layers))
        return len({op.out.data_ptr() for op in model.decoder.ops})

    assert buffers(1) == buffers(5) == 6


def fused_llama(model):
    hidden = model.embedding("model.embed_tokens")
    cos_sin = model.rotary_table()
    for layer in model.layers("model.layers"):
        qkv = layer.qkv_linear(
            layer.rms_norm(hidden, "input_layernorm"), "self_attn.qkv", bias=True
        )
        layer.linear(layer.attention(qkv, cos_sin), "self_attn.o_proj", bias=True, add_to=hidden)
        x = layer.rms_norm(hidden, "post_attention_layernorm")
        layer.linear(layer.swiglu_linear(x, "mlp.both", size=100), "mlp.down_proj", add_to=hidden)
    model.lm_head(model.rms_norm(hidden, "model.norm"), "lm_head")


def test_fused_tensors_give_the_bits_of_separate_ones_on_any_ranks(family):
    settings = {"num_hidden_layers": 1, "attention_bias": True}
    folder = family(llama.forward, **settings)
    expected = logits_of(folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for fused, parts in {
        "self_attn.qkv.weight": [f"{name}.weight" for name in llama.QKV],
        "self_attn.qkv.bias": [f"{name}.bias" for name in llama.QKV],
        "mlp.both.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    }.items():
        rows = [tensors.pop(f"model.layers.0.{part}") for part in parts]
        tensors[f"model.layers.0.{fused}"] = torch.cat(rows)
    save_file(tensors, family(fused_llama, **settings) / "model.safetensors")
    for ranks in (1, 2, 3):
        assert_same_bits(logits_of(folder, ranks), expected)

    edit_json(folder / "config.json", num_key_value_heads=1)
    with pytest.raises(SetupError, match=r"qkv.weight is \[240, 72\].*implies \[192, 72\]"):
        load(folder)
