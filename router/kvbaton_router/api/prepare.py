"""From a request's fields to one record for each choice. Bad requests go no further."""

import secrets
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError

from kvbaton.protocol.record import Age, Record, Sampling
from kvbaton_router.api import conversation
from kvbaton_router.api.body import describe_invalid
from kvbaton_router.api.constraints import Constraints, for_chat, for_completion
from kvbaton_router.api.errors import ApiError, bad_request, too_long
from kvbaton_router.schema.chat import ChatRequest
from kvbaton_router.schema.common import (
    MAX_CHOICES,
    ChoicesRequest,
    GenerationRequest,
    SamplingFields,
)
from kvbaton_router.schema.completions import CompletionRequest
from kvbaton_router.schema.responses import ResponsesRequest
from kvbaton_router.served import ServedModel
from kvbaton_router.text.echo import Echo

_DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI has it
# Over all choices of a request, since each has a record of its own.
_MAX_REQUEST_TOKENS = 4 << 20
_MAX_PROMPT_LOGPROBS = 2 << 20
_MAX_REQUEST_GRAMMAR_BYTES = 16 << 20


@dataclass(frozen=True)
class Prepared:
    given: GenerationRequest
    request: ChoicesRequest  # the same, or what a request to /v1/responses means
    records: list[Record]  # in the order of the choices' indexes
    constraints: Constraints
    echoes: list[Echo]  # one for each prompt, or none


def check_model(name: str | None, model: ServedModel) -> None:
    if name not in (None, "", *model.names):
        message = f"the model {str(name)[:200]!r} does not exist; this server has {model.name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")


def prepare(
    given: GenerationRequest, model: ServedModel, worker_limits: list[int], age: Age
) -> Prepared:
    """`worker_limits` are the longest sequences that each worker takes."""
    check_model(given.model, model)
    try:
        request = given.as_chat() if isinstance(given, ResponsesRequest) else given
    except ValidationError as error:
        raise describe_invalid(error) from None
    if isinstance(request, ChatRequest):
        text = conversation.render(request, model)
        param, constraints = "messages", for_chat(request, model, text)
        inputs: list[str | list[int]] = [text]
    else:
        assert isinstance(request, CompletionRequest)
        param, constraints, inputs = "prompt", for_completion(request), _inputs(request)
    special, echo = (
        request.add_special_tokens,
        isinstance(request, CompletionRequest) and request.echo,
    )
    prompts = [_encode(param, p, model, special) if isinstance(p, str) else p for p in inputs]
    scored = echo and request.alternatives is not None
    _check_prompts(request, param, prompts, model, scored=scored)
    shared = _sampling(request, model, constraints)
    if len(constraints.grammar.encode()) * len(prompts) * request.n > _MAX_REQUEST_GRAMMAR_BYTES:
        raise bad_request("n", f"{constraints.param} times the number of choices exceeds 16 MiB")

    records: list[Record] = []
    for prompt in prompts:
        max_tokens = _max_tokens(request, param, len(prompt), model.context, worker_limits)
        seed = secrets.randbits(64) if request.seed is None else request.seed
        for choice in range(request.n):
            sampling = replace(shared, max_tokens=max_tokens, seed=seed, choice=choice)
            own_age = (age[0], f"{age[1]}-{len(records):04}")
            record = Record(own_age, list(prompt), len(prompt), sampling, request.cache_salt)
            record.unscored = len(prompt) - 1 if scored else 0
            record.needs = model.grammar_needs if constraints.grammar else ()
            records.append(record)
    echoes = [
        Echo(model.tokenizer, prompt, each if isinstance(each, str) else None, by_token=scored)
        for prompt, each in zip(prompts, inputs, strict=True)
        if echo
    ]
    return Prepared(given, request, records, constraints, echoes)


def _inputs(request: CompletionRequest) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and set(map(type, value)) <= {int}

    if request.only_echoes and not request.echo:
        raise bad_request(
            "max_tokens", "max_tokens must be greater than or equal to 1 without echo"
        )
    given: Any = request.prompt
    prompts = [given] if isinstance(given, str) or is_ids(given) else given
    if isinstance(prompts, list) and len(prompts) * request.n > MAX_CHOICES:
        raise bad_request("prompt", f"prompts times n must not exceed {MAX_CHOICES}")
    if not (isinstance(prompts, list) and all(isinstance(p, str) or is_ids(p) for p in prompts)):
        raise bad_request(
            "prompt", "prompt must be a text, a list of token ids, or a list of those"
        )
    return prompts


def _check_prompts(
    request: ChoicesRequest,
    param: str,
    prompts: list[list[int]],
    model: ServedModel,
    *,
    scored: bool,
) -> None:
    if not all(prompts):
        raise bad_request(param, "the prompt is empty")
    check_ids(param, [max(map(max, prompts)), min(map(min, prompts))], model)
    if (longest := max(map(len, prompts))) > model.context:
        raise _too_long(param, f"{longest} tokens", model.context, model.context)
    tokens = sum(map(len, prompts)) * request.n
    if tokens > _MAX_REQUEST_TOKENS:
        raise bad_request(param, f"all choices together exceed {_MAX_REQUEST_TOKENS} prompt tokens")
    if scored and tokens * (1 + (request.alternatives or 0)) > _MAX_PROMPT_LOGPROBS:
        raise bad_request("echo", f"the prompts would have over {_MAX_PROMPT_LOGPROBS} logprobs")


def _encode(param: str, text: str, model: ServedModel, add_special_tokens: bool) -> list[int]:
    if model.tokenizer.far_exceeds(text, model.context):
        raise _too_long(param, f"{len(text)} characters", model.context, model.context)
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _max_tokens(
    request: ChoicesRequest, param: str, prompt_len: int, context: int, worker_limits: list[int]
) -> int:
    limit = min(context, max(worker_limits))
    room = limit - prompt_len
    wanted = request.max_completion_tokens or request.max_tokens
    wanted = 1 if wanted == 0 else wanted  # an echo alone; its token is not shown
    if room < (wanted or 1):
        raise _too_long(
            param, f"{prompt_len} tokens plus {wanted or 1} to generate", limit, context
        )
    if wanted is None:
        # By the smallest worker that can serve it, so that the sequence is free to move.
        rooms = (each - prompt_len for each in worker_limits)
        room = min([room, *(each for each in rooms if each >= max(request.min_tokens, 1))])
        default = max(_DEFAULT_COMPLETION_TOKENS, request.min_tokens)
        wanted = room if isinstance(request, ChatRequest) else min(room, default)
    if request.min_tokens > wanted:
        raise bad_request("min_tokens", f"min_tokens exceeds the {wanted} tokens to generate")
    return wanted


def _too_long(param: str, size: str, limit: int, context: int) -> ApiError:
    bound = "the model's context" if limit == context else "a worker's KV pool (--kv-cache-tokens)"
    return too_long(param, f"{size}, but {bound} holds {limit} tokens")


def _sampling(request: ChoicesRequest, model: ServedModel, constraints: Constraints) -> Sampling:
    if isinstance(request, ChatRequest) and request.top_logprobs and not request.logprobs:
        raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true")
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in request.logit_bias):
        raise bad_request("logit_bias", "the keys of logit_bias must be token ids")
    bias = {int(key): value for key, value in request.logit_bias.items()}
    check_ids("logit_bias", list(bias), model)
    check_ids("stop_token_ids", request.stop_token_ids, model)
    given = request.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
    fields = model.sampling_defaults | given
    fields["top_k"] = min(max(fields.get("top_k", 0), 0), model.vocab_size)
    eos_ids = frozenset() if request.ignore_eos else model.eos_ids
    if constraints.grammar and not (eos_ids or request.stop_token_ids):
        param = "ignore_eos" if request.ignore_eos else constraints.param
        raise bad_request(param, f"{constraints.param} needs an EOS token to end with")
    return Sampling(
        max_tokens=1,
        stop_token_ids=eos_ids.union(request.stop_token_ids),
        logit_bias=tuple(bias.items()),
        logprobs=request.alternatives,
        grammar=constraints.grammar,
        **fields,
    )


def check_ids(param: str, ids: list[int], model: ServedModel) -> None:
    if not all(0 <= each < model.vocab_size for each in ids):
        raise bad_request(param, f"{param} has a token id outside 0 to {model.vocab_size - 1}")
