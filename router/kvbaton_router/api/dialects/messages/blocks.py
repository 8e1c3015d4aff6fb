"""The content blocks and the tools in a request, and the text that the model gets for each."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator, Field, model_validator

from kvbaton_router.api.dialects.resent import left_out_note
from kvbaton_router.api_types.conversation import ToolName, as_parts
from kvbaton_router.api_types.fields import Fields, Json, Many

_TOOL_SEARCH = "tool_search_tool_"
_TEXT_SOURCES = ("text", "content")


def _unreadable_kind(block: Any) -> str:
    """Names what the block holds, if that is not text."""
    if not isinstance(block, dict):
        return ""
    if block.get("type") == "image":
        return "an image"
    source = block.get("source")
    has_other_source = isinstance(source, dict) and source.get("type") not in _TEXT_SOURCES
    return "a PDF or a file" if block.get("type") == "document" and has_other_source else ""


def _refuse_unreadable(block: Any) -> Any:
    if kind := _unreadable_kind(block):
        raise ValueError(f"{kind} is not supported, since this server takes only text")
    return block


def _note_unreadable(block: Any) -> Any:
    """An agent sends a tool's result again with each request, so a refusal would end its work."""
    if kind := _unreadable_kind(block):
        return {"type": "text", "text": left_out_note(kind)}
    match block:
        case {"type": "document", "source": {"content": list(parts)} as source}:
            noted = [_note_unreadable(part) for part in parts]
            return block | {"source": source | {"content": noted}}
    return block


class TextBlock(Fields):
    type: Literal["text"]
    text: str

    def as_text(self) -> str:
        return self.text


_Text = Annotated[TextBlock, BeforeValidator(_refuse_unreadable)]
Texts = Annotated[Many[_Text], BeforeValidator(as_parts, list[TextBlock] | str)]


class PlainTextSource(Fields):
    type: Literal["text"]
    data: str


class ContentSource(Fields):
    type: Literal["content"]
    content: Texts


class DocumentBlock(Fields):
    type: Literal["document"]
    source: Annotated[PlainTextSource | ContentSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        source = self.source
        text = source.data if source.type == "text" else text_of(source.content)
        return "\n".join(filter(None, [self.title, self.context, text]))


class SearchResultBlock(Fields):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Texts

    def as_text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, text_of(self.content)]))


class ToolReferenceBlock(Fields):
    type: Literal["tool_reference"]
    tool_name: ToolName

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


Readable = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_InResult = Annotated[Readable, Field(discriminator="type"), BeforeValidator(_note_unreadable)]


def text_of(blocks: Iterable[Readable]) -> str:
    return "\n".join(block.as_text() for block in blocks)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[_InResult], BeforeValidator(as_parts, list[Readable] | str)] = Field(
        default_factory=list
    )
    is_error: bool = False
    status: str = ""

    def as_text(self) -> str:
        """No chat template has a flag for a failed call, so the text says it."""
        has_failed = self.is_error or self.status == "failed"
        return f"Error: {text_of(self.content)}" if has_failed else text_of(self.content)


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)

    def for_template(self) -> Json:
        function = {"name": self.name, "arguments": self.input}
        return {"id": self.id, "type": "function", "function": function}


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Fields):
    type: Literal["redacted_thinking"]


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: Many[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_built_in(cls, data: Any) -> Any:
        """Without its search, a model that is asked to search would make the results up."""
        kind = data.get("type") if isinstance(data, dict) else None
        if isinstance(kind, str) and kind != "custom":
            raise ValueError(
                f"a tool of the type {kind[:64]!r} is not supported; this server has no built-in "
                "tools, so give each tool a name and an input_schema, and run it in the client"
            )
        return data

    def for_template(self) -> Json:
        function: Json = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        if self.input_examples:
            examples = f"Example inputs: {msgspec.json.encode(self.input_examples).decode()}"
            function["description"] = "\n".join(filter(None, [self.description, examples]))
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


def is_tool_search(tool: Any) -> bool:
    """Whether this entry of `tools` asks the server to search among the deferred tools."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_TOOL_SEARCH)


class ToolByName(Fields):
    type: Literal["tool_reference"]
    name: ToolName


class ToolByValue(Fields):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolAdditionBlock(Fields):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByValue, Field(discriminator="type")]


class ToolRemovalBlock(Fields):
    type: Literal["tool_removal"]
    tool: ToolByName


UserBlock = TextBlock | DocumentBlock | SearchResultBlock | ToolResultBlock
AssistantBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
SystemBlock = TextBlock | ToolAdditionBlock | ToolRemovalBlock

_BY_TYPE = Field(discriminator="type")
_READABLE = BeforeValidator(_refuse_unreadable)
UserContent = Annotated[
    Many[Annotated[UserBlock, _BY_TYPE, _READABLE]],
    BeforeValidator(as_parts, list[UserBlock] | str),
]
AssistantContent = Annotated[
    Many[Annotated[AssistantBlock, _BY_TYPE, _READABLE]],
    BeforeValidator(as_parts, list[AssistantBlock] | str),
]
SystemContent = Annotated[
    Many[Annotated[SystemBlock, _BY_TYPE, _READABLE]],
    BeforeValidator(as_parts, list[SystemBlock] | str),
]
