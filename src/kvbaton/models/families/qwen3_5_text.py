"""Dense Qwen3.5 and later: Qwen3-Next with no experts, and with separate delta net projections."""

from kvbaton.models.families import qwen3_next
from kvbaton.models.family import Family
from kvbaton.models.layers import Builder


def forward(model: Builder) -> None:
    qwen3_next.forward(model, interleaved=False)


FAMILY = Family(
    class_name="Qwen3_5ForCausalLM",
    other_model_types=("qwen3_5",),
    defaults={
        **qwen3_next.COMMON_DEFAULTS,
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    fixed=qwen3_next.FAMILY.fixed,
    has_partial_rope=True,
    normalize=qwen3_next.normalize,
    read_architecture=qwen3_next.read_dense_or_sparse,
    forward=forward,
)
