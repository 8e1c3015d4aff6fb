"""The resuming clients, and the programs in docs/resuming.md, against routers that are killed."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest

from kvbaton_client import AsyncResumingClient, ResumingClient
from tests.support.pods import Pods
from tests.support.programs import program
from tests.support.sdk_streams import Reading, comparable

ROOT = Path(__file__).parents[2]
EXAMPLE = {"prompt": "Once upon a time", "max_tokens": 300, "seed": 1}
LONG = {"model": "tiny", "stream": True, "extra_body": {"ignore_eos": True, "seed": 7}}


def example(language, start):
    page = (ROOT / "docs/resuming.md").read_text()
    return re.search(rf"```{language}\n({start}.*?)```", page, re.DOTALL)[1]


def chat(sdk):
    messages = [{"role": "user", "content": "Hello"}]
    options = {"n": 2, "logprobs": True, "stream_options": {"include_usage": True}}
    return sdk.chat.completions.create(messages=messages, max_tokens=300, **options, **LONG)


def respond(sdk):
    return sdk.responses.create(input="Hello", max_output_tokens=300, store=False, **LONG)


@pytest.fixture(scope="module")
def pods(tiny):
    with Pods(tiny) as started:
        yield started


@pytest.fixture(scope="module")
def router(pods):
    worker = pods.worker("mixed", "--served-model-name=tiny", step_s=0.006)
    return pods.router([worker], "--served-model-name=tiny", "--drain-timeout=0")


@pytest.fixture
def settings(router):
    router.process.expect("ready at")
    return {"base_url": f"{router.url}/v1", "api_key": "none", "max_retries": 0}


@pytest.fixture(scope="module")
def expected(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none") as sdk:
        readings = [Reading(lambda call=call: call(sdk)) for call in (chat, respond)]
        return [comparable(each.result()) for each in readings]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_the_sdk_sees_nothing_of_a_routers_end(router, settings, expected, ending):
    resumed = []

    def note(response):
        if "Last-Event-ID" in response.request.headers and response.status_code == 200:
            resumed.append(response.url.path)

    async def note_async(response):
        note(response)

    def read_async(call):
        http = AsyncResumingClient(event_hooks={"response": [note_async]})
        sdk = openai.AsyncOpenAI(**settings, http_client=http)
        with asyncio.Runner() as runner:
            stream = runner.run(call(sdk))

            async def take():
                return await anext(stream, None)

            yield from iter(lambda: runner.run(take()), None)
            runner.run(sdk.close())

    stock = openai.OpenAI(**settings)
    sdk = openai.OpenAI(**settings, http_client=ResumingClient(event_hooks={"response": [note]}))
    with stock, sdk:
        readings = [Reading(lambda call=call: call(sdk)) for call in (chat, respond)]
        readings += [Reading(lambda call=call: read_async(call)) for call in (chat, respond)]
        unprotected = Reading(lambda: chat(stock))
        for reading in (*readings, unprotected):
            reading.reach(10)
        getattr(router, ending)()
        router.exit_status()
        router.restart()
        assert [comparable(each.result()) for each in readings] == 2 * expected
        with pytest.raises(openai.APIError):
            unprotected.result()
    assert sorted(resumed) == 2 * ["/v1/chat/completions"] + 2 * ["/v1/responses"]


def test_a_cursor_that_the_router_refuses_is_an_error_of_the_sdk(router, settings):
    def damage(request):
        if cursor := request.headers.get("Last-Event-ID"):
            request.headers["Last-Event-ID"] = cursor[:-8]

    http = ResumingClient(event_hooks={"request": [damage]})
    with openai.OpenAI(**settings, http_client=http) as sdk:
        reading = Reading(lambda: chat(sdk))
        reading.reach(10)
        router.kill()
        router.restart()
        with pytest.raises(openai.APIError, match="could not be resumed") as raised:
            reading.result()
    assert raised.value.code == "invalid_cursor"


@pytest.fixture(scope="module")
def expected_text(router):
    router.process.expect("ready at")
    reply = httpx2.post(f"{router.url}/v1/completions", json=EXAMPLE, timeout=60).json()
    assert reply["usage"]["completion_tokens"] > 150
    return reply["choices"][0]["text"]


def test_the_python_and_javascript_examples_outlive_their_router(router, expected_text):
    environment = {"URL": f"{router.url}/v1", "MODEL": "tiny", "PYTHONPATH": "clients/python"}
    commands = [
        [sys.executable, "-c", example("python", "import")],
        [program("node"), "--input-type=module", "--eval", example("js", "async")],
    ]
    for command in commands:
        router.process.expect("ready at")
        options = {"env": os.environ | environment, "cwd": ROOT, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **options) as client:
            start = client.stdout.read(10)
            router.kill()
            router.restart()
            assert (start + client.stdout.read()).decode() == expected_text
        assert client.returncode == 0
        assert router.metric("tenant_tokens_total") > 0  # the new router finished the stream


def test_the_curl_example_gets_exactly_the_rest(router, expected_text, tmp_path):
    program("curl")
    router.process.expect("ready at")
    environment = os.environ | {"URL": f"{router.url}/v1"}
    subprocess.run(["sh", "-c", example("sh", "body=")], env=environment, cwd=tmp_path, check=True)
    parts = [(tmp_path / name).read_bytes() for name in ("first.txt", "rest.txt")]
    first, rest = (re.findall(rb"^data: ({.*)", part, re.MULTILINE) for part in parts)
    assert len(first) == 10
    assert "".join(json.loads(each)["choices"][0]["text"] for each in first + rest) == expected_text
