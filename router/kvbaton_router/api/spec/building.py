"""Ends every dialect's parsing: resolves the sampling and the length, and makes the spec."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from kvbaton.protocol.features import Feature
from kvbaton.protocol.fingerprint import digest
from kvbaton.protocol.record import Sampling
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.spec.checks import check_token_ids, exceeds_length
from kvbaton_router.api.spec.constraints import Constraints, check_total_size
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.prompts import TokenizedPrompts
from kvbaton_router.api.spec.token_filters import with_token_filter
from kvbaton_router.api.spec.types import FieldNames, GenerationSpec, Logprobs, Prompt, ReplyOptions
from kvbaton_router.api_types.fields import SamplingFields
from kvbaton_router.served import ServedModel
from kvbaton_router.text.echo import Echo


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Sampling and stopping as a request gives them. None leaves a value to `build_spec`.

    The dialect has checked that each number is within its range, as `SamplingFields` states it.
    """

    max_tokens: int | None = None  # 0 asks for only the echo
    default_max_tokens: int | None = None  # None lets the reply fill the context
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # empty allows all
    bad_words: Sequence[str] = ()

    @classmethod
    def of(cls, request: SamplingFields) -> Self:
        """Takes the fields that every dialect has under these names. The dialect adds the rest."""
        return cls(**{name: getattr(request, name) for name in SamplingFields.model_fields})


def build_spec(
    context: RequestContext,
    names: FieldNames,
    prompts: TokenizedPrompts,
    constraints: Constraints,
    params: SamplingParams,
    reply: ReplyOptions,
    *,
    cache_salt: str = "",
) -> GenerationSpec:
    """Raises ApiError. The spec's grammar has yet to pass `with_checked_grammar`."""
    model = context.model
    num_choices = len(prompts.token_ids) * prompts.choices_per_prompt
    sampling = _resolve_sampling(params, prompts.logprobs.num_top, constraints, model, names)
    if params.allowed_token_ids or params.bad_words:
        sampling = with_token_filter(
            sampling, params.allowed_token_ids, params.bad_words, num_choices, model, names
        )
    check_total_size(constraints.grammar, num_choices, constraints.origin, names)
    needs = model.grammar_needs if constraints.grammar else ()
    if context.adapter:
        needs += (Feature.ADAPTERS.value,)
    if sampling.filters_tokens:
        needs += (Feature.TOKEN_FILTERS.value,)
    if not model.defaults.prefix_caching:
        cache_salt = context.spec_id  # which only the request's own choices share
    return GenerationSpec(
        id=context.spec_id,
        created_at=context.now,
        request_id=context.request_id,
        model_name=context.model_name,
        adapter=context.adapter,
        scheduling=context.scheduling,
        prompts=_resolve_prompts(prompts, params, context, names),
        choices_per_prompt=prompts.choices_per_prompt,
        sampling=sampling,
        logprobs=prompts.logprobs,
        cache_salt=_within_namespace(cache_salt, context.cache_namespace),
        needs=needs,
        stop=() if constraints.must_call else tuple(stop for stop in params.stop if stop),
        layout=constraints.layout,
        echo_only=params.max_tokens == 0,
        reply=reply,
        names=names,
        grammar_origin=constraints.origin,
    )


def _within_namespace(cache_salt: str, namespace: str | None) -> str:
    """Whatever salt a client gives, the result is none that another namespace can have."""
    if namespace is None:
        return cache_salt
    return digest(msgspec.json.encode([namespace, cache_salt]))


def _resolve_sampling(
    params: SamplingParams,
    num_logprobs: int | None,
    constraints: Constraints,
    model: ServedModel,
    names: FieldNames,
) -> Sampling:
    check_token_ids(names.logit_bias, params.logit_bias, model)
    check_token_ids(names.stop_token_ids, params.stop_token_ids, model)
    eos_ids = frozenset() if params.ignore_eos else model.eos_ids
    stop_token_ids = eos_ids.union(params.stop_token_ids)
    if constraints.grammar and not stop_token_ids:
        param = names.ignore_eos if params.ignore_eos else constraints.origin.param
        raise bad_request(param, f"{constraints.origin.param} needs an EOS token to end with")
    return Sampling(
        max_tokens=1,  # each prompt has its own
        min_tokens=params.min_tokens,
        stop_token_ids=stop_token_ids,
        logit_bias=tuple(params.logit_bias.items()),
        logprobs=num_logprobs,
        grammar=constraints.grammar,
        **_with_model_defaults(params, model),
    )


def _with_model_defaults(params: SamplingParams, model: ServedModel) -> dict[str, Any]:
    requested = {
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
    }
    given = {name: value for name, value in requested.items() if value is not None}
    resolved = model.sampling_defaults | given
    resolved["top_k"] = min(max(resolved.get("top_k", 0), 0), model.vocab_size)
    return resolved


def _resolve_prompts(
    prompts: TokenizedPrompts, params: SamplingParams, context: RequestContext, names: FieldNames
) -> tuple[Prompt, ...]:
    # First, so that no echo is decoded for a request that is refused.
    limits = [_resolve_max_tokens(len(ids), params, context, names) for ids in prompts.token_ids]
    random_seeds = random.Random(context.random_seed)
    resolved = []
    for ids, text, max_tokens in zip(prompts.token_ids, prompts.texts, limits, strict=True):
        seed = random_seeds.getrandbits(64) if params.seed is None else params.seed
        echo = _echo(ids, text, prompts.logprobs, context.model)
        resolved.append(Prompt(tuple(ids), max_tokens, seed, echo))
    return tuple(resolved)


def _echo(ids: list[int], text: str | None, logprobs: Logprobs, model: ServedModel) -> Echo | None:
    if logprobs.echo:
        return Echo.of(model.tokenizer, ids, text, by_token=logprobs.scores_prompt)
    return Echo.without_text(len(ids)) if logprobs.scores_prompt else None


def _resolve_max_tokens(
    prompt_len: int, params: SamplingParams, context: RequestContext, names: FieldNames
) -> int:
    max_len = context.max_len
    # A worker always generates a token, also when the client wants only the echo.
    max_tokens = params.max_tokens or 1
    if prompt_len + max_tokens > max_len:
        size = f"{prompt_len} tokens plus {max_tokens} to generate"
        raise exceeds_length(names.prompt, size, max_len, context.model)
    if params.max_tokens is None:
        max_tokens = min(max_len - prompt_len, _default_max_tokens(prompt_len, params, context))
    if context.model.max_new_tokens:
        max_tokens = min(max_tokens, context.model.max_new_tokens)
    if params.min_tokens > max_tokens:
        message = f"{names.min_tokens} exceeds the {max_tokens} tokens to generate"
        raise bad_request(names.min_tokens, message)
    return max_tokens


def _default_max_tokens(prompt_len: int, params: SamplingParams, context: RequestContext) -> int:
    """Fits the smallest worker that can serve the prompt, so that the sequence is free to move."""
    rooms = [max_len - prompt_len for max_len in context.worker_max_lens]
    sufficient = [room for room in rooms if room >= max(params.min_tokens, 1)]
    room = min(sufficient, default=max(rooms))
    if params.default_max_tokens is None:
        return room
    return min(room, max(params.default_max_tokens, params.min_tokens))
