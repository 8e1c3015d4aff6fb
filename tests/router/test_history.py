"""Conversations that a template would refuse, or drop a part of, reach the prompt in full."""

import itertools
from dataclasses import replace

import pytest

from kvbaton_router.text.template import ChatTemplate
from tests.router.rig import CHAT, RESPONSES, spec_of
from tests.support.templates import TOOLS, served
from tests.support.tiny_model import TEMPLATE

_TURN = "[{{ m.role }}]{{ m.content }}"
_CALLS = "{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments }}){% endfor %}"
_NAMES_TOOLS = "{% if tools %}[tools]{% endif %}"
_REFUSE = '{{ raise_exception("no") }}'
TEMPLATES = {
    "takes anything": f"{_NAMES_TOOLS}{{% for m in messages %}}{_TURN}{_CALLS}{{% endfor %}}",
    "knows no tools": TEMPLATE,
    # As R1-Distill's does.
    "keeps the last system turn": (
        '{{ (messages | selectattr("role", "eq", "system") | list | last or {}).content }}'
        '{% for m in messages if m.role != "system" %}' + _TURN + "{% endfor %}"
    ),
    # As Mistral Nemo's does, which also shows the system turn only in a final user turn.
    "alternates": (
        _NAMES_TOOLS + '{% set first = 1 if messages[0].role == "system" else 0 %}'
        '{% for m in messages[first:] if m.role != "tool" and not m.tool_calls %}'
        '{% if m.role != loop.cycle("user", "assistant") %}' + _REFUSE + "{% endif %}{% endfor %}"
        "{% for m in messages[first:] %}[{{ m.role }}]"
        '{% if first and loop.last and m.role == "user" %}{{ messages[0].content }}\n\n{% endif %}'
        "{{ m.content }}" + _CALLS + "{% endfor %}"
    ),
    # As Llama 3.1's does.
    "takes one call in a turn": (
        _NAMES_TOOLS + "{% for m in messages %}" + _TURN + "{% if m.tool_calls %}"
        "{% if m.tool_calls | length > 1 %}" + _REFUSE + "{% endif %}"
        "({{ m.tool_calls[0].function.arguments | items | list }}){% endif %}{% endfor %}"
    ),
    # As Llama 3.1's does, whatever that turn's role is.
    "writes the tools into the first turn": (
        '{% set first = 1 if messages[0].role == "system" else 0 %}'
        "{% for m in messages %}{% if tools and loop.index0 == first %}[user][tools]{{ m.content }}"
        "{% else %}" + _TURN + _CALLS + "{% endif %}{% endfor %}"
    ),
    # As Mistral 7B's does.
    "writes the system turn into the user's first": (
        '{% set first = 1 if messages[0].role == "system" else 0 %}{% for m in messages[first:] %}'
        '{% if m.role != loop.cycle("user", "assistant") or not m.content %}'
        + _REFUSE
        + "{% endif %}[{{ m.role }}]{% if first and loop.first %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}{% endfor %}"
    ),
    "starts with a system turn or the user's": (
        f'{{% if messages[0].role == "assistant" %}}{_REFUSE}{{% endif %}}{TEMPLATE}'
    ),
    "refuses system turns and empty ones": (
        '{% for m in messages %}{% if m.role == "system" or not m.content %}'
        f"{_REFUSE}{{% endif %}}{_TURN}{{% endfor %}}"
    ),
}


@pytest.fixture(scope="module")
def prompt(tiny):
    plain = served(tiny)
    models = {k: replace(plain, template=ChatTemplate(v, {})) for k, v in TEMPLATES.items()}

    def rendered(template, messages=None, **fields):
        model = models[template]
        if messages is None:
            spec = spec_of(RESPONSES, model, **fields)
        else:
            spec = spec_of(CHAT, model, messages=messages, **fields)
        return model.tokenizer.decode(list(spec.prompts[0].token_ids))

    return rendered


def turn(role, text):
    return {"role": role, "content": text}


def calls(*cities, arguments='{"city": "%s"}'):
    made = [{"id": c, "function": {"name": "weather", "arguments": arguments % c}} for c in cities]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(city):
    return {"role": "tool", "tool_call_id": city, "content": f"{city} is dry"}


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_reply_can_be_sent_back_and_no_text_is_lost(prompt, template):
    openings = [
        ([], []),
        ([turn("system", "Rule1"), turn("developer", "Rule2")], ["Rule1", "Rule2"]),
        ([turn("system", "Rule1"), turn("user", "Notes")], ["Rule1", "Notes"]),
    ]
    replies = [
        ([turn("assistant", "Sure")], ["Sure"]),
        ([turn("assistant", "")], []),
        ([turn("assistant", "Sure"), turn("assistant", "Done")], ["Sure", "Done"]),
        ([calls("Oslo"), result("Oslo")], ["Oslo", "Oslo is dry"]),
        ([calls("Oslo", arguments='{"city": "%s'), result("Oslo")], ["Oslo", "Oslo is dry"]),
        ([calls("Oslo", "Rome"), result("Rome"), result("Oslo")], ["Oslo", "Rome", "Rome is dry"]),
        ([calls("Oslo", "Rome")], ["Oslo", "Rome"]),
    ]
    endings = [
        ([], []),
        ([turn("user", "More")], ["More"]),
        ([turn("developer", "Rule3"), turn("user", "More")], ["Rule3", "More"]),
    ]
    for opening, reply, ending, tools in itertools.product(openings, replies, endings, ([], TOOLS)):
        messages = [*opening[0], turn("user", "Rain?"), *reply[0], *ending[0]]
        text = prompt(template, messages, tools=tools)
        for part in [*opening[1], "Rain?", *reply[1], *ending[1]]:
            assert part in text, messages
            text = text.replace(part, "", 1)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_user_need_not_speak_first(prompt, template):
    rule, greeting, question = turn("system", "Rule"), turn("assistant", "Hi"), turn("user", "Why")
    conversations = [
        ([rule], ["Rule"]),
        ([greeting], ["[assistant]", "Hi"]),
        ([greeting, question], ["[assistant]", "Hi", "Why"]),
        ([rule, greeting, question], ["Rule", "[assistant]Hi", "Why"]),
        ([rule, calls("Oslo"), result("Oslo")], ["Rule", "Oslo is dry", "Oslo"]),
    ]
    for (messages, parts), tools in itertools.product(conversations, ([], TOOLS)):
        text = prompt(template, messages, tools=tools)
        for part in parts:
            assert part in text, messages
            text = text.replace(part, "", 1)


def test_a_blank_turn_goes_before_a_greeting_only_where_it_must(prompt):
    messages = [turn("assistant", "A"), turn("user", "B")]
    assert prompt("alternates", messages) == "[user][assistant]A[user]B"
    assert prompt("takes anything", messages) == "[assistant]A[user]B"
    assert prompt("takes anything", [turn("system", "A")]) == "[system]A"
    text = prompt("starts with a system turn or the user's", [turn("system", "S"), *messages])
    assert text == "[system]S[assistant]A[user]B[assistant]"


def test_a_template_that_takes_a_conversation_gets_it_unchanged(prompt):
    messages = [turn("system", "A"), turn("system", "B"), turn("user", "C"), turn("user", "D")]
    messages += [calls("x", "y"), result("y"), turn("system", "E"), turn("assistant", "")]
    assert prompt("takes anything", messages) == (
        "[system]A[system]B[user]C[user]D[assistant](weather{'city': 'x'})(weather{'city': 'y'})"
        "[tool]y is dry[system]E[assistant]"
    )


def test_system_turns_are_merged_in_their_order(prompt):
    items = [turn("developer", "B"), turn("user", "C")]
    assert prompt("keeps the last system turn", instructions="A", input=items) == "A\n\nB[user]C"
    assert prompt("alternates", instructions="A", input=items) == "[user]A\n\nB\n\nC"


def test_the_system_turn_stays_in_its_place_after_a_call(prompt):
    asked = [turn("system", "A"), turn("user", "B")]
    answered = prompt("alternates", [*asked, calls("x"), result("x")], tools=TOOLS)
    assert answered.startswith(prompt("alternates", asked, tools=TOOLS))


def test_each_call_gets_a_turn_of_its_own_with_its_result(prompt):
    together = [turn("user", "A"), calls("x", "y"), result("y"), result("x")]
    apart = [turn("user", "A"), calls("x"), result("x"), calls("y"), result("y")]
    assert prompt("takes one call in a turn", together) == prompt("takes one call in a turn", apart)


def test_earlier_calls_are_spelled_out_without_an_offer_of_tools(prompt):
    assert prompt("knows no tools", [turn("user", "A"), calls("x"), result("x")]) == (
        '[user]A[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "x"}}\n'
        "</tool_call>[user]<tool_response>\nx is dry\n</tool_response>[assistant]"
    )
