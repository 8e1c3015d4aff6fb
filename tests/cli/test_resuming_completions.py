"""The tools' completions client, against a server that breaks as told."""

import json
import threading

import pytest

from kvbaton_cli.completions import CompletionsClient
from tests.python_client.scripted import Answer, Scripted, refusal

DONE = b"id: end\ndata: [DONE]\n\n"
STOPPED = b'data: {"error": {"message": "it stopped", "code": "router_stopped"}}\n\n'


def chunk(token):
    data = json.dumps({"choices": [{"index": 0, "text": "a", "token_ids": [token]}]})
    return f"id: c{token}\ndata: {data}\n\n".encode()


def complete(*script, resume_within_s=60):
    with Scripted() as server:
        server.script += script
        client = CompletionsClient("127.0.0.1", server.server_port, resume_within_s=resume_within_s)
        return client.complete({}), server.cursors()


def test_each_kind_of_break_is_resumed_after_the_last_whole_chunk():
    result, cursors = complete(
        Answer([], "break"),
        refusal(503),
        Answer([chunk(1), chunk(2)[:-9]]),
        Answer([chunk(1)], headers={}),  # a router that is too old to resume
        Answer([chunk(2), STOPPED]),
        Answer([chunk(3), chunk(4)[:6]], "break"),
        Answer([chunk(4), DONE]),
    )
    assert (result.error, result.choices[0].tokens, result.num_resumes) == (None, [1, 2, 3, 4], 3)
    assert cursors == [None, None, None, "c1", "c1", "c2", "c3"]


@pytest.mark.parametrize(
    ("script", "within_s", "error"),
    [
        ([refusal(503)], 60, "refused with 503"),
        ([Answer([chunk(1)]), refusal(410)], 60, "refused with 410"),
        ([Answer([chunk(1)]), refusal(503)], 1e-9, "refused with 503"),
        ([Answer([chunk(1)])], 0, "the stream ended without [DONE]"),
    ],
)
def test_what_cannot_be_resumed_is_an_error(script, within_s, error):
    result, cursors = complete(*script, resume_within_s=within_s)
    assert (result.error, len(cursors)) == (error, len(script))


def test_a_client_that_is_told_to_give_up_resumes_no_more():
    give_up = threading.Event()

    def refuse(_):
        give_up.set()
        return refusal(503)

    with Scripted() as server:
        server.script += [Answer([chunk(1)]), refuse, Answer([chunk(2), DONE])]
        client = CompletionsClient("127.0.0.1", server.server_port, resume_within_s=60)
        result = client.complete({}, give_up=give_up)
    assert (result.error, len(server.requests)) == ("refused with 503", 2)
