"""Requests that are wrong, hostile or at a limit."""

import contextlib
import json
import select
import socket

import httpx
import pytest

from tests.support.forking import ForkedServer
from tests.support.live import Stream, assert_clean, request

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TOOL = {"type": "function", "function": {"name": "f"}}
HELLO = [{"role": "user", "content": "Hello"}]


BAD_BODIES = [
    (TEXT, b'{"prompt": ', 400, None, "not valid JSON"),
    (TEXT, b"", 400, None, "not valid JSON"),
    (TEXT, b'{"prompt": "\xff"}', 400, None, "not valid JSON"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, None, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, None, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "seed": 1' + b"0" * 5000 + b"}", 400, None, "not valid JSON"),
    (TEXT, b"[" * 100_000, 400, None, "nested too deeply"),
    (TEXT, b"[]", 400, None, "must be a JSON object"),
    (TEXT, b" " * (9 << 20), 413, None, "larger than 8 MiB"),
    (TEXT, {}, 400, "prompt", "required"),
    (TEXT, {"prompt": []}, 400, "prompt", "empty"),
    (TEXT, {"prompt": [[1], []]}, 400, "prompt", "empty"),
    (TEXT, {"prompt": [1, "a"]}, 400, "prompt", "must be a text"),
    (TEXT, {"prompt": [True]}, 400, "prompt", "must be a text"),
    (TEXT, {"prompt": [301]}, 400, "prompt", "outside 0 to 300"),
    (TEXT, {"prompt": [-1]}, 400, "prompt", "outside 0 to 300"),
    (TEXT, {"prompt": ["a"] * 600, "n": 2}, 400, "prompt", "must not exceed 1024"),
    (TEXT, {"prompt": [5] * 8192}, 400, "prompt", "prompt is too long: 8192 tokens plus 1 to"),
    (TEXT, {"prompt": [5] * 8000, "max_tokens": 193}, 400, "prompt", "context holds 8192"),
    (TEXT, {"prompt": "a" * 5_000_000}, 400, "prompt", "prompt is too long"),
    (TEXT, {"prompt": "a", "model": "other"}, 404, "model", "'other' does not exist"),
    (TEXT, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens", "greater than or equal to 1"),
    (TEXT, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens", "integer"),
    (TEXT, {"prompt": "a", "max_tokens": 2, "min_tokens": 3}, 400, "min_tokens", "exceeds"),
    (TEXT, {"prompt": "a", "seed": 2**64}, 400, "seed", "less than"),
    (TEXT, {"prompt": "a", "temperature": -1}, 400, "temperature", "greater"),
    (TEXT, {"prompt": "a", "repetition_penalty": 0}, 400, "repetition_penalty", "greater"),
    (TEXT, {"prompt": "a", "logprobs": 21}, 400, "logprobs", "20"),
    (TEXT, {"prompt": "a", "logit_bias": {"x": 1}}, 400, "logit_bias", "token ids"),
    (TEXT, {"prompt": "a", "logit_bias": {"301": 1}}, 400, "logit_bias", "outside"),
    (TEXT, {"prompt": "a", "stop_token_ids": [2**70]}, 400, "stop_token_ids", "outside"),
    (TEXT, {"prompt": "a", "stop": [1]}, 400, "stop[0]", "string"),
    (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of", "not supported"),
    (TEXT, {"prompt": "a", "tools": [TOOL]}, 400, "tools", "not supported"),
    (TEXT, {"prompt": "a", "x": json.loads("[" * 100 + "]" * 100)}, 400, None, "100 levels"),
    (TEXT, {"prompt": "a", "stop": ["a"] * 65}, 400, "stop", "64"),
    (TEXT, {"prompt": "a", "n": 129}, 400, "n", "128"),
    (TEXT, {"prompt": [5] * 8000, "n": 20, "echo": True, "logprobs": 20}, 400, "echo", "logprobs"),
    (TEXT, {"prompt": "a", "guided_regex": "("}, 400, "guided_regex", "unclosed group"),
    (TEXT, {"prompt": "a", "guided_regex": "a\\"}, 400, "guided_regex", "backslash"),
    (TEXT, {"prompt": "a", "guided_regex": "a", "ignore_eos": True}, 400, "ignore_eos", "EOS"),
    (
        TEXT,
        {"prompt": "a", "guided_regex": "a", "guided_choice": ["b"]},
        400,
        "guided_choice",
        "together",
    ),
    (TEXT, {"prompt": "a", "guided_choice": []}, 400, "guided_choice", "at least 1"),
    (TEXT, {"prompt": "a", "guided_json": "{"}, 400, "guided_json", "truncated"),
    (TEXT, {"prompt": "a", "guided_json": 3}, 400, "guided_json", "dictionary"),
    (TEXT, {"prompt": "a", "guided_json": {"$ref": "#"}}, 400, "guided_json", "nothing can match"),
    (
        TEXT,
        {"prompt": "a", "guided_json": {"uniqueItems": True}},
        400,
        "guided_json",
        "uniqueItems",
    ),
    (TEXT, {"prompt": "a", "guided_json": {"title": "a" * 600_000}}, 400, "guided_json", "512 KiB"),
    (TEXT, {"prompt": "a", "guided_json": {"title": "a" * 200_000}, "n": 99}, 400, "n", "16 MiB"),
    (
        TEXT,
        {"prompt": "a", "structured_outputs": {"structural_tag": "a"}},
        400,
        "structured_outputs.structural_tag",
        "not supported",
    ),
    (
        TEXT,
        {"prompt": "a", "response_format": {"type": "json_schema"}},
        400,
        "response_format",
        "needs",
    ),
    (RESPONSES, {"input": "a", "echo": True}, 400, "echo", "not supported"),
    (CHAT, {"messages": []}, 400, "messages", "at least 1"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0]", "needs content"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "messages[0].role", "user"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        400,
        "messages[0].content[0].type",
        "text",
    ),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
    (CHAT, {"messages": HELLO, "tools": [{}]}, 400, "tools[0].function", "required"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "custom"}]}, 400, "tools[0].type", "function"),
    (CHAT, {"messages": HELLO, "tools": [TOOL, TOOL]}, 400, "tools", "same name"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice", "no tool"),
    (CHAT, {"messages": HELLO, "tool_choice": TOOL}, 400, "tool_choice", "not in tools"),
    (RESPONSES, {}, 400, "input", "required"),
    (RESPONSES, {"input": "a" * 9000}, 400, "input", "prompt is too long"),
    (
        RESPONSES,
        {"input": "a", "previous_response_id": "x"},
        404,
        "previous_response_id",
        "not found",
    ),
    (RESPONSES, {"input": [{"type": "function_call"}]}, 400, "input[0].call_id", "required"),
    (RESPONSES, {"input": [{"type": "reasoning"}]}, 400, "input", "only reasoning without text"),
    (
        RESPONSES,
        {"input": "a", "tools": [{"type": "telepathy"}]},
        400,
        "tools[0].type",
        "not supported",
    ),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, 400, "input[0].id", "needs an id"),
    (RESPONSES, {"input": "a", "text": {"format": {"schema": {}}}}, 400, "text.format.type", "req"),
    (
        RESPONSES,
        {"input": "a", "text": {"format": {"type": "json_schema", "json_schema": {"schema": {}}}}},
        400,
        "text.format",
        "needs the field schema",
    ),
    (RESPONSES, {"input": "a", "reasoning": {"effort": "off"}}, 400, "reasoning.effort", "'none'"),
    (CHAT, {"messages": HELLO, "reasoning_effort": "off"}, 400, "reasoning_effort", "'none'"),
    (
        RESPONSES,
        {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
        400,
        "text.format",
        "text.format cannot be enforced",
    ),
    (RESPONSES, {"input": "a", "max_tokens": 3}, 400, "max_tokens", "not supported"),
    (TEXT, {"prompt": "a", "x": [[]] * 500_000}, 400, None, "opening brackets"),
    ("/tokenize", {"prompt": "a" * 2_000_000}, 400, "prompt", "too long: it has over 524288"),
    ("/tokenize", {}, 400, None, "either prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, 400, "tokens", "outside"),
    ("/v1/nothing", {}, 404, None, "Not Found"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_gets_one_clear_error_and_harms_no_other(http, split, assert_exact, stream):
    neighbour = Stream(split, request(30, 3000)).reach(1)
    for path, body, status, param, cause in BAD_BODIES:
        content = body if isinstance(body, bytes) else json.dumps(body | {"stream": stream})
        response = http.post(path, content=content)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (status, param), error
        assert cause in error["message"]
        assert (error["code"] == "context_length_exceeded") == ("too long" in error["message"])
    assert_exact(neighbour)
    assert_clean(split)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300, "top_p": 0, "top_k": 10**30, "seed": -(2**63)},
        {"temperature": 100, "min_p": 1, "top_k": -1, "seed": 2**64 - 1},
        {"repetition_penalty": 1e-6, "frequency_penalty": -2, "logit_bias": {"5": -100}},
        {"min_tokens": 4, "stop_token_ids": list(range(301)), "stop": ""},
        {"prompt": [5] * 8188},
        {"n": 2, "best_of": 2},
    ],
)
def test_the_ends_of_each_range_work(http, fields):
    response = http.post(TEXT, json={"prompt": "a", "max_tokens": 4, "logprobs": 20} | fields)
    assert response.status_code == 200
    assert all(-1e9 < x <= 0 for x in response.json()["choices"][0]["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_either_limit_holds_up_to_the_very_end_of_the_context(http, field):
    def post(limit, prompt=(5,)):
        return http.post(TEXT, json={"prompt": prompt, field: limit, "ignore_eos": True})

    assert [post(limit).json()["usage"]["completion_tokens"] for limit in (1, None)] == [1, 16]
    assert [post(limit).json()["error"]["param"] for limit in (0, -1)] == [field] * 2
    assert post(5, [5] * 8187).json()["usage"]["total_tokens"] == 8192
    assert "8187 tokens plus 6 to generate" in post(6, [5] * 8187).json()["error"]["message"]


def test_endless_headers_are_refused(split):
    with socket.create_connection((split.client.host, split.client.port), timeout=10) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * (129 << 10))
        assert b"headers are larger than 128 KiB" in client.recv(1000)


def test_no_text_of_a_user_reaches_a_log_a_metric_or_a_header(tiny):
    secret = "s3cret\r\nERROR forged"
    bodies = [
        (CHAT, {"messages": [{"role": "user", "content": secret}], "user": secret}),
        (CHAT, {"messages": HELLO, "model": secret}),
        (TEXT, {"prompt": secret, "guided_regex": f"({secret}"}),
        (TEXT, {"prompt": secret, "guided_choice": [secret], "cache_salt": secret}),
        (RESPONSES, {"input": secret, "metadata": {secret: secret}, "max_output_tokens": 2}),
        ("/tokenize", {"prompt": secret}),
        ("/detokenize", {"tokens": [], secret: 1}),
    ]
    with ForkedServer(tiny, "--api-key=key", "--log-level=debug", "--mixed=1") as server:
        seen = []
        for path, body in bodies:
            for key in ("s3cret", "key"):
                headers = {"Authorization": f"Bearer {key}", "X-Request-Id": "s3cret forged"}
                url = f"{server.url}{path}?s3cret"
                reply = httpx.post(url, json=body | {"max_tokens": 30}, headers=headers, timeout=60)
                assert (reply.status_code == 401) == (key != "key")
                seen.append(str(reply.headers))
        seen.append(str(httpx.get(f"{server.url}/v1/models/s3cret/").headers))
        seen.append(str(httpx.post(f"{server.url}{CHAT}/?s3cret").headers))
        urls = [f"{server.admin_url}/metrics", server.workers()[0]["metrics_url"]]
        seen += [server.process.log(), *(httpx.get(url).text for url in urls)]
    assert [text for text in seen if "s3cret" in text] == []


def test_the_bodies_of_all_open_requests_have_a_bound(http, split):
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Length: {8 << 20}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        address = (split.client.host, split.client.port)
        clients = [stack.enter_context(socket.create_connection(address)) for _ in range(33)]
        for client in clients:
            client.sendall(head + b" " * ((8 << 20) - 1))
        assert b" 429 " in select.select(clients, [], [], 30)[0][0].recv(100)
    assert_clean(split)
    assert http.post(TEXT, json={"prompt": "a", "user": " " * 8_000_000}).status_code == 200
