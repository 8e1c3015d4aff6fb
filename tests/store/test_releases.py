"""What an earlier version stored is read, continued and finished by this one."""

import json
import shutil

import pytest

from kvbaton_router.store.migrations import VERSION
from tests.store.releases import RECORDED, ROUTER_FLAGS, WORKER_FLAGS, continuations
from tests.support.fixed_model import save_fixed_model
from tests.support.pods import Pods
from tests.support.stored import Responses, in_general


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Pods(save_fixed_model(tmp_path_factory.mktemp("fixed"))) as pods:
        yield pods, pods.worker("mixed", *WORKER_FLAGS, step_s=0)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_recorded_database_still_serves(fleet, postgres, url, sql, version):
    folder = RECORDED / f"format-{version}"
    kind, _, path = url.partition(":///") if url.startswith("sqlite") else ("postgresql", "", "")
    if kind == "sqlite":
        shutil.copy(folder / "sqlite.db", path)
    else:
        with postgres.connect(url) as database:
            database.execute((folder / "postgresql.sql").read_text())
    sql("UPDATE kvbaton_jobs SET lease_until = 0")  # this host's clock may be behind the recording
    told = json.loads((folder / "told.json").read_text())[kind]
    pods, worker = fleet
    router = pods.router([worker], f"--store={url}", *ROUTER_FLAGS)
    client = Responses(router)

    chained = told["chained"]
    assert client.get(told["deleted"]).status_code == 404
    assert client.get(chained["id"]).json() == chained
    assert client.get(chained["id"], "/input_items").json() == told["input_items"]
    assert continuations(client, chained["id"], chained["output"][0]["id"]) == told["continuations"]
    for events in told["streams"]:
        assert client.follow(events[0]["response"]["id"]).result() == events

    seen = told["unfinished"]
    events = client.follow(seen[0]["response"]["id"]).result()
    assert events[: len(seen)] == seen
    assert in_general(events) == told["undisturbed"]
    assert router.metric("restored_tokens_total") > 0
    router.kill()
