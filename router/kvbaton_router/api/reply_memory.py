"""Estimates what the router must keep for a request until its reply has ended."""

from dataclasses import dataclass

from kvbaton.protocol.record import Sampling
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.backlog import token_bytes
from kvbaton_router.schema.responses import ResponsesRequest

USUAL_OUTPUT_TOKENS = 1024  # a reply may be allowed the whole context, and seldom takes it
_PROMPT_TOKEN_BYTES = 8  # each choice has a list of its own
_OUTPUT_TOKEN_BYTES = 48  # its id in the record, and its text
_KEPT_LOGPROB_BYTES = 160  # as JSON, which is copied once when the reply is sent


@dataclass(frozen=True)
class ReplyMemory:
    prompt_bytes: int  # with the prompt's logprobs, if they are wanted
    token_bytes: int  # for each generated token
    expected_tokens: int  # over all choices

    @classmethod
    def of(cls, prepared: Prepared) -> "ReplyMemory":
        request, records = prepared.request, prepared.records
        # The last event of a stream of /v1/responses repeats the whole reply.
        is_kept = not request.stream or isinstance(prepared.given, ResponsesRequest)
        logprob_bytes = 0
        if is_kept and request.alternatives is not None:
            logprob_bytes = _KEPT_LOGPROB_BYTES * (1 + request.alternatives)
        score_bytes = token_bytes(records[0].sampling) + logprob_bytes
        prompt_bytes = _PROMPT_TOKEN_BYTES * sum(record.prompt_len for record in records)
        prompt_bytes += score_bytes * sum(record.unscored for record in records)
        expected_tokens = sum(_expected_length(record.sampling) for record in records)
        return cls(prompt_bytes, _OUTPUT_TOKEN_BYTES + logprob_bytes, expected_tokens)


def _expected_length(sampling: Sampling) -> int:
    if not sampling.stop_token_ids:
        return sampling.max_tokens
    return min(sampling.max_tokens, max(sampling.min_tokens, USUAL_OUTPUT_TOKENS))
