"""The recurrent layers on a CPU: their mathematics, their bits, and where their states go."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels.cpu.backend import instruction_sets
from kvbaton.kernels.interface import SpanState
from kvbaton.kernels.recurrent_ops import StateHead
from tests.kernels.backends import REFERENCE, cpu, seeds, thread_counts
from tests.kernels.recurrent import (
    DT_LIMITS,
    EPSILON,
    KINDS,
    NEMOTRON_HEAD,
    ODD_HEAD,
    QWEN_HEAD,
    Layer,
    Rig,
)
from tests.kernels.running import assert_same_bits, rows_batch, run

BEST_ISA = instruction_sets()[0]
every_kind = pytest.mark.parametrize("kind", KINDS)
both_rules = pytest.mark.parametrize("kind", ["delta", "mamba2"])
heads = st.builds(
    StateHead,
    key_dim=st.sampled_from([1, 8, 20, 40]),
    value_dim=st.sampled_from([3, 16, 22, 48]),
    num_value_heads=st.sampled_from([1, 3, 17]),
    conv_size=st.sampled_from([1, 2, 4, 16]),
)


def run_whole(backend, layer, end=None, **options):
    """Returns the results of one span from position 0, and the state after it."""
    rig = Rig(backend, layer, num_states=1, **options)
    blocks = rig.new_state()
    return rig.run_in_chunks(blocks, end=end), rig.state_in(blocks)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)


def transformers_module(layer):
    """Returns the layer as transformers has it, with identities for its projections."""
    from transformers.models.nemotron_h import NemotronHConfig, modeling_nemotron_h
    from transformers.models.qwen3_5 import Qwen3_5TextConfig, modeling_qwen3_5
    from transformers.models.qwen3_next import Qwen3NextConfig, modeling_qwen3_next

    head, num_heads = layer.head, layer.num_heads
    width = sum(rows.shape[1] for rows in layer.buffers().values())
    vectors = layer.vectors()
    weights = {
        "conv1d.weight": vectors["conv_weight"].view(head.conv_size, -1).t()[:, None],
        "A_log": vectors["a_log"],
        "dt_bias": vectors["dt_bias"],
        "norm.weight": vectors["norm"],
    }
    if layer.kind == "mamba2":
        config = NemotronHConfig(
            hidden_size=width,
            n_groups=num_heads,
            mamba_num_heads=num_heads * head.num_value_heads,
            mamba_head_dim=head.value_dim,
            ssm_state_size=head.key_dim,
            conv_kernel=head.conv_size,
            chunk_size=16,
            time_step_limit=DT_LIMITS,
            layer_norm_epsilon=EPSILON,
        )
        module = modeling_nemotron_h.NemotronHMamba2Mixer(config, 0)
        weights |= {"conv1d.bias": vectors["conv_bias"], "D": vectors["skip"]}
        projections = ["in_proj"]
    else:
        sizes = {
            "hidden_size": width,
            "linear_num_key_heads": num_heads,
            "linear_num_value_heads": num_heads * head.num_value_heads,
            "linear_key_head_dim": head.key_dim,
            "linear_value_head_dim": head.value_dim,
            "linear_conv_kernel_dim": head.conv_size,
            "rms_norm_eps": EPSILON,
        }
        if layer.kind == "delta":
            module = modeling_qwen3_5.Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**sizes), 0)
            projections = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"]
        else:
            module = modeling_qwen3_next.Qwen3NextGatedDeltaNet(Qwen3NextConfig(**sizes), 0)
            projections = ["in_proj_qkvz", "in_proj_ba"]
    identities = torch.eye(width).split(
        [getattr(module, name).out_features for name in projections]
    )
    weights |= {f"{name}.weight": rows for name, rows in zip(projections, identities, strict=True)}
    module.out_proj = torch.nn.Identity()
    module.load_state_dict(weights)
    return module.eval()


@every_kind
def test_both_back_ends_compute_what_transformers_does(kind):
    layer = Layer.random(kind, length=80)
    with torch.no_grad():
        inputs = torch.cat(list(layer.buffers().values()), dim=1)
        (expected,) = transformers_module(layer)(inputs[None])
    for backend in (REFERENCE, cpu(BEST_ISA)):
        assert_close(run_whole(backend, layer)[0], expected)


@pytest.mark.parametrize(("kind", "head"), [("delta", QWEN_HEAD), ("mamba2", NEMOTRON_HEAD)])
def test_heads_of_real_sizes_match_the_reference(kind, head):
    layer = Layer.random(kind, head, length=20)
    rig = Rig(cpu(BEST_ISA, 2), layer, num_states=1, page_runs=100)
    assert_close(rig.run_in_chunks(rig.new_state(), [18, 19]), run_whole(REFERENCE, layer)[0])


@both_rules
def test_extreme_gates_match_the_reference(kind):
    layer = Layer.random(kind)
    for name in ("dt", "beta", "gate"):
        layer.inputs[name] *= 60
    layer.inputs["key"][:, 10:20] = 0  # only the epsilon keeps its L2 norm finite
    assert_close(run_whole(cpu(BEST_ISA), layer)[0], run_whole(REFERENCE, layer)[0])


@settings(max_examples=20)
@given(kind=st.sampled_from(KINDS), head=heads, seed=seeds)
def test_heads_of_any_size_match_the_reference(kind, head, seed):
    layer = Layer.random(kind, head, length=20, seed=seed)
    actual, _ = run_whole(cpu(BEST_ISA), layer)
    torch.testing.assert_close(actual, run_whole(REFERENCE, layer)[0], rtol=1e-3, atol=1e-3)


@settings(max_examples=40)
@given(
    kind=st.sampled_from(KINDS),
    head=heads,
    isa=st.sampled_from(instruction_sets()),
    threads=thread_counts,
    page_runs=st.sampled_from([1, 3, 64]),
    own_heads=st.sampled_from([slice(0, 3), slice(0, 1), slice(1, 3)]),
    cuts=st.lists(st.sets(st.integers(1, 39), max_size=5), min_size=1, max_size=3),
    seed=seeds,
)
def test_results_and_states_have_the_same_bits_however_they_are_computed(
    kind, head, isa, threads, page_runs, own_heads, cuts, seed
):
    layer = Layer.random(kind, head, num_heads=3, seed=seed)
    expected, expected_state = run_whole(cpu(BEST_ISA), layer)
    expected = expected.unflatten(1, (3, -1))[:, own_heads].flatten(1)

    # Each sequence has the same inputs but its own chunks, and they share their batches.
    own = layer.only_heads(own_heads)
    rig = Rig(cpu(isa, threads), own, page_runs=page_runs, max_rows=3 * layer.length, seed=seed)
    states = [SpanState(rig.new_state()) for _ in cuts]
    chunks = [list(map(range, [0, *sorted(each)], [*sorted(each), layer.length])) for each in cuts]
    while any(chunks):
        spans = [(each.pop(0), state) for each, state in zip(chunks, states, strict=True) if each]
        for (positions, _), results in zip(spans, rig.run(*spans), strict=True):
            assert_same_bits(results, expected[positions.start : positions.stop])
    for state in states:
        assert_same_bits(rig.state_in(state.blocks), expected_state[own_heads])


@both_rules
@pytest.mark.parametrize("device", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("positions", "num_draft_tokens", "checkpoint_at"),
    [
        (range(2), 0, 1),  # both states reach back before position 0
        (range(2), 2, None),
        (range(5, 6), 0, 6),
        (range(5, 9), 3, 6),
        (range(5, 8), 3, None),
        (range(3, 40), 2, 32),  # the checkpoint is not in the convolution's first task
    ],
)
@pytest.mark.parametrize("has_initial", [False, True])
def test_a_span_writes_the_states_that_it_is_asked_for_and_nothing_else(
    kind, device, positions, num_draft_tokens, checkpoint_at, has_initial
):
    layer = Layer.random(kind)
    backend = cpu(BEST_ISA, 2) if device == "cpu" else REFERENCE
    rig = Rig(backend, layer, num_states=3)
    own, initial, checkpoint = (rig.new_state() for _ in range(3))
    # A span at position 0 must ignore this state too.
    rig.run_in_chunks(initial if has_initial else own, end=positions.start or 4)
    expected_pool = rig.pool.clone()
    state = SpanState(own, initial if has_initial else (), num_draft_tokens)
    lengths = [(own, positions.stop - num_draft_tokens)]
    if checkpoint_at:
        state = state._replace(checkpoint=checkpoint, checkpoint_at=checkpoint_at)
        lengths.append((checkpoint, checkpoint_at))
    expected, any_state = run_whole(backend, layer, positions.stop)
    for blocks, length in lengths:
        zeros = torch.where(any_state.isnan(), any_state, 0.0)
        wanted = run_whole(backend, layer, length)[1] if length else zeros
        expected_pool[rig.places_in(blocks)] = wanted

    (results,) = rig.run((positions, state))

    assert_same_bits(results, expected[positions.start :])
    assert_same_bits(rig.pool, expected_pool)


@both_rules
def test_a_sequence_with_nan_leaves_its_neighbours_alone(kind):
    layer = Layer.random(kind)
    rig = Rig(cpu(BEST_ISA), layer)
    healthy, poisoned = SpanState(rig.new_state()), SpanState(rig.new_state())
    spoiled, results = rig.run((range(7, 30), poisoned), (range(layer.length), healthy))
    assert spoiled.isnan().all()
    assert_same_bits(results, run_whole(cpu(BEST_ISA), layer)[0])


@pytest.mark.parametrize(
    "fault",
    [
        lambda good: {"blocks": good[:-2]},
        lambda good: {"blocks": [good[0], 10**6, *good[2:]]},
        lambda good: {"initial": [good[0], -1, *good[2:]]},
        lambda good: {"checkpoint": good[:1], "checkpoint_at": 6},
        lambda good: {"checkpoint": good, "checkpoint_at": 4},
        lambda good: {"checkpoint": good, "checkpoint_at": 8, "num_draft_tokens": 1},
        lambda _: {"num_draft_tokens": 5},
        lambda _: {"num_draft_tokens": -1},
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_is_written(fault):
    rig = Rig(cpu(BEST_ISA), Layer.random("delta"))
    state = SpanState(rig.new_state())._replace(**fault(rig.new_state()))
    with pytest.raises(ValueError, match=r"unknown token or block|draft tokens|checkpoint"):
        rig.run((range(4), SpanState(rig.new_state())), (range(4, 8), state))
    assert rig.pool.isnan().all()


def test_a_batch_without_states_is_refused():
    backend = cpu(BEST_ISA)
    with pytest.raises(ValueError, match="unknown token or block"):
        run(backend, [Rig(backend, Layer.random("mamba2")).op], rows_batch(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_stride": 128}, "exceeds its stride"),
        ({"state_offset": 64}, "whole runs"),
        ({"head": dataclasses.replace(ODD_HEAD, conv_size=17)}, "at most 16 tokens"),
        ({"head": dataclasses.replace(ODD_HEAD, key_dim=513)}, "at most 512 values"),
        ({"ba": torch.zeros(80, 11)}, "ba must have 12 columns"),
    ],
)
def test_an_operation_that_does_not_fit_is_refused(change, message):
    backend = cpu(BEST_ISA)
    op = dataclasses.replace(Rig(backend, Layer.random("delta")).op, **change)
    with pytest.raises(ValueError, match=message):
        backend.lower([op])
