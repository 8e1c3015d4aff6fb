"""Fixed inputs that a worker runs at start-up. The digests of their results enter its fingerprint.

An edit to any input here changes every model's fingerprint. To cover more, add a new probe.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from kvbaton.errors import SetupError
from kvbaton.executor.decoder import Decoder
from kvbaton.executor.sample_params import next_token_params, uniform
from kvbaton.kernels.interface import Backend, Batch, SampleParams, Span, SpanState
from kvbaton.kernels.sparse_ops import Indexer
from kvbaton.protocol.fingerprint import digest
from kvbaton.protocol.record import BLOCK_TOKENS, Sampling, blocks_for

PROBE_TOKENS = 8  # in one forward pass
_FAR_BLOCKS = 19  # more keys than any back end's attention sums in one piece

_SAMPLED_TOKENS = 32  # the rest of the vocabulary is too unlikely to be drawn
_PROMPT = [31, 27, 30, 4]
_OUTPUT = [29, 31, 29, 26, 29]
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"seed": -1},
    {"seed": 2**63, "choice": 3},
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.3},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.1, "temperature": 1.7},
    {"repetition_penalty": 1.8},
    {"frequency_penalty": 0.6},
    {"presence_penalty": 1.1},
    {"logit_bias": ((3, 2.5), (30, -4.0))},
    {"min_tokens": 6, "stop_token_ids": frozenset(range(24, 32))},
    {"temperature": 0.0, "repetition_penalty": 1.1, "logprobs": 3},
)

_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 3},
        "count": {"type": "integer", "minimum": -5, "maximum": 120},
        "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
        "kind": {"anyOf": [{"enum": ["ab", None, True]}, {"type": "string", "format": "date"}]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^a.$"}, "maxItems": 2},
    },
    "required": ["name", "count", "share", "kind"],
}
# Each with a text that it matches. The mask before each byte counts, and the one at the end.
_GRAMMARS = {
    f"start: %json {json.dumps(_SCHEMA)}": (
        r'{"name": "é\n","count":-4,"share":1.25,"kind":"2024-02-29","tags":["a1"],"x":[1e5,{}]}'
    ),
    'start: %json {"type": "array", "items": {"type": "integer", "multipleOf": 7}}': "[49, -700,0]",
    r'start: /\d{1,3}(\.\w)?/ ("ab" | "abc")+ <[256]>? /[^a]\s/': "12.xababc- ",
    'start: text "!"\ntext[lazy]: /[a-c]*/ "ab"': "cbaab!",
    'start: TEXT "é"\nTEXT: /[a-c]{2,6}/ & ~/.*bc.*/': "acbabé",
}
_LONGER_TOKENS = (b"\xff<call>", b"\xff<end>", b"ab", b"abc", b'{"', b'":', b'",', b"12", b"null")


def probe_context(ops: Iterable[object]) -> int:
    """Returns the length of the probe's sequence. An indexer must drop half of its keys or more."""
    top_ks = [op.out.shape[1] for op in ops if isinstance(op, Indexer)]
    return max(_FAR_BLOCKS, blocks_for(2 * max(top_ks, default=0))) * BLOCK_TOKENS


def probe_logits(decoder: Decoder, backend: Backend, vocab_size: int) -> str:
    """Covers the model's arithmetic, to the bit. Overwrites the pool's first blocks."""
    blocks = list(range(decoder.num_cache_groups))
    state_blocks = list(range(len(blocks), len(blocks) + decoder.state_blocks))
    states = [SpanState(state_blocks)] if state_blocks else []
    tokens = [int(uniform(0, 0, position) * vocab_size) for position in range(BLOCK_TOKENS)]
    for start in range(0, BLOCK_TOKENS, PROBE_TOKENS):
        chunk = tokens[start : start + PROBE_TOKENS]
        decoder.forward(Batch(chunk, [Span(start, len(chunk), blocks)], [], states=states))
    # One block, repeated, stands for a long context.
    context = probe_context(decoder.ops)
    far = Span(context - 1, 1, blocks * blocks_for(context))
    logits = decoder.forward(Batch(tokens[:1], [far], [0], states=states))
    params = SampleParams(temperature=2.0, top_p=0.9, uniform=0.7, logprobs=0)
    (sample,) = backend.sample(logits, [params])
    if sample.token < 0:
        raise SetupError("the model's logits are not finite: check its weights and --dtype")
    outcome = (sample.token, sample.logprob, sample.top)
    return digest(logits.cpu().numpy().tobytes() + repr(outcome).encode())


def probe_sampler(backend: Backend, vocab_size: int) -> str:
    """Covers what each sampling parameter means. It is the same for all models and back ends."""
    all_params = []
    for seed, settings in enumerate(_SAMPLINGS):
        usual = Sampling(max_tokens=9, seed=seed, temperature=0.9)
        sampling = msgspec.structs.replace(usual, **settings)
        all_params.append(next_token_params(_PROMPT + _OUTPUT, len(_PROMPT), sampling))
    # As wide as the model's logits, or a GPU would compile its sampler a second time.
    width = max(vocab_size, _SAMPLED_TOKENS)
    device = backend.zeros([1], torch.float32).device
    logits = torch.full([len(all_params), width], -1000.0, device=device)
    logits[:, :_SAMPLED_TOKENS] = torch.arange(_SAMPLED_TOKENS, device=device) / 16
    # Only token ids count, since the last bits of a logprob depend on the back end.
    samples = backend.sample(logits, all_params)
    chosen = [(sample.token, [token for token, _ in sample.top]) for sample in samples]
    return digest(msgspec.json.encode(chosen))


@dataclass
class _Vocabulary:
    """A tokenizer as llguidance's wrapper wants it. A special token begins with the byte 0xff."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def probe_masks() -> str:
    """Covers which tokens the installed llguidance allows. It is the same for all models."""
    tokens = [*(bytes([byte]) for byte in range(256)), *_LONGER_TOKENS]
    vocabulary = _Vocabulary(tokens, eos_token_id=tokens.index(b"\xff<end>"))
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
    masks = []
    for grammar, text in _GRAMMARS.items():
        with_options = '%llguidance {"no_forcing": true}\n' + grammar
        matcher = LLMatcher(tokenizer, with_options, log_level=0)
        for byte in text.encode():
            masks.append(matcher.compute_bitmask())
            matcher.consume_token(byte)
        masks.append(matcher.compute_bitmask())
    mask_bytes = math.ceil(len(tokens) / 8)  # whatever follows is padding
    return digest(b"".join(mask[:mask_bytes] for mask in masks))
