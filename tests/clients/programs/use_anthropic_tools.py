"""The SDK's own tool runner goes round a loop. It prints the blocks of each reply as JSON."""

import json
import sys

import anthropic

url, question, manner = sys.argv[1:]
client = anthropic.Anthropic(base_url=url, api_key="key", _strict_response_validation=True)


@anthropic.beta_tool
def weather(city: str) -> str:
    """Looks up the weather."""
    return f"It stays dry in {city}."


runner = client.beta.messages.tool_runner(
    model="caller",
    max_tokens=1000,
    thinking={"type": "adaptive"},
    messages=[{"role": "user", "content": question}],
    tools=[weather],
    stream=manner == "streamed",
    max_iterations=3,
)
messages = [each.get_final_message() if manner == "streamed" else each for each in runner]
print(json.dumps([message.to_dict(mode="json") for message in messages]))
