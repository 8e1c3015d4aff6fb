"""The publishers' own chat templates: those in the `trl` package, and in any folder of one's own.

    CHAT_TEMPLATES=llama.cpp/models/templates pytest tests/router/test_real_templates.py

Of the folder's `.jinja` files, those are tested whose tool format is a supported one.
"""

import importlib.metadata
import json
import os
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from kvbaton.errors import SetupError
from kvbaton_router.api.errors import ApiError
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats import typescript
from kvbaton_router.text.tool_formats.mistral import MISTRAL_ARGS
from kvbaton_router.text.tool_formats.registry import TOOL_PARSERS, choose_tool_format
from tests.router.rig import CHAT, spec_of_today
from tests.support.replies import allows, encode, parse_tokens, random_replies
from tests.support.templates import HELLO, served
from tests.support.tool_formats import CALLS, FAMILIES

TRL = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
IN_TRL = {
    "qwen3_coder": [
        *("qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next", "qwen3_5_think", "qwen3_6_v2"),
        *("nemotron_3_nano", "nemotron_3_ultra"),
    ],
    "glm47": ["glm4moe", "glm4_7", "glm5", "glm5_2", "glm5_3"],
    "deepseek_v3": ["deepseekv3", "deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v4"],
    "deepseek_v31": ["deepseekv3_v5", "deepseekv3_v6"],
    "mistral": ["mistral_medium_3_5", "mistral_medium_3_5_v2"],
    "openai": ["gptoss"],
}
FORMATS = {name: TOOL_PARSERS[name] for name in FAMILIES} | {"mistral": MISTRAL_ARGS}

PROPERTIES = {
    "city": {"description": "Its name", "type": "string"},
    "days": {"items": {"type": "integer"}, "type": "array"},
    "zip": {"type": "string"},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["city"], "type": "object"}
# The keys are in order, as Kimi's own code would put them.
FUNCTION = {"description": "Le temps à venir", "name": "weather", "parameters": PARAMETERS}
TOOLS = [{"function": FUNCTION, "type": "function"}]
ARGUMENTS = {"city": 'Zürich <&>\n"Nord"', "days": [1, 2], "zip": "8001"}


def own_templates():
    folder = os.environ.get("CHAT_TEMPLATES")
    for path in sorted(Path(folder).glob("*.jinja")) if folder else ():
        try:
            found = choose_tool_format(ChatTemplate(path.read_text(), {}), [CALLS], "auto")
        except SetupError:
            continue
        yield from ((name, path) for name, each in FORMATS.items() if each == found)


@pytest.fixture(
    scope="module",
    params=[
        *((name, TRL / f"{stem}.jinja") for name, stems in IN_TRL.items() for stem in stems),
        *own_templates(),
    ],
    ids=lambda param: param[1].stem,
)
def real(request, tiny, tmp_path_factory):
    name, path = request.param
    model = FAMILIES[name].served(tiny, tmp_path_factory.mktemp("real"), chat_template=path)
    assert model.tool_format == FORMATS[name]
    return name, model


def prompt(model, messages, **fields):
    spec = spec_of_today(CHAT, model, messages=messages, **fields)
    return model.tokenizer.decode(list(spec.prompts[0].token_ids))


def oracle(model, messages, tools=None, **variables):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model.folder)
    if tools:
        variables["tools_ts_str"] = typescript.declare(tools)
    if model.tool_format.name == "nemotron_json" and variables.get("enable_thinking") is False:
        messages = [messages[0] | {"content": messages[0]["content"] + " /no_think"}, *messages[1:]]
    options = {"chat_template": model.template.text, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, tools, tokenize=False, **options | variables)


def loop(name, arguments, **reply):
    call_id = "functions.weather:0" if name == "kimi_k2" else "abcdefghi"
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": calls} | reply,
        {"role": "tool", "content": "dry", "tool_call_id": call_id},
    ]


def native_loop(name, model):
    """The first form of the loop in which transformers shows the call, and its reasoning if any."""
    part = {"type": "thinking", "thinking": "Hmm."}
    reasonings = [{"reasoning_content": "Hmm."}, {"thinking": "Hmm."}]
    reasonings += [{"content": [part]}] if name == "mistral" else [{"content": None}]
    shown = []
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS, ensure_ascii=False)):
        for reasoning in reasonings:
            turns = loop(name, arguments, **reasoning)
            try:
                text = oracle(model, turns, TOOLS)
            except Exception:  # a template is a program
                continue
            if "8001" in text:
                shown.append(("Hmm." in text, turns))
    if not shown:
        pytest.skip("transformers cannot render a call with this template")
    return max(shown, key=lambda each: each[0])[1]


def test_a_plain_conversation_is_that_of_apply_chat_template(real):
    name, model = real
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    turns += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Rain?"}]
    assert prompt(model, turns) == oracle(model, turns)
    for thinks in (False, True):
        effort = {"reasoning_effort": "high"} if thinks and name == "mistral" else {}
        expected = oracle(model, turns, enable_thinking=thinks, thinking=thinks, **effort)
        assert prompt(model, turns, enable_thinking=thinks) == expected
    high = {"reasoning_effort": "xhigh" if "'xhigh'" in model.template.text else "high"}
    expected = oracle(model, turns, **high, enable_thinking=True, thinking=True)
    assert prompt(model, turns, **high) == expected


def test_a_loop_with_tools_is_that_of_apply_chat_template(real):
    name, model = real
    sent = loop(name, json.dumps(ARGUMENTS), content=None, reasoning="Hmm.")
    native = native_loop(name, model)
    text = prompt(model, sent, tools=TOOLS)
    if model.template.takes_tools:
        assert text == oracle(model, native, TOOLS)
    else:
        assert prompt(model, sent) == oracle(model, native)
        note, _, rest = text.partition("Be brief.")
        assert rest == oracle(model, native).partition("Be brief.")[2]
        assert json.dumps(TOOLS[0], ensure_ascii=False) in note
        assert model.tool_format.example_call in note


def test_a_call_as_the_template_writes_it_is_parsed_and_allowed(real):
    name, model = real
    family, tool_format = FAMILIES[name], model.tool_format
    text = oracle(model, native_loop(name, model), TOOLS).partition("Rain?")[2]
    if name == "openai":
        call = text[text.index(" to=functions") : text.index("<|call|>")]
    elif name == "mistral":
        call = text[text.index(tool_format.opening) : text.index("</s>")]
    else:  # the first V3 template forgets to close a single call's block
        end = tool_format.call_closing if name == "deepseek_v3" else tool_format.closing
        call = text[text.index(tool_format.opening) : text.index(end) + len(end)]
        call += tool_format.closing if end != tool_format.closing else ""
        if text.partition(end)[2].startswith(("\n<|im_end|>", "\n<SPECIAL_12>")):
            call += "\n"  # Nemotron's, before the end of the turn
    spec = spec_of_today(CHAT, model, messages=HELLO, tools=TOOLS, tool_choice="required")
    thought = {"begun": "Hm</think>", "maybe": "", "never": ""}[spec.layout.thinking]
    written = (family.thought % "Hm" if name == "openai" else thought) + call
    reply = parse_tokens(model, spec, encode(model, written))
    assert (reply.content, reply.decoded_calls()) == ("", [("weather", ARGUMENTS)])
    assert allows(model, spec, written)


def assert_every_reply_can_be_sent_back(model):
    def calls(*arguments):
        functions = [{"name": "weather", "arguments": each} for each in arguments]
        return [{"id": f"call_{i}", "function": each} for i, each in enumerate(functions)]

    replies = [
        {"content": "", "reasoning": "Cut short"},
        {"content": "<|channel|>final<|message|>Sure", "reasoning": "Hm"},
        {"content": "Let me see.", "reasoning": "Hm", "tool_calls": calls('{"city": "Oslo"}')},
        {"content": None, "tool_calls": calls('{"city": "Oslo"}', '{"city": "Rome"}')},
        {"content": None, "tool_calls": calls('{"city": "Oslo')},
    ]
    choice = {"properties": {"unit": {"enum": [1, 2], "default": 1}}}
    tools = [
        *TOOLS,
        {"function": {"name": "now"}},
        {"function": {"name": "f", "parameters": choice}},
    ]
    for reply in replies:
        made = reply.get("tool_calls", [])
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"Result{call['id']}"}
            for call in made
        ]
        for ending in ([], [{"role": "user", "content": "More"}]):
            turns = [*HELLO, {"role": "assistant"} | reply, *results, *ending]
            text = prompt(model, turns, tools=tools)
            wanted = [turn["content"] for turn in (*HELLO, *results, *ending)]
            wanted += ["Oslo", "Rome"][: len(made)]
            assert [each for each in wanted if each not in text] == [], turns


def test_every_reply_can_be_sent_back(real):
    assert_every_reply_can_be_sent_back(real[1])


def test_gemma_3_takes_system_turns_and_tools(tiny):
    model = served(tiny, chat_template=TRL / "gemma3.jinja")
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    turns += [{"role": "assistant", "content": "Hi"}, *HELLO]
    assert prompt(model, turns) == oracle(model, turns)
    assert model.tool_format == TOOL_PARSERS["hermes"]
    assert_every_reply_can_be_sent_back(model)


@pytest.mark.parametrize("stem", ["deepseek_r1_distill", "deepseekv3_v2"])
def test_a_model_distilled_from_r1_keeps_the_hermes_format(tiny, stem):
    model = served(tiny, chat_template=TRL / f"{stem}.jinja")
    text = prompt(model, loop("hermes", "{}"))
    assert '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>' in text


def test_mistral_gets_one_of_its_two_efforts_unless_the_templates_own_variable_is_set(tiny):
    model = served(tiny, chat_template=TRL / "mistral_medium_3_5.jinja")
    for asked, given in (("none", "none"), ("low", "high"), ("medium", "high")):
        expected = oracle(model, HELLO, reasoning_effort=given)
        assert prompt(model, HELLO, reasoning_effort=asked) == expected
    with pytest.raises(ApiError, match="reasoning_effort must be"):
        prompt(model, HELLO, chat_template_kwargs={"reasoning_effort": "low"})


def continuing(name):
    """With thinking on, Nemotron Nano v2's template takes the message for reasoning."""
    thinking = {"enable_thinking": False} if name == "nemotron_json" else {}
    return {"continue_final_message": True, **thinking}


@pytest.mark.parametrize("start", ["It will", "It will ", "It will\n"])
def test_a_continued_message_ends_the_prompt_as_in_transformers(real, start):
    name, model = real
    messages = [*HELLO, {"role": "assistant", "content": start}]
    options = {**continuing(name), "add_generation_prompt": False}
    assert prompt(model, messages, **options) == oracle(model, messages, **options)
    reply = parse_tokens(
        model, spec_of_today(CHAT, model, messages=messages, **options), encode(model, " rain.")
    )
    assert (reply.reasoning, reply.content) == ("", " rain.")


def test_a_clients_grammar_holds_for_the_answer_in_every_format(real):
    _, model = real
    fields = {"guided_grammar": 'root ::= "yes" | "no"', "enable_thinking": False}
    spec = spec_of_today(CHAT, model, messages=HELLO, **fields)
    hopes = ["yes", model.reasoning_format.closing, "<|end|>"]
    answers = {reply.content for reply in random_replies(model, spec, hopes, 4)}
    assert answers <= {"yes", "no"}


@pytest.mark.parametrize("start", ["", "It is "])
def test_a_continued_message_takes_a_constraint_with_no_further_header(real, start):
    name, model = real
    messages = [*HELLO, {"role": "assistant", "content": start}]
    spec = spec_of_today(CHAT, model, messages=messages, guided_choice=["a"], **continuing(name))
    assert allows(model, spec, "a")
