"""A model with Kimi's tokenizer files, through a router and two workers."""

import re

import httpx

from tests.support.forking import ForkedServer
from tests.support.live import Growth
from tests.support.tiktoken_model import ordinary_tokens, save_tiktoken
from tests.support.tiny_model import save_model


def test_a_reply_follows_its_grammar_across_a_handoff(tmp_path):
    first_reserved = len(ordinary_tokens())
    save_model(tmp_path, vocab_size=first_reserved + 256, eos_token_id=first_reserved + 2)
    oracle = save_tiktoken(tmp_path)
    prompt, regex = "[BOS]" + "中文 a's 1290 😀\n" * 8, "[中文😀]{12}"
    with ForkedServer(tmp_path) as server:
        ids = httpx.post(f"{server.url}/tokenize", json={"prompt": prompt}).json()["tokens"]
        assert ids == oracle.encode(prompt, allowed_special="all")
        growth = Growth(server)
        body = {"prompt": prompt, "max_tokens": 60, "seed": 1, "guided_regex": regex}
        (choice,) = server.client.complete(body).choices.values()
        growth.assert_moved(1)
    assert re.fullmatch(regex, choice.text)
    assert choice.text == oracle.decode(choice.tokens[:-1])
    assert oracle.decode(choice.tokens[-1:]) in ("[EOS]", "<|im_end|>")
