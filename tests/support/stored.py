"""A client of stored responses, and the checks that their tests share."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import wait_for


def story(num_tokens, seed=0, **fields):
    """Seeded sampling with a penalty, in which any slip in the stored tokens shows."""
    sampling = {"seed": seed, "temperature": 0.9, "repetition_penalty": 1.1, "ignore_eos": True}
    return {"input": f"Story {seed}", "max_output_tokens": num_tokens, **sampling, **fields}


def in_general(value):
    """Leaves out what differs between two requests for the same tokens."""
    text = re.sub(r'"(resp|msg|rs|fc)_[0-9a-f]{32}"', r'"\1"', json.dumps(value))
    return json.loads(re.sub(r'"(created_at|cached_tokens)": \d+', r'"\1": 0', text))


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def sample(router, name, **labels):
    text = httpx.get(f"{router.admin_url}/metrics").text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    matching = [s for s in samples if s.name == f"kvbaton_{name}"]
    assert matching, f"there is no metric {name}"
    return sum(s.value for s in matching if labels.items() <= s.labels.items())


class Responses:
    """One tenant's view of one router."""

    def __init__(self, router, key="none"):
        self.url = f"{router.url}/v1/responses"
        self.key = key
        self.http = httpx.Client(headers={"Authorization": f"Bearer {key}"}, timeout=60)

    @property
    def sdk(self):
        base_url = self.url.removesuffix("/responses")
        return openai.OpenAI(base_url=base_url, api_key=self.key, max_retries=0).responses

    def post(self, body, **headers):
        return self.http.post(self.url, json=body, headers=headers)

    def create(self, body):
        reply = self.post(body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def get(self, response_id, tail="", **query):
        return self.http.get(f"{self.url}/{response_id}{tail}", params=query)

    def delete(self, response_id):
        return self.http.delete(f"{self.url}/{response_id}")

    def cancel(self, response_id):
        return self.http.post(f"{self.url}/{response_id}/cancel")

    def ended(self, response_id):
        def find():
            reply = self.get(response_id)
            return reply.is_success and reply.json()["status"] != "in_progress" and reply.json()

        return wait_for(find)

    def stream(self, body, **headers):
        return Follower(self.http, "POST", self.url, json=body | {"stream": True}, headers=headers)

    def follow(self, response_id, **query):
        url = f"{self.url}/{response_id}"
        return Follower(self.http, "GET", url, params={"stream": "true", **query})


class Follower:
    """Reads a stream on a thread. A broken connection ends it, as any other end does."""

    def __init__(self, http, method, url, **options):
        self.events = []
        pool = ThreadPoolExecutor(1)
        self._reading = pool.submit(self._read, http, method, url, options)
        pool.shutdown(wait=False)

    def _read(self, http, method, url, options):
        with http.stream(method, url, **options) as reply:
            assert reply.status_code == 200, reply.read()
            rest = b""
            try:
                for data in reply.iter_bytes():
                    *events, rest = (rest + data).split(b"\n\n")
                    payloads = [each.partition(b"\ndata: ")[2] for each in events]
                    self.events += [json.loads(each) for each in payloads if each]
            except httpx.TransportError:
                return

    @property
    def id(self):
        return self.events[0]["response"]["id"]

    def reach(self, num_events):
        wait_for(lambda: len(self.events) >= num_events or self._reading.done())
        assert not self._reading.done(), f"it ended too soon: {self.result()[-1:]}"
        return self

    def result(self):
        self._reading.result(timeout=90)
        return self.events
