"""How the templates of Qwen3.5, Qwen3-Next, Nemotron and GLM-5 are told whether to think."""

import functools

import pytest

from kvbaton_router.text.template import BUILT_IN_TEMPLATES
from tests.router.rig import CHAT, RESPONSES, spec_of
from tests.router.test_messages_requests import MESSAGES
from tests.router.test_real_templates import (
    TOOLS,
    TRL,
    assert_every_reply_can_be_sent_back,
    loop,
    oracle,
    prompt,
)
from tests.support.replies import encode, parse_tokens
from tests.support.templates import HELLO, served
from tests.support.tool_formats import FAMILIES

OTHERS = {
    "deepseek_v32": BUILT_IN_TEMPLATES["deepseek_v32"],
    "nemotron_nano_v2": FAMILIES["nemotron_json"].template,
}


@pytest.fixture(scope="module")
def model_with(tiny):
    @functools.cache
    def load(stem):
        return served(tiny, chat_template=OTHERS.get(stem, TRL / f"{stem}.jinja"))

    return load


def requests(*, thinks):
    effort = "high" if thinks else "none"
    thinking = {"type": "adaptive" if thinks else "disabled"}
    return [
        (CHAT, {"messages": HELLO, "enable_thinking": thinks}),
        (
            CHAT,
            {"messages": [{"role": "system", "content": "Hi"}, *HELLO], "reasoning_effort": effort},
        ),
        (RESPONSES, {"input": "Hello", "reasoning": {"effort": effort}}),
        (MESSAGES, {"messages": HELLO, "max_tokens": 99, "thinking": thinking}),
    ]


@pytest.mark.parametrize(
    "stem",
    ["qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "nemotron_3_super", "glm5", "glm5_2", *OTHERS],
)
@pytest.mark.parametrize("thinks", [False, True])
def test_each_dialect_switches_thinking(model_with, stem, thinks):
    model = model_with(stem)
    for dialect, fields in requests(thinks=thinks):
        reply = parse_tokens(model, spec_of(dialect, model, **fields), encode(model, "Hm"))
        assert (reply.reasoning, reply.content) == (("Hm", "") if thinks else ("", "Hm"))


@pytest.mark.parametrize(
    ("stem", "efforts"),
    [
        ("qwen3_8", {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        ("glm5_2", {"low": "high", "high": "high", "xhigh": "max"}),
        ("glm5_3", {"none": "low", "medium": "high", "max": "max"}),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(model_with, stem, efforts):
    model = model_with(stem)
    for asked, given in efforts.items():
        expected = oracle(model, HELLO, reasoning_effort=given)
        assert prompt(model, HELLO, reasoning_effort=asked) == expected


@pytest.mark.parametrize(
    ("stem", "thinking"), [("qwen3_instruct_2507", "maybe"), ("qwen3_thinking_2507", "begun")]
)
def test_qwen3_next_calls_tools_in_the_hermes_format(model_with, stem, thinking):
    model = model_with(stem)
    turns = loop("hermes", {"city": "Oslo"}, reasoning_content="Hmm.")
    assert prompt(model, turns, tools=TOOLS) == oracle(model, turns, TOOLS)
    layout = spec_of(CHAT, model, messages=turns, tools=TOOLS).layout
    assert (layout.tool_format_name, layout.thinking) == ("hermes", thinking)
    assert_every_reply_can_be_sent_back(model)


@pytest.mark.parametrize("stem", ["qwen3_6_v2", "qwen3_thinking_2507", "nemotron_3_nano"])
def test_the_next_prompt_differs_only_where_the_earlier_one_asked_for_thinking(model_with, stem):
    """A hybrid model's state is cached only at some distance from the end of a prompt."""
    model = model_with(stem)
    turns = loop("hermes", "{}", reasoning="Hmm.")
    reply = {"role": "assistant", "content": "Dry.", "reasoning": "Hmm."}
    for earlier, later in ((turns[:2], turns), (turns[:2], [*turns[:2], reply, *HELLO])):
        before, after = (prompt(model, each, tools=TOOLS) for each in (earlier, later))
        assert after.startswith(before.removesuffix("<think>\n"))
