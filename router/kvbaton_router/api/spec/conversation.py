"""From turns and tools to the text of a prompt, through the model's chat template."""

from kvbaton_router.api.errors import bad_request, too_long
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text.history import fit_to_template, fit_tools
from kvbaton_router.text.template import MAX_CHARACTERS, ChatTemplate, PromptTooLong
from kvbaton_router.text.tool_formats.json_calls import HERMES

# Marks where the last message ends in the rendered text. Its space shows if the template trims.
_END_OF_MESSAGE = "<kvbaton:end-of-message> "
_NO_THINK = "/no_think"


def render_conversation(
    turns: list[Json],
    tools: list[Json],
    variables: Json,
    model: ServedModel,
    param: str,
    *,
    now: float | None,
    continue_final_message: bool = False,
) -> str:
    """Raises ApiError, which names `param`.

    Turns and tools have the form that transformers' `apply_chat_template` takes, and each turn's
    content is a text. `variables` are the template's further ones. With `continue_final_message`
    the text ends where the last turn's content does, so that the model goes on with that.
    `now` is the context's, since some templates write the date. None means the present.
    """
    template = model.template
    if template is None:
        advice = "use /v1/completions, or start with --chat-template"
        raise bad_request(param, f"this model has no chat template; {advice}")
    tool_format = model.tool_format or HERMES
    if continue_final_message:
        turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + _END_OF_MESSAGE}]
    defaults = _with_thinking(model.defaults.chat_template_kwargs, template)
    variables = defaults | _with_thinking(variables, template)
    turns = _with_thinking_signal(turns, variables, template)
    turns = fit_to_template(turns, tools, template, tool_format)
    if tools:
        variables = {"tools": fit_tools(tools, template)} | variables
    try:
        variables = tool_format.template_variables(variables, template)
        text = template.render(turns, variables, now)
        text.encode()  # a template can write half of a surrogate pair
    except PromptTooLong:
        raise too_long(param, f"it has over {MAX_CHARACTERS} characters") from None
    except Exception as error:  # a template is a program, and these turns are its input
        cause = str(error)[:500].encode(errors="replace").decode()
        raise bad_request(param, f"the chat template failed: {cause}") from None
    return _up_to_end_of_message(text, param) if continue_final_message else text


def _up_to_end_of_message(text: str, param: str) -> str:
    before, mark, after = text.rpartition(_END_OF_MESSAGE.rstrip())
    if not mark:
        raise bad_request(param, "the chat template leaves out the message that is to be continued")
    return before if after.startswith(" ") else before.rstrip()


def _with_thinking(variables: Json, template: ChatTemplate) -> Json:
    """DeepSeek's and Kimi K2.5's templates have their own name for `enable_thinking`."""
    has_own_name = "thinking" in template.variables and "enable_thinking" not in template.variables
    if has_own_name and "enable_thinking" in variables:
        return {"thinking": variables["enable_thinking"]} | variables
    return variables


def _with_thinking_signal(turns: list[Json], variables: Json, template: ChatTemplate) -> list[Json]:
    """Nemotron Nano v2's template has no `enable_thinking`. It reads a signal, and removes it."""
    reads_signal = _NO_THINK in template.text and "enable_thinking" not in template.variables
    if not reads_signal or variables.get("enable_thinking") is not False:
        return turns
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": _NO_THINK}, *turns]
    return [turns[0] | {"content": f"{_NO_THINK} {turns[0]['content']}"}, *turns[1:]]
