"""The reply, as /openapi.json describes it."""

from typing import Any, Literal

from pydantic import BaseModel

from kvbaton_router.api.dialects.openai.described import TokenLogprob


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    logprobs: list[TokenLogprob] = []


class OutputItem(BaseModel):
    id: str
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "custom_tool_call",
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
        "tool_search_call",
    ]
    status: Literal["completed", "incomplete"]
    content: list[OutputPart] = []
    summary: list[OutputPart] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = ""  # a tool search's are an object
    input: str = ""  # of a custom tool
    action: dict[str, Any] = {}  # of a shell
    operation: dict[str, Any] = {}  # of a patch


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Response(BaseModel):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete", "in_progress", "cancelled", "failed"]
    store: bool
    background: bool = False
    previous_response_id: str | None = None
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputItem]
    tools: list[dict[str, Any]]
    ignored_tools: list[str] = []  # the types of the hosted tools that the request offered
    service_tier: Literal["priority", "default", "flex"] | None = None
    system_fingerprint: str = ""  # a background response has these once it has finished
    usage: ResponseUsage | None = None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class InputItems(BaseModel):
    object: Literal["list"]
    data: list[dict[str, Any]]
    has_more: bool
    first_id: str
    last_id: str
