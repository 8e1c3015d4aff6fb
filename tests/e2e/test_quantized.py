"""The real model in publishers' quantised layouts, through `kvbaton serve` and a real handoff.

ALL_LAYOUTS=1 runs every layout, which takes over ten minutes.
"""

import os
import shutil
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import KVBATON
from kvbaton.checkpoint.files import Checkpoint
from tests.model.quantized_models import editing_tensors
from tests.support.forking import ForkedServer
from tests.support.live import Growth, assert_clean, assert_same, request
from tests.support.quantizing import DENSE_LAYOUTS, quantize
from tests.support.real_model import REAL_MODEL

LAYOUTS = DENSE_LAYOUTS if os.environ.get("ALL_LAYOUTS") else ("fp8-block", "awq", "ct-nvfp4")
PROMPT_LEN, REPLY_LEN = 160, 96
KV_BYTES_PER_TOKEN = 23040  # in 16 bits


def errors_after_a_handoff(model, oracle):
    """Returns a logprob's mean distance from the oracle's, in the prompt and in the reply."""
    prompt = AutoTokenizer.from_pretrained(REAL_MODEL).encode(topics["assignment"])[:PROMPT_LEN]
    body = {"prompt": prompt, "max_tokens": REPLY_LEN, "ignore_eos": True, "seed": 0}
    with ForkedServer(model, "--kv-cache-tokens=1024") as server:
        growth = Growth(server)
        choice = server.client.complete(body | {"echo": True, "logprobs": 0}).choices[0]
        growth.assert_moved(1)
        assert growth["kv_transfer_bytes"] == PROMPT_LEN * KV_BYTES_PER_TOKEN
    tokens = prompt + choice.tokens[-REPLY_LEN:]
    with torch.no_grad():
        logits = oracle(torch.tensor([tokens])).logits[0, :-1]
    expected = logits.log_softmax(1)[range(len(logits)), tokens[1:]]
    errors = (torch.tensor([logprob for logprob, _ in choice.logprobs[1:]]) - expected).abs()
    return errors[:-REPLY_LEN].mean().item(), errors[-REPLY_LEN:].mean().item()


def new_oracle():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def errors_in_16_bits():
    return errors_after_a_handoff(REAL_MODEL, new_oracle())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logprobs_are_as_near_to_transformers_as_the_16_bit_models_are(
    layout, errors_in_16_bits, tmp_path
):
    dequantized = quantize(Checkpoint.find(REAL_MODEL).folder, tmp_path, layout)
    oracle = new_oracle()
    assert oracle.load_state_dict(dequantized, strict=False).missing_keys == ["lm_head.weight"]
    errors = errors_after_a_handoff(tmp_path, oracle)
    shutil.rmtree(tmp_path)
    print(f"{layout}: {errors}, against {errors_in_16_bits} in 16 bits")
    # Both are means of rounding errors, over other weights and other replies, so they scatter.
    assert sum(errors) < 1.25 * sum(errors_in_16_bits)


def test_fp8_kv_halves_the_pool_and_a_handoff_and_status_names_the_formats(quantized):
    folder, _ = quantized("awq", kv_scales="head")
    body = request(64, 40)
    sizes, replies = {}, {}
    for kv_dtype, ranks in (("float16", 1), ("fp8", 1), ("fp8", 3)):
        flags = (f"--kv-dtype={kv_dtype}", f"--prefill-tp={ranks}", "--kv-cache-tokens=1024")
        with ForkedServer(folder, *flags) as server:
            growth = Growth(server)
            replies[kv_dtype, ranks] = server.client.complete(body)
            growth.assert_moved(1)
            sizes[kv_dtype] = (server.total("kv_pool_bytes"), growth["kv_transfer_bytes"])
            assert_clean(server)
            assert f"awq-int4-group32+bfloat16 weights, 1,024 tokens of {kv_dtype} KV" in (
                server.process.log()
            )
            status = subprocess.check_output(
                [*KVBATON, "status", f"--admin-port={server.admin_port}"],
                env=os.environ | {"KVBATON_CLUSTER_TOKEN": server.token},
                text=True,
            )
            assert status.splitlines()[1].split()[-5:-3] == ["awq-int4-group32+bfloat16", kv_dtype]
    assert sizes["float16"] == tuple(2 * size for size in sizes["fp8"])
    assert_same(replies["fp8", 3], replies["fp8", 1])
    assert replies["fp8", 1].choices != replies["float16", 1].choices


def test_a_missing_scale_stops_serve_by_name(quantized):
    folder, _ = quantized("fp8-block")
    module = "model.layers.1.mlp.down_proj"
    with editing_tensors(folder) as tensors:
        del tensors[f"{module}.weight_scale_inv"]
    command = [*KVBATON, "serve", folder, "--port=0", "--admin-port=0", "--device=cpu"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert f"no tensor {module}.weight_scale or weight_scale_inv" in run.stderr
    assert "Traceback" not in run.stderr
