"""The built-in template of DeepSeek V3.2. Its turns and tags are those of DeepSeek's encoder."""

import json

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton_router.text.template import BUILT_IN_TEMPLATES, ChatTemplate
from kvbaton_router.text.tool_formats.registry import TOOL_PARSERS, choose_tool_format
from tests.router.test_real_templates import TRL, assert_every_reply_can_be_sent_back, prompt
from tests.support.templates import HELLO
from tests.support.tiny_model import save_tokenizer
from tests.support.tool_formats import FAMILIES

BUILT_IN = BUILT_IN_TEMPLATES["deepseek_v32"]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "né")]
CALLS = [
    {"id": "a", "function": {"name": "f", "arguments": '{"s": "<é>\\n", "j": [true, "é"]}'}},
    {"id": "b", "function": {"name": "né", "arguments": "{}"}},
]
LOOP = [
    {"role": "system", "content": "Be brief."},
    *HELLO,
    {"role": "assistant", "content": "Hi", "reasoning": "Old"},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "Wait.", "reasoning": "Hm", "tool_calls": CALLS},
    {"role": "tool", "content": "dry", "tool_call_id": "a"},
    {"role": "tool", "content": "noon", "tool_call_id": "b"},
]
RENDERED_LOOP = """\
<s>Be brief.<|User|>Hello<|Assistant|></think>Hi</s><|User|>Rain?<|Assistant|>%sWait.

<|DSML|function_calls>
<|DSML|invoke name="f">
<|DSML|parameter name="s" string="true"><é>
</|DSML|parameter>
<|DSML|parameter name="j" string="false">[true, "é"]</|DSML|parameter>
</|DSML|invoke>
<|DSML|invoke name="né">

</|DSML|invoke>
</|DSML|function_calls></s>

<function_results>
<result>dry</result>
<result>noon</result>
</function_results>

%s""".replace("|", "\uff5c")


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("v32")
    return FAMILIES["deepseek_v32"].served(tiny, folder, chat_template=BUILT_IN)


def test_it_serves_only_a_checkpoint_of_that_family_without_a_template(tmp_path):
    def load(model_type, own):
        save_tokenizer(tmp_path, own)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return ChatTemplate.load(Checkpoint(tmp_path), None)

    assert choose_tool_format(load("deepseek_v32", None), [], "auto").name == "deepseek_v32"
    assert load("deepseek_v32", "own").text == "own"
    assert load("deepseek_v3", None) is None


def test_v32_exp_keeps_the_format_of_its_template_under_vllms_flag():
    template = ChatTemplate((TRL / "deepseekv3_v5.jinja").read_text(), {})
    assert choose_tool_format(template, [], "deepseek_v32") == TOOL_PARSERS["deepseek_v31"]


def test_it_thinks_only_if_asked_and_shows_reasoning_since_the_last_question(model):
    assert prompt(model, LOOP) == RENDERED_LOOP % ("</think>", "</think>")
    thinking = RENDERED_LOOP % ("<think>Hm</think>", "<think>")
    assert prompt(model, LOOP, enable_thinking=True) == thinking
    assert prompt(model, LOOP, chat_template_kwargs={"thinking": True}) == thinking
    later = prompt(model, [*LOOP, *HELLO], enable_thinking=True)
    assert later.startswith(prompt(model, LOOP))
    assert later.endswith("Hello<\uff5cAssistant\uff5c><think>")


def test_the_tools_follow_the_system_prompt_with_an_example_of_the_format(model):
    start, _, rest = prompt(model, LOOP).partition("Be brief.")
    text = prompt(model, LOOP, tools=TOOLS)
    note = text.removeprefix(start + "Be brief.").removesuffix(rest)
    assert note.endswith('<functions>\n{"name": "f"}\n{"name": "né"}\n</functions>\n')
    assert note.startswith("\n\n## Tools\n")
    form = TOOL_PARSERS["deepseek_v32"]
    assert all(tag in note for tag in (form.opening, form.call_opening, form.key_opening))


def test_later_system_turns_join_the_first(model):
    turns = [*LOOP[:3], {"role": "developer", "content": "Be kind."}, *HELLO]
    assert prompt(model, turns).startswith("<s>Be brief.\n\nBe kind.<\uff5cUser")


def test_a_prompt_that_asks_for_no_reply_ends_with_the_last_turn(model):
    assert prompt(model, HELLO, add_generation_prompt=False).endswith("Hello")
    assert prompt(model, LOOP, add_generation_prompt=False).endswith("</function_results>")


def test_every_reply_can_be_sent_back(model):
    assert_every_reply_can_be_sent_back(model)
