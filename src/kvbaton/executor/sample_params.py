"""Turns a record into the sampler's parameters for its next token.

Randomness is a hash of the seed, the choice and the position, so there is no generator whose state
a move or a crash could lose.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

from kvbaton.executor.token_view import TokenView
from kvbaton.kernels.interface import SampleParams
from kvbaton.protocol.record import Sampling

# Below this, dividing by the temperature only amplifies rounding.
_GREEDY_BELOW = 1e-5
_OVERWHELMING_BIAS = 1e29


def uniform(seed: int, choice: int, position: int) -> float:
    """Returns a number in [0, 1) that depends on its arguments alone."""
    key = struct.pack("<QQQ", seed % 2**64, choice, position)
    bits = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
    return (bits >> 11) / 2**53


def prompt_logprob_params(token: int, sampling: Sampling) -> SampleParams:
    """Makes the sampler choose a prompt's token, and so report its logprobs, which ignore bias."""
    return SampleParams(bias=((token, _OVERWHELMING_BIAS),), logprobs=sampling.logprobs or 0)


def next_token_params(
    tokens: list[int],
    prompt_len: int,
    sampling: Sampling,
    allowed: bytes = b"",
    *,
    draft_tokens: Sequence[int] = (),
    sequence_key: int | None = None,
) -> SampleParams:
    """Returns the parameters for the token after `tokens` and `draft_tokens`. It copies neither.

    `allowed` is the grammar's mask, if the sequence has a grammar.
    """
    position = len(tokens) + len(draft_tokens)
    is_greedy = sampling.temperature < _GREEDY_BELOW
    penalises_prompt = sampling.repetition_penalty != 1
    penalises_output = penalises_prompt or sampling.frequency_penalty or sampling.presence_penalty
    bias = sampling.logit_bias
    # A grammar's mask already leaves out the stop tokens until min_tokens.
    if position - prompt_len < sampling.min_tokens and not allowed:
        bias += tuple((token, -math.inf) for token in sampling.stop_token_ids)
    return SampleParams(
        temperature=0.0 if is_greedy else sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        uniform=0.0 if is_greedy else uniform(sampling.seed, sampling.choice, position),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        prompt=TokenView(tokens, 0, prompt_len) if penalises_prompt else (),
        output=TokenView(tokens, prompt_len, len(tokens), draft_tokens) if penalises_output else (),
        bias=bias,
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
        allowed=allowed,
        sequence_key=sequence_key,
        num_draft_tokens=len(draft_tokens) if penalises_output else 0,
    )
