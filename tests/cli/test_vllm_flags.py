"""Command lines that were written for `vllm serve`."""

import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import typer

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton_cli.commands.command_line import Takes
from kvbaton_cli.commands.flags import CommonFlags, WorkerFlags
from kvbaton_cli.commands.local_workers import count_workers
from kvbaton_cli.commands.vllm.foreign_flags import FOREIGN_FLAGS, Verdict
from kvbaton_cli.main import build_app
from kvbaton_cli.ray_serve import _as_flag
from tests.support.tiny_model import edit_json, load

ROOT = typer.main.get_command(build_app())
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


def parse(line, command="serve"):
    """What the command would be run with."""
    root = ROOT.make_context("kvbaton", [command])
    return ROOT.commands[command].make_context(command, shlex.split(line), root).params


def refusal(line, command="serve"):
    with pytest.raises(Exception) as raised:  # noqa: PT011 (Typer's errors have no public base)
        parse(line, command)
    return raised.value.format_message()


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("-tp 2", "tensor_parallel_size", 2),
        ("-tp=2", "tensor_parallel_size", 2),
        ("--tensor_parallel_size 2", "tensor_parallel_size", 2),
        ("-dp 3", "data_parallel_size", 3),
        ("-ep", "enable_expert_parallel", True),
        ("--max-num-batched-tokens 8K", "max_batch_tokens", 8192),
        ("--max-model-len 32k", "max_model_len", 32000),
        ("--max-model-len 25.6k", "max_model_len", 25600),
        ("--max_model_len=1M", "max_model_len", 1 << 20),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-model-len auto", "max_model_len", None),
        ("--dtype half", "dtype", "float16"),
        ("--dtype float", "dtype", "float32"),
        ("--kv-cache-dtype fp8_e4m3", "kv_dtype", "fp8"),
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", "kv_host_gib", 1.5),
        ("-q awq_marlin", "quantization", "awq_marlin"),
        ("--no-async-scheduling", "overlap", False),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--disable-prefix-caching", "enable_prefix_caching", False),
        ("--log-level DEBUG", "log_level", "debug"),
        ("--api-key snake_case --served_model_name a_b", "api_key", ["snake_case"]),
        ("--api-key --enforce_eager", "api_key", ["--enforce_eager"]),
        ("""--allowed-origins '["*"]'""", "allowed_origins", ["*"]),
        ("--hf-token --api-key=a", "api_key", ["a"]),
        ("--seed -1 --cudagraph-capture-sizes 1 2 4 --port 1", "port", 1),
        ("--hf-overrides.a+ x,y --hf-overrides.a+ z", "hf_overrides", '{"a": ["x", "y", "z"]}'),
        ("-sc.method ngram -sc.num-speculative-tokens 2", "speculative_tokens", 2),
        ("--allowed-origins []", "allowed_origins", []),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 3}'""", "speculative_tokens", 3),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens=4",
            "speculative_tokens",
            4,
        ),
    ],
)
def test_a_flag_has_vllms_meaning(flags, name, value):
    for line in (f"org/m {flags}", f"{flags} --model org/m"):
        found = parse(line)
        assert (found["model"], found[name]) == ("org/m", value)


def test_dotted_flags_add_to_a_json_object():
    flags = (
        """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d x --rope-scaling '{"e": 2.0}'"""
    )
    found = json.loads(parse(f"org/m {flags}")["hf_overrides"])
    assert found == {"a": {"b": 1, "c_d": "x"}, "rope_scaling": {"e": 2.0}}


def test_a_dropped_flag_still_ends_a_list_of_keys():
    found = parse("--api-key a b --trust-remote-code model")
    assert (found["model"], found["api_key"]) == ("model", ["a", "b"])


def test_each_foreign_flag_is_accepted_or_says_what_to_use_instead(capsys):
    own = {flag for each in ROOT.commands["decode"].params for flag in each.opts}
    assert own.isdisjoint(FOREIGN_FLAGS)
    plain = parse("org/m", "decode")
    for flag, foreign in FOREIGN_FLAGS.items():
        line = f"org/m {flag} {'' if foreign.takes is Takes.NOTHING else 's3cret'}"
        if foreign.verdict is Verdict.REFUSED:
            said = refusal(line, "decode")
        else:
            assert parse(line, "decode") == plain
            said = capsys.readouterr().err
        assert (flag in said) == (foreign.verdict is not Verdict.ALWAYS_ON)
        assert foreign.explanation in said
        assert "s3cret" not in said
        for value in foreign.honoured_values[:2]:
            assert parse(f"org/m {flag} '{value}'", "decode") == plain
            assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "line",
    [
        "--tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32",
        "--reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3",
        "--mamba-ssm-cache-dtype float32 --mamba-cache-mode align --reasoning-parser nemotron_v3",
        "--mamba-backend flashinfer --tool-call-parser nemotron_json",
    ],
)
def test_the_recipes_of_deepseek_v32_and_nemotron_name_known_parsers(line):
    *_, flag, name = line.split()
    assert parse(f"org/m {line}")[flag.removeprefix("--").replace("-", "_")] == name


def test_advice_names_only_flags_that_exist():
    own = {
        flag for command in ROOT.commands.values() for each in command.params for flag in each.opts
    }
    advice = " ".join(foreign.explanation for foreign in FOREIGN_FLAGS.values())
    assert set(re.findall(r"--[a-z-]+", advice)) - own == set()


def test_the_manual_has_every_foreign_flag():
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    assert FOREIGN_FLAGS.keys() - set(re.findall(r"--[a-z0-9-]+", page)) == set()


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("serve", "--no-such-flag 3", "No such option: --no-such-flag"),
        ("serve", "--block-size", "requires an argument"),
        ("serve", "--block-size --api-key=a", "requires an argument"),
        ("serve", "-n 2", "--ray-address"),
        ("serve", "--max-model-len 8kb", "8192, 8k or 8K"),
        ("serve", "--hf-overrides [1]", "JSON object"),
        ("serve", "--hf-overrides [1] --hf-overrides.a 1", "JSON object"),
        ("serve", "-sc.method mtp -sc.num_speculative_tokens 1", '"method": "ngram"'),
        ("serve", "-q bitsandbytes", "use int8"),
        ("decode", "--tool-call-parser hermes", "router.args"),
        ("decode", "--no-enable-prefix-caching", "router.args"),
        ("decode", "-dp 2", "replicas"),
        ("router", "--workers a:1 -tp 2", "workers.args"),
    ],
)
def test_a_refusal_names_its_cause(command, flags, cause):
    assert cause in refusal(f"org/m {flags}", command)


def test_the_hubs_flags_become_its_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    parse("org/m --hf-token true --hf-token")
    assert os.environ == {}
    parse("org/m --download-dir /models --hf-token t")
    assert os.environ == {"HF_HUB_CACHE": "/models", "HF_TOKEN": "t"}


CONFIG = """\
model: org/m
port: 6379
tensor_parallel_size: 2
api-key: 0123
served-model-name: [a, "no"]
enable-prefix-caching: false
no-async-scheduling: true
trust-remote-code: True
enforce-eager: false
revision:
compilation-config: '{"mode": 3}'
hf-overrides:
  rope_parameters: {factor: 4., rope_type: yarn, truncate: no, a: "1"}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_replaces(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG, encoding, newline="\r\n")
    rope = {"factor": 4.0, "rope_type": "yarn", "truncate": False, "a": "1"}
    same = "org/m --port 6379 -tp 2 --api-key 0123 --served-model-name a no --no-overlap"
    same += f" --no-enable-prefix-caching --hf-overrides '{json.dumps({'rope_parameters': rope})}'"
    assert parse(f"--config {path}") == parse(same)
    assert parse(f"--model org/n --config {path}")["model"] == "org/n"
    found = parse(f"org/n -tp 4 --config {path} --api-key other --enable-prefix-caching")
    assert (found["model"], found["more_models"] or []) == ("org/n", [])
    assert (found["tensor_parallel_size"], found["api_key"]) == (4, ["other"])
    assert found["enable_prefix_caching"]


def test_no_key_in_a_config_file_becomes_the_model_or_is_quoted(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("api-key: [a, s3cret]")
    assert "Missing argument" in refusal(f"--config {path}")
    path.write_text("api-key:s3cret: x")
    with pytest.raises(SetupError, match="space after a colon") as raised:
        parse(f"org/m --config {path}")
    assert "s3cret" not in str(raised.value)


def test_a_config_file_that_stands_for_a_huge_value_is_refused(tmp_path):
    levels = [f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)]
    path = tmp_path / "config.yaml"
    path.write_text("\n".join(["hf-overrides:", "  a0: &a0 [1]", *levels]))
    with pytest.raises(SetupError, match="too large"):
        parse(f"org/m --config {path}")


def test_ray_serves_arguments_take_vllms_names_too():
    assert _as_flag("trust-remote-code", True) == "--trust-remote-code"
    assert _as_flag("enable-prefix-caching", False) == "--no-enable-prefix-caching"
    assert _as_flag("hf-overrides", {"a": None}) == '--hf-overrides={"a": null}'
    with pytest.raises(SetupError, match="HF_HUB_CACHE in the application's runtime_env"):
        _as_flag("download-dir", "/models")


@pytest.mark.parametrize(
    ("device", "ranks", "replicas", "given", "counts"),
    [
        ("cuda", None, None, {}, {"prefill": 1, "decode": 1}),
        ("cpu", 2, 1, {}, {"prefill": 1, "decode": 1}),
        ("cuda", 8, None, {}, {"mixed": 1}),
        ("cuda", 2, 4, {}, {"mixed": 4}),
        ("cuda", 4, None, {"prefill": 1, "decode": 1}, {"prefill": 1, "decode": 1}),
    ],
)
def test_vllms_parallel_sizes_take_the_gpus_that_they_take_there(
    device, ranks, replicas, given, counts
):
    flags = WorkerFlags(device=device, tensor_parallel_size=ranks)
    assert count_workers(given, replicas, flags) == counts


def test_data_parallel_experts_are_refused_with_the_flag_for_the_same_gpus():
    flags = WorkerFlags(tensor_parallel_size=2, enable_expert_parallel=True)
    with pytest.raises(SetupError, match="--tensor-parallel-size 8"):
        count_workers({}, 4, flags)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": None, "rope_theta": 5e5},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 1.5}},
    ],
)
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": YARN | {"rope_theta": 1e6}},
    ],
)
def test_an_override_of_rope_prevails_wherever_the_checkpoint_has_it(tiny_copy, stored, overrides):
    edit_json(tiny_copy / "config.json", **stored)
    config = ModelConfig.read(Checkpoint.find(str(tiny_copy), None, json.dumps(overrides)))
    assert (config.rope.rope_type, config.rope.rope_theta, config.context) == ("yarn", 1e6, 32768)


def test_an_override_of_a_wrappers_text_model_keeps_its_other_settings(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"a": 1, "b": {"c": 2}}}')
    checkpoint = Checkpoint(tmp_path, hf_overrides='{"text_config": {"b": {"d": 3}}}')
    assert checkpoint.json("config.json") == {"text_config": {"a": 1, "b": {"d": 3}}}


def test_naming_a_checkpoints_format_changes_nothing_but_needs_such_a_checkpoint(quantized, tiny):
    folder, _ = quantized("awq")
    plain, named = load(folder), load(folder, quantization="awq_marlin")
    assert named.fingerprint == plain.fingerprint
    with pytest.raises(SetupError, match="use --quantization int8"):
        load(tiny, quantization="fp8")


def test_memory_for_adapters_follows_their_rank(tiny):
    config = ModelConfig.read(Checkpoint(tiny))
    wide = replace(
        config, architecture=msgspec.structs.replace(config.architecture, hidden_size=7200)
    )

    def num_values(rank):
        options = WorkerFlags(max_lora_rank=rank).model_options(CommonFlags())
        return plan_memory(wide, options, 1 << 40).adapter_values

    assert num_values(1024) == 2 * num_values(512)
