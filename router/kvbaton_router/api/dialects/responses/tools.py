"""The tools that a request may offer, and its choice among them."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from kvbaton_router.api.dialects.chat.request import Mode
from kvbaton_router.api.dialects.responses.by_type import by_type
from kvbaton_router.api_types import schema_places
from kvbaton_router.api_types.conversation import MAX_TOOLS, ToolName
from kvbaton_router.api_types.fields import Fields, Json, Many

# OpenAI's servers run these. The client runs the computer tools, but they answer with screenshots.
HostedType = Literal[
    "code_interpreter",
    "computer",
    "computer_use",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "video_read",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
]
HOSTED_TYPES = frozenset(get_args(HostedType))
# The client runs these, but they have no name, and OpenAI defines the form of their calls.
BuiltInType = Literal["apply_patch", "local_shell", "shell", "tool_search"]


class FlatTool(Fields):
    type: Literal["function"]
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

    def repeated(self) -> Json:
        return self.model_dump()


class FreeText(Fields):
    type: Literal["text"]


class InputGrammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Annotated[str, Field(min_length=1)]


class CustomTool(Fields):
    """A tool whose input is one text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[FreeText | InputGrammar, by_type(FreeText, InputGrammar)] = FreeText(
        type="text"
    )

    def repeated(self) -> Json:
        fields = self.model_dump(exclude={"format"}, exclude_none=True)
        return fields | {"format": self.format.model_dump()}


_Member = Annotated[FlatTool | CustomTool, by_type(FlatTool, CustomTool)]


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[Many[_Member], Field(max_length=MAX_TOOLS)]

    def repeated(self) -> Json:
        members = [tool.repeated() for tool in self.tools]
        return self.model_dump(exclude={"tools"}) | {"tools": members}


class Skill(Fields):
    name: str
    description: str
    path: str


class ShellEnvironment(Fields):
    type: Literal["local"]
    skills: Many[Skill] = Field(default_factory=list)


class Container(Fields):
    type: Literal["container_auto", "container_reference"]


_Environment = Annotated[ShellEnvironment | Container, by_type(ShellEnvironment, Container)]


class BuiltInTool(Fields):
    type: BuiltInType
    environment: _Environment | None = None  # of a shell
    # These are a tool search's.
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None

    def repeated(self) -> Json:
        fields = self.model_dump(exclude={"environment"}, exclude_none=True)
        return fields | ({"environment": self.environment.model_dump()} if self.environment else {})


class HostedTool(Fields):
    """It is accepted, and left out of the prompt."""

    type: HostedType


ClientTool = FlatTool | CustomTool | Namespace | BuiltInTool
OfferedTool = Annotated[
    ClientTool | HostedTool, by_type(FlatTool, CustomTool, Namespace, BuiltInTool, HostedTool)
]
Tools = Annotated[Many[OfferedTool], Field(max_length=MAX_TOOLS)]


def split_hosted(tools: list[OfferedTool]) -> tuple[list[ClientTool], list[str]]:
    """Returns the tools that the client runs, and the types of those that a server would."""
    own: list[ClientTool] = []
    hosted: list[str] = []
    for tool in tools:
        if isinstance(tool, HostedTool) or (isinstance(tool, BuiltInTool) and _is_hosted(tool)):
            hosted.append(tool.type)
        else:
            own.append(tool)
    return own, hosted


def _is_hosted(tool: BuiltInTool) -> bool:
    if tool.type == "tool_search":
        return tool.execution != "client"
    return isinstance(tool.environment, Container)


_NamedType = Literal["function", "custom", "namespace"]


class ToolReference(Fields):
    type: Literal[_NamedType, BuiltInType, HostedType] = "function"
    name: ToolName | None = None
    namespace: ToolName | None = None

    @model_validator(mode="after")
    def _needs_name(self) -> Self:
        if self.type in get_args(_NamedType) and self.name is None:
            raise ValueError(f"the type {self.type} needs a name")
        return self


class FlatChoice(ToolReference):
    type: Literal[Mode, "allowed_tools", _NamedType, BuiltInType, HostedType]  # type: ignore[assignment]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[ToolReference] = Field(default_factory=list, max_length=MAX_TOOLS)

    @property
    def is_mode(self) -> bool:
        return self.type in get_args(Mode)

    def repeated(self) -> Json | str:
        return self.type if self.is_mode else self.model_dump(exclude_unset=True)
