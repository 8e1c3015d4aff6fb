"""How many real JSON schemas are accepted, and whether the replies to them are valid.

It draws a uniform sample of the .json files below a folder, and counts. It times nothing.
"""

import argparse
import collections
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
import jsonschema  # type: ignore[import-untyped]
import referencing

from benchmarks.random_models import tiny_checkpoint
from benchmarks.server import Server
from benchmarks.table import Table, new_parser, progress, report

_BYTES_AND_END = 257  # the vocabulary of the tiny model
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


def measure(http: httpx.Client, paths: list[Path], given: argparse.Namespace) -> Table:
    accepted: collections.Counter[str] = collections.Counter()
    replies: collections.Counter[str] = collections.Counter()
    num_finished_schemas = 0
    fields = {"seed": given.seed, "logit_bias": _logit_bias(http)}
    whole = {"n": given.choices, "max_tokens": given.max_tokens}
    for path in paths:
        schema, name = json.loads(path.read_bytes()), path.relative_to(given.schemas)
        loose = _ask(http, schema, strict=False, max_tokens=8, **fields)
        strict = _ask(http, schema, strict=True, **whole, **fields)
        for mode, reply in (("loose", loose), ("strict", strict)):
            if reply.is_success:
                accepted[mode] += 1
            else:
                progress(f"{name}, {mode}: {reply.json()['error']['message']}")
        outcomes = [_outcome(schema, each) for each in strict.json().get("choices", [])]
        if faults := set(outcomes) - {"valid", "cut short"}:
            progress(f"{name}: {', '.join(faults)}")
        replies.update(outcomes)
        if set(outcomes) - {"cut short"}:
            num_finished_schemas += 1

    table = Table(["What", "Result", "Target"])
    table.add('Accepted with `"strict": false`', f"{accepted['loose']} of {len(paths)}", "")
    table.add("Accepted as strict", f"{accepted['strict']} of {len(paths)}", "")
    num_finished = replies.total() - replies["cut short"]
    table.add(
        "Finished strict replies that are valid",
        f"{replies['valid']} of {num_finished}, from {num_finished_schemas} schemas",
        "All",
        met=replies["valid"] == num_finished,
    )
    title = f"Replies that reached the limit of {given.max_tokens:,} tokens"
    table.add(title, replies["cut short"], "")
    return table


def main() -> int:
    parser = new_parser(__doc__, model=None)
    parser.add_argument("--schemas", type=Path, required=True, help="the folder")
    parser.add_argument("--model", help="by default a tiny random one")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--skip", type=int, default=0, help="leave out the seed's first SKIP")
    parser.add_argument("--choices", type=int, default=4, help="replies to each strict schema")
    parser.add_argument("--max-tokens", type=int, default=1000)
    given = parser.parse_args()
    paths = _sample(given.schemas, given.seed, given.skip, given.count)
    if not paths:
        parser.error(f"{given.schemas} has no .json file beyond the first {given.skip}")
    with tempfile.TemporaryDirectory() as folder:
        model = given.model or tiny_checkpoint(Path(folder), vocab_size=_BYTES_AND_END)
        with (
            Server(model, "--mixed=1") as server,
            httpx.Client(base_url=server.url, timeout=None) as http,
        ):
            table = measure(http, paths, given)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
