"""Each family's tool format goes round a two-turn loop, through real workers and a handoff."""

import json

import httpx
import openai
import pytest

from tests.router.rig import CHAT, spec_of
from tests.support import reciting
from tests.support.live import Growth, assert_clean
from tests.support.pods import Pods
from tests.support.replies import encode
from tests.support.templates import served
from tests.support.tiny_model import save_tokenizer
from tests.support.tool_formats import FAMILIES

QUESTION = [{"role": "user", "content": "Will it rain in the capital of Norway?"}]
CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
THOUGHT, ANSWER, RESULT = "I wonder.", "It stays dry.", "No rain for a week"


def save_caller(folder, family):
    """Returns the logit_bias with which the model answers. Without it, it calls the tool."""
    thought = family.thought % THOUGHT
    texts = [thought + family.call + family.end_of_call]
    texts.append(thought + family.before_answer + ANSWER + "</s>")
    markers = [*family.tokens, "</s>"]
    scripts = [reciting.pieces_of(text, markers) for text in texts]
    words = dict.fromkeys(each for script in scripts for each in script if each not in markers)
    reciting.save_reciter(folder)
    save_tokenizer(folder, family.template, special=family.tokens, added=words)

    model = served(folder)
    prompt = spec_of(CHAT, model, messages=QUESTION, tools=TOOLS).prompts[0].token_ids
    call, answer = (
        [prompt[-1], *(token for piece in script for token in encode(model, piece))]
        for script in scripts
    )
    reciting.teach(folder, [call, answer])
    return {token: -100 for token in call if token not in answer}


def whole_and_streamed(sdk, **fields):
    fields |= {"model": "tiny", "tools": TOOLS, "seed": 0, "max_tokens": 40, **reciting.SAMPLING}
    (whole,) = sdk.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    return whole


def summary(choice):
    message = choice.message
    calls = [
        (call.function.name, json.loads(call.function.arguments))
        for call in message.tool_calls or ()
    ]
    return message.reasoning.strip(), message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_parsed_and_its_result_gets_an_answer(name, tmp_path):
    answering = save_caller(tmp_path, FAMILIES[name])
    with Pods(tmp_path) as pods:
        workers = [pods.worker(role, step_s=0) for role in ("prefill", "decode")]
        router = pods.router(workers, "--placement=split", "--served-model-name=tiny")
        url = f"http://{router.address}"
        growth = Growth(router)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
            expected = (THOUGHT, "", [("weather", {"city": "Oslo"})], "tool_calls")
            first = whole_and_streamed(sdk, messages=QUESTION)
            assert summary(first) == expected
            enforced = whole_and_streamed(sdk, messages=QUESTION, tool_choice="required")
            assert summary(enforced) == expected

            (call,) = first.message.tool_calls
            result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
            history = [*QUESTION, first.message.model_dump(exclude_none=True), result]
            second = whole_and_streamed(sdk, messages=history, logit_bias=answering)
            assert summary(second) == (THOUGHT, ANSWER, [], "stop")
        growth.assert_moved(6)

        tokens = httpx.post(f"{url}/tokenize", json={"messages": history, "tools": TOOLS}).json()
        prompt = httpx.post(f"{url}/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]
        assert 0 < prompt.index("Oslo") < prompt.index(RESULT)
        assert_clean(router)
