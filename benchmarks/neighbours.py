"""How long a stream pauses while the server deals with the heaviest requests that it takes.

Other flags go to `serve`.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.server import Server
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import request

_TEXT, _CHAT = "/v1/completions", "/v1/chat/completions"
_PARTS = [{"type": "text", "text": ""}] * 250_000
_ENDLESS: list[Any] = [
    {"properties": {f"p{i}": {}}, "patternProperties": {f"^q{i}x": {}}} for i in range(7000)
]
_WIDE = {"type": "object", "properties": {f"p{i}": {"type": "boolean"} for i in range(1000)}}
HEAVY: dict[str, tuple[str, dict[str, Any]]] = {
    "nothing": ("/tokenize", {"prompt": "a"}),
    "a prompt of 8 MB": (_TEXT, {"prompt": "so long " * 1_000_000}),
    "500,000 tokens to count": ("/tokenize", {"prompt": "so long " * 250_000}),
    "2 million token ids": (_TEXT, {"prompt": [11] * 2_000_000}),
    "250,000 content parts": (_CHAT, {"messages": [{"role": "user", "content": _PARTS}]}),
    "490,000 lists": (_TEXT, {"prompt": "a", "max_tokens": 1, "unknown": [[]] * 490_000}),
    "a schema too hard to compile": (_TEXT, {"prompt": "a", "guided_json": {"allOf": _ENDLESS}}),
    "a schema of 1,000 properties": (_TEXT, {"prompt": "a", "guided_json": _WIDE}),
}


def _measure(server: Server, path: str, body: dict[str, Any]) -> tuple[int, float, float]:
    """The heavy request's status and duration, and the stream's longest gap."""
    content, begun, over = json.dumps(body), threading.Event(), threading.Event()

    def watch(result: Completion) -> None:
        if len(result.choices[0].tokens) > 5:
            begun.set()
        if over.is_set():
            raise ConnectionAbortedError

    with ThreadPoolExecutor(1) as thread:
        stream = thread.submit(server.client.complete, request(16, 4000), watch)
        begun.wait(60)
        started = time.monotonic()
        status = httpx.post(server.url + path, content=content, timeout=120).status_code
        took_s = time.monotonic() - started
        time.sleep(0.5)
        over.set()
    return status, took_s, max(stream.result().choices[0].gaps_s()[4:])


def main() -> int:
    parser = new_parser(__doc__)
    given, flags = parser.parse_known_args()
    table = Table(["Beside the stream", "That request takes", "The stream's longest gap"])
    with Server(given.model, *flags) as server:
        for name, (path, body) in HEAVY.items():
            status, took_s, gap_s = _measure(server, path, body)
            if status >= 500:
                raise RuntimeError(f"{name} got status {status}")
            refusal = "" if status == 200 else f", refused with {status}"
            table.add(
                name[0].upper() + name[1:] + refusal, f"{took_s:.1f} s", f"{gap_s * 1e3:.0f} ms"
            )
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
