"""Messages and tools in OpenAI's form, which is close to the one that chat templates read."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from kvbaton_router.api_types.fields import Fields, Json, Many, without_nulls

MAX_MESSAGES = 16384
MAX_TOOLS = 512

ToolName = Annotated[str, Field(min_length=1, max_length=256)]
_Document = Annotated[dict[str, str], Field(max_length=64, fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _needs_text(self) -> Self:
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise ValueError("the part has no text")
        return self


def effort_variables(effort: Effort) -> Json:
    """Returns what a chat template is told for this reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[Many[TextPart], BeforeValidator(as_parts, list[TextPart] | str)]


def text_of(content: list[TextPart] | None) -> str:
    return "\n".join(part.text or part.refusal or "" for part in content or [])


class FunctionCall(Fields):
    name: str
    arguments: str | Json = ""


def _refuse_custom(tool_type: Any) -> Any:
    """The specification's chunks of a chat stream have no form for a custom tool's call."""
    if tool_type == "custom":
        raise ValueError("a tool must be a function here; custom tools need /v1/responses")
    return tool_type


_FunctionType = Annotated[Literal["function"], BeforeValidator(_refuse_custom)]


class ToolCall(Fields):
    id: str = ""
    type: _FunctionType = "function"
    function: FunctionCall

    def for_template(self) -> Json:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):  # a call may have been cut short
                arguments = msgspec.json.decode(arguments, type=dict)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # the template may know more fields
    unsupported = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> Json:
        """Templates test for keys, so those without a value are left out."""
        role = "system" if self.role == "developer" else self.role
        content = text_of(self.content) or self.refusal or ""
        turn = {"role": role, "content": content} | (self.model_extra or {})
        if "reasoning" in turn:
            turn.setdefault("reasoning_content", turn["reasoning"])
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id is not None:
            turn["tool_call_id"] = self.tool_call_id
        return turn


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: _FunctionType = "function"
    function: Function
    _given: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(data)
        tool._given = without_nulls(data) | {"function": without_nulls(data["function"])}
        return tool

    @property
    def given(self) -> Json:
        """The tool as the client wrote it. The order of its keys shows in the prompt."""
        return self._given


class Conversation(Fields):
    """What a chat template is given."""

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Annotated[Many[_Document], Field(max_length=MAX_MESSAGES)] | None = None
    add_special_tokens: bool = False  # the template writes them itself
    chat_template_kwargs: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _continues_or_begins(self) -> Self:
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                raise ValueError("continue_final_message needs add_generation_prompt to be false")
            self.add_generation_prompt = False
        return self

    def template_turns(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    def template_tools(self) -> list[Json]:
        return [tool.given for tool in self.tools]

    def template_variables(self) -> Json:
        variables: Json = {"add_generation_prompt": self.add_generation_prompt}
        if self.documents:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables |= effort_variables(self.reasoning_effort)
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables | self.chat_template_kwargs
