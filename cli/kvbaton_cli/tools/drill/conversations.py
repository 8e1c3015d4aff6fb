"""The requests that a drill repeats, and the replies that they must get."""

import json
import random
import secrets
from typing import Any, NamedTuple

from kvbaton.errors import SetupError
from kvbaton.net.sockets import join_address
from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.admin_client import fetch

_TOPICS = ("a lighthouse", "the number seven", "bread", "a slow river", "an old map", "winter")
_FOLLOW_UP_TOKENS = 16
_NUMBERS_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 100}
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}
_REQUEST_KINDS: tuple[dict[str, Any], ...] = (
    _PENALTIES,
    {"temperature": 0},  # it repeats itself, so that draft tokens are accepted
    {"structured_outputs": {"json": _NUMBERS_SCHEMA}, "ignore_eos": False},
    {"echo": True, **_PENALTIES},
)


class Turn(NamedTuple):
    body: dict[str, Any]
    expected: Completion


class Conversation(NamedTuple):
    """A request, and usually a follow-up whose prompt begins with that request and its reply."""

    client: CompletionsClient  # with a model or an adapter, and a key that may use it
    turns: list[Turn]


def clients_for_every_model(port: int, api_keys: list[str]) -> list[CompletionsClient]:
    """Returns a client for each model and adapter of each key. Raises SetupError."""
    return [
        CompletionsClient("127.0.0.1", port, api_key, model=model)
        for api_key in api_keys or [""]
        for model in _list_models(port, api_key)
    ]


def _list_models(port: int, api_key: str) -> list[str]:
    status, text = fetch(join_address("127.0.0.1", port), "GET", "/v1/models", api_key or None)
    if status == 401:
        raise SetupError(f"the server at port {port} needs a valid --api-key")
    try:
        names = [card["id"] for card in json.loads(text)["data"]]
    except (ValueError, LookupError, TypeError):
        names = []
    if not names:
        raise SetupError(f"the server at port {port} lists no model to use (status {status})")
    return names


def record_conversations(
    clients: list[CompletionsClient], count: int, max_tokens: int, rng: random.Random
) -> list[Conversation]:
    """The clients take turns. Each reply is computed with no cache. Raises SetupError."""
    conversations = []
    for index in range(count):
        round_number, client_number = divmod(index, len(clients))
        body = _first_request(rng, max_tokens, variant=round_number + client_number)
        conversations.append(_record(clients[client_number], body))
    return conversations


def fresh_salt() -> str:
    """A request with such a `cache_salt` shares no KV with any earlier one."""
    return secrets.token_hex(8)


def _record(client: CompletionsClient, body: dict[str, Any]) -> Conversation:
    def send(request: dict[str, Any]) -> Turn:
        return Turn(request, client.complete(request | {"cache_salt": fresh_salt()}))

    turns = [send(body)]
    if not turns[0].expected.error:
        follow_up = send(_follow_up(turns[0]))
        is_too_long = follow_up.expected.status == 400
        if is_too_long:
            print(f"Leaving out a follow-up: {follow_up.expected.error}", flush=True)
        else:
            turns.append(follow_up)
    if error := turns[-1].expected.error:
        raise SetupError(f"an undisturbed request for {client.model} failed: {error}")
    return Conversation(client, turns)


def _first_request(rng: random.Random, max_tokens: int, variant: int) -> dict[str, Any]:
    num_lines = rng.choice([1, 8, 24])
    lines = [f"Tell me about {rng.choice(_TOPICS)}." for _ in range(num_lines)]
    return {
        "prompt": " ".join(lines),
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "n": 1 + variant % 3,
        "seed": rng.getrandbits(63),
        "temperature": 0.9,
        "top_p": 0.95,
        "logprobs": 2,
        **_REQUEST_KINDS[variant % len(_REQUEST_KINDS)],
    }


def _follow_up(first: Turn) -> dict[str, Any]:
    """Its prefix is in the caches of the workers that computed the prompt and the reply."""
    reply = first.expected.choices[0].text
    history = reply if first.body.get("echo") else first.body["prompt"] + reply
    return first.body | {
        "prompt": f"{history} Tell me more.",
        "max_tokens": min(first.body["max_tokens"], _FOLLOW_UP_TOKENS),
        "n": 1,
        "echo": False,
    }
