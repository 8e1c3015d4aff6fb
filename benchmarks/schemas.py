"""How many real JSON schemas are accepted, and whether the replies to them are valid.

It draws a uniform sample of the .json files below a folder, and counts. It times nothing.
"""

import argparse
import collections
import json
import random
from pathlib import Path
from typing import Any

import httpx
import jsonschema  # type: ignore[import-untyped]
import referencing

from benchmarks.server import DEFAULT_MODEL, Server

# Toward the characters that end a value, so that even a model with random weights finishes.
_BIAS = {'"': 4.0, ",": 2.5, "]": 2.5, "}": 2.0}


def _sample(folder: Path, seed: int, skip: int, count: int) -> list[Path]:
    paths = sorted(folder.rglob("*.json"), key=str)
    random.Random(seed).shuffle(paths)
    return paths[skip : skip + count]


def _logit_bias(http: httpx.Client) -> dict[int, float]:
    def token(text: str) -> int:
        reply = http.post("/tokenize", json={"prompt": text, "add_special_tokens": False})
        return int(reply.json()["tokens"][-1])

    return {token(text): bias for text, bias in _BIAS.items()}


def _ask(http: httpx.Client, schema: Any, *, strict: bool, **fields: Any) -> httpx.Response:
    named = {"name": "sample", "schema": schema, "strict": strict}
    body = {
        "messages": [{"role": "user", "content": "Write an example in JSON."}],
        "response_format": {"type": "json_schema", "json_schema": named},
        "temperature": 1,
    }
    return http.post("/v1/chat/completions", json=body | fields)


def _outcome(schema: Any, choice: dict[str, Any]) -> str:
    if choice["finish_reason"] != "stop":
        return "cut short"
    # With a registry of its own, the validator fetches no reference.
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(schema, registry=referencing.Registry())
    try:
        return (
            "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "INVALID"
        )
    except json.JSONDecodeError:
        return "INVALID"
    except Exception as error:  # such as a pattern that Python cannot compile
        return f"NOT CHECKED ({type(error).__name__})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--skip", type=int, default=0, help="leave out the seed's first SKIP")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--choices", type=int, default=4, help="replies to each strict schema")
    parser.add_argument("--max-tokens", type=int, default=1000)
    options = parser.parse_args()
    paths = _sample(options.folder, options.seed, options.skip, options.count)

    accepted: collections.Counter[str] = collections.Counter()
    replies: collections.Counter[str] = collections.Counter()
    finished = 0
    with (
        Server(options.model, "--mixed=1") as server,
        httpx.Client(base_url=server.url, timeout=None) as http,
    ):
        fields = {"seed": options.seed, "logit_bias": _logit_bias(http)}
        whole = {"n": options.choices, "max_tokens": options.max_tokens}
        for path in paths:
            schema, name = json.loads(path.read_bytes()), path.relative_to(options.folder)
            loose = _ask(http, schema, strict=False, max_tokens=8, **fields)
            strict = _ask(http, schema, strict=True, **whole, **fields)
            for mode, reply in (("strict: false", loose), ("strict", strict)):
                if reply.is_success:
                    accepted[mode] += 1
                else:
                    print(f"{name}, {mode}: {reply.json()['error']['message']}", flush=True)
            outcomes = [_outcome(schema, each) for each in strict.json().get("choices", [])]
            if faults := set(outcomes) - {"valid", "cut short"}:
                print(f"{name}: {', '.join(faults)}", flush=True)
            replies.update(outcomes)
            finished += any(each != "cut short" for each in outcomes)

    for mode, count in accepted.items():
        print(f"Accepted with {mode}: {count} of {len(paths)}")
    print(f"Strict replies: {dict(replies)}; {finished} schemas have a finished one")


if __name__ == "__main__":
    main()
