"""Routers and workers of an earlier release, mixed with today's as in a rolling upgrade."""

import functools
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.server import wait_for
from tests.support import releases
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.pods import Pods
from tests.support.resuming import open_events
from tests.support.tiny_model import save_model
from tests.support.variants import VARIANTS

AGES = ["old", "new"]
UPGRADE_FLAGS = {"old": [], "new": ["--activation-dtype=float32"]}  # as docs/compatibility.md says
PACKAGES = [
    "kvbaton",
    "kvbaton.kernels.cpu._native",
    "kvbaton_cli",
    "kvbaton_router",
    "kvbaton_prefill",
    "kvbaton_decode",
    "kvbaton_controller",
]
NUMBERS = {"type": "array", "items": {"type": "integer", "maximum": 999}, "minItems": 500}
SEQUENCES = 4  # the choices of `bodies`


def bodies(tokens):
    """Between them they use every field of a record."""
    filters = {"top_k": 50, "min_p": 0.01, "presence_penalty": 0.3, "logit_bias": {"70": 2}}
    guided = {"structured_outputs": {"json": NUMBERS}, "ignore_eos": False, "min_tokens": 5}
    return [
        request(53, tokens, n=2, **filters),
        request(40, tokens, seed=1, echo=True),
        request(83, tokens, seed=2, **guided),
    ]


def start_streams(router, tokens):
    """With a fresh salt, or a prefix cache would spare the handoff its work."""
    return [Stream(router, body | {"cache_salt": os.urandom(8).hex()}) for body in bodies(tokens)]


@pytest.fixture(scope="module", params=releases.RELEASES)
def release(request):
    name = request.param
    if not releases.is_installed(name):
        reason = f"kvbaton {name} is not installed: run `make test-releases`"
        if not releases.is_in_history(name):
            reason = f"git's history lacks kvbaton {name}: run `git fetch --unshallow` in a clone"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return name


@pytest.fixture(scope="module")
def pods(tiny, release):
    """By age."""
    with Pods(tiny) as new, Pods(tiny, token=new.token, **releases.programs_of(release)) as old:
        yield {"old": old, "new": new}


@pytest.fixture(scope="module")
def undisturbed(pods):
    """The results from one old worker, behind a router of the given age."""
    worker = pods["old"].worker("mixed", "--no-overlap", step_s=0)
    routers = {age: pods[age].router([worker], within_s=120) for age in AGES}

    @functools.cache
    def results(router_age, tokens):
        return [routers[router_age].client.complete(body) for body in bodies(tokens)]

    return results


@pytest.fixture(scope="module")
def workers(pods):
    """By age and role."""
    return {
        (age, role): pods[age].worker(role, "--max-batch-tokens=32", *UPGRADE_FLAGS[age], step_s=0)
        for age, role in itertools.product(AGES, ["prefill", "decode"])
    }


def assert_all_same(streams, expected):
    for stream, wanted in zip(streams, expected, strict=True):
        assert_same(stream.result(), wanted)


def test_the_release_runs_none_of_todays_source(release):
    script = f"""
import importlib, json, sys
files = [importlib.import_module(name).__file__ for name in {PACKAGES}]
print(json.dumps([files, sys.path, [repr(finder) for finder in sys.meta_path]]))
"""
    command = [*releases.python_of(release), "-c", script]
    files, path, finders = json.loads(subprocess.check_output(command, cwd=releases.REPOSITORY))
    assert all(Path(file).is_relative_to(releases.environment_of(release)) for file in files)
    assert not [finder for finder in finders if "editable" in finder]
    for folder in map(Path, path):
        is_source = folder.is_relative_to(releases.REPOSITORY) and folder.name != "site-packages"
        assert not is_source, folder
    installed = Path(files[0]).with_name("model") / "loading.py"
    show = ["git", "show", f"{releases.RELEASES[release]}:src/kvbaton/model/loading.py"]
    assert installed.read_bytes() == subprocess.check_output(show, cwd=releases.REPOSITORY)


@pytest.mark.parametrize(
    ("router_age", "prefill_age", "decode_age"),
    [ages for ages in itertools.product(AGES, repeat=3) if len(set(ages)) > 1],
)
def test_a_handoff_works_in_every_mix_of_router_prefill_and_decode(
    pods, workers, undisturbed, router_age, prefill_age, decode_age
):
    pair = [workers[prefill_age, "prefill"], workers[decode_age, "decode"]]
    router = pods[router_age].router(pair, within_s=120)
    assert len({worker["fingerprint"] for worker in router.workers()}) == 1
    growth = Growth(router)
    assert_all_same(start_streams(router, 60), undisturbed(router_age, 60))
    growth.assert_moved(SEQUENCES)
    assert_clean(router)
    router.kill()


def test_a_stream_on_old_workers_is_resumed_by_generating_it_again(pods, workers):
    router = pods["new"].router([workers["old", "prefill"], workers["old", "decode"]])
    body = request(40, 30, seed=9)
    whole = list(open_events(router, "/v1/completions", body))
    assert list(open_events(router, "/v1/completions", body, after=whole[9].id)) == whole[10:]
    assert router.metric("restored_tokens_total") == 0
    assert_clean(router)
    router.kill()


@pytest.mark.parametrize("fault", ["drain", "kill"])
@pytest.mark.parametrize("router_age", AGES)
def test_streams_go_from_an_old_worker_to_a_new_one_and_back(pods, undisturbed, router_age, fault):
    # Only the last worker is quick, so the streams cannot end before they have reached it.
    steps_s = [("old", 0.1), ("new", 0.1), ("old", 0)]
    chain = [pods[age].worker("mixed", *UPGRADE_FLAGS[age], step_s=s) for age, s in steps_s]
    for later in chain[1:]:  # the router finds each only when its turn comes
        later.process.expect("fingerprint")
        later.freeze()
    router = pods[router_age].router(chain[:1], more=chain[1:], within_s=120)
    streams = [stream.reach(5) for stream in start_streams(router, 800)]

    for leaving, successor in itertools.pairwise(chain):
        wait_for(lambda leaving=leaving: leaving.metric("sequences_running") == SEQUENCES)
        for stream in streams:
            stream.reach(stream.tokens + 3)
        (worker,) = router.workers()
        successor.thaw()
        router.wait_for_workers(2)
        if fault == "drain":
            router.admin.drain(worker["id"])
            assert leaving.exit_status(60) == 0
            assert successor.metric("kv_transfers_total") == SEQUENCES
            assert successor.metric("kv_transfer_bytes_total") > 0
            assert successor.metric("recomputed_tokens_total") == 0
        else:
            leaving.kill()
            wait_for(lambda successor=successor: successor.metric("recomputed_tokens_total"))
        wait_for(lambda: len(router.workers()) == 1)

    assert_all_same(streams, undisturbed(router_age, 800))
    counted = router.admin.metrics()
    moves = {"drain": counted["migrations_total"], "kill": counted["failovers_total"]}
    assert moves == {"drain": 0, "kill": 0} | {fault: 2 * SEQUENCES}
    assert_clean(router)
    for pod in (router, chain[-1]):
        pod.kill()


def test_a_windowed_model_moves_every_block_while_an_old_worker_or_router_is_there(
    release, tmp_path
):
    folder = save_model(tmp_path, **VARIANTS["mistral, window"])
    block_bytes = 2 * 2 * 2 * 24 * 16 * 2
    body = request(10 * 16, 40)
    replies = []

    def blocks_moved(router):
        growth = Growth(router)
        replies.append(router.client.complete(body | {"cache_salt": str(len(replies))}))
        growth.assert_moved(1)
        assert_same(replies[-1], replies[0])
        num_blocks = growth["kv_transfer_bytes"] / block_bytes
        assert_clean(router)
        router.kill()
        return num_blocks

    with Pods(folder) as new, Pods(folder, token=new.token, **releases.programs_of(release)) as old:
        prefill, decode, old_prefill, old_decode = (
            pods.worker(role, *UPGRADE_FLAGS[age], step_s=0)
            for age, pods in (("new", new), ("old", old))
            for role in ("prefill", "decode")
        )
        assert blocks_moved(new.router([old_prefill, decode], within_s=120)) == 10
        assert blocks_moved(new.router([prefill, old_decode], within_s=120)) == 10
        assert blocks_moved(old.router([prefill, decode], within_s=120)) == 10
        assert blocks_moved(new.router([prefill, decode], within_s=120)) == 2
