"""The clients of the API and of the admin ports, against a small server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvbaton_cli.completions import CompletionsClient


class Recorder(BaseHTTPRequestHandler):
    """Notes each request's bearer token, and answers with the server's `reply`."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.authorizations.append(self.headers["Authorization"].encode("latin-1"))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Recorder) as started:
        started.authorizations, started.reply = [], b""
        threading.Thread(target=started.serve_forever, args=[0.01], daemon=True).start()
        yield started
        started.shutdown()


@pytest.mark.parametrize("key", ["clé", "ключ"])
def test_an_api_key_is_sent_in_utf8_which_is_how_a_router_compares_it(server, key):
    server.reply = b"data: [DONE]\n\n"
    assert CompletionsClient(*server.server_address, key).complete({}).error is None
    assert server.authorizations == [f"Bearer {key}".encode()]
