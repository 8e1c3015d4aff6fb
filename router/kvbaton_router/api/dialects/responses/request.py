"""A request to /v1/responses, and the chat request that means the same."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvbaton_router.api.dialects.chat.request import ChatRequest, Mode, as_typed
from kvbaton_router.api.dialects.openai.output_formats import NamedSchema
from kvbaton_router.api.dialects.openai.request import GenerationRequest
from kvbaton_router.api.dialects.responses.history import as_messages
from kvbaton_router.api.dialects.responses.items import (
    ConfigurationUpdate,
    Item,
    LoadedTools,
    Reasoning,
    ReasoningItem,
)
from kvbaton_router.api.dialects.responses.toolbox import Toolbox
from kvbaton_router.api.dialects.responses.tools import FlatChoice, Tools
from kvbaton_router.api.errors import bad_request
from kvbaton_router.api_types import schema_places
from kvbaton_router.api_types.conversation import MAX_MESSAGES, Effort
from kvbaton_router.api_types.fields import (
    ConstraintFields,
    Fields,
    Json,
    Many,
    TokenLimit,
    TopLogprobs,
    without_nulls,
)


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="before")
    @classmethod
    def _find_schema(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("type") == "json_schema" and data.get("schema") is None:
            return data  # `_needs_schema` says where it belongs
        placed = schema_places.with_schema_in_place(without_nulls(data))
        if placed.get("type") != "json_schema" or not placed.get("json_schema"):
            return data
        return data | placed["json_schema"] | {"type": "json_schema"}

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and "schema_" not in self.model_fields_set:
            raise ValueError("the type json_schema needs the field schema")
        return self


class Text(ConstraintFields):
    format: TextFormat = Field(default_factory=lambda: TextFormat(type="text"))


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _with_a_turn(items: list[Item]) -> list[Item]:
    if all(isinstance(item, ReasoningItem) and not item.text() for item in items):
        raise ValueError("it holds only reasoning without text")
    return items


_Items = Annotated[Many[Item], Field(min_length=1, max_length=MAX_MESSAGES - 1)]


class StateFields(Fields):
    """These need a store. api/stored/ acts on them, and the dialect only repeats them."""

    # The first release also took other values for these, such as 0.
    store: Annotated[bool, Field(strict=False)] | None = None
    background: Annotated[bool, Field(strict=False)] = False
    previous_response_id: str | None = None


class ResponsesRequest(GenerationRequest, StateFields):
    unsupported = GenerationRequest.unsupported | {
        "max_completion_tokens": (),
        "max_tokens": (),
        "return_token_ids": (False,),
    }

    input: Annotated[_Items, BeforeValidator(_as_items, _Items | str), AfterValidator(_with_a_turn)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[FlatChoice, BeforeValidator(as_typed, FlatChoice | Mode)] = Field(
        default_factory=lambda: FlatChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)

    def toolbox(self) -> Toolbox:
        """Raises ApiError."""
        loading = [item for item in self.input if isinstance(item, LoadedTools)]
        return Toolbox(self.tools, [tool for item in loading for tool in item.tools])

    def as_chat(self, toolbox: Toolbox) -> ChatRequest:
        """Raises ApiError, or pydantic's ValidationError."""
        shared = {name: getattr(self, name) for name in GenerationRequest.model_fields}
        text_format = self.text.format
        named = None
        if text_format.type == "json_schema":
            named = text_format.model_dump(by_alias=True, exclude={"type"})
        own = {
            "messages": self._messages(toolbox),
            "max_completion_tokens": self.max_output_tokens,
            "tools": toolbox.chat_tools(),
            "tool_choice": toolbox.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": text_format.type, "json_schema": named},
            "reasoning_effort": self._effort(),
            "enable_thinking": self.enable_thinking,
            "include_reasoning": self.include_reasoning,
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatRequest.model_validate(shared | own)

    def _messages(self, toolbox: Toolbox) -> list[Json]:
        turns = as_messages(self.input, toolbox)
        if self.instructions:
            return [{"role": "system", "content": self.instructions}, *turns]
        if not turns:
            raise bad_request("input", "input holds no item that the model can read")
        return turns

    def _effort(self) -> Effort | None:
        effort = self.reasoning.effort
        for item in self.input:
            if isinstance(item, ConfigurationUpdate):
                effort = item.reasoning.effort or effort
        return effort
