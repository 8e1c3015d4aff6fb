"""Anthropic's Messages API, through real workers and a handoff."""

import json

import httpx
import jsonschema

from tests.support.live import Growth, assert_clean
from tests.support.messages import accumulate, events_of, prompt_length
from tests.support.templates import HELLO, SCHEMA
from tests.support.tool_caller import ANSWER, THOUGHT, Errand, ask, save_tool_caller

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
BODY = {"model": "tiny", "messages": HELLO, "max_tokens": 40, "seed": 3}
TOOL = {"name": "weather", "input_schema": SCHEMA}


def whole(http, **fields):
    reply = http.post(PATH, json=BODY | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def stream(http, **fields):
    reply = http.post(f"{PATH}?beta=true", json=BODY | fields | {"stream": True})
    assert reply.status_code == 200, reply.text
    return events_of(reply.text)


def both_ways(http, **fields):
    message = whole(http, **fields)
    streamed = accumulate(stream(http, **fields))
    for field in ("content", "stop_reason", "stop_sequence"):
        assert streamed[field] == message[field]
    assert streamed["usage"]["output_tokens"] == message["usage"]["output_tokens"]
    assert http.post(COUNT, json=BODY | fields).json() == {
        "input_tokens": prompt_length(message["usage"])
    }
    return message


def test_a_message_has_the_text_of_the_same_chat(http, split, plain):
    growth = Growth(split)
    message = both_ways(http, system=[{"type": "text", "text": "Be brief."}], ignore_eos=True)
    growth.assert_moved(2)
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    body = BODY | {"messages": turns, "ignore_eos": True}
    chat = httpx.post(f"{plain.url}/v1/chat/completions", json=body, timeout=60).json()
    assert message["content"] == [
        {"type": "text", "text": chat["choices"][0]["message"]["content"]}
    ]
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 40)
    assert prompt_length(message["usage"]) == chat["usage"]["prompt_tokens"]


def test_a_stop_sequence_cuts_the_text(http):
    text = whole(http, ignore_eos=True)["content"][0]["text"]
    stop = next(char for char in text if char.isascii() and text.index(char) > 3)
    message = both_ways(http, ignore_eos=True, stop_sequences=[stop])
    assert message["content"][0]["text"] == text.partition(stop)[0]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", stop)


def test_a_prefill_is_continued_as_a_completion_of_it_would_be(http):
    message = both_ways(http, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    body = {"prompt": "[user]Hello[assistant]It is", "max_tokens": 40, "seed": 3}
    (completion,) = http.post("/v1/completions", json=body).json()["choices"]
    assert message["content"] == [{"type": "text", "text": completion["text"]}]


def test_a_format_and_a_forced_tool_fit_their_schema(http):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    answer = both_ways(http, output_config=config, max_tokens=300)
    assert answer["stop_reason"] == "end_turn"
    jsonschema.validate(json.loads(answer["content"][0]["text"]), SCHEMA)

    choice = {"type": "tool", "name": "weather"}
    called = both_ways(http, tools=[TOOL | {"strict": True}], tool_choice=choice, max_tokens=300)
    (call,) = called["content"]
    assert (call["name"], called["stop_reason"]) == ("weather", "tool_use")
    jsonschema.validate(call["input"], SCHEMA)


def test_a_warmed_prompt_counts_as_read_from_the_cache_whatever_its_billing_line(http, split):
    def system(billed):
        texts = [f"x-anthropic-billing-header: cch={billed};", "Be very brief. " * 10]
        return [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts]

    length = http.post(COUNT, json=BODY | {"system": system(0)}).json()["input_tokens"]
    warming = whole(http, system=system(1), max_tokens=0)
    assert (warming["content"], warming["usage"]["input_tokens"]) == ([], length)

    growth = Growth(split)
    events = stream(http, system=system(2), ignore_eos=True)
    growth.assert_moved(1)
    cached = (length - 1) // 16 * 16
    again = whole(http, system=system(3))
    for usage in (events[0]["message"]["usage"], accumulate(events)["usage"], again["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (
            length - cached,
            cached,
        )


def test_an_agent_goes_round_a_tool_loop(pods, tmp_path):
    pods.model = save_tool_caller(tmp_path, {"a": Errand("weather", {"city": "Oslo"}, "dry")})
    workers = [pods.worker(role, step_s=0) for role in ("prefill", "decode")]
    router = pods.router(workers, "--placement=split", "--served-model-name=tiny", "--api-key=key")
    # As Claude Code sends them. The template takes no system turn but the first.
    messages = [{"role": "user", "content": ask("a")}, {"role": "system", "content": "A reminder"}]
    fields = {
        "system": "You are an agent.",
        "tools": [TOOL],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "{}"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    headers = {"x-api-key": "key", "anthropic-version": "2023-06-01", "anthropic-beta": "a,b"}
    growth = Growth(router)
    with httpx.Client(base_url=router.url, headers=headers, timeout=60) as http:
        first = accumulate(stream(http, messages=messages, **fields))
        thinking, call = first["content"]
        assert (thinking["thinking"], call["input"]) == ("", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "dry"}
        messages.append({"role": "assistant", "content": first["content"]})
        messages.append({"role": "user", "content": [result]})
        messages.append({"role": "system", "content": "Another reminder"})
        second = whole(http, messages=messages, **fields)
        assert second["content"] == [{"type": "text", "text": ANSWER}]
        assert (first["stop_reason"], second["stop_reason"]) == ("tool_use", "end_turn")
        assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"] - 16
        growth.assert_moved(2)

        thinking["signature"] = ""
        without = http.post(COUNT, json=fields | {"messages": messages}).json()["input_tokens"]
        assert prompt_length(second["usage"]) - without == len(f"<think>{THOUGHT}</think>")
    assert_clean(router)


def test_with_its_workers_gone_a_router_reports_the_error_and_still_counts(pods):
    worker = pods.worker("mixed")
    router = pods.router([worker], "--worker-timeout=0", "--served-model-name=tiny")
    body = BODY | {"max_tokens": 5000, "ignore_eos": True, "stream": True}
    with httpx.Client(base_url=router.url, timeout=60) as http:
        with http.stream("POST", PATH, json=body) as reply:
            chunks = reply.iter_text()
            begun = next(chunk for chunk in chunks if "message_start" in chunk)
            worker.kill()
            start, *_, last = events_of(begun + "".join(chunks))
        assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
        assert last["request_id"] == reply.headers["request-id"]
        refused = http.post(PATH, json=BODY)
        assert (refused.status_code, refused.json()["error"]["type"]) == (503, "overloaded_error")
        counted = http.post(COUNT, json=BODY).json()
        assert counted["input_tokens"] == start["message"]["usage"]["input_tokens"]
