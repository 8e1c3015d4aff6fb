"""The names that users rely on. A line of the record is never removed or changed."""

import itertools
import json
import re
from pathlib import Path
from unittest import mock

import httpx
import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from kvbaton_cli.main import build_app
from kvbaton_controller import service
from tests.sim.autoscaling import SCALING

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("recorded") / "public.txt"


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for each in () if command.hidden else command.params:
            for spelling in (*each.opts, *each.secondary_opts):
                yield f"flag {spelling} {each.envvar or '-'}", name


def values():
    schema = json.loads((ROOT / "charts/kvbaton/values.schema.json").read_text())

    def fields(node):
        if "$ref" in node:
            target = schema
            for key in node["$ref"].split("/")[1:]:
                target = target[key]
            return fields(target)
        inherited = {k: v for part in node.get("allOf", ()) for k, v in fields(part).items()}
        return {k: v for k, v in (inherited | node.get("properties", {})).items() if v is not False}

    def walk(node, path):
        for name, inner in fields(node).items():
            yield f"values {path or '.'}", name
            if isinstance(inner, dict):
                yield from walk(inner, f"{path}.{name}")

    return walk(schema, "")


def routes(server):
    description = httpx.get(f"{server.url}/openapi.json").json()
    for path, methods in description["paths"].items():
        yield from ((f"route {path}", method) for method in methods)
    for name, schema in description["components"]["schemas"].items():
        if name.endswith("Request"):
            yield from ((f"fields {name}", field) for field in schema["properties"])
    yield from (("fields /admin/workers", field) for field in server.workers()[0])
    worker_url = server.workers()[0]["metrics_url"].removesuffix("/metrics")
    admin = ["/metrics", "/admin/lifecycle"]
    of_a_worker = ["/admin/workers/x/drain", "/admin/workers/x/disconnect"]
    for prefix, url, paths in (
        ("", server.url, ["/openapi.json"]),
        (
            "",
            server.admin_url,
            [*admin, "/admin/workers", "/admin/status", *of_a_worker],
        ),
        ("worker ", worker_url, [*admin, "/health", "/ready"]),
    ):
        for path, method in itertools.product(paths, ("get", "post")):
            if httpx.request(method, url + path).status_code in (200, 401):
                yield f"{prefix}route {path}", method


def metrics(server):
    settings = mock.Mock(scaled_models={"": mock.Mock(scaling=SCALING, deployments={})})
    with mock.patch.object(service, "Cluster"):
        controller = service.Controller(settings)
    controller._is_leader = lambda: True
    controller._reconciler.autoscalers[""]._sizes = {"decode": mock.Mock(replicas=1, demand=1)}
    texts = {"controller": TestClient(controller.app).get("/metrics").text}
    texts["router"] = httpx.get(f"{server.admin_url}/metrics").text
    texts["worker"] = httpx.get(server.workers()[0]["metrics_url"]).text
    for process, text in texts.items():
        for family in text_string_to_metric_families(text):
            if family.name.startswith("kvbaton_"):
                key = f"metric {process} {family.name}"
                yield key, family.type
                for sample in family.samples:
                    yield from ((key, f"{k}={v}") for k, v in sample.labels.items() if k != "le")


@pytest.fixture(scope="module")
def offered(split):
    return {*flags(), *values(), *routes(split), *metrics(split)}


@pytest.fixture(scope="module")
def recorded():
    lines = (line.partition(": ") for line in RECORD.read_text().splitlines())
    return {(key, word) for key, _, words in lines for word in words.split()}


def test_every_recorded_name_is_still_there(offered, recorded):
    assert sorted(recorded - offered) == []


def test_every_name_is_recorded(offered, recorded):
    new = "\n".join(map(": ".join, sorted(offered - recorded)))
    assert not new, f"add to {RECORD}:\n{new}"


def test_the_manual_lists_every_metric(offered):
    words = re.findall(r"`(\w+?)(?:_total)?[`{]", (ROOT / "docs/operations.md").read_text())
    names = {key.partition(" kvbaton_")[2] for key, _ in offered if key.startswith("metric")}
    assert names - set(words) == set()
