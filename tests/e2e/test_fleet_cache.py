"""Prefixes that move between workers' caches over real NIXL."""

import pytest

from benchmarks.server import wait_for
from tests.support.families.nemotron import NEMOTRON_H
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.tap import Tap
from tests.support.tiny_model import save_model
from tests.support.variants import GEMMA3

B = 16


def cached(result):
    return result.usage["prompt_tokens_details"]["cached_tokens"]


def two_turns(server, prompt_len, reply_len):
    """Returns the second turn, after checking it against the same request with no cache."""
    first = request(prompt_len, reply_len, seed=25)
    history = first["prompt"] + server.client.complete(first).choices[0].tokens
    second = first | {"prompt": [*history, *range(2, 40)], "max_tokens": 8}
    growth, fetched_before = Growth(server), server.fetched_tokens()["peer"]
    result = server.client.complete(second)
    assert growth["computed_tokens"] == len(second["prompt"]) - cached(result) + 7
    num_fetched = server.fetched_tokens()["peer"] - fetched_before
    assert_same(result, server.client.complete(second | {"cache_salt": "cold"}))
    assert_clean(server)
    return result, num_fetched


def test_prefill_fetches_the_reply_that_decode_generated(split):
    result, num_fetched = two_turns(split, 5 * B, 10 * B)
    assert (cached(result), num_fetched) == (14 * B, 9 * B)


@pytest.mark.parametrize(
    ("variant", "ranks"),
    [(GEMMA3, "--prefill-tp=2"), (NEMOTRON_H, "--decode-tp=2")],
    ids=["windows", "state"],
)
def test_so_it_does_with_windows_and_states_and_other_ranks(tmp_path, variant, ranks):
    save_model(tmp_path, **variant)
    with ForkedServer(tmp_path, ranks) as server:
        result, num_fetched = two_turns(server, 5 * B, 12 * B + 5)
    assert cached(result) >= 16 * B
    assert num_fetched >= 12 * B


def test_a_holder_killed_in_mid_fetch_costs_a_recompute_and_a_drained_one_nothing(
    pods, assert_exact
):
    holder, fetcher = pods.worker("decode"), pods.worker("prefill")
    tap = Tap(holder)
    router = pods.router([tap, fetcher], "--placement=split")

    def second_turn(seed):
        first = request(B, 12 * B, seed)
        return first | {
            "prompt": first["prompt"] + router.client.complete(first).choices[0].tokens,
            "max_tokens": 4,
        }

    for seed, moment in enumerate(["LeasePrefix", "PrefixLease", "CheckLease"]):
        body = second_turn(seed)
        sprung = tap.on(holder.kill, moment)
        stream = Stream(router, body)
        assert sprung.wait(20), moment
        assert_exact(stream)
        assert (cached(stream.result()), router.fetched_tokens()["peer"]) == (B, 0)
        holder.restart()
        router.wait_for_workers(2)
        assert_clean(router, 15)

    body = second_turn(9)
    holder.stop()
    assert holder.exit_status() == 0
    wait_for(lambda: len(router.workers()) == 1)
    stream = Stream(router, body)
    assert_exact(stream)
    assert (cached(stream.result()), router.fetched_tokens()["peer"]) == (12 * B, 11 * B)
