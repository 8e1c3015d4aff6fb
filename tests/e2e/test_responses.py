"""/v1/responses, with the openai client."""

import openai
import pytest

from tests.support.live import Growth
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, TOOLS

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
SEEDED = {"model": "tiny", "extra_body": {"seed": 3}}


def both_ways(sdk, **fields):
    def plain(response):
        parts = {"content": {"__all__": {"parsed"}}, "id": True, "parsed_arguments": True}
        return [item.model_dump(exclude=parts, exclude_none=True) for item in response.output]

    whole = sdk.responses.create(**SEEDED, **fields)
    with sdk.responses.stream(**SEEDED, **fields) as stream:
        events = list(stream)
    assert plain(events[-1].response) == plain(whole)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return whole, events


def test_a_response_is_the_chat_reply_and_its_events_build_it(sdk, split):
    growth, form = Growth(split), {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    whole, events = both_ways(sdk, input="Hello", text=form, top_logprobs=1)
    growth.assert_moved(2)
    chat = sdk.chat.completions.create(messages=HELLO, response_format=JSON_FORMAT, **SEEDED)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(e.delta for e in deltas) == whole.output_text == chat.choices[0].message.content
    spelled = bytes(b for entry in whole.output[0].content[0].logprobs for b in entry.bytes)
    assert spelled.decode() == whole.output_text + "</s>"
    assert (whole.status, whole.usage.output_tokens) == ("completed", chat.usage.completion_tokens)
    order = "created in_progress output_item.added content_part.added output_text.delta"
    order += " output_text.done content_part.done output_item.done completed"
    assert list(dict.fromkeys(e.type.removeprefix("response.") for e in events)) == order.split()


def test_a_call_comes_as_an_item_that_can_be_sent_back(sdk):
    choice = {"type": "function", "name": "weather"}
    whole, events = both_ways(sdk, input=HELLO, tools=FLAT, tool_choice=choice)
    (call,) = whole.output
    assert (call.name, call.status) == ("weather", "completed")
    assert "".join(e.delta for e in events if e.type.endswith("arguments.delta")) == call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    cut, events = both_ways(sdk, input=[*HELLO, call, result], tools=FLAT, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert events[-1].type == "response.incomplete"


def test_a_stream_that_fails_raises_in_the_client(pods):
    worker = pods.worker("mixed")
    router = pods.router([worker], "--worker-timeout=0")
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none") as sdk:
        events = sdk.responses.create(input="a", stream=True, extra_body={"ignore_eos": True})
        next(event for event in events if event.type.endswith("delta"))
        worker.kill()
        with pytest.raises(openai.APIError, match="no worker"):
            list(events)
