"""The clients of the API and of the admin ports, against a small server on loopback."""

import socket
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvbaton.errors import SetupError
from kvbaton.protocol.lifecycle import Order
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.admin_client import fetch
from kvbaton_controller import admin_client
from kvbaton_controller.decisions import Replica
from tests.support.http_server import serving

REPORT = b'{"ranks": ["ready"], "load": 3, "leaving": false}'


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
    with serving(HTTPServer(("127.0.0.1", 0), Recorder)) as started:
        started.authorizations, started.reply = [], b""
        yield started


@pytest.mark.parametrize("key", ["clé", "ключ"])
def test_an_api_key_is_sent_in_utf8_which_is_how_a_router_compares_it(server, key):
    server.reply = b"data: [DONE]\n\n"
    assert CompletionsClient(*server.server_address, key).complete({}).error is None
    assert server.authorizations == [f"Bearer {key}".encode()]


def ask(server):
    """What the controller learns of a replica at that server's address."""
    replica = Replica(name="a", uid="a", address="{}:{}".format(*server.server_address))
    client = admin_client.AdminClient(lambda: ["token"])
    (answered,) = client.send_orders([(replica, Order("a"))])
    return answered


def test_no_client_goes_through_a_proxy(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, "http://{}:{}".format(*closed.getsockname()))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        server.reply = REPORT
        assert ask(server).report.load == 3
        assert fetch("{}:{}".format(*server.server_address), "POST", "/", "token")[0] == 200
        assert CompletionsClient(*server.server_address, "token").complete({}).status == 200
    assert server.authorizations == [b"Bearer token"] * 3


def test_the_controller_reads_no_more_of_a_report_than_its_bound(server):
    server.reply = b" " * admin_client._MAX_REPORT_BYTES + REPORT
    assert ask(server).report is None


def test_every_client_gives_up_on_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(admin_client, "_TIMEOUT_S", 0.05)
    monkeypatch.setattr("kvbaton_cli.tools.admin_client._TIMEOUT_S", 0.05)
    with HTTPServer(("127.0.0.1", 0), Recorder) as silent:
        assert not ask(silent).answered
        with pytest.raises(SetupError, match=r"nothing answers at .*: timed out"):
            fetch("{}:{}".format(*silent.server_address), "GET", "/")
        result = CompletionsClient(*silent.server_address, timeout_s=0.05).complete({})
        assert result.error == "TimeoutError: timed out"
