"""Counts the tokens of a request's prompt, which needs no worker."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel

from kvbaton_router.api.errors import too_long
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api_types.fields import Fields, Json
from kvbaton_router.served import ServedModel

RequestT = TypeVar("RequestT", bound=Fields)

_MAX_TOKENS = 1 << 19  # clients count tokens to learn how much to cut, so allow more than fits


class TokenCounter(ABC, Generic[RequestT]):
    """A dialect's route that says how many tokens the prompt of a request has.

    Its errors have that dialect's format. It keeps no state, and any thread may use it.
    """

    path: ClassVar[str]
    request_type: type[RequestT]

    # Only /openapi.json reads these.
    summary: ClassVar[str]
    reply_type: ClassVar[type[BaseModel]]

    @abstractmethod
    def model_name(self, request: RequestT) -> str | None:
        """Returns None if the request names no model."""

    @abstractmethod
    def count(self, request: RequestT, context: RequestContext) -> Json:
        """Returns the reply's body, or raises ApiError. The context knows of no worker."""


def encode_to_count(
    text: str, model: ServedModel, param: str, *, add_special_tokens: bool
) -> list[int]:
    """Takes a text that is longer than the model's context too. Raises ApiError."""
    limit = max(model.max_model_len, _MAX_TOKENS)
    if not model.tokenizer.far_exceeds(text, limit):
        ids = model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(ids) <= limit:
            return ids
    raise too_long(param, f"it has over {limit} tokens")
