"""Reads a stream through the resuming client. It says when that has begun, and what came of it."""

import itertools
import json
import sys

import anthropic

from kvbaton_client import ResumingClient

resumptions = []


def note(response):
    if "Last-Event-ID" in response.request.headers and response.status_code == 200:
        resumptions.append(response)


http_client = ResumingClient(event_hooks={"response": [note]})
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="none", http_client=http_client)
with client.messages.stream(
    model="tiny",
    max_tokens=300,
    messages=[{"role": "user", "content": "Hello"}],
    extra_body={"seed": 7, "ignore_eos": True},
) as stream:
    list(itertools.islice(stream, 20))
    print("begun", flush=True)
    message = stream.get_final_message()
outcome = {"text": message.content[0].text, "output_tokens": message.usage.output_tokens}
print(json.dumps(outcome | {"resumptions": len(resumptions)}))
