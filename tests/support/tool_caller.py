"""A checkpoint that goes round a tool loop for any client, with no help from the request.

A reciting model looks only at the prompt's last token, so its template picks the reply. The user
names an errand. The model calls that errand's function if the prompt offers it, and gives ANSWER
once the tool's result holds the expected text. In any other case it gives LOST.
"""

import json
from typing import NamedTuple

from tests.support import reciting
from tests.support.replies import encode
from tests.support.templates import served
from tests.support.tiny_model import EOS, edit_json, save_tokenizer

THOUGHT, ANSWER, LOST = "I need a tool.", "The errand is done.", "I am lost."

_CONVERSATION = """\
{% if tools %}[tools]{{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.role == "system" and not loop.first %}{{ raise_exception("one system turn") }}{% endif %}
[{{ m.role }}]{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{% endfor %}
{% set question = messages | selectattr("role", "eq", "user") | map(attribute="content") | join %}
{% set offered = (tools or []) | map(attribute="function.name") | list %}
{% set result = messages[-1].content if messages[-1].role == "tool" else none %}
{% set called = messages | map(attribute="tool_calls") | select | map("first")
  | map(attribute="function.name") | list %}
"""


class Errand(NamedTuple):
    function: str  # by the name that the model sees
    arguments: dict
    result: str  # a part of what the tool must return


def ask(name):
    return f"Run the errand {name}."


def save_tool_caller(folder, errands, max_len=8192):
    """`errands` are by their names. Each takes four of the 43 tokens that are free."""
    replies = {"<answer>": [ANSWER[:10], ANSWER[10:]], "<lost>": [LOST]}
    branches = []
    for number, (name, errand) in enumerate(errands.items()):
        call = json.dumps(
            {"name": errand.function, "arguments": errand.arguments}, ensure_ascii=False
        )
        # A token has one successor, so no two calls may share one.
        first, second = len(call) // 2, len(call) * 3 // 4
        replies[f"<errand{number}>"] = [
            f"<think>{THOUGHT}</think>\n\n<tool_call>\n{call[:first]}",
            call[first:second],
            f"{call[second:]}\n</tool_call>",
        ]
        function = json.dumps(errand.function)
        is_asked = f"{json.dumps(ask(name))} in question"
        is_answered = f"called == [{function}] and {json.dumps(errand.result)} in (result or '')"
        branches.append(f"{is_asked} and {is_answered} %}}<answer>")
        branches.append(f"{is_asked} and not called and {function} in offered %}}<errand{number}>")
    template = f"{_CONVERSATION}{{% if {'{% elif '.join(branches)}{{% else %}}<lost>{{% endif %}}"

    words = [word for cue, reply in replies.items() for word in (cue, *reply)]
    assert len(set(words)) == len(words), words
    reciting.save_reciter(folder)
    edit_json(folder / "config.json", max_position_embeddings=max_len)
    save_tokenizer(folder, template, added=words)
    model = served(folder)
    scripts = [[*encode(model, cue + "".join(reply)), EOS] for cue, reply in replies.items()]
    reciting.teach(folder, scripts)
    return folder
