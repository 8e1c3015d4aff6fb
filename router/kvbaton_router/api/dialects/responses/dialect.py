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
from kvbaton_router.api.dialects.responses.toolbox import Callee, Toolbox
from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.types import GenerationSpec, GrammarOrigin
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel

# The chat request's fields, as a client of this dialect knows them.
_OWN_NAMES = {"messages": "input", "response_format": "text.format"}


class ResponsesDialect(OpenAiDialect[ResponsesRequest]):
    path = "/v1/responses"
    request_type = ResponsesRequest
    summary = "Create a response"
    reply_type = Response

    def to_spec(self, request: ResponsesRequest, context: RequestContext) -> GenerationSpec:
        toolbox = request.toolbox()
        try:
            chat_request = request.as_chat(toolbox)
        except ValidationError as error:
            raise describe_invalid(error) from None
        spec = ChatDialect().to_spec(chat_request, context)
        output = _output_options(request, toolbox)
        repeated = _repeated_fields(request, toolbox, spec.sampling) | {OUTPUT_OPTIONS: output}
        return replace(
            spec,
            reply=replace(spec.reply, repeats_at_end=request.stream),
            grammar_origin=_without_advice_on_strict(spec.grammar_origin, output.callees),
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


def _without_advice_on_strict(origin: GrammarOrigin, callees: dict[str, Callee]) -> GrammarOrigin:
    """Only a function has the field `strict`, which an error about a schema would suggest."""
    others = {name for name, callee in callees.items() if callee.type != "function"}
    schemas = [replace(use, when_loose="") if use.tool in others else use for use in origin.schemas]
    return replace(origin, schemas=tuple(schemas))


def _repeated_fields(request: ResponsesRequest, toolbox: Toolbox, sampling: Sampling) -> Json:
    """A response repeats the settings of its request, without the tools that were left out."""
    given_format = request.text.format
    text_format: Json = {"type": given_format.type}
    if given_format.type == "json_schema":
        text_format |= {"name": given_format.name, "schema": given_format.schema_}
    repeated: Json = {
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "tools": [tool.repeated() for tool in toolbox.offered],
        "parallel_tool_calls": request.parallel_tool_calls,
        "metadata": request.metadata,
        "tool_choice": request.tool_choice.repeated(),
        "text": {"format": text_format},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "store": bool(request.store),
    }
    repeated |= request.model_dump(
        include={"background", "previous_response_id"}, exclude_defaults=True
    )
    if toolbox.left_out:
        repeated["ignored_tools"] = toolbox.left_out
    return repeated
