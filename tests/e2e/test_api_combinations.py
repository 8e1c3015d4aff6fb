"""Where tenants, adapters, several models, cursors and background responses meet."""

import json
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.server import wait_for
from tests.support.adapters import save_adapter
from tests.support.pods import Pods
from tests.support.resuming import headers_for, open_events
from tests.support.stored import Responses, code_of, in_general, sample, story
from tests.support.templates import HELLO, with_template
from tests.support.tiny_model import edit_json

TENANTS = [
    {"name": "all", "keys": ["all"]},
    {"name": "tuned", "keys": ["tuned"], "models": ["sql"], "priority": -1},
    {"name": "few", "keys": ["few"], "max_open_requests": 1},
]
STREAMS = {
    "/v1/completions": {"prompt": "a", "max_tokens": 12},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 12},
    "/v1/responses": {"input": "a", "max_output_tokens": 12},
    "/v1/messages": {"messages": HELLO, "max_tokens": 12},
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """`router` lasts for the whole module, and `new_router` starts more on the same store."""
    folder = tmp_path_factory.mktemp("combinations")
    model = with_template(tiny, folder / "model", "hermes")
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": TENANTS}))
    adapters = [{"name": "sql", "path": str(folder / "sql")}]
    (folder / "adapters.yaml").write_text(json.dumps({"adapters": adapters}))
    flags = [f"--{name}={folder}/{name}.yaml" for name in ("tenants", "adapters")]
    flags += [f"--store=sqlite:///{folder}/store.db", "--log-format=json"]
    with Pods(model) as pods:
        worker = pods.worker("mixed")
        save_adapter(tiny, folder / "sql")
        yield SimpleNamespace(
            router=pods.router([worker], *flags),
            new_router=lambda: pods.router([worker], *flags),
            adapter_config=folder / "sql/adapter_config.json",
        )


def replace_adapter(fleet, *routers):
    def num_versions(router):
        return router.process.log().count("serving the adapter 'sql'")

    before = {router: num_versions(router) for router in routers}
    alpha = json.loads(fleet.adapter_config.read_text())["lora_alpha"]
    edit_json(fleet.adapter_config, lora_alpha=alpha + 10)
    wait_for(lambda: all(num_versions(router) > before[router] for router in routers))


def post(router, key, path, body, after=None):
    return httpx.post(router.url + path, json=body, headers=headers_for(after, key), timeout=60)


def test_a_resumed_stream_keeps_its_version_of_an_adapter_while_the_router_has_that(fleet):
    router = fleet.router
    bodies = {path: body | {"ignore_eos": True, "stream": True} for path, body in STREAMS.items()}
    # The tenant may use only the adapter, so that serves a request which names no model.
    streams = {path: list(open_events(router, path, bodies[path], key="tuned")) for path in bodies}
    replace_adapter(fleet, router)
    for path, events in streams.items():
        assert '"model":"sql"' in events[0].text
        assert list(open_events(router, path, bodies[path], events[2].id, "tuned")) == events[3:]
        of_stranger = post(router, "all", path, bodies[path], events[2].id)
        assert code_of(of_stranger) == (400, "invalid_cursor")

    replace_adapter(fleet, router)
    for path, events in streams.items():
        too_late = post(router, "tuned", path, bodies[path], events[2].id)
        assert code_of(too_late) == (410, "adapter_gone")
        changed = post(router, "tuned", path, bodies[path] | {"seed": 1}, events[2].id)
        assert code_of(changed) == (400, "cursor_mismatch")


def test_a_response_that_is_handed_over_keeps_its_adapter_and_passes_its_tenants_limits(fleet):
    heir, owner = fleet.router, fleet.new_router()
    tuned = story(900, background=True, service_tier="priority")
    reference = Responses(heir, "tuned").stream(tuned).reach(1)
    of_tuned = Responses(owner, "tuned").stream(tuned).reach(5)
    of_few = Responses(owner, "few").stream(story(900, background=True)).reach(5)
    blocker = Responses(heir, "few").stream(story(8000, background=True)).reach(1)
    replace_adapter(fleet, heir)
    owner.stop()
    owner.process.expect("handing over 2 background")

    events = Responses(heir, "tuned").follow(of_tuned.id).result()
    assert in_general(events) == in_general(reference.result())
    response = events[-1]["response"]
    assert (response["model"], response["service_tier"]) == ("sql", "priority")
    assert Responses(heir, "few").ended(of_few.id)["usage"]["output_tokens"] == 900
    assert Responses(heir, "few").cancel(blocker.id).json()["status"] == "cancelled"
    assert sample(heir, "background_takeovers_total") == 2

    heir.process.expect(f'"reply_id": ?"{of_tuned.id}"')
    lines = [json.loads(line) for line in heir.process.log().splitlines() if of_tuned.id in line]
    (bill,) = [line for line in lines if "output_tokens" in line]
    billed = [bill[name] for name in ("tenant", "model", "priority", "output_tokens")]
    assert billed == ["tuned", "sql", -1, 900]


def test_a_message_that_only_fills_the_cache_is_billed_for_no_output(fleet):
    def billed(kind):
        return sample(fleet.router, "tenant_tokens_total", tenant="all", kind=kind)

    before = {kind: billed(kind) for kind in ("prompt", "output")}
    reply = post(fleet.router, "all", "/v1/messages", {"messages": HELLO, "max_tokens": 0})
    assert reply.json()["usage"]["output_tokens"] == 0
    wait_for(lambda: billed("prompt") > before["prompt"])
    assert billed("output") == before["output"]
