"""From turns and tools to the text of a prompt, through the model's chat template."""

import hashlib

from kvbaton_router.api.errors import bad_request, too_long
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.history import fit_to_template
from kvbaton_router.text.template import MAX_CHARACTERS, PromptTooLong
from kvbaton_router.text.tool_formats import SHORT_ID_LENGTH


def render_conversation(
    turns: list[Json], tools: list[Json], variables: Json, model: ServedModel, param: str
) -> str:
    """Raises ApiError, which names `param`.

    Turns and tools have the form that transformers' `apply_chat_template` takes, and each turn's
    content is a text. `variables` are the template's further ones.
    """
    template = model.template
    if template is None:
        advice = "use /v1/completions, or start with --chat-template"
        raise bad_request(param, f"this model has no chat template; {advice}")
    if model.tool_format and model.tool_format.short_ids:
        turns = [_with_short_call_ids(turn) for turn in turns]
    turns = fit_to_template(turns, tools, template)
    if tools:
        variables = {"tools": tools} | variables
    try:
        text = template.render(turns, variables)
        text.encode()  # a template can write half of a surrogate pair
    except PromptTooLong:
        raise too_long(param, f"it has over {MAX_CHARACTERS} characters") from None
    except Exception as error:  # a template is a program, and these turns are its input
        cause = str(error)[:500].encode(errors="replace").decode()
        raise bad_request(param, f"the chat template failed: {cause}") from None
    return text


def _with_short_call_ids(turn: Json) -> Json:
    turn = dict(turn)
    if "tool_calls" in turn:
        turn["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
    if "tool_call_id" in turn:
        turn["tool_call_id"] = _short_id(turn["tool_call_id"])
    return turn


def _short_id(call_id: str) -> str:
    if len(call_id) == SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]
