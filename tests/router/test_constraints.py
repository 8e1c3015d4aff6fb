"""Random walks through each grammar: whatever it allows is what the client asked for."""

import json
import random
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import tokenizers

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.grammar.compiler import Compiler
from kvbaton.grammar.guides import Guide
from kvbaton.protocol.messages import Token
from kvbaton.protocol.record import Sampling
from kvbaton_router.text.output import TextOutput
from tests.router.rig import CHAT, spec_of
from tests.support.templates import (
    HELLO,
    JSON_FORMAT,
    SCHEMA,
    TEMPLATE_STYLES,
    TOOLS,
    served,
    with_template,
)
from tests.support.tiny_model import EOS

THREADS = ThreadPoolExecutor(1)


@pytest.fixture(scope="module", params=TEMPLATE_STYLES)
def model(request, tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("style") / "model", request.param))


def walks(model, count=25, **fields):
    """Yields each reply by section. It leans toward markers, so that free text soon ends."""
    spec = spec_of(CHAT, model, messages=HELLO, **fields)
    compiler = Compiler(Checkpoint(model.folder))
    sampling, layout = spec.record(0).sampling, spec.layout
    markers = ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "{", "</s>"]
    hopes = [model.tokenizer.encode(each, add_special_tokens=False) for each in markers]
    hopes += [[model.tokenizer.id_of(char) for char in each] for each in markers[:4]]  # spelled
    for seed in range(count):
        choose, guide, output, hope = random.Random(seed), Guide(compiler, sampling, 301), [], []
        while output[-1:] != [EOS]:
            mask = guide.follow(output, THREADS).result()
            if choose.random() < 0.2:
                assert Guide(compiler, sampling, 301).follow(output, THREADS).result() == mask
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            )
            hope = hope or choose.choice([*hopes, []])
            wished = hope and hope[0] in allowed
            output.append(hope[0] if wished else int(choose.choice(allowed)))
            hope = hope[1:] if wished else []
        tokens = [Token(0, 0, token) for token in output]
        reply = {"reasoning": "", "content": "", "calls": [], "tokens": len(output)}
        for piece in TextOutput(model.tokenizer, sampling, [], layout).take(deque(tokens)):
            for kind, text in piece.deltas:
                if kind == "call":
                    reply["calls"].append([text, ""])
                elif kind == "arguments":
                    reply["calls"][-1][1] += text
                else:
                    reply[kind] += text
        for name, arguments in reply["calls"]:
            jsonschema.validate(
                json.loads(arguments), SCHEMA if name == "weather" else {"const": {}}
            )
        yield reply


def names(replies):
    return {tuple(name for name, _ in reply["calls"]) for reply in replies}


def test_a_required_call_is_always_made(model):
    replies = list(walks(model, tools=TOOLS, tool_choice="required"))
    assert {reply["content"] for reply in replies} == {""}
    assert names(replies) >= {("weather",), ("now",)}
    assert () not in names(replies)
    assert (max(map(len, names(replies))) > 1) == bool(model.tool_format.opening)
    assert any(reply["reasoning"] for reply in replies) == model.thinks


def test_a_choice_of_tools_narrows_the_calls(model):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert names(walks(model, tools=TOOLS, tool_choice=TOOLS[0])) == {("weather",)}
    assert names(walks(model, tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False)) == {
        ("now",)
    }


def test_a_tool_that_is_not_allowed_is_never_called(model):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert {n for each in names(walks(model, tools=TOOLS, tool_choice=allowed)) for n in each} == {
        "now"
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": [f"label {i}" for i in range(5000)]},
        {
            "guided_json": {
                "type": "object",
                "properties": {f"p{i}": {"const": 1} for i in range(1000)},
                "additionalProperties": False,
            }
        },
        {"guided_json": {"anyOf": [{"const": {f"k{i}": 1}} for i in range(2500)]}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {
                    "strict": False,
                    "schema": {
                        "type": "string",
                        "maxLength": 2,
                        "format": "binary",
                        "pattern": "^(?!a)",
                    },
                },
            }
        },
    ],
    ids=["choices", "properties", "alternatives", "not strict"],
)
def test_large_and_loose_schemas_run_to_their_end(tiny, fields):
    assert all(reply["content"] for reply in walks(served(tiny), 2, **fields))


def test_the_first_token_of_a_vocabulary_is_not_taken_for_its_eos(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|im_end|>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    sampling = Sampling(9, stop_token_ids=frozenset([256]), grammar='start: "!"')
    guide = Guide(Compiler(Checkpoint(tmp_path)), sampling, 257)
    masks = [guide.follow(output, THREADS).result() for output in ([], [0])]
    assert [int.from_bytes(mask, "little") for mask in masks] == [1, 1 << 256]


def test_a_strict_tool_may_be_called_but_only_rightly(model):
    strict = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    replies = list(walks(model, 40, tools=[strict]))
    assert names(replies) >= {(), ("weather",)}
    assert any(reply["content"] for reply in replies)


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(model):
    replies = list(walks(model, 40, tools=TOOLS, response_format=JSON_FORMAT))
    assert {bool(reply["calls"]) for reply in replies} == {True, False}
    for reply in replies:
        assert bool(reply["calls"]) != bool(reply["content"])
        if reply["content"]:
            jsonschema.validate(json.loads(reply["content"]), SCHEMA)


def test_a_regex_and_a_choice_hold(model):
    pattern, options = r"\d{2}/[é\n]|<think>", ['a"\\', "<think>x", "😀\x7f\x01", ""]
    for reply in walks(model, guided_regex=pattern, reasoning_effort="none"):
        assert re.fullmatch(pattern, reply["content"], re.ASCII)
    replies = walks(model, 60, structured_outputs={"choice": options}, reasoning_effort="none")
    assert {reply["content"] for reply in replies} == set(options)


def test_min_tokens_holds_as_far_as_the_grammar_lets_it(model):
    plain = {"min_tokens": 4, "reasoning_effort": "none"}
    assert min(reply["tokens"] for reply in walks(model, guided_regex="a+", **plain)) == 5
    assert {reply["content"] for reply in walks(model, guided_regex="a{1,2}", **plain)} == {"aa"}


def test_a_prompt_that_opens_the_reasoning_gets_it_closed_first(model):
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}, "guided_choice": ["yes"]}
    replies = list(walks(model, **opened))
    assert {reply["content"] for reply in replies} == {"yes"}
    assert any(reply["reasoning"] for reply in replies) == model.thinks
