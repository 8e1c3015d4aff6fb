"""Tokenises a request's prompts, and checks them against the limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.spec.checks import check_token_ids, exceeds_length
from kvbaton_router.api.spec.types import FieldNames
from kvbaton_router.served import ServedModel

# Over all choices of a request, since each has a record of its own.
_MAX_PROMPT_TOKENS = 4 << 20
_MAX_PROMPT_LOGPROBS = 2 << 20


@dataclass(frozen=True)
class TokenizedPrompts:
    token_ids: list[list[int]]
    texts: list[str | None]  # None for a prompt that was given as token ids
    choices_per_prompt: int
    echo: bool
    num_logprobs: int | None

    @property
    def with_logprobs(self) -> bool:
        """Whether the prompts' own logprobs are wanted."""
        return self.echo and self.num_logprobs is not None


def tokenize_prompts(
    inputs: Sequence[str | list[int]],
    model: ServedModel,
    names: FieldNames,
    *,
    add_special_tokens: bool,
    choices_per_prompt: int = 1,
    echo: bool = False,
    num_logprobs: int | None = None,
) -> TokenizedPrompts:
    """Raises ApiError. The options are those that multiply what a prompt costs.

    `num_logprobs` is the number of top logprobs beside each token's own, or None for no logprobs.
    """

    def tokenize(text: str) -> list[int]:
        if model.tokenizer.far_exceeds(text, model.max_model_len):
            raise exceeds_length(
                names.prompt, f"{len(text)} characters", model.max_model_len, model
            )
        return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    token_ids = [tokenize(each) if isinstance(each, str) else each for each in inputs]
    texts = [each if isinstance(each, str) else None for each in inputs]
    prompts = TokenizedPrompts(token_ids, texts, choices_per_prompt, echo, num_logprobs)
    _check_each(token_ids, model, names.prompt)
    _check_totals(prompts, names)
    return prompts


def _check_each(prompts: list[list[int]], model: ServedModel, param: str) -> None:
    if not all(prompts):
        raise bad_request(param, "the prompt is empty")
    extremes = [max(map(max, prompts)), min(map(min, prompts))]
    check_token_ids(param, extremes, model)
    longest = max(map(len, prompts))
    if longest > model.max_model_len:
        raise exceeds_length(param, f"{longest} tokens", model.max_model_len, model)


def _check_totals(prompts: TokenizedPrompts, names: FieldNames) -> None:
    num_tokens = sum(map(len, prompts.token_ids)) * prompts.choices_per_prompt
    if num_tokens > _MAX_PROMPT_TOKENS:
        message = f"all choices together exceed {_MAX_PROMPT_TOKENS} prompt tokens"
        raise bad_request(names.prompt, message)
    logprobs_per_token = 1 + (prompts.num_logprobs or 0)
    if prompts.with_logprobs and num_tokens * logprobs_per_token > _MAX_PROMPT_LOGPROBS:
        message = f"the prompts would have over {_MAX_PROMPT_LOGPROBS} logprobs"
        raise bad_request(names.echo, message)
