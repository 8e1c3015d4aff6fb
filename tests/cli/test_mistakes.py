"""Mistakes in a command line that are found before any model is read."""

import logging
import re
import shlex

import pytest
from typer.testing import CliRunner

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton_cli import ray_serve
from kvbaton_cli.commands import serve
from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.local_workers import check_adapters_fit
from kvbaton_cli.main import build_app
from kvbaton_cli.runtime import logs
from tests.support.adapters import save_adapter

APP = build_app()
NO_MODEL = "./missing is not a folder"


@pytest.fixture
def error_of_serve(monkeypatch, tmp_path):
    """Runs `serve` on a missing model, so that it ends there if it finds no earlier mistake."""
    monkeypatch.chdir(tmp_path)
    # These two would take over the signals and the log of the tests' own process.
    monkeypatch.setattr(serve, "exit_at_once_on_stop", lambda: None)
    monkeypatch.setattr(logs, "configure", lambda *_: None)

    def run(line):
        defaults = {"KVBATON_PORT": "0", "KVBATON_ADMIN_PORT": "0", "KVBATON_DEVICE": "cpu"}
        done = CliRunner().invoke(APP, ["serve", "./missing", *shlex.split(line)], env=defaults)
        assert isinstance(done.exception, SetupError), done.output
        return str(done.exception)

    return run


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("./missing", "a model is given twice"),
        ("./other --served-model-name a", "needs 2 names"),
        ("./other --revision a", "--revision is for one model"),
        ("--port 9000 --admin-port 9000", "--port and --admin-port are both 9000"),
        ("--tenants none.yaml", "cannot read none.yaml"),
        ("--adapters none.yaml", "cannot read none.yaml"),
        ("--lora-modules a=./none", "the adapter 'a' is refused: ./none is not a folder"),
        ("--lora-modules a=.", "the adapter 'a' is refused: cannot read adapter_config.json"),
        ("--store responses.db", "--store must be a URL"),
        ("--audit-rate 0.1 --kernels reference", "cannot work with --kernels reference"),
        ("--audit-rate 0.1 --numerics fast --device cuda", "cannot work with --numerics fast"),
    ],
)
def test_serve_names_the_cause_before_it_looks_for_the_model(error_of_serve, line, cause):
    assert cause in error_of_serve(line)


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("--kv-offload-gib 5", "--kv-offload-dir kv"),
        ("--enable-expert-parallel", "--decode-tp 2"),
        ("--gpu-memory-utilization 0.5", "--device cuda"),
        ("--numerics fast", "--device cuda"),
        ("--max-loras 2 --device cuda", "--lora-modules a=adapter"),
        ("--max-lora-rank 8 --lora-cache-mib 9", None),
        ("--prefill-tp 2 --mixed 1", "--prefill 1"),
        ("--decode-tp 2 --prefill 1", "--mixed 1"),
        ("--placement split --mixed 2", "--prefill 1"),
        ("--cores 4 --threads 2", None),
        ("--store-retention-days 1 --private-store-mib 0", "--store sqlite:///responses.db"),
    ],
)
def test_a_flag_that_has_no_effect_gets_one_warning(error_of_serve, caplog, line, cure):
    assert NO_MODEL in error_of_serve(line)
    (warning,) = warnings_in(caplog)
    assert warning.startswith(f"{line.split()[0]} has no effect")
    caplog.clear()
    error_of_serve(f"{line} {cure}" if cure else " ".join(line.split()[:2]))
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("router a b --workers a:1", "takes one MODEL"),
        ("decode a b", "takes one MODEL"),
        ("serve a --enable-lora true", "a switch takes no value"),
        ("decode a --mixed 2", "belongs after `kvbaton serve`"),
        ("decode a --tenants t.yaml", "belongs after `kvbaton router`"),
        ("router a --kv-host-gib 1", "belongs after `kvbaton prefill` and `kvbaton decode`"),
    ],
)
def test_a_word_in_the_wrong_place_is_a_usage_error(line, cause):
    done = CliRunner().invoke(APP, line.split())
    assert done.exit_code == 2
    assert cause in done.output


def launch_on_ray_serve(**args):
    launch, *_ = ray_serve.app({"model": "m"} | args)._bound_deployment.init_args
    return launch


def test_ray_serves_workers_have_memory_for_the_adapters_of_the_routers_file():
    assert launch_on_ray_serve(adapters="adapters.yaml", device="cuda").worker.enable_lora
    assert not launch_on_ray_serve(device="cuda").worker.enable_lora


def test_ray_serve_checks_its_arguments_as_serve_does(caplog):
    assert launch_on_ray_serve(kv_offload_gib=5).worker.kv_offload_gib == 5
    assert warnings_in(caplog) == ["--kv-offload-gib has no effect without --kv-offload-dir"]
    with pytest.raises(SetupError, match="api_key has no value"):
        launch_on_ray_serve(api_key=None)
    with pytest.raises(SetupError, match="has one model"):
        launch_on_ray_serve(model=["a", "b"])
    with pytest.raises(SetupError, match="--audit-rate cannot work"):
        launch_on_ray_serve(audit_rate=0.1, device="cuda", numerics="fast")


def test_serve_refuses_an_adapter_that_no_worker_has_room_for(tiny, tmp_path, error_of_serve):
    save_adapter(tiny, tmp_path / "large", r=256)
    (tmp_path / "missing").symlink_to(tiny)
    error = error_of_serve("--lora-modules big=./large --lora-cache-mib 1")
    needed_mib = int(re.fullmatch(r"the adapter 'big' is larger .* to (\d+) or more", error)[1])

    configs = [ModelConfig.read(Checkpoint.find(str(tiny)))]
    common = CommonFlags(lora_modules=["big=./large"])
    check_adapters_fit(configs, WorkerFlags(lora_cache_mib=needed_mib), common)
    with pytest.raises(SetupError, match="is larger"):
        check_adapters_fit(configs, WorkerFlags(lora_cache_mib=needed_mib - 1), common)


def test_the_last_word_of_a_list_is_no_model_for_a_command_that_takes_none():
    done = CliRunner().invoke(APP, ["drill", "--api-key", "a", "b", "--fault-kinds", "none"])
    assert "extra argument" not in done.output
    assert "none" in f"{done.output}{done.exception}"
