"""vLLM's request fields, and what its clients expect of completions and chat."""

import itertools
import json
import os
import re
import signal

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, request
from tests.support.tiny_model import BOS, EOS

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SQL = """
root ::= "SELECT " column (", " column)? " FROM t" [0-9]{1,2}
column ::= "a" | "b"  # two of them
"""
LARK = 'start: "SELECT " COLUMN (", " COLUMN)? " FROM t" /[0-9]{1,2}/\nCOLUMN: "a" | "b"'


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="module")
def ids(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def ask(http, path=COMPLETIONS, **fields):
    start = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    usual = {"max_tokens": 8, "seed": 1, "return_token_ids": True}
    reply = http.post(path, json=start | usual | fields)
    assert reply.status_code == 200, reply.text
    if not fields.get("stream"):
        return reply.json()
    events = re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)
    return [json.loads(event) for event in events]


def first(http, path=COMPLETIONS, **fields):
    return ask(http, path, **fields)["choices"][0]


def text_in_both_ways(http, **fields):
    """Returns the text and the stop reason, on which a stream and a whole reply must agree."""
    whole = first(http, **fields)
    parts = [chunk["choices"][0] for chunk in ask(http, stream=True, **fields)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert parts[-1]["stop_reason"] == whole["stop_reason"]
    return whole["text"], whole["stop_reason"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_only_allowed_tokens_are_sampled(http, ids, path):
    tokens = first(http, path, allowed_token_ids=ids("xyz"), max_tokens=200, temperature=5)
    assert set(tokens["token_ids"]) == set(ids("xyz"))


def test_min_tokens_holds_back_an_allowed_eos_while_another_token_is_allowed(http, ids):
    fields = {"logit_bias": {str(EOS): 100}, "min_tokens": 3}
    assert first(http, allowed_token_ids=[EOS, *ids("x")], **fields)["text"] == "xxx"
    assert first(http, allowed_token_ids=[EOS], **fields)["token_ids"] == [EOS]


def test_a_bad_word_is_never_completed_but_its_start_may_come(http, ids):
    fields = {"allowed_token_ids": ids("abc"), "max_tokens": 400, "temperature": 5}
    assert "aba" in first(http, **fields)["text"]
    text = first(http, bad_words=["c", "aba", " bbb"], **fields)["text"]
    assert not re.search("c|aba|bbb", text)
    assert "abba" in text


def test_filters_narrow_a_grammar(http, ids):
    fields = {"guided_regex": "[a-d]{50}", "max_tokens": 60, "temperature": 5}
    choice = first(http, allowed_token_ids=[EOS, *ids("abcx")], bad_words=["c"], **fields)
    assert (set(choice["text"]), len(choice["text"])) == ({"a", "b"}, 50)


def test_a_filter_that_leaves_no_token_is_the_clients_error(http, ids, split):
    body = {"prompt": "a", "allowed_token_ids": ids("a"), "bad_words": ["aaa"]}
    reply = http.post(COMPLETIONS, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "bad_words")
    assert_clean(split)


def test_a_filtered_stream_keeps_its_tokens_through_a_handoff_a_kill_and_speculation(
    tiny, ids, assert_exact
):
    body = request(100, 3000, allowed_token_ids=ids("ab"), bad_words=["aaa", "bab"])
    with ForkedServer(tiny, "--prefill=1", "--decode=1", "--speculative-tokens=4") as server:
        growth = Growth(server)
        stream = Stream(server, body).reach(50)
        growth.assert_moved(1)
        os.kill(server.workers("decode")[0]["pid"], signal.SIGKILL)
        assert_exact(stream)
        assert server.admin.metrics()["failovers_total"] == 1


def test_the_stop_reason_is_the_string_or_the_token_and_may_be_shown(http, ids):
    spelled = {"guided_regex": "one two three", "max_tokens": 20}
    shown = {"include_stop_str_in_output": True}
    assert text_in_both_ways(http, **spelled) == ("one two three", None)
    assert text_in_both_ways(http, **spelled, stop=["three", "tw"]) == ("one ", "tw")
    assert text_in_both_ways(http, **spelled, **shown, stop=["three", "tw"]) == ("one tw", "tw")
    (x,) = ids("x")
    assert text_in_both_ways(http, allowed_token_ids=[x], stop_token_ids=[x]) == ("", x)
    assert text_in_both_ways(http, allowed_token_ids=[x], stop_token_ids=[x], **shown) == ("x", x)
    assert text_in_both_ways(http, allowed_token_ids=[BOS], stop="<s>") == ("", "<s>")
    assert text_in_both_ways(http, allowed_token_ids=[BOS], stop="<s>", **shown) == ("<s>", "<s>")


def test_special_tokens_are_shown_on_request(http):
    bos = {"allowed_token_ids": [BOS], "max_tokens": 2}
    assert text_in_both_ways(http, **bos) == ("", None)
    assert text_in_both_ways(http, **bos, skip_special_tokens=False) == ("<s><s>", None)
    assert first(http, CHAT, **bos, skip_special_tokens=False)["message"]["content"] == "<s><s>"
    eos = {"allowed_token_ids": [EOS], "skip_special_tokens": False}
    assert text_in_both_ways(http, **eos) == ("", None)
    assert text_in_both_ways(http, **eos, include_stop_str_in_output=True) == ("</s>", None)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("num_characters", "kept"), [(3, 9), (30, 9), (30, 1), (300_000, 5000)])
def test_a_prompt_is_truncated_as_transformers_does_it(http, tiny, side, num_characters, kept):
    text = "".join(itertools.islice(itertools.cycle("the tide rose. "), num_characters))
    oracle = AutoTokenizer.from_pretrained(tiny, truncation_side=side)
    expected = oracle.encode(text, truncation=True, max_length=kept)
    fields = {"truncate_prompt_tokens": kept, "truncation_side": side, "max_tokens": 0}
    reply = ask(http, prompt=text, echo=True, **fields)
    assert reply["choices"][0]["prompt_token_ids"] == expected
    assert reply["choices"][0]["text"] == oracle.decode(expected[1:])
    assert reply["usage"]["prompt_tokens"] == len(expected)


def test_truncation_keeps_the_end_and_by_default_all_that_fits(http, ids):
    assert first(http, prompt=[5, 6, 7], truncate_prompt_tokens=2)["prompt_token_ids"] == [6, 7]
    assert ask(http, CHAT, truncate_prompt_tokens=4)["prompt_token_ids"] == ids("ant]")
    usage = ask(http, prompt="a" * 9000, truncate_prompt_tokens=-1, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 8192


@pytest.mark.parametrize("num_top", [0, 3])
def test_prompt_logprobs_agree_with_transformers(http, tiny, num_top):
    reply = ask(http, prompt=["Hello there", "Hi"], prompt_logprobs=num_top, logprobs=1)
    plain = ask(http, prompt=["Hello there", "Hi"], logprobs=1)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    for choice, unscored in zip(reply["choices"], plain["choices"], strict=True):
        assert choice | {"prompt_logprobs": None} == unscored
        prompt = choice["prompt_token_ids"]
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1).tolist()
        assert choice["prompt_logprobs"][0] is None
        rest = zip(prompt[1:], choice["prompt_logprobs"][1:], expected[:-1], strict=True)
        for token, entries, row in rest:
            assert next(iter(entries)) == str(token)
            ranks = sorted(entry["rank"] for entry in entries.values() if entry["rank"])
            assert ranks[:num_top] == list(range(1, num_top + 1))
            assert len(entries) <= num_top + 1
            for each, entry in entries.items():
                assert entry["logprob"] == pytest.approx(row[int(each)], abs=0.15)


def test_a_chat_has_its_prompt_logprobs_beside_its_choices(http):
    reply, plain = ask(http, CHAT, prompt_logprobs=2, n=2), ask(http, CHAT, n=2)
    assert (plain["prompt_logprobs"], plain["choices"]) == (None, reply["choices"])
    same = first(http, prompt=reply["prompt_token_ids"], prompt_logprobs=2, echo=True)
    assert reply["prompt_logprobs"] == same["prompt_logprobs"]
    assert (same["logprobs"], same["text"][:14]) == (None, "<s>[user]Hello")
    own = [next(iter(entries.values())) for entries in reply["prompt_logprobs"][1:]]
    assert "".join(entry["decoded_token"] for entry in own) == "[user]Hello[assistant]"


def test_logprobs_name_tokens_by_their_ids_on_request(http):
    choice = first(http, logprobs=0, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    choice = first(http, CHAT, logprobs=True, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["content"][0]["token"] == f"token_id:{choice['token_ids'][0]}"


def test_a_final_message_is_continued_and_echoed(http, ids):
    messages = [*HELLO, {"role": "assistant", "content": "Good "}]
    fields = {"messages": messages, "continue_final_message": True}
    prompt = [BOS, *ids("[user]Hello[assistant]Good ")]
    assert http.post("/tokenize", json=fields).json()["tokens"] == prompt
    fields |= {"guided_choice": ["day"], "add_generation_prompt": False}
    reply = ask(http, CHAT, **fields)
    assert (reply["prompt_token_ids"], reply["choices"][0]["message"]["content"]) == (prompt, "day")
    assert first(http, CHAT, echo=True, **fields)["message"]["content"] == "Good day"
    chunks = ask(http, CHAT, echo=True, stream=True, **fields)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "Good day"
    assert first(http, CHAT, echo=True, guided_choice=["Hi"])["message"]["content"] == "Hi"


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_grammar": SQL},
        {"structured_outputs": {"grammar": SQL.replace("\n", "\r\n")}},
        {"structured_outputs": {"grammar": LARK}},
    ],
)
def test_a_clients_own_grammar_is_followed(http, fields):
    choices = ask(http, CHAT, n=8, max_tokens=40, temperature=5, **fields)["choices"]
    texts = {choice["message"]["content"] for choice in choices}
    assert len(texts) > 1
    assert all(re.fullmatch(r"SELECT [ab](, [ab])? FROM t\d\d?", text) for text in texts)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": []}, "at least 1"),
        ({"allowed_token_ids": [301]}, "outside 0 to 300"),
        ({"bad_words": [" "]}, "white space"),
        ({"bad_words": ["a"], "allowed_token_ids": [66]}, "forbids all"),
        ({"truncate_prompt_tokens": 0}, "from 1 to 8192"),
        ({"truncate_prompt_tokens": 8193}, "from 1 to 8192"),
        ({"prompt_logprobs": -1}, "greater than or equal to 0"),
        ({"prompt_logprobs": 1, "stream": True}, "a stream has no"),
        ({"guided_grammar": ""}, "empty"),
        ({"guided_grammar": "root ::= missing"}, "'missing' not found"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "just words"}, "neither GBNF"),
        ({"logprob_token_ids": [5]}, "not supported"),
        ({"thinking_token_budget": 5}, "not supported"),
        ({"use_beam_search": True}, "not supported"),
    ],
)
def test_a_bad_field_is_refused_by_name(http, fields, cause):
    for path, start in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "a"})):
        reply = http.post(path, json=start | fields)
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (400, next(iter(fields)))
        assert cause in error["message"]


def test_the_openai_client_finds_vllms_fields_in_a_reply(sdk):
    choice = sdk.completions.create(model="tiny", prompt=[0] * 5, max_tokens=2).choices[0]
    assert (choice.prompt_logprobs, choice.stop_reason, choice.logprobs) == (None, None, None)
    chat = sdk.chat.completions.create(model="tiny", messages=HELLO, max_tokens=2)
    assert (chat.prompt_logprobs, chat.choices[0].stop_reason) == (None, None)
    both = {"continue_final_message": True, "add_generation_prompt": True}
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        sdk.chat.completions.create(model="tiny", messages=HELLO, extra_body=both)


def test_the_routers_flags_from_vllm_reach_its_requests(tiny, ids):
    flags = [
        "--root-path=/llm/",
        "--no-enable-prefix-caching",
        "--enable-force-include-usage",
        "--return-tokens-as-token-ids",
        '--override-generation-config={"temperature": 0, "max_new_tokens": 5}',
        "--chat-template={{ mood }}{{ documents[0].text if documents }}",
        "--default-chat-template-kwargs.mood=calm",
        "--hf-overrides.max_position_embeddings=9000",
    ]
    with (
        ForkedServer(tiny, *flags) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        assert http.get("/llm/v1/models").json()["data"][0]["max_model_len"] == 9000
        long = {"prompt": "a" * 8500, "logprobs": 0, "ignore_eos": True}
        one, two = ask(http, **long), ask(http, f"/llm{COMPLETIONS}", **long, seed=2)
        assert one["choices"] == two["choices"]
        assert len(one["choices"][0]["token_ids"]) == 5
        assert one["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
        assert two["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.total("kv_transfers_total") == 2
        assert all(chunk["usage"] for chunk in ask(http, stream=True))
        assert ask(http, CHAT)["prompt_token_ids"] == ids("calm")
        own = {"chat_template_kwargs": {"mood": "wild"}, "documents": [{"text": "!"}]}
        assert ask(http, CHAT, **own)["prompt_token_ids"] == ids("wild!")
        assert "Deprecat" not in server.process.log()
