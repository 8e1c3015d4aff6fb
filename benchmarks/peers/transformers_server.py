"""Serves greedy, streamed completions with transformers: the peer for a family that vLLM lacks.

Requests that arrive together with the same lengths make one batch, which runs to its end. That is
transformers' best case, since it needs no padding, and it is the case of the fixed workloads.
"""

import argparse
import json
import queue
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from kvbaton import host

_GATHER_S = 0.05  # a batch starts once no request has come for this long


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    tokens: queue.Queue[int]


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.waiting: queue.Queue[Request] = queue.Queue()

    def next_batches(self) -> list[list[Request]]:
        by_lengths: dict[tuple[int, int], list[Request]] = {}
        while True:
            try:
                request = self.waiting.get(timeout=_GATHER_S if by_lengths else None)
            except queue.Empty:
                return list(by_lengths.values())
            by_lengths.setdefault((len(request.prompt), request.max_tokens), []).append(request)


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["temperature"]:
            self.send_error(400, "only greedy requests are served")
            return
        request = Request(body["prompt"], body["max_tokens"], queue.Queue())
        self.server.waiting.put(request)
        self.send_response(200)
        self.end_headers()
        for _ in range(request.max_tokens):
            choice = {"index": 0, "text": "", "token_ids": [request.tokens.get()]}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


@torch.inference_mode()
def generate(model: Any, batch: list[Request]) -> Iterator[list[int]]:
    """Yields each step's tokens, one for each request."""
    tokens, cache = torch.tensor([request.prompt for request in batch]), None
    for _ in range(batch[0].max_tokens):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(2), output.past_key_values
        yield tokens[:, 0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--port", type=int, required=True)
    given = parser.parse_args()
    torch.set_num_threads(host.cores())
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype)
    server = Server(given.port)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        for batch in server.next_batches():
            for tokens in generate(model, batch):
                for request, token in zip(batch, tokens, strict=True):
                    request.tokens.put(token)


if __name__ == "__main__":
    main()
