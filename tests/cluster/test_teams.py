"""One release for several teams, changed under load."""

import contextlib
import dataclasses
import json
import time
from types import SimpleNamespace

import httpx

from benchmarks.adapters import save_random_adapter
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.models.config import ModelConfig
from tests.cluster.load import Load
from tests.cluster.release import CHART, STATE, VALUES, WORKER, Release, run, until
from tests.support.live import Stream, assert_same, request
from tests.support.tiny_model import save_model

SMALL = {"requests": {"cpu": "10m"}}


def test_a_model_and_an_adapter_come_and_go_and_a_key_is_rotated_with_no_stream_lost(release):
    models = STATE / "models"
    save_model(models / "second")
    save_random_adapter(models / "tuned", ModelConfig.read(Checkpoint(models / "smol")), seed=0)
    run("chmod", "-R", "a+rX", models)
    teams = Release("teams", release.namespace)

    def set_keys(*keys):
        text = json.dumps({"tenants": [{"name": "a", "keys": keys}, {"name": "b", "keys": "b"}]})
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tenants"}}
        teams.kubectl(
            "apply", "--filename=-", stdin=secret | {"stringData": {"tenants.yaml": text}}
        )

    def listed(key):
        """What each router lists. A change to its pod makes the kubelet update its files now."""
        found = []
        for pod in teams.pods("router"):
            teams.kubectl("annotate", "--overwrite", "pod", pod.name, f"nudge={time.time()}")
            headers = {"Authorization": f"Bearer {key}"}
            reply = httpx.get(f"http://{pod.ip}:8000/v1/models", headers=headers).json()
            found.append([each["id"] for each in reply.get("data", [])])
        return found

    def remove(value):
        """With --reuse-values, Helm would take the old value for the chart's default."""
        teams.helm("upgrade", CHART, "--reset-then-reuse-values", f"--set={value}=null")

    def as_key(key):
        return SimpleNamespace(client=dataclasses.replace(teams.client, api_key=key))

    set_keys("old")
    worker = WORKER | {"resources": SMALL}
    values = {"model": VALUES["model"] | {"servedName": "smol", "enableLora": True}}
    values |= {"workers": VALUES["workers"], "prefill": worker, "decode": worker}
    values |= {
        "router": VALUES["router"] | {"resources": SMALL},
        "controller": {"resources": SMALL},
    }
    teams.install(values | {"tenants": {"existingSecret": "tenants"}})
    with contextlib.ExitStack() as stack:
        stack.callback(teams.helm, "uninstall", "--wait")
        stack.callback(teams.describe)
        teams.settle()
        teams.client = as_key("b").client
        stack.callback((load := Load(teams, release.expected, streams=2)).finish)
        workers = {pod.name for pod in teams.pods("prefill", "decode")}

        teams.upgrade({"extraModels": {"two": {"model": {"name": "/models/second"}}}})
        teams.settle()
        routers = {pod.name for pod in teams.pods("router")}
        teams.upgrade({"model": {"adapters": {"tuned": "/models/tuned"}}})
        until(lambda: listed("old") == [["smol", "/models/second", "tuned"]] * 2)
        of_adapter, of_second = (
            request(20, 1500, model="tuned"),
            request(20, 8000, model="/models/second"),
        )
        expected = [teams.client.complete(body) for body in (of_adapter, of_second)]
        of_base = teams.client.complete(of_adapter | {"model": "smol", "max_tokens": 3})
        assert expected[0].choices[0].logprobs[:3] != of_base.choices[0].logprobs
        second_pods = [pod for pod in teams.pods("decode") if pod.name not in workers]
        assert second_pods[0].metrics()["kv_transfer_bytes_total"] > 0

        adapted = Stream(as_key("old"), of_adapter).reach(1)
        set_keys("old", "new")
        until(lambda: all(listed("new")))
        set_keys("new")
        remove("model.adapters.tuned")
        until(lambda: listed("old") == [[]] * 2 and "tuned" not in str(listed("new")))
        assert not adapted.done
        assert routers == {pod.name for pod in teams.pods("router")}

        second = Stream(as_key("new"), of_second).reach(1)
        remove("extraModels.two")
        assert not second.done
        assert_same(second.result(), expected[1])
        assert_same(adapted.result(), expected[0])
        teams.settle()
        assert listed("new") == [["smol"]] * 2
        assert workers == {pod.name for pod in teams.pods("prefill", "decode")}
        assert "Succeeded" in teams.helm("test")
        load.assert_unchanged()
        load.assert_kv_moved()
