"""Which shapes of conversation a chat template renders in full, found by trying each."""

import functools
from dataclasses import dataclass

from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.interface import Turn, TurnStyle, as_given

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "look_up", "description": "Looks a key up", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class Capabilities:
    """Each is false if the template refuses that shape, or leaves a part of it out."""

    turn_style: TurnStyle = as_given  # all the others hold for turns in this style
    system: bool = True
    system_after_reply: bool = True  # a system turn, though the last turn is not the user's
    several_systems: bool = True  # at the start
    later_systems: bool = True
    systems_in_place: bool = True  # a later one stays where it is, even as the last turn
    repeated_roles: bool = True
    assistant_first: bool = True  # a reply or a call before the user has spoken
    assistant_after_system: bool = True  # the same, after a system turn
    assistant_only: bool = True  # with no user's turn at all
    system_only: bool = True
    empty_questions: bool = True
    empty_replies: bool = True
    calls: bool = True  # with their results
    parallel_calls: bool = True
    unparsed_arguments: bool = True  # a text, as a call has that was cut short
    user_after_result: bool = True


@functools.cache
def capabilities_of(
    template: ChatTemplate, styles: tuple[TurnStyle, ...], *, with_tools: bool
) -> Capabilities:
    """A template may take another path, or be another one, for a request with tools.

    Of the `styles`, it gets the first in which it shows the most of calls and reasoning.
    """
    variables = {"tools": _TOOLS} if with_tools else {}

    def renders_in(style: TurnStyle, *kinds: str) -> bool:
        turns, texts = _conversation(kinds)
        try:
            prompt = template.render(list(map(style, turns)), variables)
        except Exception:  # a template is a program
            return False
        return all(text in prompt for text in texts)

    def shown_in(style: TurnStyle) -> list[bool]:
        return [renders_in(style, "user", kind) for kind in ("call", "thought")]

    turn_style = max(styles, key=shown_in)
    renders = functools.partial(renders_in, turn_style)

    def assistant_may_follow(*opening: str) -> bool:
        return all(
            renders(*opening, kind, "user") or not renders("user", kind, "user")
            for kind in ("assistant", "call")
        )

    def shows_last_system(*earlier: str) -> bool:
        """The prompt must end with that turn, and then with what asks for a reply."""
        turns, texts = _conversation((*earlier, "system"))
        turns = list(map(turn_style, turns))
        try:
            prompt = template.render(turns, variables)
            unasked = template.render(turns, variables | {"add_generation_prompt": False})
        except Exception:  # a template is a program
            return False
        return prompt != unasked and prompt.find(texts[-1]) > prompt.find(texts[-2]) >= 0

    if not renders("user", "assistant", "user"):
        return Capabilities(turn_style)  # trials would tell nothing, so nothing is reshaped
    return Capabilities(
        turn_style=turn_style,
        system=renders("system", "user"),
        system_after_reply=renders("system", "user", "assistant"),
        several_systems=renders("system", "system", "user"),
        later_systems=renders("system", "user", "assistant", "system", "user"),
        systems_in_place=(
            shows_last_system("system", "user")
            and shows_last_system("user", "call")
            and renders("system", "user", "system", "assistant", "user")
        ),
        repeated_roles=renders("user", "user", "assistant", "assistant", "user"),
        assistant_first=assistant_may_follow(),
        assistant_after_system=assistant_may_follow("system"),
        assistant_only=renders("assistant"),
        system_only=renders("system"),
        empty_questions=renders("empty question", "assistant", "user"),
        empty_replies=renders("user", "empty reply", "user"),
        calls=renders("user", "call"),
        parallel_calls=renders("user", "calls"),
        unparsed_arguments=renders("user", "unparsed call"),
        user_after_result=renders("user", "call", "user"),
    )


@functools.cache
def needs_parameters(template: ChatTemplate) -> bool:
    """Whether the template fails on a tool that has no `parameters`, as Qwen3-Coder's may."""
    turns, _ = _conversation(("user",))
    function = {key: value for key, value in _FUNCTION.items() if key != "parameters"}
    try:
        template.render(turns, {"tools": [{"type": "function", "function": function}]})
    except Exception:  # a template is a program
        return True
    return False


def _conversation(kinds: tuple[str, ...]) -> tuple[list[Turn], list[str]]:
    """The turns, and the texts in them that a prompt must show. Calls come with their results."""
    turns: list[Turn] = []
    texts: list[str] = []

    def new_text() -> str:
        texts.append(f"Trial{len(texts):04}")  # nine characters, as Mistral's call ids have
        return texts[-1]

    def new_call(*, unparsed: bool) -> Turn:
        text = new_text()
        function = {"name": "look_up", "arguments": text if unparsed else {"key": text}}
        return {"id": text.replace("Trial", "trial"), "type": "function", "function": function}

    for kind in kinds:
        if kind in ("call", "calls", "unparsed call"):
            num_calls = 2 if kind == "calls" else 1
            calls = [new_call(unparsed=kind == "unparsed call") for _ in range(num_calls)]
            turns.append({"role": "assistant", "content": "", "tool_calls": calls})
            for call in calls:
                turns.append({"role": "tool", "content": new_text(), "tool_call_id": call["id"]})
        elif kind == "thought":
            reasoning = {"reasoning_content": new_text()}
            turns.append({"role": "assistant", "content": new_text()} | reasoning)
        elif kind == "empty question":
            turns.append({"role": "user", "content": ""})
        elif kind == "empty reply":
            turns.append({"role": "assistant", "content": ""})
        else:
            turns.append({"role": kind, "content": new_text()})
    return turns, texts
