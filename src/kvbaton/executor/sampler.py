"""Turns a record into the draw for its next token. There is no generator state to lose."""

import hashlib
import math
import struct

from kvbaton.kernels.interface import SampleParams
from kvbaton.protocol.record import Sampling

# Below this, dividing by the temperature only amplifies rounding.
_GREEDY_BELOW = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    key = struct.pack("<QQQ", seed % 2**64, choice, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 11) / 2**53


def scoring_draw(token: int, sampling: Sampling) -> SampleParams:
    """Yields a given token with its logprobs, which no bias changes."""
    return SampleParams(bias=((token, 1e29),), logprobs=sampling.logprobs or 0)


def next_draw(
    tokens: list[int], prompt_len: int, sampling: Sampling, allowed: bytes = b""
) -> SampleParams:
    greedy = sampling.temperature < _GREEDY_BELOW
    repeats = sampling.repetition_penalty != 1
    counts = repeats or sampling.frequency_penalty or sampling.presence_penalty
    bias = sampling.logit_bias
    if len(tokens) - prompt_len < sampling.min_tokens and not allowed:  # a mask has seen to it
        bias += tuple((token, -math.inf) for token in sampling.stop_token_ids)
    return SampleParams(
        temperature=0.0 if greedy else sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        uniform=0.0 if greedy else uniform(sampling.seed, sampling.choice, len(tokens)),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        prompt=tokens[:prompt_len] if repeats else (),
        output=tokens[prompt_len:] if counts else (),
        bias=bias,
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
        allowed=allowed,
    )
