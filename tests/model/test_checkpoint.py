"""Finding a model's files, in a folder and on a hub that these tests run."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from tests.support.http_server import serving

REPOSITORY = "somebody/tiny"
ADAPTER = {"peft_type": "LORA", "base_model_name_or_path": "somebody/base"}
REFUSAL = r"holds a peft adapter \(adapter_config.json\).*--lora-modules"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.stalls_at and hub.stalls_at in path:
            hub.ended.wait()
            return
        if "/resolve/" in path:
            body = hub.files[path.rpartition("/")[2]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": sha(content)}
                for name, content in hub.files.items()
            ]
            body = json.dumps(listing).encode()
        else:
            body = json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", sha(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def sha(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)) as server:
        server.files = {"config.json": b"{}", "model.safetensors": b"weights"}
        server.commit, server.stalls_at, server.ended = "a" * 40, None, threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield server
        server.ended.set()


def test_a_hub_that_answers_decides_the_commit(hub):
    assert Checkpoint.find(REPOSITORY).folder.name == "a" * 40
    hub.commit = "b" * 40
    (weights,) = Checkpoint.find(REPOSITORY).weight_files()
    assert (weights.parent.name, weights.read_bytes()) == ("b" * 40, b"weights")


@pytest.mark.parametrize("wanted", ["model.safetensors", "shard.safetensors"])
@pytest.mark.timeout(60)
def test_shards_are_fetched_only_if_there_is_no_single_file(hub, wanted):
    weights = save({"norm.weight": np.ones(1)})
    index = json.dumps({"weight_map": {"norm.weight": "shard.safetensors"}}).encode()
    hub.files = {"model.safetensors.index.json": index, "shard.safetensors": weights}
    hub.files[wanted] = weights
    found = Checkpoint.find(REPOSITORY)
    assert found.weight_files() == list(found.folder.glob("*.safetensors"))
    hub.stalls_at = "/"  # what is cached needs no hub
    assert found.weight_files() == [found.folder / wanted]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("stage", ["/revision/", "/tree/"])
def test_a_hub_that_stalls_gives_way_to_the_cache(hub, monkeypatch, caplog, stage):
    cached = Checkpoint.find(REPOSITORY).weight_files()
    hub.commit, hub.stalls_at = "b" * 40, stage
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    assert Checkpoint.find(REPOSITORY).weight_files() == cached
    assert f"using the cached commit {'a' * 40}" in caplog.text


@pytest.mark.timeout(60)
def test_a_hub_that_stalls_is_named_if_nothing_is_cached(hub, monkeypatch):
    hub.stalls_at = "/revision/"
    monkeypatch.setattr("kvbaton.checkpoint.hub._UNCACHED_TIMEOUT_S", 0.2)
    with pytest.raises(SetupError, match=r"not in the local cache.*no answer within 0.2 s"):
        Checkpoint.find(REPOSITORY)


def test_added_tokens_are_fetched_but_an_offline_cache_serves_without_them(hub, monkeypatch):
    hub.files["added_tokens.json"] = b'{"<tool>": 7}'
    found = Checkpoint.find(REPOSITORY)
    assert found.json("added_tokens.json") == {"<tool>": 7}
    (found.folder / "added_tokens.json").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Checkpoint.find(REPOSITORY) == found


@pytest.mark.parametrize("beside_a_model", [True, False])
def test_an_adapter_on_the_hub_is_refused(hub, beside_a_model):
    hub.files = hub.files if beside_a_model else {}
    hub.files["adapter_config.json"] = json.dumps(ADAPTER).encode()
    with pytest.raises(SetupError, match=f"{REPOSITORY} {REFUSAL}"):
        Checkpoint.find(REPOSITORY)


@pytest.mark.parametrize("beside_a_model", [True, False])
def test_an_adapter_in_a_folder_is_refused(tmp_path, beside_a_model):
    if beside_a_model:
        (tmp_path / "config.json").write_text("{}")
    (tmp_path / "adapter_config.json").write_text(json.dumps(ADAPTER))
    with pytest.raises(SetupError, match=REFUSAL):
        Checkpoint.find(str(tmp_path))


def test_an_adapter_in_a_subfolder_is_left_alone_as_in_transformers(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    (tmp_path / "checkpoint-500/adapter_config.json").write_text(json.dumps(ADAPTER))
    assert Checkpoint.find(str(tmp_path)).folder == tmp_path


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_a_side_file_that_describes_quantisation_is_fetched(hub, name):
    hub.files[name] = b'{"bits": 4}'
    assert Checkpoint.find(REPOSITORY).json(name) == {"bits": 4}


def test_tiktokens_file_and_a_processors_template_are_fetched_but_no_code(hub):
    wanted = {"tiktoken.model": b"YQ== 0", "chat_template.json": b"{}"}
    hub.files |= wanted | {"tokenization_kimi.py": b"pass", "tekken.json": b"{}"}
    folder = Checkpoint.find(REPOSITORY).folder
    assert {path.name for path in folder.iterdir()} == {"config.json", *wanted}
