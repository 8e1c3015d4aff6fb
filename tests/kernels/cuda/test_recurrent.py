"""Gated delta nets and Mamba-2 in Triton: their mathematics, their bits, and where states go."""

import functools

import pytest
import torch

from kvbaton.kernels.cuda import state_pool
from kvbaton.kernels.cuda.block_tables import NO_STATE
from kvbaton.kernels.interface import BatchLimits, SpanState
from kvbaton.kernels.recurrent_ops import StateHead
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, new_backend
from tests.kernels.recurrent import KINDS, NEMOTRON_HEAD, ODD_HEAD, QWEN_HEAD, Layer, Rig
from tests.kernels.running import assert_same_bits

pytestmark = pytest.mark.triton

both_rules = pytest.mark.parametrize("kind", ["delta", "mamba2"])
SMALL_HEAD = StateHead(key_dim=12, value_dim=10, num_value_heads=1, conv_size=4)
# On a GPU, where a race could show, the heads are real and the spans outlast the prefetching.
HEADS = {"delta": QWEN_HEAD, "mamba2": NEMOTRON_HEAD}
LENGTH = 10 if INTERPRETED else 300


def layer_of(kind):
    return Layer.random(kind, SMALL_HEAD if INTERPRETED else HEADS[kind], length=LENGTH)


def run_whole(backend, layer, end=None, **options):
    """Returns the results of one span from position 0, and the state after it."""
    rig = Rig(backend, layer, num_states=1, **options)
    blocks = rig.new_state()
    return rig.run_in_chunks(blocks, end=end), rig.state_in(blocks)


@functools.cache
def in_one_span(kind, end=LENGTH):
    return run_whole(new_backend(), layer_of(kind), end)


def assert_matches_the_reference(layer, cuts):
    rig = Rig(new_backend(), layer, num_states=1)
    actual = rig.run_in_chunks(rig.new_state(), cuts)
    expected, _ = run_whole(ReferenceBackend(), layer)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_heads_of_odd_sizes_match_the_reference(kind):
    assert_matches_the_reference(Layer.random(kind, ODD_HEAD, length=6), cuts=[4])


@pytest.mark.parametrize(
    ("kind", "key_dim", "conv_size"), [("delta", 128, 1), ("mamba2", 256, 2), ("delta", 3, 6)]
)
def test_keys_of_any_length_and_convolutions_of_any_size_match_the_reference(
    kind, key_dim, conv_size
):
    head = StateHead(key_dim=key_dim, value_dim=16, num_value_heads=1, conv_size=conv_size)
    assert_matches_the_reference(Layer.random(kind, head, num_heads=1, length=7), cuts=[3, 6])


@both_rules
def test_extreme_gates_match_the_reference(kind):
    layer = layer_of(kind)
    for name in ("dt", "beta", "gate"):
        layer.inputs[name] *= 60
    layer.inputs["key"][:, 2:8] = 0  # only the epsilon keeps its L2 norm finite
    assert_matches_the_reference(layer, cuts=[])


def test_a_tiny_time_step_keeps_its_precision():
    layer = layer_of("delta")
    layer.parameters["dt_bias"] -= 14
    layer.parameters["a_log"] += 15
    assert_matches_the_reference(layer, cuts=[])


@both_rules
def test_bits_depend_on_no_chunk_batch_page_or_rank(kind, monkeypatch):
    monkeypatch.setattr(state_pool, "_MAX_SPAN_PROGRAMS", 2)  # so one program has two spans
    expected, expected_state = in_one_span(kind)
    second_rank = layer_of(kind).only_heads(slice(1, 2))
    expected = expected.chunk(2, dim=1)[1]
    rig = Rig(new_backend(), second_rank, page_runs=1, max_rows=3 * LENGTH)
    rig._program._graphs.record(BatchLimits(3 * LENGTH, 4, LENGTH))  # with padding
    cuts = [[1, 2], [2, LENGTH - 1], [LENGTH - 3]]
    states = [SpanState(rig.new_state()) for _ in cuts]
    chunks = [list(map(range, [0, *each], [*each, LENGTH])) for each in cuts]
    poisoned = (range(5, 6), SpanState(rig.new_state()))  # its state is NaN
    while any(chunks):
        spans = [(each.pop(0), state) for each, state in zip(chunks, states, strict=True) if each]
        spoiled, *all_results = rig.run(poisoned, *spans)
        assert spoiled.isnan().all()
        for (positions, _), results in zip(spans, all_results, strict=True):
            assert_same_bits(results, expected[positions.start : positions.stop])
    for state in states:
        assert_same_bits(rig.state_in(state.blocks), expected_state[1:])


@pytest.mark.parametrize(
    ("kind", "positions", "has_initial", "num_draft_tokens", "checkpoint_at"),
    [
        ("delta", range(2), True, 0, 1),  # both states reach back before position 0
        ("delta", range(2, 3), False, 0, 3),
        ("delta", range(1, 7), True, 1, 2),
        ("mamba2", range(2, 5), False, 2, None),
        ("mamba2", range(2, 4), True, 2, None),
        ("mamba2", range(2, 7), False, 1, 3),
    ],
)
def test_a_span_writes_the_states_that_it_is_asked_for_and_nothing_else(
    kind, positions, has_initial, num_draft_tokens, checkpoint_at
):
    rig = Rig(new_backend(), layer_of(kind), num_states=3)
    own, initial, checkpoint = (rig.new_state() for _ in range(3))
    # A span at position 0 must ignore this state too.
    _, before = in_one_span(kind, positions.start or 2)
    rig.pool[rig.places_in(initial if has_initial else own)] = before.to(rig.pool.device)
    state = SpanState(own, initial if has_initial else (), num_draft_tokens)
    expected_pool = rig.pool.to("cpu", copy=True)
    expected_pool[rig.places_in(own)] = in_one_span(kind, positions.stop - num_draft_tokens)[1]
    if checkpoint_at:
        state = state._replace(checkpoint=checkpoint, checkpoint_at=checkpoint_at)
        expected_pool[rig.places_in(checkpoint)] = in_one_span(kind, checkpoint_at)[1]

    (results,) = rig.run((positions, state))

    assert_same_bits(results, in_one_span(kind)[0][positions.start : positions.stop])
    assert_same_bits(rig.pool.cpu(), expected_pool)


def test_a_span_of_the_warm_up_begins_with_zeros_and_touches_no_block():
    rig = Rig(new_backend(), layer_of("mamba2"), out_dtype=torch.bfloat16)
    first, later = rig.run((range(2), NO_STATE), (range(2, 3), NO_STATE))
    assert torch.equal(first, in_one_span("mamba2")[0][:2].bfloat16())
    assert later.isfinite().all()
    assert rig.pool.isnan().all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda good: {"blocks": good[:1]}, "a state needs"),
        (lambda good: {"checkpoint": good, "checkpoint_at": 3}, "within their span"),
        (lambda good: {"checkpoint": good, "checkpoint_at": 8, "num_draft_tokens": 1}, "in order"),
        (lambda _: {"num_draft_tokens": 5}, "within their span"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(fault, message):
    rig = Rig(new_backend(), layer_of("delta"))
    state = SpanState(rig.new_state())._replace(**fault(rig.new_state()))
    with pytest.raises(ValueError, match=message):
        rig.run((range(4, 8), state))
