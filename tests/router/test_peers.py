"""A router asks other routers for their activity, whatever is at their addresses."""

import asyncio
import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
from msgspec.structs import replace

from kvbaton.targets import Targets
from kvbaton_router.api.status import peers
from kvbaton_router.api.status.report import Answer, RouterIdentity, RouterReport, overview_of
from kvbaton_router.telemetry.activity import Second
from tests.support.http_server import serving


def report(router_id, **second):
    seconds = [Second(at, **second) for at in range(120)]
    identity = RouterIdentity(router_id, None, None, "1", 1.0)
    return RouterReport(
        "m", "ready", Targets(), 1, 2, {"handoffs": 3}, [], seconds, [], [], identity
    )


@pytest.fixture
def site():
    """Starts a server that wants the token "new", and sends the pieces of a body 0.05 s apart."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked += 1
            self.send_response_only(200 if self.headers["Authorization"] == "Bearer new" else 401)
            self.end_headers()
            with contextlib.suppress(OSError):
                for piece in self.server.pieces:
                    self.wfile.write(piece)
                    if ended.wait(0.05):
                        return

    def start(*pieces):
        server = stack.enter_context(serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)))
        server.pieces, server.asked = pieces, 0
        return server

    with contextlib.ExitStack() as stack:
        yield start
        ended.set()


def ask(addresses, tokens=("old", "new"), viewers=1):
    async def run():
        routers = peers.Peers(addresses, lambda: tokens, socket.AF_INET)
        answers, *_ = await asyncio.gather(*(routers.ask() for _ in range(viewers)))
        return answers

    return asyncio.run(run())


def test_each_router_counts_once_and_any_valid_token_will_do(site):
    own, other = report("own", tokens=1, gap_max_s=0.5), report("other", tokens=2, gap_max_s=0.25)
    servers = [site(msgspec.json.encode(each)) for each in (own, own, other, other)]
    addresses = [server.server_address for server in servers]
    overview = overview_of(peers.distinct(own, ask([*addresses, ("localhost", addresses[0][1])])))
    assert [row.identity.id for row in overview.routers] == ["own", "other"]
    assert overview.routers[0].address.startswith("127.0.0.1:")
    assert (overview.waiting, overview.running, overview.totals) == (2, 4, {"handoffs": 6})
    assert overview.seconds[-1] == Second(119, tokens=3, gap_max_s=0.5)
    assert [each.fault for each in ask(addresses[:1], ["old"])] == ["refuses the cluster token"]


UNREADABLE = "sends no report that can be read"
BODIES = {
    "a page": ([b"<html>"], UNREADABLE),
    "other JSON": ([b'{"workers": []}'], UNREADABLE),
    "too few seconds": ([msgspec.json.encode(replace(report("a"), seconds=[]))], UNREADABLE),
    "too large": ([msgspec.json.encode(report("a")) + b" " * (5 << 20)], UNREADABLE),
    "a trickle": ([b" "] * 200 + [msgspec.json.encode(report("a"))], "does not answer"),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_bad_answer_is_shown_and_spoils_no_other(site, case):
    pieces, fault = BODIES[case]
    bad, good = site(*pieces), site(msgspec.json.encode(report("good")))
    answers = ask([bad.server_address, good.server_address], ["new"])
    faults = {int(answer.address.rpartition(":")[2]): answer.fault for answer in answers}
    assert faults == {bad.server_port: fault, good.server_port: None}
    assert overview_of([Answer(None, report("own")), *answers]).running == 4


def test_many_viewers_make_one_request_to_a_router_that_hangs(site, monkeypatch):
    monkeypatch.setattr(peers, "_TIMEOUT_S", 0.5)
    server = site(*[b" "] * 200)
    (answer,) = ask([server.server_address], ["new"], viewers=10)
    assert (answer.fault, server.asked) == ("does not answer", 1)


def test_a_name_without_an_address_is_shown():
    assert ask([("a" * 70, 1)]) == [Answer(f"{'a' * 70}:1", fault="has no address")]
