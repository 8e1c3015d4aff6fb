import functools

import pytest

from tests.support.quantizing import quantize
from tests.support.tiny_model import save_model

# Every width is a multiple of 32 but not of 128, and three ranks cut the matrices at odd rows.
_SETTINGS = {
    "vocab_size": 304,
    "hidden_size": 160,
    "intermediate_size": 224,
    "num_attention_heads": 10,
    "head_dim": 16,
    "initializer_range": 0.1,
}
_MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "qwen2": {"family": "qwen2"},
    "phi3": {"family": "phi3", "pad_token_id": None},
    "mixtral": {"family": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3 moe": {
        "family": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "mlp_only_layers": [1],
    },
}


@pytest.fixture(scope="session")
def quantizable(tmp_path_factory):
    """Gives the folder of a 16-bit model that every layout can quantise."""

    @functools.cache
    def save(model):
        return save_model(tmp_path_factory.mktemp("quantizable"), **_SETTINGS, **_MODELS[model])

    return save


@pytest.fixture
def quantized(quantizable, tmp_path):
    """Quantises such a model into the test's own folder. Gives that, and the float32 weights."""

    def save(layout, model="llama", **options):
        folder = tmp_path / layout
        return folder, quantize(quantizable(model), folder, layout, **{"group_size": 32} | options)

    return save
