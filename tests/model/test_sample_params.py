import math

from kvbaton.executor.sample_params import next_token_params, uniform
from kvbaton.protocol.record import Sampling


def test_randomness_is_even_and_differs_by_each_part_of_its_key():
    values = [uniform(s, c, p) for s in range(-10, 10) for c in range(20) for p in range(25)]
    assert len(set(values)) == len(values)
    for tenth in range(10):
        assert 900 < sum(int(value * 10) == tenth for value in values) < 1100


def test_stop_tokens_are_barred_until_min_tokens():
    sampling = Sampling(max_tokens=9, min_tokens=2, stop_token_ids=frozenset([7]))
    assert next_token_params([1, 2, 3], 2, sampling).bias == ((7, -math.inf),)
    assert next_token_params([1, 2, 3, 4], 2, sampling).bias == ()


def test_only_the_repetition_penalty_looks_at_the_prompt():
    params = next_token_params([1, 2, 3], 2, Sampling(max_tokens=9, repetition_penalty=1.1))
    assert (params.prompt, params.output) == ([1, 2], [3])
    params = next_token_params([1, 2, 3], 2, Sampling(max_tokens=9, presence_penalty=1.0))
    assert (params.prompt, params.output) == ((), [3])


def test_draft_tokens_give_the_parameters_that_they_would_once_accepted():
    sampling = Sampling(
        9, temperature=1.0, min_tokens=3, stop_token_ids=frozenset([7]), repetition_penalty=1.1
    )
    supposed = next_token_params([1, 2, 3], 2, sampling, draft_tokens=[4, 5])
    accepted = next_token_params([1, 2, 3, 4, 5], 2, sampling)
    assert supposed == accepted._replace(num_draft_tokens=2)
