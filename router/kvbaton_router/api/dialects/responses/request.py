"""A request to /v1/responses, and the chat request that means the same."""

from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvbaton_router.api.dialects.chat.request import ChatRequest, Mode, Named, as_typed
from kvbaton_router.api.dialects.openai.output_formats import NamedSchema
from kvbaton_router.api.dialects.openai.request import GenerationRequest
from kvbaton_router.api_types import schema_places
from kvbaton_router.api_types.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    Effort,
    Function,
    ToolName,
    text_of,
)
from kvbaton_router.api_types.fields import (
    ConstraintFields,
    Fields,
    Json,
    Many,
    TokenLimit,
    TopLogprobs,
    UnsupportedField,
    without_nulls,
)

_FIELDS_OF_ITEM = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


def _supporting(types: Container[str]) -> BeforeValidator:
    """The other types are OpenAI's hosted tools and stored items."""

    def check(value: Any) -> Any:
        if isinstance(value, str) and value not in types:
            raise UnsupportedField
        return value

    return BeforeValidator(check)


class Item(Fields):
    type: Annotated[
        Literal["message", "function_call", "function_call_output", "reasoning"],
        _supporting(_FIELDS_OF_ITEM),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @model_validator(mode="after")
    def _needs_fields(self) -> Self:
        if missing := [name for name in _FIELDS_OF_ITEM[self.type] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} item needs {missing[0]}")
        return self


class FlatTool(Fields):
    type: Annotated[Literal["function"], _supporting(["function"])]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.get("parameters"):
            return data | {"parameters": schema_places.tool_schema(data) or data.get("parameters")}
        return data


class FlatName(Named):
    type: Literal["function"] = "function"


class FlatChoice(Fields):
    type: Literal[Mode, "function", "allowed_tools"]
    name: ToolName | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Many[FlatName] = Field(default_factory=list, max_length=MAX_TOOLS)

    @model_validator(mode="after")
    def _needs_name(self) -> Self:
        if self.type == "function" and self.name is None:
            raise ValueError("the type function needs a name")
        return self

    def as_chat(self) -> Json:
        tools = [{"function": {"name": tool.name}} for tool in self.tools]
        return {
            "type": self.type,
            "function": self.name and {"name": self.name},
            "allowed_tools": {"mode": self.mode, "tools": tools},
        }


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


class Reasoning(Fields):
    effort: Effort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _with_a_turn(items: list[Item]) -> list[Item]:
    if all(item.type == "reasoning" and not text_of(item.content) for item in items):
        raise ValueError("it holds only reasoning without text")
    return items


_Items = Annotated[Many[Item], Field(min_length=1, max_length=MAX_MESSAGES - 1)]


class ResponsesRequest(GenerationRequest):
    unsupported = GenerationRequest.unsupported | {
        "max_completion_tokens": (),
        "max_tokens": (),
        "return_token_ids": (False,),
    }

    input: Annotated[_Items, BeforeValidator(_as_items, _Items | str), AfterValidator(_with_a_turn)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Annotated[Many[FlatTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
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

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name) for name in GenerationRequest.model_fields}
        text_format = self.text.format
        functions = [tool.model_dump(include=set(Function.model_fields)) for tool in self.tools]
        named = None
        if text_format.type == "json_schema":
            named = text_format.model_dump(by_alias=True, exclude={"type"})
        own = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": text_format.type, "json_schema": named},
            "reasoning_effort": self.reasoning.effort,
            "enable_thinking": self.enable_thinking,
            "include_reasoning": self.include_reasoning,
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatRequest.model_validate(shared | own)

    def _messages(self) -> list[Json]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for item in self.input:
            text = text_of(item.content)
            if item.type == "function_call_output":
                result = {"tool_call_id": item.call_id, "content": text_of(item.output)}
                turns.append({"role": "tool"} | result)
            elif item.type == "reasoning":
                if text:
                    turn = _assistant_turn(turns)
                    earlier = turn.get("reasoning_content")
                    turn["reasoning_content"] = f"{earlier}\n{text}" if earlier else text
            elif item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "function": function}
                _assistant_turn(turns).setdefault("tool_calls", []).append(call)
            elif item.role == "assistant" and turns and "content" not in turns[-1]:
                turns[-1]["content"] = text  # the reasoning or the calls of this turn came first
            else:
                turns.append({"role": item.role, "content": text})
        return turns


def _assistant_turn(turns: list[Json]) -> Json:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant"})
    return turns[-1]
