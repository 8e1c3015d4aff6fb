"""Ranks as Ray's actors on two hosts, and the Ray Serve application."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import openai
import psutil
import pytest
import yaml

from benchmarks.server import Front, wait_for
from kvbaton.errors import SetupError
from kvbaton_cli.ray_serve import app
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.pods import HOST_A, HOST_B, Pods
from tests.support.ray_cluster import ADDRESS, RayCluster
from tests.support.real_model import REAL_MODEL

EXAMPLE = Path(__file__).parents[2] / "examples/rayservice.yaml"


@pytest.fixture(scope="module")
def cluster():
    if not os.environ.get("ISOLATED"):
        pytest.skip("Ray calls outside, so it needs tests/rigs/isolate.sh")
    with RayCluster() as started:
        yield started


def test_a_workers_ranks_span_two_nodes_and_losing_one_loses_no_stream(cluster):
    far, pool = cluster.add_second_node(1), "--kv-cache-tokens=2048"
    near = {"host": HOST_A, "step_s": 0, "UCX_NET_DEVICES": "veth0"}
    with Pods(REAL_MODEL) as pods:
        prefill = pods.worker("prefill", pool, **near)
        bodies = [request(40 + 30 * seed, 50, seed) for seed in range(3)]
        expected = [pods.router([prefill]).client.complete(bodies[0])]
        ray_flags = ("--decode-tp=2", f"--ray-address={ADDRESS}")
        environment = cluster.environment | near | {"KVBATON_CLUSTER_TOKEN": pods.token}
        decode = pods.worker("decode", pool, *ray_flags, RANKS_APART="1", **environment)
        router = pods.router([prefill, decode], within_s=240)
        identify = ["ip", "netns", "identify"]
        pids = router.workers("decode")[0]["rank_pids"]
        assert [subprocess.check_output([*identify, str(p)]).strip() for p in pids] == [b"", b"b"]

        growth = Growth(router)
        assert_same(router.client.complete(bodies[0]), expected[0])
        streams = [Stream(router, body | {"cache_salt": "again"}) for body in bodies]
        for stream in streams:
            stream.reach(10)
        growth.assert_moved(4)
        far.kill()
        assert decode.exit_status() == 1
        for stream, body in zip(streams, bodies, strict=True):
            assert_same(stream.result(), router.client.complete(body))
        assert router.total("failovers_total") == 3
        assert_clean(router)


def test_under_serve_streams_are_handed_over_and_outlast_a_scale_down(
    cluster, tiny, tmp_path, assert_exact
):
    store = f"sqlite:///{tmp_path}/store.db"

    def deploy(decoders):
        application = {
            "name": "llm",
            "import_path": "kvbaton_cli.ray_serve:app",
            "args": {"model": str(tiny), "placement": "split", "decode_tp": 2, "store": store},
            "deployments": [{"name": "Decode", "num_replicas": decoders}],
        }
        config = {"http_options": {"host": HOST_A}, "applications": [application]}
        config |= {"proxy_location": "HeadOnly"}
        (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        cluster.serve(path)

    def find_router():
        for host in (HOST_A, HOST_B):
            try:
                if len((front := Front(host, 8100, 8101, cluster.token)).workers()) == 3:
                    return front
            except SetupError:
                pass
        return None

    cluster.add_second_node(4)
    deploy(2)
    router = wait_for(find_router, 300)
    assert sorted(len(worker["rank_pids"]) for worker in router.workers()) == [1, 2, 2]

    growth = Growth(router)
    with openai.OpenAI(base_url=f"http://{HOST_A}:8000/v1", api_key="none") as client:
        question = {"messages": [{"role": "user", "content": "Hello there, how are you today?"}]}
        question |= {"model": str(tiny), "max_tokens": 20, "seed": 1}
        question |= {"extra_body": {"ignore_eos": True}}
        wait_for(lambda: client.with_options(max_retries=20).models.list())
        chunks = list(client.chat.completions.create(**question, stream=True))
        growth.assert_moved(1)
        whole = client.chat.completions.create(**question).choices[0].message.content
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        events = list(
            client.responses.create(input="a", max_output_tokens=9, background=True, stream=True)
        )
        stored = client.responses.retrieve(events[0].response.id)
        assert (stored, stored.usage.output_tokens > 0) == (events[-1].response, True)

    proxy = Front(HOST_A, 8000, 0, cluster.token)
    fronts = (router, router, proxy, proxy)
    streams = [Stream(front, request(40, 3000, seed)) for seed, front in enumerate(fronts)]
    for stream in streams:
        stream.reach(5)
    deploy(1)
    wait_for(lambda: len(router.workers("decode")) == 1, 120)
    assert_exact(*streams)
    assert (growth["migrations"] > 0, growth["failovers"]) == (True, 0)
    assert growth["recomputed_tokens"] == 0
    assert_clean(router)

    (last,), stream = router.workers("decode"), Stream(router, request(40, 1000, 9)).reach(5)
    psutil.Process(last["pid"]).kill()
    assert_exact(stream)
    router.wait_for_workers(2, gone=last["id"], within_s=180)
    assert router.total("failovers_total") == 1, "the router has restarted"


def test_nodes_without_a_token_share_one_that_outlasts_a_deployment(cluster):
    code = (
        f"import ray; ray.init('{ADDRESS}'); "
        "from kvbaton_cli.ray.replicas import shared_token; print(shared_token())"
    )
    command, environment = [sys.executable, "-c", code], os.environ | cluster.environment
    first, second = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert (first, len(first) > 32) == (second, True)


def test_the_example_holds_a_valid_serve_config():
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(yaml.safe_load(EXAMPLE.read_text())["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert {each.name for each in application.deployments} == {"Router", "Prefill", "Decode"}
    assert app(application.args)
    for args, cause in (
        ({"decode_tp": 0}, "decode-tp"),
        ({"colour": 1}, "colour"),
        ({"store": "a"}, "--store"),
    ):
        with pytest.raises(SetupError, match=cause):
            app(application.args | args)


def test_a_list_in_the_applications_args_is_a_repeated_flag():
    application = app({"model": "m", "api_key": ["a", "b"], "served_model_name": "name"})
    launch, *_ = application._bound_deployment.init_args
    assert list(launch.router.api_key) == ["a", "b"]


def test_the_example_has_kuberay_give_ray_the_token_that_it_cannot_start_without():
    ray_cluster = yaml.safe_load(EXAMPLE.read_text())["spec"]["rayClusterConfig"]
    assert ray_cluster["authOptions"] == {"mode": "token"}
    assert ray_cluster["rayVersion"] == importlib.metadata.version("ray")


@pytest.mark.skipif("RAYSERVICE_CRD" not in os.environ, reason="set RAYSERVICE_CRD to its file")
def test_the_example_fits_kuberays_schema():
    def strict(schema):
        """The API server would drop an unknown field without a word."""
        if not isinstance(schema, dict):
            return schema
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return closed | {key: strict(value) for key, value in schema.items()}

    crd = yaml.safe_load(Path(os.environ["RAYSERVICE_CRD"]).read_text())
    (version,) = [each for each in crd["spec"]["versions"] if each["name"] == "v1"]
    schema = strict(version["schema"]["openAPIV3Schema"])
    jsonschema.validate(example := yaml.safe_load(EXAMPLE.read_text()), schema)
    example["spec"]["rayClusterConfig"]["workerGroups"] = []
    with pytest.raises(jsonschema.ValidationError, match="workerGroups"):
        jsonschema.validate(example, schema)
