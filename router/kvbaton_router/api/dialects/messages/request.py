"""Requests to /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kvbaton_router.api.dialects.messages.blocks import (
    AssistantContent,
    ClientTool,
    SystemContent,
    Texts,
    UserContent,
    is_tool_search,
)
from kvbaton_router.api_types.conversation import MAX_MESSAGES, MAX_TOOLS, Effort, ToolName
from kvbaton_router.api_types.fields import (
    CacheSalt,
    ConstraintFields,
    Fields,
    HarmlessValues,
    Json,
    Many,
    SamplingFields,
    StopStrings,
)
from kvbaton_router.api_types.schema_places import refuse_buried_schema


class JsonOutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")

    @model_validator(mode="after")
    def _constrains_something(self) -> Self:
        refuse_buried_schema(self.schema_)
        return self


class EffortConfig(ConstraintFields):
    effort: Effort | None = None


class OutputConfig(EffortConfig):
    format: JsonOutputFormat | None = None


class UserMessageParam(Fields):
    role: Literal["user"]
    content: UserContent


class AssistantMessageParam(Fields):
    role: Literal["assistant"]
    content: AssistantContent


class SystemMessageParam(Fields):
    role: Literal["system"]
    content: SystemContent = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = Field(default_factory=EffortConfig)


MessageParam = Annotated[
    UserMessageParam | AssistantMessageParam | SystemMessageParam, Field(discriminator="role")
]


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    display: str = "summarized"

    @property
    def is_wanted(self) -> bool:
        return self.type in ("enabled", "adaptive")


class ToolChoiceParam(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _needs_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type tool needs the field name")
        return self


class CountTokensRequest(ConstraintFields):
    """The fields of a request to /v1/messages that its prompt depends on."""

    unsupported: ClassVar[HarmlessValues] = {
        "chat_template": (),
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }

    model: str | None = None
    system: Texts = Field(default_factory=list)
    messages: Annotated[Many[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoiceParam = Field(default_factory=lambda: ToolChoiceParam(type="auto"))
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: JsonOutputFormat | None = None  # where the first beta had output_config.format
    chat_template_kwargs: Json = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _load_tools_in_place_of_search(cls, data: Any) -> Any:
        """A model that sees every tool has no need for the server to search among them."""
        tools = data.get("tools") if isinstance(data, dict) else None
        if not (isinstance(tools, list) and any(map(is_tool_search, tools))):
            return data
        loaded = [
            tool | {"defer_loading": False} if isinstance(tool, dict) else tool
            for tool in tools
            if not is_tool_search(tool)
        ]
        return data | {"tools": loaded}


class MessagesRequest(CountTokensRequest, SamplingFields):
    max_tokens: Annotated[int, Field(ge=0)]  # 0 only puts the prompt into the prefix cache
    stop_sequences: StopStrings = Field(default_factory=list)
    stream: bool = False

    # As in vLLM's other routes.
    priority: int | None = None
    cache_salt: CacheSalt = ""
    ignore_eos: bool = False
