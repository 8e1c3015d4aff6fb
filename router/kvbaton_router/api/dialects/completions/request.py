"""A request to /v1/completions."""

from typing import Annotated

from pydantic import Field, SkipValidation

from kvbaton_router.api.dialects.openai.request import ChoicesRequest
from kvbaton_router.api_types.fields import TopLogprobs


class CompletionRequest(ChoicesRequest):
    # Checked by hand: a union's error would name each of its branches.
    prompt: SkipValidation[str | list[int] | list[str | list[int]]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only with echo
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
