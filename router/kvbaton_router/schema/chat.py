"""A request to /v1/chat/completions."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from kvbaton_router.schema.common import (
    Alternatives,
    ChoicesRequest,
    Fields,
    Json,
    Many,
    without_nulls,
)

MAX_MESSAGES = 16384
MAX_TOOLS = 512

ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Mode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _needs_text(self) -> Self:
        if (self.refusal if self.type == "refusal" else self.text) is None:
            raise ValueError("the part has no text")
        return self


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[Many[TextPart], BeforeValidator(_as_parts, list[TextPart] | str)]


def text_of(content: list[TextPart] | None) -> str:
    return "\n".join(part.text or part.refusal or "" for part in content or [])


class FunctionCall(Fields):
    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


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


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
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
        """With the keys in the client's order, which shows in the prompt."""
        return self._given


class Named(Fields):
    name: ToolName


class NamedTool(Fields):
    function: Named


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Many[NamedTool], Field(max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal[Mode, "function", "allowed_tools"]
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _needs_subject(self) -> Self:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise ValueError(f"the type {self.type} needs the field {self.type}")
        return self


def as_typed(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Conversation(Fields):
    """What a chat template is given."""

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool = False  # the template writes them itself
    chat_template_kwargs: Json = Field(default_factory=dict)


class ChatRequest(ChoicesRequest, Conversation):
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed, ToolChoice | Mode)] = Field(
        default_factory=lambda: ToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
