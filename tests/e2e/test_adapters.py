"""Adapters on real workers: added, replaced and removed while their streams move."""

import dataclasses
import json
import shutil

import httpx
import pytest
import torch

from benchmarks.server import wait_for
from tests.support.adapters import save_adapter
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.tiny_model import save_model

NAMES = ["first", "second", "large"]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """The large one takes several pieces to fetch."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(NAMES):
        settings = {"r": 200, "lora_alpha": 50} if name == "large" else {}
        oracle = save_adapter(tiny, folder / name, seed=seed, **settings)
    return folder, oracle


@pytest.fixture(scope="module")
def alone(tiny, adapters, tmp_path_factory):
    """It has a second model too, and a tenant that may use only that and one adapter."""
    folder = tmp_path_factory.mktemp("alone")
    other = save_model(folder / "other", seed=1, family="qwen3")
    tenants = [{"name": "all", "keys": "all"}]
    tenants += [{"name": "some", "keys": "some", "models": ["other", "second"]}]
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
    modules = [f"{name}={adapters[0] / name}" for name in NAMES]
    flags = ["--mixed=1", "--threads=1", "--served-model-name", "tiny", "other"]
    flags += [f"--tenants={folder}/tenants.yaml", "--lora-modules", *modules]
    with ForkedServer(tiny, other, *flags) as server:
        server.client = dataclasses.replace(server.client, api_key="all")
        yield server


def models_of(front, key=""):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    listed = httpx.get(f"{front.url}/v1/models", headers=headers).json()["data"]
    return {each["id"]: each.get("parent") for each in listed}


def test_logprobs_through_the_api_agree_with_pefts(alone, adapters):
    prompt = request(40, 1)["prompt"]
    body = {"model": "large", "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = httpx.post(
        f"{alone.url}/v1/completions",
        json=body,
        headers={"Authorization": "Bearer all"},
        timeout=60,
    ).json()
    with torch.no_grad():
        expected = adapters[1](torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    got = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    assert (got - expected[range(39), prompt[1:]]).abs().mean() < 0.05  # 16-bit activations
    assert reply["model"] == "large"
    assert reply["system_fingerprint"].partition("-")[0] in str(alone.workers())


def test_each_model_has_its_own_workers_and_a_key_sees_only_what_it_may_use(alone, plain):
    assert models_of(alone, "all") == {"tiny": None, "other": None} | dict.fromkeys(NAMES, "tiny")
    assert models_of(alone, "some") == {"other": None, "second": "tiny"}
    assert sorted(worker["model"] for worker in alone.workers()) == ["other", "tiny"]
    body, limited = request(9, 5), dataclasses.replace(alone.client, api_key="some")
    assert_same(alone.client.complete(body), plain.client.complete(body))
    of_other = alone.client.complete(body | {"model": "other"})
    assert of_other.choices != plain.client.complete(body).choices
    assert_same(limited.complete(body), of_other)
    for name in ("tiny", "first", "unknown"):
        error = limited.complete(body | {"model": name}).error
        assert error == f"the model {name!r} does not exist; this server has 'other', 'second'"
    metrics = httpx.get(f"{alone.admin_url}/metrics").text
    assert 'kvbaton_generated_tokens_total{model="other"} 10.0' in metrics
    assert 'kvbaton_tenant_tokens_total{kind="output",model="other",tenant="some"} 5.0' in metrics
    assert "model=" not in httpx.get(f"{plain.admin_url}/metrics").text


def test_streams_keep_their_bits_through_every_move_while_adapters_come_and_go(
    pods, alone, adapters, tmp_path
):
    folder, path = shutil.copytree(adapters[0], tmp_path / "adapters"), tmp_path / "adapters.yaml"
    path.write_text("adapters:")
    prefill, decode = pods.worker("prefill", "--max-loras=1"), pods.worker("decode")
    ranks, spare = pods.worker("decode", "--decode-tp=2"), pods.worker("decode")
    for later in (ranks, spare):
        wait_for(lambda later=later: "is ready" in later.process.log(), 120)
    flags = ["--served-model-name=tiny", f"--adapters={path}"]
    spare.freeze()
    ranks.freeze()
    router = pods.router([prefill, decode], *flags, more=[ranks, spare])
    growth = Growth(router)

    def serve(*names):
        entries = [{"name": name, "path": str(folder / name)} for name in names]
        path.write_text(json.dumps({"adapters": entries}))
        wait_for(lambda: set(models_of(router)) == {"tiny", *names})

    serve(*NAMES)
    streams = [Stream(router, request(70, 1200, model=name)) for name in ["tiny", *NAMES]]
    wait_for(lambda: growth["handoffs"] == 4)
    growth.assert_moved(4)
    assert growth["prefix_cache_hit_tokens"] == 0, "adapters share KV"
    assert prefill.metric("adapter_loads_total") == 3

    # What "first" is changes, "large" goes, and their files are lost.
    shutil.rmtree(folder / "large")
    shutil.copytree(folder / "second", folder / "first", dirs_exist_ok=True)
    serve("first", "second")
    router.process.expect("(serving the adapter 'first'.*){2}")

    ranks.thaw()
    router.wait_for_workers(3)
    decode.stop()
    assert decode.exit_status() == 0
    assert (growth["migrations"], growth["recomputed_tokens"]) == (4, 0)
    spare.thaw()
    router.wait_for_workers(3)
    assert not any(stream.done for stream in streams)
    ranks.kill()
    results = [stream.result() for stream in streams]
    assert growth["failovers"] == 4
    assert len({result.choices[0].text for result in results}) == 4
    for stream, result in zip(streams, results, strict=True):
        assert_same(result, alone.client.complete(stream.body))
    replaced = router.client.complete(request(9, 20, model="first"))
    assert_same(replaced, alone.client.complete(request(9, 20, model="second")))
    assert router.client.complete(request(9, 1, model="large")).status == 404
    assert_clean(router)
