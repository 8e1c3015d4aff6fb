"""Connections to a real server in this process, with deadlines of a fraction of a second."""

import asyncio
import contextlib
import http.client
import socket
import subprocess
import threading

import psutil
import pytest
import uvloop
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from benchmarks.server import wait_for
from kvbaton.net.http import serving
from kvbaton.net.http_limits import ConnectionTable, Limits

SOON_S, NEVER_S = 0.3, 1000
GET = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
UPGRADE = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


def post(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


class Site:
    def __init__(self, limits, max_connections):
        self.held = 0
        self._table = ConnectionTable(max_connections)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self._stop, self._sockets = threading.Event(), []
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run(limits)))
        self._thread.start()

    async def _run(self, limits):
        async def echo(request):
            return Response(await request.body())

        async def hold(request):
            await request.body()
            self.held += 1
            await request.receive()
            self.held -= 1
            return Response()

        async def slow_parts():
            for _ in range(4):
                await asyncio.sleep(SOON_S / 2)
                yield b"part"

        async def endless_parts():
            while True:
                await asyncio.sleep(0)
                yield b"x" * 65536

        routes = [
            Route("/echo", echo, methods=["POST"]),
            Route("/hold", hold, methods=["POST"]),
            Route("/v1/responses/held", hold),
            Route("/health", Response(b"ok")),
            Route("/large", Response(b"x" * (16 << 20))),
            Route("/slow", lambda _: StreamingResponse(slow_parts())),
            Route("/endless", lambda _: StreamingResponse(endless_parts())),
        ]
        async with serving(Starlette(routes=routes), self._listener, limits, self._table):
            await asyncio.to_thread(self._stop.wait)

    def connect(self, sending=b""):
        self._sockets.append(client := socket.create_connection(self.address, timeout=10))
        client.sendall(sending)
        return client

    def client(self):
        self._sockets.append(client := http.client.HTTPConnection(*self.address, timeout=10))
        return client

    def open_connections(self):
        """The kernel no longer lists one that it has ended, though the server may hold its file."""
        own = psutil.Process().net_connections("tcp")
        listed = sum(each.laddr == self.address and each.status != "LISTEN" for each in own)
        return max(listed, len(self._table))

    def assert_all_closed(self):
        wait_for(lambda: not self.open_connections(), 10)

    def close(self):
        for each in self._sockets:
            each.close()
        self._stop.set()
        self._thread.join()


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def started(max_connections=100, **short):
            limits = dict.fromkeys(["keep_alive_s", "request_s", "unread_s"], NEVER_S) | short
            site = Site(Limits(**limits), max_connections)
            return stack.enter_context(contextlib.closing(site))

        yield started


def ask(client, method, path, body=None, headers=None):
    client.request(method, path, body, headers or {})
    reply = client.getresponse()
    return reply.status, reply.read()


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    reply.read()
    return reply


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def test_curl_can_offer_http2(start):
    url = "http://{}:{}/echo".format(*start().address)
    for size, options in ((5, []), (3 << 20, []), (999, ["-H", "Transfer-Encoding: chunked"])):
        command = ["curl", "-sS", "--noproxy", "*", "--http2", "--data-binary", "@-", *options, url]
        assert subprocess.check_output(command, input=b"a" * size, timeout=20) == b"a" * size


def test_an_offered_upgrade_changes_nothing(start):
    site = start()
    client = site.client()
    assert ask(client, "GET", "/health", headers=UPGRADE) == (200, b"ok")
    first_socket = client.sock
    for headers in (UPGRADE, {}, {"Connection": "upgrade", "Upgrade": "websocket"}):
        assert ask(client, "POST", "/echo", b"whole", headers) == (200, b"whole")
        assert ask(client, "POST", "/echo", iter([b"in ", b"parts"]), headers) == (200, b"in parts")
    assert client.sock is first_socket

    # A body that looks like a request stays a body, however the bytes are cut.
    offer = post("/echo", len(GET))[:-2] + b"Upgrade: h2c\r\nConnection: upgrade%b\r\n\r\n" + GET
    both = offer % b"" + offer % b", close"
    for size in (1, 50, len(both)):
        connection = site.connect()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(both), size):
            connection.sendall(both[at : at + size])
        replies = read_to_end(connection)
        assert (replies.count(b" 200 OK"), replies.count(GET)) == (2, 2)
    assert read_reply(site.connect(b"CONNECT / HTTP/1.1\r\n\r\n")).status == 400


@pytest.mark.parametrize(("size", "chunks"), [(32, 32768), (1, 100_000)])
def test_a_body_in_small_chunks_is_not_taken_for_headers(start, size, chunks):
    head = b"POST /echo HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = b"%x\r\n%b\r\n" % (size, b"a" * size) * chunks + b"0\r\n\r\n"
    reply = read_to_end(start().connect(head + body))
    assert reply.partition(b"\r\n\r\n")[2] == b"a" * size * chunks


def test_headers_trailers_and_pipelines_have_a_bound(start):
    site, long = start(header_bytes=4096, pipelined_requests=8), b"X: " + b"a" * 5000
    assert ask(site.client(), "GET", "/health", headers={"X": "a" * 4000}) == (200, b"ok")
    for request in (GET[:-2] + long, GET[:-2] + long + b"\r\n\r\n", b"\r\n" * 3000):
        assert b"larger than 4 KiB" in read_to_end(site.connect(request))
    head = b"POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
    connection = site.connect(head)
    assert b"100 Continue" in connection.recv(100)
    connection.sendall(b"0\r\n" + long)
    assert b"larger than 4 KiB" in read_to_end(connection)
    last = GET[:-2] + b"Connection: close\r\n\r\n"
    assert read_to_end(site.connect(GET * 7 + last)).count(b"200 OK") == 8
    assert b"More than 8 requests" in read_to_end(site.connect(GET * 9))


def test_a_connection_without_a_whole_request_is_closed(start):
    site = start(request_s=SOON_S)
    site.connect()
    site.connect(b"GET /hea")
    read_reply(site.connect(GET + b"GET /hea"))
    for stray in (b"\r\n", b"G"):
        read_reply(connection := site.connect(GET))
        connection.sendall(stray)
    for rest in (b"", b"ab", b"abcd"):
        connection = site.connect(post("/nowhere", 4))
        assert read_reply(connection).status == 404
        connection.sendall(rest)
    site.assert_all_closed()


@pytest.mark.parametrize(
    ("first", "drip"), [(GET, b"\r\n"), (GET + b"GET /", b"a"), (post("/nowhere", 10**9), b"a")]
)
def test_dripping_bytes_do_not_put_the_deadline_off(start, first, drip):
    site = start(request_s=SOON_S)
    read_reply(connection := site.connect(first))

    def closed_despite_a_drip():
        with contextlib.suppress(ConnectionError):
            connection.sendall(drip)
        return not site.open_connections()

    wait_for(closed_despite_a_drip, 10)


def test_an_early_reply_reaches_a_client_that_is_still_sending(start):
    reply = read_reply(start().connect(post("/nowhere", 16 << 20) + b"a" * (16 << 20)))
    assert (reply.status, reply.getheader("connection")) == (404, "close")


def test_keep_alive_ends_only_an_idle_connection(start):
    site = start(keep_alive_s=SOON_S)
    connection = site.connect(GET + GET.replace(b"health", b"slow"))
    assert read_to_end(connection).count(b"part") == 4
    site.assert_all_closed()


def test_a_client_that_never_reads_is_dropped(start):
    site = start(unread_s=SOON_S)
    large, endless = (GET.replace(b"health", name) for name in (b"large", b"endless"))
    for request in (large, endless, large * 3, large[:-2] + b"Connection: close\r\n\r\n"):
        assert site.connect(request).recv(12) == b"HTTP/1.1 200"
    site.assert_all_closed()


def test_a_pipelined_request_does_not_hide_that_the_client_left(start):
    site = start()
    connection = site.connect(post("/hold", 0) + GET)
    wait_for(lambda: site.held == 1, 10)
    connection.close()
    wait_for(lambda: site.held == 0, 10)


@pytest.mark.parametrize("sent", [b"", b"GET /", GET, post("/echo", 9), post("/nowhere", 9)])
def test_waiting_connections_make_room_for_real_ones(start, sent):
    site = start(max_connections=16)
    site.connect(post("/hold", 0))
    wait_for(lambda: site.held == 1, 10)
    for _ in range(40):
        connection = site.connect(sent)
        if sent == GET:
            read_reply(connection)
    assert ask(site.client(), "POST", "/echo", b"hello") == (200, b"hello")
    wait_for(lambda: site.open_connections() <= 16, 10)
    assert site.held == 1


def test_followers_of_stored_responses_leave_room_for_probes(start):
    site = start(max_connections=16)
    follow = GET.replace(b"/health", b"/v1/responses/held")
    for _ in range(14):
        site.connect(follow)
    wait_for(lambda: site.held == 14, 10)
    for _ in range(2):
        assert read_reply(site.connect(follow)).status == 429
    assert ask(site.client(), "GET", "/health") == (200, b"ok")


def test_long_replies_leave_room_for_probes(start, caplog):
    caplog.set_level("INFO", "kvbaton.net.http")
    site = start(max_connections=16)
    holders = [site.connect(post("/hold", 0)) for _ in range(14)]
    wait_for(lambda: site.held == 14, 10)
    for _ in range(5):
        refusal = read_reply(site.connect(post("/hold", 0)))
        assert (refusal.status, refusal.getheader("retry-after")) == (429, "1")
        assert refusal.getheader("x-request-id").startswith("req_")
        assert caplog.records.pop().ending == "overloaded"
        assert ask(site.client(), "GET", "/health") == (200, b"ok")
    holders[0].close()
    wait_for(lambda: site.held == 13, 10)
    assert ask(site.client(), "POST", "/echo", b"hello") == (200, b"hello")
