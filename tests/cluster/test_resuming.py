"""A router is deleted by force while it holds streams of every kind."""

import contextlib
import functools
import json
from collections import Counter

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbaton_client import ResumingClient
from tests.cluster.release import NODE, VALUES, until
from tests.support.live import Growth
from tests.support.postgres import Postgres
from tests.support.sdk_streams import Reading, comparable

MODEL = VALUES["model"]["name"]
ASKING = [{"role": "user", "content": "List some numbers."}]
DIGITS = {"type": "integer", "minimum": 100, "maximum": 999}
NUMBERS = {"type": "array", "items": DIGITS, "minItems": 40, "maxItems": 40}
SCHEMA = {"type": "object", "properties": {"numbers": NUMBERS}, "required": ["numbers"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "add", "parameters": SCHEMA}
NUM_TOKENS = 200
SEEDED = {"model": MODEL, "temperature": 0.9, "extra_body": {"seed": 5}}
ENDLESS = SEEDED | {"extra_body": {"seed": 6, "ignore_eos": True}}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
STORY = {"input": "Tell a story.", "max_output_tokens": NUM_TOKENS, **ENDLESS}


class Clients:
    """Requests start on one router. Whatever follows them up goes through the Service."""

    def __init__(self, release, router):
        self.resumed = set()  # the names of the streams that had to be resumed
        self._service = release.client.host
        self._first_url = f"http://{router.ip}:8000/v1"
        self.first = self._sdk(self._first_url)
        self.service = self._sdk(f"http://{self._service}:8000/v1", max_retries=10)

    def _sdk(self, url, max_retries=0, **options):
        return openai.OpenAI(base_url=url, api_key="none", max_retries=max_retries, **options)

    def resuming_http(self, name):
        def redirect(request):
            if request.method == "GET" or "Last-Event-ID" in request.headers:
                self.resumed.add(name)
                request.url = request.url.copy_with(host=self._service)

        return ResumingClient(base_url=self._first_url, event_hooks={"request": [redirect]})

    def resuming(self, name):
        return self._sdk(self._first_url, http_client=self.resuming_http(name))


def completions_with_choices_and_logprobs(clients, name):
    return clients.resuming(name).completions.create(
        prompt="Once upon a time", n=2, logprobs=2, max_tokens=NUM_TOKENS, **ENDLESS, **WITH_USAGE
    )


def chat_with_choices_a_schema_and_logprobs(clients, name):
    schema = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": SCHEMA}}
    options = {"n": 2, "response_format": schema, "logprobs": True, "top_logprobs": 2}
    create = clients.resuming(name).chat.completions.create
    return create(messages=ASKING, **options, **SEEDED, **WITH_USAGE)


def chat_with_a_tool(clients, name):
    tools = [{"type": "function", "function": TOOL}]
    choice = {"type": "function", "function": {"name": "add"}}
    create = clients.resuming(name).chat.completions.create
    return create(messages=ASKING, tools=tools, tool_choice=choice, **SEEDED, **WITH_USAGE)


def stored_response_with_a_schema_and_logprobs(clients, name):
    text = {"format": {"type": "json_schema", "name": "numbers", "schema": SCHEMA}}
    logprobs = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    create = clients.resuming(name).responses.create
    return create(input=ASKING, text=text, **logprobs, stream=True, store=True, **SEEDED)


def message_with_a_tool(clients, name):
    body = {"model": MODEL, "messages": ASKING, "max_tokens": 400, "temperature": 0, "stream": True}
    body["tools"] = [{"name": "add", "input_schema": SCHEMA}]
    body["tool_choice"] = {"type": "tool", "name": "add"}
    with clients.resuming_http(name).stream("POST", "/messages", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


def background_response_with_a_tool(clients, name):
    tools = {"tools": [{"type": "function", **TOOL}]}
    tools["tool_choice"] = {"type": "function", "name": "add"}
    create = clients.resuming(name).responses.create
    return create(input=ASKING, **tools, background=True, stream=True, **SEEDED)


def background_response_by_the_stock_sdk(clients, name):
    """As OpenAI's guide to background mode has it."""
    events = []
    try:
        for event in clients.first.responses.create(background=True, stream=True, **STORY):
            events.append(event)
            yield event
    except openai.APIConnectionError:
        clients.resumed.add(name)
        after = events[-1].sequence_number
        retrieve = clients.service.responses.retrieve
        yield from retrieve(events[0].response.id, stream=True, starting_after=after)


WITH_GRAMMAR = [
    chat_with_choices_a_schema_and_logprobs,
    chat_with_a_tool,
    stored_response_with_a_schema_and_logprobs,
    message_with_a_tool,
    background_response_with_a_tool,
]
WITHOUT_GRAMMAR = [completions_with_choices_and_logprobs, background_response_by_the_stock_sdk]
NUM_SEQUENCES = 10  # with the second choices and the unattended response


class Run:
    """All those streams in their middle, and a background response that no client follows."""

    def __init__(self, release, router):
        self.clients, self.readings = Clients(release, router), {}
        self._start(WITH_GRAMMAR)  # first, since the others could end while these compile
        self.unattended = self.clients.first.responses.create(background=True, **STORY).id
        self._start(WITHOUT_GRAMMAR)

    def _start(self, streams):
        for each in streams:
            name = each.__name__
            self.readings[name] = Reading(functools.partial(each, self.clients, name))
        for reading in self.readings.values():
            reading.reach(15, within_s=240)

    def finished_unattended(self):
        response = self.clients.service.responses.retrieve(self.unattended)
        return response.status not in ("queued", "in_progress") and response.to_dict()

    def results(self):
        results = {name: reading.result() for name, reading in self.readings.items()}
        return results | {"unattended": [{"response": until(self.finished_unattended)}]}


def reported_tokens(results):
    """The sum of what each reply says last about its usage."""
    total = Counter()
    for events in results.values():
        usage = {}
        for event in events:
            usage |= (event.get("response") or event.get("message") or event).get("usage") or {}
        total["prompt"] += usage.get("prompt_tokens") or usage["input_tokens"]
        total["prompt"] += usage.get("cache_read_input_tokens", 0)  # Messages counts these apart
        total["output"] += usage.get("completion_tokens") or usage["output_tokens"]
    return total


def counted_tokens(*routers):
    total = Counter()
    for router in routers:
        text = httpx2.get(f"http://{router.ip}:8001/metrics").text
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                if name == "kvbaton_tenant_tokens_total" and labels["kind"] != "cached":
                    total[labels["kind"]] += value
    return total


@pytest.fixture
def with_store(release):
    """The database runs on the node. Its Secret ends in a newline, as one made from a file does."""
    with Postgres(NODE) as postgres:
        url = f"--from-literal=url={postgres.new_database()}\n"
        release.kubectl("create", "secret", "generic", "responses-db", url)
        release.upgrade({"store": {"existingSecret": "responses-db"}})
        release.settle()
        yield
        release.describe()
        release.upgrade({"store": {"existingSecret": ""}})
        release.kubectl("delete", "secret", "responses-db")


def force_delete(release, pod):
    release.kubectl("delete", "pod", pod.name, "--force", "--grace-period=0", "--wait=false")
    with contextlib.suppress(AssertionError):  # the kubelet may have been quicker
        pod.signal("KILL")  # it would wait two seconds, in which a stream might end


@pytest.mark.core
def test_force_deleting_a_router_loses_no_stream_and_changes_no_token(release, with_store):
    victim, survivor = release.pods("router")
    growth = Growth(release)
    undisturbed = Run(release, victim)
    expected = undisturbed.results()
    assert undisturbed.clients.resumed == set()
    growth.assert_moved(NUM_SEQUENCES)

    before = {pod.name: counted_tokens(pod) for pod in (victim, survivor)}
    run = Run(release, victim)
    assert run.clients.service.responses.retrieve(run.unattended).status == "in_progress"
    assert counted_tokens(victim) == before[victim.name]  # so it has finished none of them
    force_delete(release, victim)
    results = run.results()

    assert run.clients.resumed == run.readings.keys()
    for name, events in results.items():
        assert comparable(events) == comparable(expected[name]), name
    assert_tools_were_called(results)
    for name, events in results.items():
        if response := events[-1].get("response"):
            stored = run.clients.service.responses.retrieve(response["id"]).to_dict()
            assert stored == response, name

    release.settle()
    counted = counted_tokens(*release.pods("router")) - before[survivor.name]
    assert counted == reported_tokens(results) == reported_tokens(expected)


def assert_tools_were_called(results):
    """Two runs would also agree if both had ignored the tools."""
    deltas = [each["choices"][0]["delta"] for each in results["chat_with_a_tool"][:-1]]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls") or []]
    of_chat = "".join(call.get("arguments", "") for call in calls)
    deltas = [each.get("delta", {}) for each in results["message_with_a_tool"]]
    of_message = "".join(delta.get("partial_json", "") for delta in deltas)
    (call,) = results["background_response_with_a_tool"][-1]["response"]["output"]
    for arguments in (of_chat, of_message, call["arguments"]):
        assert len(json.loads(arguments)["numbers"]) == NUMBERS["minItems"]
