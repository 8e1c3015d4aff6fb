"""Anthropic's SDK on the real model. It checks each reply against its own types."""

import os
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

MODEL = os.environ["MODEL"]
URL = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SYSTEM = [{"type": "text", "text": "You are helpful. " * 9, "cache_control": {"type": "ephemeral"}}]
GREEDY = {"model": MODEL, "max_tokens": 60, "extra_body": {"temperature": 0}}
SCHEMA = {"properties": {"country": {"enum": ["France", "Italy"]}}, "required": ["country"]}
TOOL = {"name": "capital", "input_schema": SCHEMA | {"type": "object"}, "strict": True}

client = anthropic.Anthropic(base_url=URL, api_key="key", _strict_response_validation=True)


class Answer(BaseModel):
    capital: Literal["Paris", "Rome"]


def both_ways(**fields):
    whole = client.messages.create(**GREEDY | fields)
    with client.messages.stream(**GREEDY | fields) as stream:
        joined = stream.get_final_message()
    assert (joined.stop_reason, joined.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert joined.usage.output_tokens == whole.usage.output_tokens
    assert whole._request_id != stream.request_id
    return whole, joined


whole, joined = both_ways(messages=QUESTION, system=SYSTEM)
assert "Paris" in whole.content[0].text
assert whole.content[0].text == joined.content[0].text
count = client.messages.count_tokens(model=MODEL, messages=QUESTION, system=SYSTEM).input_tokens
assert joined.usage.cache_read_input_tokens > joined.usage.input_tokens > 0
for usage in (whole.usage, joined.usage):
    assert usage.input_tokens + usage.cache_read_input_tokens == count

stopped, _ = both_ways(messages=QUESTION, system=SYSTEM, stop_sequences=["Paris"])
assert stopped.stop_sequence == "Paris"
assert stopped.content[0].text == whole.content[0].text.partition("Paris")[0]

prefill = {"role": "assistant", "content": "The capital of France is"}
continued, _ = both_ways(messages=[*QUESTION, prefill])
assert continued.content[0].text.startswith(" Paris")

whole, joined = both_ways(
    messages=QUESTION, tools=[TOOL], tool_choice={"type": "tool", "name": "capital"}
)
assert whole.stop_reason == "tool_use"
assert whole.content[0].input == joined.content[0].input
assert whole.content[0].input["country"] in ("France", "Italy")

parsed = client.messages.parse(**GREEDY, messages=QUESTION, output_format=Answer)
assert isinstance(parsed.parsed_output, Answer)

(listed,) = client.models.list()
assert listed.id == MODEL
assert client.models.retrieve(MODEL).created_at == listed.created_at

with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8191"):
    client.messages.create(**GREEDY, messages=[{"role": "user", "content": "word " * 9000}])
with pytest.raises(anthropic.NotFoundError):
    client.messages.create(**GREEDY | {"model": "claude"}, messages=QUESTION)
with pytest.raises(anthropic.AuthenticationError) as refusal:
    client.with_options(api_key="wrong").messages.create(**GREEDY, messages=QUESTION)
assert refusal.value.request_id == refusal.value.body["request_id"]
