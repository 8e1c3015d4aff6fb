import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels.interface import SampleParams
from tests.kernels.backends import REFERENCE, cpu, every_isa, seeds, thread_counts
from tests.support.masks import random_mask


@st.composite
def rows(draw):
    torch.manual_seed(draw(seeds))
    vocab = draw(st.sampled_from([1, 2, 15, 17, 301, 5000]))
    logits = torch.randn(8, vocab) * draw(st.sampled_from([0.01, 1, 4, 40]))
    if draw(st.booleans()):
        logits = logits.round()  # ties
    tokens = st.lists(st.integers(0, vocab - 1), max_size=12)
    draws = [
        SampleParams(
            temperature=draw(st.sampled_from([0, 0.01, 0.8, 1, 2, 100])),
            top_k=draw(st.sampled_from([0, 0, 1, 5, 9000])),
            top_p=draw(st.sampled_from([1, 1, 0, 0.3141, 0.9517])),
            min_p=draw(st.sampled_from([0, 0, 0.05, 1])),
            uniform=torch.rand(1).item(),
            repetition_penalty=draw(st.sampled_from([1, 0.5, 1.3])),
            frequency_penalty=draw(st.sampled_from([0, -2, 0.7])),
            presence_penalty=draw(st.sampled_from([0, 1.5])),
            prompt=draw(tokens),
            output=draw(tokens),
            bias=[(token, draw(st.sampled_from([-math.inf, -100, 2.5]))) for token in draw(tokens)],
            logprobs=draw(st.sampled_from([-1, 0, 1, 20])),
            allowed=draw(
                st.sampled_from([b"", b"", random_mask(vocab, 0.02), random_mask(vocab, 0.7)])
            ),
        )
        for _ in logits
    ]
    return logits, draws


@every_isa
@given(rows())
def test_samples_match_the_reference(isa, case):
    for got, expected in zip(cpu(isa).sample(*case), REFERENCE.sample(*case), strict=True):
        assert got.token == expected.token
        assert got.logprob == pytest.approx(expected.logprob, rel=1e-5, abs=1e-5)
        assert [token for token, _ in got.top] == [token for token, _ in expected.top]
        assert dict(got.top) == pytest.approx(dict(expected.top), rel=1e-5, abs=1e-5)


@every_isa
@given(rows(), thread_counts)
def test_a_sample_is_the_same_alone_or_in_a_batch_on_any_threads(isa, case, threads):
    logits, draws = case
    untouched = logits.clone()
    alone = [cpu("portable").sample(logits[i : i + 1], [d])[0] for i, d in enumerate(draws)]
    assert cpu(isa, threads).sample(logits, draws) == alone
    assert torch.equal(logits, untouched)


@every_isa
@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, {0: 100, 1: 400, 2: 200, 3: 300}),
        ({"temperature": 0.5}, {0: 33, 1: 533, 2: 133, 3: 300}),
        ({"top_k": 2}, {1: 571, 3: 429}),
        ({"top_p": 0.75}, {1: 444, 2: 222, 3: 333}),
        ({"min_p": 0.6}, {1: 571, 3: 429}),
        ({"top_k": 3, "top_p": 0.75}, {1: 571, 3: 429}),
        ({"bias": [(1, -math.inf)]}, {0: 167, 2: 333, 3: 500}),
    ],
)
def test_evenly_spread_draws_give_the_expected_shares(isa, settings, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(1000, 1)
    draws = [
        SampleParams(**{"temperature": 1} | settings, uniform=(i + 0.5) / 1000) for i in range(1000)
    ]
    counts = Counter(sample.token for sample in cpu(isa).sample(logits, draws))
    assert counts == pytest.approx(shares, abs=1)


@every_isa
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_fail_only_their_own_row(isa, bad):
    logits = torch.arange(37.0).repeat(2, 1)
    logits[0, 35] = bad
    draws = [SampleParams(temperature=0.01, uniform=0.5, logprobs=3)] * 2
    assert [sample.token for sample in cpu(isa).sample(logits, draws)] == [-1, 36]


@every_isa
@pytest.mark.parametrize("penalty", [1e-6, 1e6])
@pytest.mark.parametrize("temperature", [1e-5, 1e6])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_extreme_settings_still_give_a_token(isa, penalty, temperature, uniform):
    logits = torch.tensor([[1e35, -1e35, 0, 5]])
    draw = SampleParams(
        temperature, uniform=uniform, repetition_penalty=penalty, output=[0, 1], logprobs=4
    )
    (sample,) = cpu(isa).sample(logits, [draw])
    assert 0 <= sample.token < 4
    assert all(math.isfinite(logprob) for _, logprob in sample.top)
