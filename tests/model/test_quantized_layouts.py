"""Each layout gives the model that transformers computes from the dequantised weights."""

import collections
import json
import os
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor import stored_tensor, weights
from kvbaton.executor.loading import load_model
from kvbaton.executor.quantized.reader import Reader
from kvbaton.kernels.formats import Encoding, WeightFormat
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.shared_memory import SharedMemory
from tests.model.quantized_models import (
    TOKENS,
    assert_same_matrices,
    checking_the_format,
    editing_quantization_config,
    editing_tensors,
    load_reference,
    loader_warnings,
    logits_of,
    matrices_of,
)
from tests.support.quantizing import DENSE_LAYOUTS, save_dequantized
from tests.support.quantizing.floats import fuse_experts, to_fp8
from tests.support.quantizing.integers import to_words
from tests.support.threaded_ranks import Ranks

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def _rows_have_their_matrix_format(monkeypatch):
    checked = checking_the_format(ReferenceBackend.fill_quantized)
    monkeypatch.setattr(ReferenceBackend, "fill_quantized", checked)


@pytest.fixture
def assert_matches_transformers(quantizable, tmp_path):
    def check(loaded, dequantized, model="llama"):
        folder = save_dequantized(quantizable(model), tmp_path / "dequantized", dequantized)
        with torch.no_grad():
            expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits
        torch.testing.assert_close(logits_of(loaded), expected[0], atol=2e-4, rtol=0)

    return check


def assert_plan_is_close(model):
    """Compares it with the bytes of the matrices' real formats."""
    total = 0
    for matrix in matrices_of(model):
        row_bytes = 2 * matrix.num_inputs
        if matrix.format:
            row_bytes = matrix.format.row_bytes(matrix.num_inputs)
        total += matrix.num_experts * matrix.rows_per_expert * row_bytes
    assert model.memory_plan.weight_bytes == pytest.approx(total, rel=0.025)


def rounded(dequantized, *words):
    """Returns the weights as they are if the matrices with these words are kept as bfloat16."""
    return {
        name: each.bfloat16().float() if any(word in name for word in words) else each
        for name, each in dequantized.items()
    }


@pytest.mark.parametrize(
    ("layout", "model", "options"),
    [
        *((layout, "llama", {}) for layout in DENSE_LAYOUTS),
        ("mxfp4", "mixtral", {}),
        ("mxfp4", "qwen3 moe", {}),
        ("fp8-block", "qwen3 moe", {}),
        ("modelopt-nvfp4", "qwen3 moe", {"side_file": True}),
        ("gptq-desc-act", "mixtral", {"side_file": True}),
        ("gptq-desc-act", "llama", {"group_size": 128}),  # the last group is partial
        ("awq", "qwen2", {"side_file": True}),
        ("awq", "phi3", {}),
        ("fp8-block", "phi3", {}),
        ("ct-int4-asym", "phi3", {}),
        ("gptq", "tied", {"lm_head": True}),
        ("ct-fp8-channel", "tied", {"lm_head": True}),
        ("fp8-block", "tied", {}),
        *(
            (layout, "llama", {"ignore": (r"layers\.0\.", "down_proj")})
            for layout in ("fp8-block", "fp8-tensor", "ct-int4", "modelopt-nvfp4", "awq", "gptq")
        ),
    ],
    ids=str,
)
def test_logits_match_transformers_and_the_plan_matches_the_matrices(
    quantized, assert_matches_transformers, caplog, layout, model, options
):
    folder, dequantized = quantized(layout, model, **options)
    loaded = load_reference(folder)
    assert not loader_warnings(caplog)
    assert any(matrix.format for matrix in matrices_of(loaded))
    assert_plan_is_close(loaded)
    assert_matches_transformers(loaded, dequantized, model)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("fp8-block", WeightFormat(Encoding.E4M3, 128, "float32")),
        ("fp8-block-ue8m0", WeightFormat(Encoding.E4M3, 128, "float8_e8m0fnu")),
        ("ct-fp8-channel", WeightFormat(Encoding.E4M3, None, "bfloat16")),
        ("ct-int8", WeightFormat(Encoding.UINT8, None, "bfloat16")),
        ("ct-nvfp4", WeightFormat(Encoding.E2M1, 16, "float8_e4m3fn")),
        ("ct-mxfp4", WeightFormat(Encoding.E2M1, 32, "float8_e8m0fnu")),
        ("awq", WeightFormat(Encoding.UINT4, 32, "float16", has_zero_points=True)),
        ("gptq", WeightFormat(Encoding.UINT4, 32, "float16")),
        ("gptq-desc-act", WeightFormat(Encoding.UINT4, 32, "float16", is_reordered=True)),
    ],
)
def test_a_format_has_no_more_than_the_checkpoint_needs(quantized, layout, expected):
    embedding, *layers, head = matrices_of(load_reference(quantized(layout)[0]))
    assert (embedding.format, head.format) == (None, None)
    assert {(matrix.format, matrix.dtype) for matrix in layers} == {(expected, "bfloat16")}


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("fp8-block", "phi3"),
        ("ct-int4-asym", "llama"),
        ("ct-nvfp4", "llama"),
        ("mxfp4", "qwen3 moe"),
        ("awq", "qwen2"),
        ("gptq-int8-asym", "llama"),
        ("gptq-desc-act", "qwen3 moe"),
    ],
)
def test_ranks_and_slices_change_nothing_and_a_rank_reads_only_its_share(
    quantized, monkeypatch, layout, model
):
    folder, _ = quantized(layout, model)
    whole = load_reference(folder)
    read, counts = Reader.read, collections.Counter()

    def counting(reader, slices):
        for rows in read(reader, slices):
            counts[threading.get_ident()] += rows.codes.numel()
            yield rows

    def work(collectives):
        loaded = load_reference(folder, collectives)
        return loaded.fingerprint.weights, logits_of(loaded)

    monkeypatch.setattr(Reader, "read", counting)
    monkeypatch.setattr(weights, "_SLICE_VALUES", weights._CONVERSION_FACTOR * 11 * 160)
    monkeypatch.setattr(stored_tensor, "_WINDOW_BYTES", 5000)
    assert_same_matrices(load_reference(folder), whole)
    total = counts.total()
    for ranks in (2, 3):
        counts.clear()
        for digest, logits in Ranks(ranks).run(work):
            assert digest == whole.fingerprint.weights
            torch.testing.assert_close(logits, logits_of(whole), atol=1e-4, rtol=0)
        # Three ranks cannot share two KV heads evenly.
        assert max(counts.values()) < (1 / ranks + 0.05) * total


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("awq", "qweight"),
        ("awq", "qzeros"),
        ("awq", "scales"),
        ("modelopt-nvfp4", "weight_scale_2"),
    ],
)
def test_every_tensor_of_a_module_is_in_the_weights_hash(quantized, layout, kind):
    folder, _ = quantized(layout)
    before = load_reference(folder).fingerprint.weights
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.{kind}"].view(-1)[-1] += 1
    assert load_reference(folder).fingerprint.weights != before


def test_so_is_the_order_of_its_inputs(quantized):
    folder, _ = quantized("gptq-desc-act")
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.qweight"].zero_()  # so that no order changes the codes
    before = load_reference(folder).fingerprint.weights
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.g_idx"] = tensors[f"{DOWN}.g_idx"].roll(1)
    assert load_reference(folder).fingerprint.weights != before


def test_the_tensors_decide_which_modules_are_quantised_and_the_type_of_scales(
    quantized, assert_matches_transformers
):
    folder, dequantized = quantized("fp8-block-ue8m0", ignore=(r"layers\.0\.",))
    with editing_quantization_config(folder) as settings:
        settings["modules_to_not_convert"] = ["model.layers.1"]
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale_inv"] = tensors[f"{DOWN}.weight_scale_inv"].bfloat16()
        output = "model.layers.1.self_attn.o_proj.weight_scale_inv"
        tensors[output] = tensors[output].view(torch.uint8)
    loaded = load_reference(folder)
    scale_dtypes = [matrix.format and matrix.format.scale_dtype for matrix in matrices_of(loaded)]
    assert scale_dtypes == [*[None] * 5, *["float8_e8m0fnu"] * 3, "bfloat16", None]
    assert_matches_transformers(loaded, dequantized)


@pytest.mark.parametrize(
    ("layout", "model", "options", "words", "named"),
    [
        ("awq", "llama", {"ignore": ("k_proj",)}, ["q_proj", "v_proj"], "q_proj and 1 more"),
        (
            "fp8-block",
            "qwen3 moe",
            {"ignore": (r"\.2\.down",)},
            ["0.down", "1.down", "3.down"],
            "0.down_proj as",
        ),
        ("ct-int8-packed", "tied", {"embedding": True}, ["embed_tokens"], "embed_tokens as"),
    ],
)
def test_a_matrix_that_cannot_stay_quantised_is_dequantised_with_one_warning(
    quantized, assert_matches_transformers, caplog, layout, model, options, words, named
):
    folder, dequantized = quantized(layout, model, **options)
    loaded = load_reference(folder)
    (warning,) = loader_warnings(caplog)
    assert named in warning
    assert_plan_is_close(loaded)
    assert_matches_transformers(loaded, rounded(dequantized, *words), model)


def swap_in(folder, other_folder, word):
    """Takes the tensors with this word in their names from another checkpoint."""
    with editing_tensors(folder) as tensors, editing_tensors(other_folder) as others:
        tensors |= {name: each for name, each in others.items() if word in name}


def test_each_expert_may_have_its_own_order_but_its_gate_and_up_may_not(
    quantized, assert_matches_transformers, caplog
):
    folder, dequantized = quantized("gptq-desc-act", "qwen3 moe")
    in_order_folder, in_order = quantized("gptq", "qwen3 moe")
    swap_in(folder, in_order_folder, "experts.0.")
    dequantized |= {name: each for name, each in in_order.items() if "experts.0." in name}
    assert_matches_transformers(load_reference(folder), dequantized, "qwen3 moe")
    assert "keeping the matrix" not in caplog.text

    swap_in(folder, in_order_folder, "layers.1.mlp.up_proj")
    dequantized |= {name: each for name, each in in_order.items() if "1.mlp.up_proj" in name}
    dequantized = rounded(dequantized, "1.mlp.gate_proj", "1.mlp.up_proj")
    assert_matches_transformers(load_reference(folder), dequantized, "qwen3 moe")
    assert "keeping the matrix with model.layers.1.mlp.gate_proj as bfloat16" in caplog.text


def test_tied_embeddings_may_be_stored_only_as_a_quantised_head(
    quantized, assert_matches_transformers
):
    folder, dequantized = quantized("gptq", "tied", lm_head=True)
    with editing_tensors(folder) as tensors:
        del tensors["model.embed_tokens.weight"]
    dequantized["model.embed_tokens.weight"] = dequantized.pop("lm_head.weight")
    assert_matches_transformers(load_reference(folder), rounded(dequantized, "embed"), "tied")


def test_a_fused_tensor_may_have_a_scale_for_each_part(quantized, assert_matches_transformers):
    folder, dequantized = quantized("fp8-tensor", "phi3")
    module, factors = "model.layers.0.self_attn.qkv_proj", torch.tensor([1, 0.5, 2])
    with editing_tensors(folder) as tensors:
        tensors[f"{module}.weight_scale"] = tensors[f"{module}.weight_scale"] * factors
    dequantized[f"{module}.weight"] *= factors.repeat_interleave(torch.tensor([160, 32, 32]))[
        :, None
    ]
    assert_matches_transformers(load_reference(folder), dequantized, "phi3")


def test_a_block_of_fused_fp8_experts_may_span_gate_and_up(quantized, assert_matches_transformers):
    folder, dequantized = quantized("fp8-block", "qwen3 moe")
    with editing_tensors(folder) as tensors:
        fused = fuse_experts(tensors, {"weight": "", "weight_scale_inv": "_scale_inv"})
        experts = "model.layers.0.mlp.experts"
        for expert in range(4):
            gate, up = (f"{experts}.{expert}.{word}_proj.weight" for word in ("gate", "up"))
            both = torch.cat([dequantized[gate], 3 * dequantized[up]])
            codes, scales, values = to_fp8(both, 128, 128)
            fused[f"{experts}.gate_up_proj"][expert] = codes
            fused[f"{experts}.gate_up_proj_scale_inv"][expert] = scales
            dequantized[gate], dequantized[up] = (half.clone() for half in values.chunk(2))
        tensors.clear()
        tensors |= fused
    assert_matches_transformers(load_reference(folder), dequantized, "qwen3 moe")


def test_a_gptq_zero_point_of_zero_borrows_from_its_neighbour(quantized):
    folder, _ = quantized("gptq-v2-asym")
    with editing_tensors(folder) as tensors:
        tensors[f"{DOWN}.qzeros"][0] = to_words(torch.arange(160) % 3, 4)
    expected = load_reference(folder)
    with editing_tensors(folder) as tensors, editing_quantization_config(folder) as settings:
        settings["checkpoint_format"] = "gptq"
        for name in tensors:
            if name.endswith("qzeros"):
                tensors[name] -= 0x11111111
    assert_same_matrices(load_reference(folder), expected)


def unpack_zero_points(tensors):
    from compressed_tensors.compressors.pack_quantized import unpack_from_int32

    shape = tensors[f"{DOWN}.weight_scale"].shape
    packed = tensors[f"{DOWN}.weight_zero_point"]
    tensors[f"{DOWN}.weight_zero_point"] = unpack_from_int32(packed, 4, shape, packed_dim=0)


def repeat_scale_for_each_row(tensors):
    tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"].reshape(1, 1).repeat(160, 1)


def adding(kind, tensor):
    return lambda tensors: tensors.update({f"{DOWN}.{kind}": tensor})


@pytest.mark.parametrize(
    ("layout", "edit"),
    [
        ("gptq", adding("bias", torch.zeros(160, dtype=torch.float16))),
        ("gptq", lambda tensors: tensors.pop(f"{DOWN}.g_idx")),
        ("ct-int4-asym", unpack_zero_points),
        ("ct-int4", adding("weight_zero_point", torch.zeros(160, 7, dtype=torch.int8))),
        ("ct-int4", adding("weight_g_idx", torch.full([224], -1, dtype=torch.int32))),
        ("ct-fp8-tensor", adding("weight_zero_point", torch.zeros(1).to(torch.float8_e4m3fn))),
        ("ct-nvfp4", adding("weight_shape", torch.tensor([160, 224]))),
        ("fp8-tensor", repeat_scale_for_each_row),
        ("ct-int8", adding("input_zero_point", torch.ones(1, dtype=torch.int8))),
    ],
)
def test_what_older_releases_store_changes_nothing(quantized, caplog, layout, edit):
    folder, _ = quantized(layout)
    expected = load_reference(folder).fingerprint
    with editing_tensors(folder) as tensors:
        edit(tensors)
    assert load_reference(folder).fingerprint == expected
    assert not loader_warnings(caplog)


def test_tensors_need_not_be_aligned_in_their_file(quantized):
    folder, _ = quantized("awq")
    expected = load_reference(folder).fingerprint
    path = folder / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header, data = content[8 : 8 + length], content[8 + length :]
    path.write_bytes((length + 1).to_bytes(8, "little") + header + b" " + data)
    assert load_reference(folder).fingerprint == expected


class SharingBackend(ReferenceBackend):
    """The reference, with the storage of bytes that shared weights need."""

    weight_layout = "float32 rows"

    def fill(self, matrix, first_row, rows):
        as_floats(matrix)[first_row : first_row + len(rows)] = rows

    def lower(self, ops):
        for op in ops:
            for matrix in vars(op).values():
                if hasattr(matrix, "num_inputs"):
                    object.__setattr__(matrix, "storage", as_floats(matrix))
        return super().lower(ops)


def as_floats(matrix):
    return matrix.storage.view(torch.float32).view(-1, matrix.num_inputs)


def test_shared_weights_keep_the_fingerprint_and_follow_a_side_file(quantized, monkeypatch):
    folder, _ = quantized("gptq-asym", "qwen2", side_file=True, kv_scales="head")
    memory = SharedMemory.create("weights")

    def fingerprint(weights_memory, kv_dtype="fp8"):
        config = ModelConfig.read(Checkpoint(folder))
        plan = plan_memory(config, ModelOptions(kv_cache_tokens=64, kv_dtype=kv_dtype), 1 << 40)
        backend = SharingBackend()
        model = load_model(Checkpoint(folder), config, plan, backend, weights_memory=weights_memory)
        assert (model.shared_weights is None) == (weights_memory is None)
        return model.fingerprint

    expected = fingerprint(None)
    assert fingerprint(memory, "float16") == fingerprint(None, "float16")
    with monkeypatch.context() as only_mapping:
        only_mapping.delattr(Reader, "read")
        assert fingerprint(memory) == expected

    side_file = folder / "quantize_config.json"
    side_file.write_text(side_file.read_text().replace('format": "gptq"', 'format": "gptq_v2"'))
    assert fingerprint(memory) == fingerprint(None) != expected
    os.close(memory.descriptor)


def test_a_side_file_that_is_left_over_beside_16_bit_tensors_changes_nothing(tiny_copy):
    expected = load_reference(tiny_copy)
    (tiny_copy / "quantize_config.json").write_text('{"bits": 3, "group_size": 128}')
    found = load_reference(tiny_copy)
    assert (found.fingerprint, found.memory_plan) == (expected.fingerprint, expected.memory_plan)


def test_gptq_uses_its_zero_points_if_the_config_does_not_say_sym(quantized):
    folder, _ = quantized("gptq-asym")
    expected = load_reference(folder).fingerprint
    with editing_quantization_config(folder) as config:
        del config["sym"]
    assert load_reference(folder).fingerprint == expected


def test_modelopt_may_list_mixed_layers_only_in_its_side_file(quantized):
    folder, weights = quantized("modelopt-nvfp4")
    expected = load_reference(folder).fingerprint
    modules = [name.removesuffix(".weight") for name in weights if "_proj" in name]
    layers = {module: {"quant_algo": "NVFP4"} for module in modules}
    side_file = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    with editing_quantization_config(folder) as config:
        config["quant_algo"] = "MIXED_PRECISION"
    assert load_reference(folder).fingerprint == expected


def test_a_config_may_name_mixtrals_experts_as_transformers_5_does(quantized):
    folder, _ = quantized("ct-int4", "mixtral", ignore=("experts",))
    expected = load_reference(folder).memory_plan
    with editing_quantization_config(folder) as config:
        config["ignore"] = ["lm_head", r"re:.*\.mlp\."]
    assert load_reference(folder).memory_plan == expected
