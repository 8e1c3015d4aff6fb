"""Cases whose results must stay as a release gave them, and the code that computes them.

Run this module to record the cases that `recorded/` lacks. A value that is
already recorded is never replaced.
"""

import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor.sample_params import next_token_params, prompt_logprob_params
from kvbaton.grammar.compiler import Compiler
from kvbaton.grammar.guides import Guide
from kvbaton.kernels.select import load_cpu_backend
from kvbaton.protocol.record import Sampling
from tests.support.fixed_model import fixed_values, save_fixed_model
from tests.support.quantizing import quantize
from tests.support.real_model import REAL_MODEL, REAL_REVISION
from tests.support.tiny_model import load
from tests.support.variants import LONGROPE, OF_OTHER_FAMILIES, VARIANTS

RECORDED = Path(__file__).parent / "recorded"

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 37}
_MIXTRAL = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN3_MOE = {
    "family": "qwen3_moe",
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
}
# Arguments of `save_fixed_model`, and under "options" those of the worker.
MODELS = {
    "llama": {},
    "llama, float16, tied": {"dtype": "float16", "tie_word_embeddings": True},
    "llama, float32": {"dtype": "float32"},
    "llama, no grouping": {"num_key_value_heads": 6, "head_dim": 12},
    "llama, biases, epsilon": {"attention_bias": True, "rms_norm_eps": 1e-5},
    "llama, linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama, llama3 rope": {"rope_theta": 500000, "rope_scaling": _LLAMA3},
    "llama, llama3 rope, own factors": {
        "rope_parameters": _LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 6.0}
    },
    "llama, longrope": {"rope_scaling": LONGROPE},
    "llama, longrope, short": {"rope_scaling": LONGROPE, "options": {"max_model_len": 64}},
    "mistral": {"family": "mistral", "sliding_window": None},
    "mistral, default window": {"family": "mistral"},
    "mistral, layer types": {
        "family": "mistral",
        "sliding_window": 21,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "mixtral": _MIXTRAL,
    "mixtral, window": _MIXTRAL | {"sliding_window": 32},
    "qwen2": {"family": "qwen2"},
    "qwen2, late window": {"family": "qwen2", "max_window_layers": 1} | _WINDOW,
    "qwen2, yarn": {"family": "qwen2", "rope_scaling": _YARN},
    "qwen2, yarn, attention factor": {
        "family": "qwen2",
        "rope_scaling": _YARN | {"attention_factor": 1.25, "truncate": False},
    },
    "qwen2, yarn, mscale": {
        "family": "qwen2",
        "rope_scaling": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 16, "beta_slow": 2},
    },
    "qwen3": {"family": "qwen3"},
    "qwen3, biases": {"family": "qwen3", "attention_bias": True},
    "qwen3 moe": _QWEN3_MOE,
    "qwen3 moe, renormalized, window": _QWEN3_MOE | _WINDOW | {"norm_topk_prob": True},
    "qwen3 moe, dense layers": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "--dtype float16": {"options": {"dtype": "float16"}},
    "--dtype float32": {"options": {"dtype": "float32"}},
    "--kv-dtype bfloat16": {"options": {"kv_dtype": "bfloat16"}},
    "--kv-dtype float32": {"options": {"kv_dtype": "float32"}},
    "--quantization int8": {"options": {"quantization": "int8"}},
    "--quantization int8, experts": _MIXTRAL | {"options": {"quantization": "int8"}},
}
MODELS |= {name: VARIANTS[name] for name in OF_OTHER_FAMILIES}
# The cases above run with the first release's float32 activations, and these with the default's.
_DEFAULT = {"options": {"activation_dtype": "auto"}}
MODELS |= {
    "llama, bfloat16 activations": _DEFAULT,
    "qwen2, bfloat16 activations": {"family": "qwen2"} | _DEFAULT,
    "qwen3 moe, bfloat16 activations": _QWEN3_MOE | _DEFAULT,
}
# "layout" quantises the model first. These layouts are written without any library's own code.
_IN_GROUPS = {"hidden_size": 192, "intermediate_size": 128, "head_dim": 32}
MODELS |= {
    f"{layout}, {activations} activations": _IN_GROUPS
    | {"layout": layout, "options": {"activation_dtype": activations}}
    for layout in ("fp8-block", "gptq-int8", "awq", "modelopt-nvfp4")
    for activations in ("auto", "float32")
}
MODELS["--kv-dtype fp8"] = {"options": {"kv_dtype": "fp8"}}
REAL_MODELS = {REAL_MODEL: "float32", f"{REAL_MODEL}, bfloat16 activations": "auto"}

# Fields of `Sampling`, over a temperature of 1 and two alternatives.
SAMPLINGS = {
    "greedy": {"temperature": 0.0},
    "nearly greedy": {"temperature": 9e-6},
    "cold": {"temperature": 0.05},
    "hot": {"temperature": 50.0},
    "seed 0": {"seed": 0},
    "seed -1": {"seed": -1},
    "largest seed": {"seed": 2**63 - 1},
    "second choice": {"choice": 1},
    "late choice": {"choice": 1023},
    "top-k 1": {"top_k": 1},
    "top-k": {"top_k": 40},
    "top-k beyond the vocabulary": {"top_k": 100_000},
    "top-p 0": {"top_p": 0.0},
    "top-p": {"top_p": 0.6},
    "min-p": {"min_p": 0.2},
    "min-p 1": {"min_p": 1.0},
    "top-k, top-p and min-p": {"top_k": 300, "top_p": 0.7, "min_p": 0.02, "temperature": 1.6},
    "repetition penalty": {"repetition_penalty": 1.3, "top_k": 12},
    "repetition reward": {"repetition_penalty": 0.6},
    "frequency penalty": {"frequency_penalty": 0.15, "temperature": 0.05},
    "frequency reward": {"frequency_penalty": -1.5},
    "presence penalty": {"presence_penalty": 0.4, "temperature": 0.05},
    "bias": {"logit_bias": ((5, 6.5), (1000, 4.0), (398, -100.0))},
    "bias and every penalty": {
        "logit_bias": ((5, 12.0), (6, 11.0)),
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.5,
    },
    "min_tokens": {
        "min_tokens": 11,
        "stop_token_ids": frozenset([5, 6]),
        "logit_bias": ((5, 100.0), (6, 99.0)),
    },
    "no logprobs": {"logprobs": None},
    "no alternatives": {"logprobs": 0},
    "20 alternatives": {"logprobs": 20},
    "a mask": {"grammar": "any"},
    "a mask, greedy": {"grammar": "any", "temperature": 0.0, "repetition_penalty": 1.5},
}

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def _json(**schema):
    return "start: %json " + json.dumps(schema | {"x-guidance": _SPACING})


def _array(items):
    return _json(type="array", items=items, maxItems=4)


# Grammars as records of the first release hold them, each with a text that it matches.
GRAMMARS = {
    "any object": (_json(type="object"), '{"a": [1.5e3, null, true], "é": {"b": "x\\n"}}'),
    "properties": (
        _json(
            type="object",
            properties={"city": {"type": "string"}, "zip": {"type": "null"}, "ok": {"const": 1}},
            required=["city", "ok"],
            additionalProperties=False,
        ),
        '{"city": "São Paulo 東京 🙂", "ok":1}',
    ),
    "other properties": (
        _json(properties={"a": {"type": "integer"}}, additionalProperties={"type": "boolean"}),
        '{"a": 1, "ab": false}',
    ),
    "integers": (_array({"type": "integer", "minimum": -20, "maximum": 310}), "[-17, 0,310]"),
    "numbers": (_array({"type": "number", "exclusiveMinimum": 0, "maximum": 2.5}), "[0.01, 2.5]"),
    "multiples": (_array({"type": "integer", "multipleOf": 7}), "[49, 700]"),
    "lengths": (_array({"type": "string", "minLength": 2, "maxLength": 5}), '["é\\"", "hello"]'),
    "pattern": (_json(type="string", pattern=r"^[A-Z]\w+-\d{2}$"), '"Order-42"'),
    "enum": (_array({"enum": ["red", "redder", 1, None]}), '["redder", null, "red"]'),
    "formats": (
        _json(prefixItems=[{"format": each} for each in ("date-time", "email", "uuid", "ipv4")]),
        '["2024-02-29T23:59:01Z", "a.b@example.com", "123e4567-e89b-12d3-a456-426614174000", '
        '"192.0.2.255"]',
    ),
    "recursion": (
        _json(anyOf=[{"type": "boolean"}, {"type": "array", "items": {"$ref": "#"}}]),
        "[[true, []], false]",
    ),
    "regex": (r"start: /(?:(?i:yes|no), [0-9]{1,3}\.\s[^a-z]+)/", "YES, 12. ÉA"),
    "choice": ("start: /(?:in|inter|international)/", "international"),
    "lazy text": ('start: text "\\n\\n" /[0-9]+/\ntext[lazy]: /(?s:.*)/ "</t>"', "a < b</t>\n\n42"),
    "text without a marker": (
        'start: TEXT\nTEXT: /(?s:.*)/ & ~(/(?s:.*)/ "ab" /(?s:.*)/)',
        "a b a",
    ),
    "a special token": ('start: "a" <[1]> /b+/', "a<|im_start|>bb"),
}


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def fingerprint(name, folder, isa="auto", **options):
    settings = dict(MODELS[name])
    options = {"activation_dtype": "float32"} | settings.pop("options", {}) | options
    layout = settings.pop("layout", None)
    save_fixed_model(folder, **settings)
    if layout:
        quantize(folder, folder / layout, layout)
    model = load(folder / layout if layout else folder, kernels=isa, **options)
    return msgspec.structs.asdict(model.fingerprint)


def real_checkpoint():
    checkpoint = Checkpoint.find(REAL_MODEL)
    assert checkpoint.folder.name == REAL_REVISION, "the recorded values are of another revision"
    return checkpoint


def real_fingerprint(name):
    model = load(real_checkpoint().folder, activation_dtype=REAL_MODELS[name])
    return msgspec.structs.asdict(model.fingerprint)


def samples(name, backend):
    """The tokens of a short generation from fixed logits, and a digest of all its logprobs."""
    vocab, tokens = 1301, list(range(0, 1301, 3))
    prompt_len = len(tokens)
    sampling = Sampling(
        **{"max_tokens": 24, "seed": 7, "temperature": 1.0, "logprobs": 2} | SAMPLINGS[name]
    )
    # Few values, so that there are ties; the same in each step, so that tokens repeat.
    logits = fixed_values("logits", 1, vocab) * 6
    logprobs = []
    for step in range(sampling.max_tokens):
        allowed = hashlib.shake_128(bytes([step])).digest(164) if sampling.grammar else b""
        (sample,) = backend.sample(
            logits, [next_token_params(tokens, prompt_len, sampling, allowed)]
        )
        (echoed,) = backend.sample(logits, [prompt_logprob_params(step, sampling)])
        tokens.append(sample.token)
        logprobs += [(each.token, each.logprob, each.top) for each in (sample, echoed)]
    return {"tokens": " ".join(map(str, tokens[prompt_len:])), "logprobs": _digest(logprobs)}


class Masks:
    """Over the real model's vocabulary."""

    def __init__(self):
        checkpoint = real_checkpoint()
        self._compiler = Compiler(checkpoint)
        self._tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))

    def along(self, name):
        """How many tokens are allowed after each token of the text, and a digest of which."""
        grammar, text = GRAMMARS[name]
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        sampling = Sampling(
            max_tokens=999,
            min_tokens=2,
            stop_token_ids=frozenset([2]),
            grammar='%llguidance {"no_forcing": true}\n' + grammar,
        )
        guide = Guide(self._compiler, sampling, self._tokenizer.get_vocab_size())
        with ThreadPoolExecutor(1) as threads:
            masks = [guide.follow(tokens[:n], threads).result() for n in range(len(tokens) + 1)]
        numbers = [int.from_bytes(mask, "little") for mask in masks]
        assert all(mask >> token & 1 for mask, token in zip(numbers, [*tokens, 2], strict=True))
        return {
            "allowed": " ".join(str(mask.bit_count()) for mask in numbers),
            "masks": _digest([mask.hex() for mask in masks]),
        }


def _digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _record(name, cases, compute):
    path = RECORDED / f"{name}.json"
    values = recorded(name) if path.exists() else {}
    values |= {case: compute(case) for case in cases if case not in values}
    path.write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _record("fingerprints", MODELS, lambda name: fingerprint(name, Path(scratch)))
    _record("fingerprints", REAL_MODELS, real_fingerprint)
    _record("samples", SAMPLINGS, lambda name: samples(name, load_cpu_backend("auto", 1)))
    _record("masks", GRAMMARS, Masks().along)
