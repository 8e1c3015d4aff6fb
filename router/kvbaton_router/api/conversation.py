"""From messages and tools to the text of a prompt."""

import contextlib
import hashlib

import msgspec

from kvbaton_router.api.errors import bad_request, too_long
from kvbaton_router.schema.chat import Conversation, Message, ToolCall, text_of
from kvbaton_router.schema.common import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.history import fit_to_template
from kvbaton_router.text.template import MAX_CHARACTERS, PromptTooLong


def render(request: Conversation, model: ServedModel) -> str:
    if (template := model.template) is None:
        raise bad_request(
            "messages",
            "this model has no chat template; use /v1/completions, or start with --chat-template",
        )
    short_ids = bool(model.tool_format and model.tool_format.short_ids)
    messages = [_message(message, short_ids) for message in request.messages]
    variables: Json = {"add_generation_prompt": request.add_generation_prompt}
    if effort := request.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if request.enable_thinking is not None:
        variables["enable_thinking"] = request.enable_thinking
    if tools := [tool.given for tool in request.tools]:
        variables["tools"] = tools
    messages = fit_to_template(messages, tools, template)
    try:
        text = template.render(messages, variables | request.chat_template_kwargs)
        text.encode()  # a template can write half of a surrogate pair
    except PromptTooLong:
        raise too_long("messages", f"it has over {MAX_CHARACTERS} characters") from None
    except Exception as error:  # a template is a program, and these messages are its input
        cause = str(error)[:500].encode(errors="replace").decode()
        raise bad_request("messages", f"the chat template failed: {cause}") from None
    return text


def _message(message: Message, short_ids: bool) -> Json:
    """Templates test for keys, so those without a value are left out."""
    role = "system" if message.role == "developer" else message.role
    content = text_of(message.content) or message.refusal or ""
    made = {"role": role, "content": content} | (message.model_extra or {})
    if "reasoning" in made:
        made.setdefault("reasoning_content", made["reasoning"])
    if message.tool_calls:
        made["tool_calls"] = [_call(call, short_ids) for call in message.tool_calls]
    if message.tool_call_id is not None:
        made["tool_call_id"] = _call_id(message.tool_call_id, short_ids)
    return made


def _call(call: ToolCall, short_ids: bool) -> Json:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a call may have been cut short
            arguments = msgspec.json.decode(arguments, type=dict)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _call_id(call.id, short_ids), "type": "function", "function": function}


def _call_id(given: str, short: bool) -> str:
    return hashlib.sha256(given.encode()).hexdigest()[:9] if short and len(given) != 9 else given
