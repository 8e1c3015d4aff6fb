"""The dialects that a router serves. Their routes and /openapi.json follow from this list."""

from collections.abc import Sequence
from typing import Any

from kvbaton_router.api.dialects.chat.dialect import ChatDialect
from kvbaton_router.api.dialects.completions.dialect import CompletionsDialect
from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.dialects.messages.dialect import MessagesDialect
from kvbaton_router.api.dialects.responses.dialect import ResponsesDialect

DIALECTS: Sequence[Dialect[Any]] = (
    ChatDialect(),
    CompletionsDialect(),
    ResponsesDialect(),
    MessagesDialect(),
)
