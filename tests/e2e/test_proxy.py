"""A web page on another origin, in Chromium, behind nginx with TLS as docs/kubernetes.md has it."""

import contextlib
import json
import os
import re
import socket
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from playwright.sync_api import Error, sync_playwright

from benchmarks.server import Process
from tests.support.forking import ForkedServer
from tests.support.http_server import serving
from tests.support.live import Growth
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
(SERVER_BLOCK,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
KEY = "the-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
CHAT = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "Tell me a story."}],
    "max_tokens": 200,
    "ignore_eos": True,
    "seed": 1,
}

PAGE = b"""<!doctype html><meta charset="utf-8"><pre id="reply"></pre><script>
async function chat(url, key, body) {
  window.pieces = 0;
  window.leaving = new AbortController();
  const response = await fetch(url, {
    method: "POST",
    headers: {"Authorization": `Bearer ${key}`, "Content-Type": "application/json"},
    body: JSON.stringify({...body, stream: true}),
    signal: leaving.signal,
  });
  const result = {status: response.status, id: response.headers.get("x-request-id")};
  if (!response.ok) return {...result, error: (await response.json()).error};
  let rest = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    const events = (rest + piece).split("\\n\\n");
    rest = events.pop();
    for (const event of events.filter(each => each.startsWith("data: {"))) {
      reply.append(JSON.parse(event.slice(6)).choices[0].delta.content ?? "");
    }
    result.done = events.includes("data: [DONE]");
    pieces += 1;
  }
  return result;
}
</script>"""


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)


@contextlib.contextmanager
def site():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Site)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


@contextlib.contextmanager
def nginx(folder, upstream):
    """Yields its URL. Its self-signed certificate is `tls.crt` in the folder."""
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=llm -keyout tls.key -out tls.crt"
    command = [program("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    block = SERVER_BLOCK.replace("listen 443", f"listen {address}")
    block = block.replace("/etc/nginx", str(folder)).replace("http://127.0.0.1:8000", upstream)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; user root; pid {folder}/pid; error_log stderr info;"
        f"events {{}} http {{ access_log off; {temporary} {block} }}"
    )
    with contextlib.closing(
        Process([program("nginx"), "-c", folder / "nginx.conf"], {})
    ) as process:
        process.expect("RLIMIT_NOFILE")  # which it logs once it listens
        yield f"https://{address}"


@pytest.fixture(scope="module")
def world(tiny, tmp_path_factory):
    if not os.environ.get("ISOLATED"):
        pytest.skip("Chromium calls outside, so it needs tests/rigs/isolate.sh")
    folder = tmp_path_factory.mktemp("nginx")
    with contextlib.ExitStack() as stack:
        allowed, stranger = stack.enter_context(site()), stack.enter_context(site())
        flags = [f"--api-key={KEY}", f"--allowed-origins={allowed}", "--metrics-on-api-port"]
        server = stack.enter_context(ForkedServer(tiny, "--served-model-name=tiny", *flags))
        url = stack.enter_context(nginx(folder, server.url))
        trust = ssl.create_default_context(cafile=folder / "tls.crt")
        client = httpx.Client(base_url=url, verify=trust, headers=AUTHORIZED, timeout=60)
        stack.enter_context(client)
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=program("chromium"),
            args=["--disable-quic", "--disable-background-networking"],
        )
        stack.callback(browser.close)
        yield SimpleNamespace(
            server=server,
            client=client,
            browser=browser,
            chat_url=f"{url}/v1/chat/completions",
            allowed=allowed,
            stranger=stranger,
        )


@pytest.fixture
def page(world):
    with world.browser.new_page(ignore_https_errors=True) as opened:
        opened.goto(world.allowed)
        yield opened


def chat(page, world, key=KEY):
    return page.evaluate("each => chat(...each)", [world.chat_url, key, CHAT])


def test_a_page_streams_the_text_that_a_direct_request_gets(world, page):
    growth = Growth(world.server)
    result = chat(page, world)
    assert (result["status"], result["done"]) == (200, True)
    growth.assert_moved(1)
    assert re.fullmatch("[0-9a-f]{32}", result["id"]), "it is not the id that nginx made"
    world.server.process.expect(result["id"], 10)

    direct = httpx.post(f"{world.server.url}/v1/chat/completions", json=CHAT, headers=AUTHORIZED)
    text = direct.json()["choices"][0]["message"]["content"]
    assert len(text) > 50
    assert page.locator("#reply").text_content() == text


def test_pieces_arrive_while_the_reply_is_made_and_leaving_cancels_it(world, page):
    body = CHAT | {"max_tokens": 8000}
    page.evaluate("each => { chat(...each).catch(() => {}) }", [world.chat_url, KEY, body])
    page.wait_for_function("window.pieces >= 3 && reply.textContent")
    assert world.server.admin.metrics()["router_sequences"] == 1
    assert "cancelled" not in world.server.process.log()
    page.evaluate("leaving.abort()")
    world.server.process.expect("cancelled", 30)


def test_a_page_can_read_a_refusal(world, page):
    result = chat(page, world, key="wrong")
    assert (result["status"], result["error"]["code"]) == (401, "invalid_api_key")


def test_a_page_on_an_origin_that_is_not_allowed_gets_nothing(world, page):
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(world.stranger)
    with pytest.raises(Error, match="Failed to fetch"):
        chat(page, world)
    assert "blocked by CORS policy" in "".join(complaints)


def test_the_proxy_publishes_the_api_without_the_metrics(world):
    assert httpx.get(f"{world.server.url}/metrics").status_code == 200
    assert world.client.get("/metrics").status_code == 404
    prefixes = tuple(yaml.safe_load((ROOT / "charts/kvbaton/proxy.yaml").read_text())["paths"])
    routes = httpx.get(f"{world.server.url}/openapi.json").json()["paths"]
    assert [path for path in routes if not path.startswith(prefixes)] == []
    for path in ("/v1/models", "/health", "/ready", "/version"):
        assert world.client.get(path).status_code == 200


def test_the_router_and_not_the_proxy_judges_a_large_body(world):
    def post(num_mib):
        body = json.dumps(CHAT | {"max_tokens": 1}) + " " * (num_mib << 20)
        return world.client.post("/v1/chat/completions", content=body)

    assert post(7).status_code == 200
    assert "larger than 8 MiB" in post(9).json()["error"]["message"]


def test_the_documented_configuration_is_the_charts_ingress():
    proxy = yaml.safe_load((ROOT / "charts/kvbaton/proxy.yaml").read_text())
    assert f"^/({'|'.join(path[1:] for path in proxy['paths'])})(/|$)" in SERVER_BLOCK
    directives = {
        "proxy-read-timeout": "proxy_read_timeout",
        "proxy-send-timeout": "proxy_send_timeout",
        "proxy-buffering": "proxy_buffering",
        "proxy-body-size": "client_max_body_size",
    }
    for annotation, directive in directives.items():
        value = proxy["annotations"][f"nginx.ingress.kubernetes.io/{annotation}"]
        assert f"{directive} {value};" in SERVER_BLOCK
