"""One `serve` with the flags of a public deployment, few files, and a log that nobody reads."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess

import httpx
import pytest

from benchmarks.server import KVBATON, Front, wait_for
from kvbaton_cli.completions import CompletionsClient
from tests.support.live import Stream, assert_clean, assert_same, request
from tests.support.tiny_model import edit_json

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    RESPONSES: {"input": "a", "max_output_tokens": 2},
}
ORIGIN, FILES, TOKEN = "https://a.example", 256, "t" * 32


@pytest.fixture(scope="module")
def front(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    model = shutil.copytree(tiny, folder / "model")
    edit_json(model / "generation_config.json", top_k=40.0, temperature=1)
    command = [
        *("prlimit", f"--nofile={FILES}", *KVBATON, "serve", "--port=0", "--admin-port=0"),
        *("--mixed=1", "--threads=1", "--device=cpu", "--timeout-keep-alive=2"),
        *("--chat-template", "{% for m in messages %}<{{ m.content }}>\n{% endfor %}"),
        *("--allowed-origins", ORIGIN, "https://b.example"),
        *("--served-model-name", "first", "second name", model),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVBATON_")}
    environment |= {"KVBATON_API_KEY": "one\r\ntwo\n", "KVBATON_CLUSTER_TOKEN": TOKEN}
    environment |= {"XDG_STATE_HOME": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            ports = []
            while len(ports) < 2:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                ports += re.findall(r" at http://[\d.]+:(\d+)/(?:v1|metrics)", line)
            fill(f"/proc/{process.pid}/fd/2")
            started = Front("127.0.0.1", *map(int, ports), TOKEN)
            started.client = CompletionsClient("127.0.0.1", int(ports[0]), "one")
            yield started
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def fill(pipe):
    own = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)  # opened anew, so the flag is only ours
    with contextlib.suppress(BlockingIOError):
        for _ in range(fcntl.fcntl(own, fcntl.F_GETPIPE_SZ)):
            os.write(own, b"\n")
    os.close(own)


@pytest.fixture
def http(front):
    headers = {"Authorization": "Bearer two"}
    with httpx.Client(base_url=front.url, headers=headers, timeout=30) as client:
        yield client


def test_each_line_of_the_variable_is_a_key(http):
    def status(key):
        return http.post(TEXT, json=BODIES[TEXT], headers={"Authorization": key}).status_code

    keys = ("Bearer one", "Bearer two", "Bearer one two", "Bearer", "")
    assert [status(key) for key in keys] == [200, 200, 401, 401, 401]


def test_every_name_is_served_and_replies_carry_the_first(http):
    names = ["first", "second name"]
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == names
    assert http.get("/v1/models/second name").json()["id"] == "second name"
    for path, body in BODIES.items():
        for name in names:
            assert http.post(path, json=body | {"model": name}).json()["model"] == "first"
            events = http.post(path, json=body | {"model": name, "stream": True}).text
            assert set(re.findall(r'"model":"(.*?)"', events)) == {"first"}
        assert http.post(path, json=body | {"model": "second"}).status_code == 404


def test_the_chat_template_may_be_inline(http):
    body = {"model": "second name", "messages": HELLO}
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<Hello>\n"}


def test_a_whole_number_in_the_generation_config_may_have_a_point(front):
    body = request(5, 30, temperature=5, top_p=1)
    by_default = front.client.complete(body)
    assert_same(by_default, front.client.complete(body | {"top_k": 40}))
    assert by_default.choices != front.client.complete(body | {"top_k": 0}).choices


def test_only_pages_of_the_allowed_origins_can_read_replies(front, http):
    def preflight(origin):
        asked = {"Method": "POST", "Headers": "authorization,content-type,x-stainless-os"}
        headers = {f"Access-Control-Request-{name}": value for name, value in asked.items()}
        return httpx.options(front.url + CHAT, headers=headers | {"Origin": origin})

    allowed = preflight(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "x-stainless-os" in allowed.headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in preflight("https://c.example").headers
    for body in (BODIES[CHAT], BODIES[CHAT] | {"stream": True}, {}):
        headers = http.post(CHAT, json=body, headers={"Origin": ORIGIN}).headers
        assert headers["access-control-allow-origin"] == ORIGIN
        assert "X-Request-Id" in headers["access-control-expose-headers"]
    admin = httpx.get(f"{front.admin_url}/metrics", headers={"Origin": ORIGIN})
    assert "access-control-allow-origin" not in admin.headers


def test_curl_may_offer_http2(front):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", "-H", "Authorization: Bearer one"]
    for path, body in BODIES.items():
        reply = subprocess.check_output([*command, "-d", json.dumps(body), front.url + path])
        assert json.loads(reply)["usage"]["total_tokens"] > 2


def test_the_flag_sets_keep_alive(front):
    with socket.create_connection((front.client.host, front.client.port), timeout=30) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"".join(iter(lambda: client.recv(1000), b"")).startswith(b"HTTP/1.1 200")


def test_a_stream_survives_a_restart_beside_more_connections_than_files(front, http):
    body = request(20, 1500)
    (worker,) = front.workers()
    stream = Stream(front, body).reach(2)
    os.kill(worker["pid"], signal.SIGSTOP)
    with contextlib.ExitStack() as idle:
        for port in (front.client.port, front.admin_port) * FILES:
            idle.enter_context(socket.create_connection((front.client.host, port), timeout=10))
        os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: http.get("/health").status_code == 200, 10)
        front.wait_for_workers(1, gone=worker["id"])
        assert_same(stream.result(), front.client.complete(body))
    assert front.admin.metrics()["failovers_total"] == 1
    assert_clean(front)
