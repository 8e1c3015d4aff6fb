"""From a Responses request to its spec, by way of the chat request that means the same."""

from dataclasses import replace

import msgspec
from pydantic import ValidationError

from kvbaton.protocol.record import Sampling
from kvbaton_router.api.body.parsing import describe_invalid
from kvbaton_router.api.dialects.chat.dialect import ChatDialect
from kvbaton_router.api.dialects.interface import Formatter, Progress
from kvbaton_router.api.dialects.openai.dialect import OpenAiDialect
from kvbaton_router.api.dialects.responses.described import Response
from kvbaton_router.api.dialects.responses.formatter import OUTPUT_OPTIONS, ResponsesFormatter
from kvbaton_router.api.dialects.responses.output_items import OutputOptions
from kvbaton_router.api.dialects.responses.request import ResponsesRequest
from kvbaton_router.api.dialects.responses.toolbox import Toolbox
from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel

# The chat request's fields, as a client of this dialect knows them.
_OWN_NAMES = {"messages": "input", "response_format": "text.format"}


class ResponsesDialect(OpenAiDialect[ResponsesRequest]):
    path = "/v1/responses"
    request_type = ResponsesRequest
    summary = "Answer, storing nothing"
    reply_type = Response

    def to_spec(self, request: ResponsesRequest, context: RequestContext) -> GenerationSpec:
        toolbox = request.toolbox()
        try:
            chat_request = request.as_chat(toolbox)
        except ValidationError as error:
            raise describe_invalid(error) from None
        spec = ChatDialect().to_spec(chat_request, context)
        repeated = _repeated_fields(request, toolbox, spec.sampling)
        repeated[OUTPUT_OPTIONS] = _output_options(request, toolbox)
        return replace(
            spec,
            reply=replace(spec.reply, repeats_at_end=request.stream),
            repeated_fields=msgspec.json.encode(repeated),
        )

    def formatter(self, spec: GenerationSpec, model: ServedModel, progress: Progress) -> Formatter:
        return ResponsesFormatter(spec, model, progress)

    def reword_refusal(self, error: ApiError) -> ApiError:
        # An unsupported parameter is one that the client did send under that name.
        if error.param not in _OWN_NAMES or error.code == "unsupported_parameter":
            return error
        own_name = _OWN_NAMES[error.param]
        return bad_request(own_name, str(error).replace(error.param, own_name, 1), error.code)


def _output_options(request: ResponsesRequest, toolbox: Toolbox) -> OutputOptions:
    return OutputOptions(
        callees=toolbox.callees(),
        has_summary=request.reasoning.summary in ("auto", "concise", "detailed"),
        has_encrypted_content="reasoning.encrypted_content" in request.include,
    )


def _repeated_fields(request: ResponsesRequest, toolbox: Toolbox, sampling: Sampling) -> Json:
    """A response repeats the settings of its request, without the tools that were left out."""
    given_format = request.text.format
    text_format: Json = {"type": given_format.type}
    if given_format.type == "json_schema":
        text_format |= {"name": given_format.name, "schema": given_format.schema_}
    unchanged = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
    repeated = request.model_dump(include=unchanged) | {
        "tools": [tool.repeated() for tool in toolbox.offered],
        "tool_choice": request.tool_choice.repeated(),
        "text": {"format": text_format},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "store": False,
    }
    if toolbox.left_out:
        repeated["ignored_tools"] = toolbox.left_out
    return repeated
