"""The items of a request's input."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from kvbaton_router.api.dialects.resent import left_out_note, unpack_reasoning
from kvbaton_router.api.dialects.responses.by_type import by_type
from kvbaton_router.api.dialects.responses.tools import Tools
from kvbaton_router.api_types.conversation import Content, Effort, TextPart, as_parts, text_of
from kvbaton_router.api_types.fields import Fields, Json, Many

_MEDIA = {"input_image": "an image", "input_file": "a file", "input_audio": "audio"}


class MediaPart(Fields):
    """The model sees a note in its place."""

    type: Literal["input_image", "input_file", "input_audio"]


class AgentPayload(Fields):
    """Codex passes on an argument of a call in this. Only OpenAI's servers encrypt those."""

    type: Literal["encrypted_content"]
    encrypted_content: str


_Part = Annotated[TextPart | MediaPart | AgentPayload, by_type(TextPart, MediaPart, AgentPayload)]
# What a tool or another agent wrote.
_Output = Annotated[Many[_Part], BeforeValidator(as_parts, list[_Part] | str)]


def _text_of_output(parts: list[_Part]) -> str:
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            texts.append(left_out_note(_MEDIA[part.type]))
        elif isinstance(part, AgentPayload):
            texts.append(part.encrypted_content)
        else:
            texts.append(text_of([part]))
    return "\n".join(texts)


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class AgentMessage(Fields):
    """What one of Codex's agents tells another. The model sees it as the user's."""

    type: Literal["agent_message"]
    content: _Output

    def text(self) -> str:
        return _text_of_output(self.content)


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content | None = None
    encrypted_content: str = ""

    def text(self) -> str:
        return text_of(self.content) or unpack_reasoning(self.encrypted_content)


class FunctionCallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class CustomCallItem(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str


class ShellCallItem(Fields):
    type: Literal["shell_call", "local_shell_call"]
    call_id: str
    action: Json


class PatchCallItem(Fields):
    type: Literal["apply_patch_call"]
    call_id: str
    operation: Json


class SearchCallItem(Fields):
    type: Literal["tool_search_call"]
    call_id: str | None = None  # a search that a server ran has none
    arguments: Json = Field(default_factory=dict)


class CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    call_id: str | None = None
    name: str | None = None  # of the tool, for an output that answers no call
    output: _Output

    @model_validator(mode="before")
    @classmethod
    def _find_call_id(cls, data: Any) -> Any:
        """The specification has a local shell's in `id`, and clients have it in `call_id`."""
        if isinstance(data, dict) and data.get("type") == "local_shell_call_output":
            return data | {"call_id": data.get("call_id") or data.get("id")}
        return data

    @model_validator(mode="after")
    def _needs_origin(self) -> Self:
        if self.call_id is None and self.name is None:
            raise ValueError(f"a {self.type} item needs call_id")
        return self

    def text(self) -> str:
        return _text_of_output(self.output)


class CommandOutcome(Fields):
    type: Literal["exit", "timeout"]
    exit_code: int = 0


class CommandOutput(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: CommandOutcome

    def text(self) -> str:
        has_exited = self.outcome.type == "exit"
        sections = [f"Exit code: {self.outcome.exit_code}" if has_exited else "Timed out."]
        if self.stdout:
            sections.append(f"stdout:\n{self.stdout}")
        if self.stderr:
            sections.append(f"stderr:\n{self.stderr}")
        return "\n".join(sections)


class ShellOutput(Fields):
    type: Literal["shell_call_output"]
    call_id: str
    output: Many[CommandOutput]

    def text(self) -> str:
        return "\n\n".join(each.text() for each in self.output)


class PatchOutput(Fields):
    type: Literal["apply_patch_call_output"]
    call_id: str
    status: Literal["completed", "failed"]
    output: str = ""

    def text(self) -> str:
        verdict = "The patch was applied." if self.status == "completed" else "The patch failed."
        return f"{verdict}\n{self.output}" if self.output else verdict


class LoadedTools(Fields):
    """Tools that the model may call, beside those of the request."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None  # of the search that found them, if the client ran one
    tools: Tools


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Any = None


class ConfigurationUpdate(Fields):
    unsupported = {"text": ()}  # noqa: RUF012

    type: Literal["configuration_update"]
    reasoning: Reasoning = Field(default_factory=Reasoning)


class HostedItem(Fields):
    """What a hosted tool did on another server. It is left out of the prompt, like the tool."""

    type: Literal[
        "code_interpreter_call",
        "computer_call",
        "computer_call_output",
        "file_search_call",
        "image_generation_call",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_call",
        "mcp_list_tools",
        "program",
        "program_output",
        "web_search_call",
    ]


CallItem = FunctionCallItem | CustomCallItem | ShellCallItem | PatchCallItem | SearchCallItem
_AnyItem = (
    MessageItem
    | AgentMessage
    | ReasoningItem
    | CallItem
    | CallOutput
    | ShellOutput
    | PatchOutput
    | LoadedTools
    | ConfigurationUpdate
    | HostedItem
)
Item = Annotated[_AnyItem, by_type(*get_args(_AnyItem))]
