"""The routes, through a real handoff."""

import json
import shlex
import subprocess

import httpx

from tests.support.forking import ForkedServer
from tests.support.live import Growth, assert_clean, request
from tests.support.tiny_model import BOS, EOS, edit_json

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
HELLO = [{"role": "user", "content": "Hello"}]


def test_a_plain_chat_reply_is_the_joined_stream(sdk, split):
    growth = Growth(split)
    fields = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 30, "seed": 0, "n": 3}
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = sdk.chat.completions.create(**fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = sdk.chat.completions.create(**fields, **options)
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * 29
        assert [part.finish_reason for part in parts] == [None] * 29 + ["length"]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (23, 90, 113)
    growth.assert_moved(6)


def test_a_list_of_prompts_gives_choices_in_order(sdk):
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 5, "logprobs": 0}
    together = sdk.completions.create(prompt=["a", "bc"], n=2, **fields)
    a, bc = (sdk.completions.create(prompt=text, **fields).choices[0] for text in ("a", "bc"))
    assert [choice.index for choice in together.choices] == [0, 1, 2, 3]
    assert [c.logprobs for c in together.choices] == [a.logprobs] * 2 + [bc.logprobs] * 2
    assert together.usage.prompt_tokens == 5


def test_without_a_seed_equal_prompts_get_different_samples(sdk):
    fields = {"model": "tiny", "temperature": 2, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    choices = sdk.completions.create(prompt=["a"] * 3, **fields).choices
    assert len({tuple(choice.logprobs.tokens) for choice in choices}) == 3


def test_there_is_one_bos_however_the_prompt_comes(http):
    def post(path, **body):
        return http.post(path, json=body | {"max_tokens": 1, "return_token_ids": True}).json()

    for ids in (
        post(CHAT, messages=HELLO)["prompt_token_ids"],
        post(TEXT, prompt="Hello")["choices"][0]["prompt_token_ids"],
    ):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert post(TEXT, prompt=[5, 6])["choices"][0]["prompt_token_ids"] == [5, 6]


def test_eos_ends_a_choice_on_either_side_of_the_handoff(split):
    def tokens(**fields):
        body = {"prompt": [5], "max_tokens": 6, "logit_bias": {str(EOS): 100}, **fields}
        choice = split.client.complete(body).choices[0]
        return choice.tokens.count(EOS), len(choice.tokens), choice.finish_reason

    assert tokens() == (1, 1, "stop")
    assert tokens(min_tokens=2) == (1, 3, "stop")
    assert tokens(ignore_eos=True) == (6, 6, "length")
    assert tokens(ignore_eos=True, stop_token_ids=[EOS]) == (1, 1, "stop")
    assert_clean(split)


def test_a_stop_string_cuts_the_text_the_tokens_and_the_usage(split):
    letters = {str(token): 100 for token in range(66, 92)}
    body = request(9, 4000, logit_bias=letters, repetition_penalty=1)
    text = split.client.complete(body | {"max_tokens": 40}).choices[0].text
    stop = text[20:24]
    result = split.client.complete(body | {"stop": ["never", stop]})
    choice, cut = result.choices[0], text.index(stop)
    assert (choice.text, choice.finish_reason) == (text[:cut], "stop")
    assert (
        len(choice.tokens) == len(choice.logprobs) == result.usage["completion_tokens"] == cut + 4
    )
    assert_clean(split)


def test_only_a_real_cache_hit_counts_as_cached(split):
    growth = Growth(split)
    usages = [split.client.complete(request(33, 3, seed=404)).usage for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]
    growth.assert_moved(2)


def test_without_a_seed_replies_differ(split):
    body = {"prompt": [5], "max_tokens": 20, "ignore_eos": True}
    assert split.client.complete(body).choices != split.client.complete(body).choices


def test_nulls_unknown_fields_and_encodings_change_nothing(http):
    body = {"messages": [{"role": "user", "content": "héllo 世界"}], "seed": 1, "max_tokens": 8}
    expected = http.post(CHAT, json=body).json()["choices"]
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo 世界"}], "name": None}]
    nulls = dict.fromkeys(["temperature", "stop", "n", "tools", "logprobs", "stream_options"])
    noisy = (
        body
        | nulls
        | {"messages": parts, "user": "u", "echo": False, "seed": 1.0, "novel": {"a": 1}}
    )
    text = json.dumps(noisy, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert http.post(CHAT, content=text.encode(encoding)).json()["choices"] == expected


def test_the_eos_of_each_file_ends_a_choice_and_generation_defaults_apply(tiny_copy):
    edit_json(tiny_copy / "config.json", eos_token_id=70)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[70, 71], top_k=1, do_sample=True)
    with ForkedServer(tiny_copy) as server:

        def choice(**fields):
            return server.client.complete({"prompt": [5], "max_tokens": 6, **fields}).choices[0]

        for eos in (70, 71, EOS):
            bias = {"logit_bias": {str(eos): 100}}
            assert (choice(**bias).tokens, choice(**bias).text) == ([eos], "")
            assert choice(**bias, min_tokens=2).tokens[2:] == [eos]
            assert choice(**bias, ignore_eos=True).tokens == [eos] * 6
        assert choice() == choice(temperature=0) != choice(top_k=0, temperature=5)
        assert_clean(server)


def test_a_character_whose_first_byte_comes_from_prefill_stays_whole(sdk, split):
    growth = Growth(split)
    for limit, text in ((4, "😀"), (2, "\ufffd")):
        fields = {"model": "tiny", "messages": HELLO, "max_tokens": limit, "logprobs": True}
        fields["extra_body"] = {"guided_choice": ["😀"]}
        (choice,) = sdk.chat.completions.create(**fields).choices
        chunks = sdk.chat.completions.create(**fields, stream=True)
        assert "".join(c.choices[0].delta.content for c in chunks) == choice.message.content == text
        assert [b for e in choice.logprobs.content for b in e.bytes] == [*"😀".encode()[:limit]]
    growth.assert_moved(4)


def test_tokenize_gives_the_ids_of_a_prompt_and_detokenize_the_text(http):
    chat = {"messages": HELLO, "tools": [TOOL]}
    used = http.post(CHAT, json=chat | {"max_tokens": 1, "return_token_ids": True}).json()
    assert http.post("/tokenize", json=chat).json()["tokens"] == used["prompt_token_ids"]
    reply = http.post("/tokenize", json={"prompt": "hé", "return_token_strs": True}).json()
    assert (reply["count"], reply["max_model_len"], reply["token_strs"][:2]) == (
        4,
        8192,
        ["<s>", "h"],
    )
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": "<s>hé"}
    assert http.post("/tokenize", json={"prompt": "a" * 9000}).json()["count"] == 9001


def test_models_and_probes(sdk, http):
    assert [model.id for model in sdk.models.list()] == ["tiny"]
    assert sdk.models.retrieve("tiny").max_model_len == 8192
    assert http.get("/v1/models/").json() == http.get("/v1/models").json()
    assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert [http.get(path).status_code for path in ("/metrics", "/admin/workers")] == [404, 404]


def test_head_is_a_get_without_the_body(split):
    worker_url = split.workers()[0]["metrics_url"].removesuffix("/metrics")
    paths = {
        split.url: "/health /ready /openapi.json /v1/models /v1/models/ /v1/models/tiny",
        split.admin_url: "/metrics /admin/workers /admin/status /admin/activity",
        worker_url: "/health /ready /metrics",
    }
    with httpx.Client(headers={"Authorization": f"Bearer {split.token}"}) as client:
        for url in (base + path for base, words in paths.items() for path in words.split()):
            head, get = client.head(url), client.get(url)
            assert (head.status_code, head.content) == (200, b""), url
            assert head.headers["content-type"] == get.headers["content-type"]


def test_cors_is_off_by_default(http):
    origin = {"Origin": "https://a.example"}
    preflight = http.options(CHAT, headers=origin | {"Access-Control-Request-Method": "POST"})
    for reply in (preflight, http.get("/v1/models", headers=origin)):
        assert "access-control-allow-origin" not in reply.headers


def test_the_admin_routes_need_the_cluster_token(split):
    for method, path in (("GET", "/admin/workers"), ("POST", "/admin/workers/x/drain")):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
            assert httpx.request(method, split.admin_url + path, headers=headers).status_code == 401
    workers = split.workers()
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    for worker in workers:
        assert (worker["state"], worker["kv_blocks_total"]) == ("ready", 2048)
        assert worker["rank_pids"] == [worker["pid"]]
        metrics = httpx.get(worker["metrics_url"]).text
        assert "kvbaton_preemptions_total 0.0" in metrics
    assert "kvbaton_failovers_total 0.0" in httpx.get(f"{split.admin_url}/metrics").text


def test_the_request_in_the_ready_message_works(split):
    command = split.process.expect(r"curl .*?\n\n")[0].replace("\\\n", "")
    reply = subprocess.run(
        [*shlex.split(command), "--noproxy", "*"], capture_output=True, check=True
    )
    assert json.loads(reply.stdout)["object"] == "chat.completion"
