"""Reading each publisher's settings, and the plan that follows, for Llama-3.1-8B's sizes."""

import json

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.models.precision import rounds_activations, uses_fp8_activations

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM", "modules_to_not_convert": None}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "damp_percent": 0.1, "dataset": None}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "actorder": None}
FP8 = {"num_bits": 8, "type": "FLOAT", "strategy": "channel", "group_size": None}
Q_PROJ = "model.layers.1.self_attn.q_proj"


def group(weights, targets=("Linear",), **settings):
    return {"targets": targets, "weights": weights, "input_activations": None, **settings}


def compressed(*groups, format="pack-quantized", **settings):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
        "format": format,
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        **settings,
    }


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


@pytest.fixture
def read(tmp_path):
    def read(quantization_config=None, **settings):
        settings = SETTINGS | {"quantization_config": quantization_config} | settings
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return ModelConfig.read(Checkpoint(tmp_path))

    return read


def plan(config, *, gpu=False, ranks=1, memory_bytes=1 << 40, **options):
    return plan_memory(config, ModelOptions(**options), memory_bytes, gpu=gpu, ranks=ranks)


@pytest.mark.parametrize(
    ("settings", "label", "name", "has_fp8_activations"),
    [
        (BLOCKS, "FP8 (128x128 blocks)", "fp8-block128x128", True),
        (
            {"quant_method": "FP8", "weight_block_size": None},
            "FP8 (per tensor)",
            "fp8-tensor",
            True,
        ),
        ({"quant_method": "fbgemm_fp8"}, "FP8 (per channel)", "fp8-channel", True),
        (AWQ, "AWQ INT4 (groups of 128)", "awq-int4-group128", False),
        (
            GPTQ | {"bits": 8, "group_size": -1},
            "GPTQ INT8 (per channel)",
            "gptq-int8-channel",
            False,
        ),
        ({"quant_method": "mxfp4"}, "MXFP4", "mxfp4", False),
        (modelopt("NVFP4", group_size=16), "NVFP4", "nvfp4", False),
        ({"quantization": {"quant_algo": "fp8"}}, "FP8 (per tensor)", "fp8-tensor", True),
        (modelopt("FP8_PB_WO"), "FP8 (128x128 blocks)", "fp8-block128x128", False),
        (
            compressed(
                group(FP8 | {"strategy": "block", "block_structure": "64x128"}),
                format="naive-quantized",
            ),
            "FP8 (64x128 blocks)",
            "fp8-block64x128",
            False,
        ),
        (
            compressed(
                group(INT4, format="pack-quantized"),
                group(FP8, ["re:.*attn"], input_activations=FP8, format="float-quantized"),
                format="mixed-precision",
                sparsity_config={"format": "dense", "sparsity_structure": "2:4"},
            ),
            "FP8 (per channel) and INT4 (groups of 128)",
            "fp8-channel+int4-group128",
            True,
        ),
    ],
)
def test_a_scheme_is_named(read, settings, label, name, has_fp8_activations):
    config = read(settings)
    assert config.quantization.label == label
    assert plan(config).weights == f"{name}+bfloat16"
    assert uses_fp8_activations(config, ModelOptions()) == has_fp8_activations


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bits": 4}, "quant_method is missing"),
        ("fp8", "quantization_config: Expected `object`"),
        ({"quant_method": "hqq"}, "quant_method = 'hqq' is not supported"),
        ({"load_in_4bit": True}, "'bitsandbytes' is not supported"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        (BLOCKS | {"expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
        (BLOCKS | {"weight_block_size": [128]}, "weight_block_size"),
        (BLOCKS | {"weight_block_size": [128, 24]}, "24 inputs is not supported"),
        (AWQ | {"version": "gemv"}, "version = 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is not supported"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "dynamic rule .*mlp.*bits = 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "is not a regular expression"),
        (modelopt("W4A8_AWQ"), "quant_algo = 'W4A8_AWQ'"),
        (modelopt("NVFP4", group_size=32), "group_size = 32"),
        (compressed(group(INT4), transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.*bitmask"),
        (compressed(group(INT4), format="marlin-24"), "format = 'marlin-24'"),
        (compressed(group(INT4), format="dense"), "format = 'dense'"),
        (compressed(group(INT4 | {"num_bits": 2})), "group_0: num_bits = 2"),
        (compressed(group(INT4 | {"type": "codebook"})), "type = 'codebook'"),
        (compressed(group(FP8 | {"num_bits": 6}), format="float-quantized"), "FP6 weights"),
        (compressed(group(FP8 | {"symmetric": False})), "symmetric = false"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(read, settings, cause):
    with pytest.raises(SetupError, match=rf"config\.json: .*{cause}"):
        read(settings)


def test_the_settings_may_be_under_an_older_key_or_in_a_side_file(read, tmp_path):
    assert read({}).quantization is None
    side_file = tmp_path / "hf_quant_config.json"
    side_file.write_text('{"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": null}}')
    assert read().quantization.name == "nvfp4"
    assert read(compression_config=compressed(group(INT4))).quantization.name == "int4-group128"
    side_file.write_text('{"quantization": {"quant_algo": "INT8_SQ"}}')
    with pytest.raises(SetupError, match=r"hf_quant_config\.json: quant_algo = 'INT8_SQ'"):
        read()


@pytest.mark.parametrize(
    "settings",
    [
        compressed(format="dense", kv_cache_scheme=FP8),
        compressed(group(None, ["LlamaAttention"], input_activations=FP8), format="dense"),
        modelopt(None, kv_cache_quant_algo="FP8"),
    ],
)
def test_a_config_may_quantise_no_weight(read, settings):
    config = read(settings)
    assert (config.quantization, plan(config).weights) == (None, "bfloat16")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (BLOCKS | {"modules_to_not_convert": ["model.layers.1"]}, None),
        (BLOCKS | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, None),
        (BLOCKS | {"modules_to_not_convert": [r"model\.layers\.[01]\."]}, None),
        (BLOCKS | {"ignored_layers": ["*.q_proj"]}, None),
        (BLOCKS | {"ignored_layers": ["self_attn.q", "model.layers.11"]}, "fp8-block128x128"),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, None),
        (modelopt("FP8", ignore=["model.layers.1*"]), None),
        (modelopt("FP8", exclude_modules=["*self_attn*"]), None),
        (modelopt("FP8", exclude_modules=["model.layers.*.mlp.*", "*.self*attn.q"]), "fp8-tensor"),
        (modelopt("MIXED_PRECISION", quantized_layers={Q_PROJ: {"quant_algo": "NVFP4"}}), "nvfp4"),
        (modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "FP8"}}), None),
        (GPTQ | {"dynamic": {"-:.*attn": {}, ".*": {"bits": 8}}}, None),
        (GPTQ | {"dynamic": {r"+:.*\.1\.": {"bits": 8}, "-:.*": {}}}, "gptq-int8-group128"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["self_attn.k_proj"]]}, None),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "gptq-int4-group128"),
        (compressed(group(INT4), ignore=["re:.*q_proj$"]), None),
        (compressed(group(INT4), ignore=["re:q_proj", "model.layers.1"]), "int4-group128"),
        (compressed(group(INT4, ["re:.*mlp"])), None),
        (
            compressed(group(INT4 | {"num_bits": 8}, [Q_PROJ]), group(INT4, ["re:.*", "Linear"])),
            "int8-group128",
        ),
    ],
)
def test_a_modules_scheme_follows_the_publishers_rules(read, settings, expected):
    scheme = read(settings).quantization.planned_scheme(Q_PROJ)
    assert (scheme and scheme.name) == expected


def test_the_plan_counts_packed_bytes_and_each_ranks_share(read):
    tables = 2 * 128256 * 4096 * 2
    matrices = 32 * (2 * 4096 + 2 * 1024 + 3 * 14336) * 4096
    packed = tables + matrices * (64 + 2 + 1) // 128
    assert plan(read(AWQ)).weight_bytes == pytest.approx(packed, rel=0.002)
    int8 = plan(read(), gpu=True, quantization="int8")
    assert int8.weights == "int8"
    assert int8.weight_bytes == pytest.approx(tables // 2 + matrices, rel=0.002)
    quarter = plan(read(AWQ)).weight_bytes // 4 >> 20
    with pytest.raises(SetupError, match=f"a rank needs .*{quarter:,} MiB of weights"):
        plan(read(AWQ), ranks=4, memory_bytes=1 << 30)


@pytest.mark.parametrize(
    ("dtype", "activation_dtype", "rounds", "quantizes"),
    [
        ("float16", "auto", True, True),
        ("float16", "float16", True, False),
        ("bfloat16", "bfloat16", True, False),
        ("bfloat16", "float32", False, False),
        ("float32", "auto", False, True),
    ],
)
def test_activations_follow_the_flag(read, dtype, activation_dtype, rounds, quantizes):
    config, options = read(BLOCKS, dtype=dtype), ModelOptions(activation_dtype=activation_dtype)
    assert plan(config, activation_dtype=activation_dtype).weights == f"fp8-block128x128+{dtype}"
    assert rounds_activations(config, options) == rounds
    assert uses_fp8_activations(config, options) == quantizes


def test_activations_cannot_have_the_other_16_bit_type(read):
    with pytest.raises(SetupError, match="--activation-dtype float16 needs float16 weights"):
        plan(read(BLOCKS), activation_dtype="float16")
    assert plan(read(dtype="float16"), gpu=True, activation_dtype="float16").weights == "float16"
