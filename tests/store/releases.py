"""Records a SQLite file and a dump of PostgreSQL in today's format, for later versions to open.

Run this module once after adding a migration. It never replaces what is recorded.
"""

import json
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from kvbaton_router.store.migrations import VERSION
from tests.support.fixed_model import save_fixed_model
from tests.support.pods import Pods
from tests.support.postgres import Postgres
from tests.support.stored import Responses, in_general, story

RECORDED = Path(__file__).parent / "recorded"
WORKER_FLAGS = ("--activation-dtype=float32",)  # its fingerprint is the same on every CPU
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
ROUTER_FLAGS = ("--served-model-name=fixed", f"--chat-template={TEMPLATE}")
UNFINISHED = story(60, 9, background=True, include=["message.output_text.logprobs"])


def continuations(client, response_id, item_id):
    """These replies show the prompts that the stored items give."""
    chained = story(4, store=False, previous_response_id=response_id)
    referring = story(4, store=False, input=[{"id": item_id}, {"role": "user", "content": "So?"}])
    return [in_general(client.create(body)["output"]) for body in (chained, referring)]


def write_store(pods, worker, url):
    """Returns what clients were told. The router is killed with one response in progress."""
    router = pods.router([worker], f"--store={url}", *ROUTER_FLAGS)
    client = Responses(router)
    deleted = client.create(story(4, 1, input="NUL \0 and 😀"))
    chained = client.create(story(4, 2, previous_response_id=deleted["id"]))
    client.delete(deleted["id"]).raise_for_status()
    finished = client.stream(story(6, 3, background=True))
    cancelled = client.stream(story(2000, 4, background=True)).reach(2)
    client.cancel(cancelled.id).raise_for_status()
    told = {
        "deleted": deleted["id"],
        "chained": chained,
        "input_items": client.get(chained["id"], "/input_items").json(),
        "continuations": continuations(client, chained["id"], chained["output"][0]["id"]),
        "streams": [finished.result(), cancelled.result()],
        "undisturbed": in_general(client.stream(UNFINISHED).result()),
    }
    unfinished = client.stream(UNFINISHED).reach(5)
    router.kill()
    assert unfinished.result()[-1]["type"] == "response.output_text.delta"
    return told | {"unfinished": unfinished.result()}


def record(folder):
    forever = "UPDATE kvbaton_responses SET expires_at = 1e10 WHERE expires_at > 0"
    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres:
        with Pods(save_fixed_model(Path(scratch))) as pods:
            worker = pods.worker("mixed", *WORKER_FLAGS, step_s=0.02)
            url = postgres.new_database()
            told = {
                "sqlite": write_store(pods, worker, f"sqlite:///{scratch}/store.db"),
                "postgresql": write_store(pods, worker, url),
            }
        folder.mkdir()
        (folder / "told.json").write_text(json.dumps(told, separators=(",", ":")) + "\n")
        with closing(sqlite3.connect(f"{scratch}/store.db", isolation_level=None)) as database:
            database.execute(forever)
            database.execute("VACUUM INTO ?", [str(folder / "sqlite.db")])
        with postgres.connect(url) as database:
            database.execute(forever)
        dump = postgres.run("pg_dump", "--inserts", "--no-owner", url)
        only_sql = re.sub(r"^(--.*|\\.*|)\n", "", dump, flags=re.MULTILINE)
        (folder / "postgresql.sql").write_text(only_sql)


if __name__ == "__main__" and not (RECORDED / f"format-{VERSION}").exists():
    record(RECORDED / f"format-{VERSION}")
