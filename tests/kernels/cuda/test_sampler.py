import math
import random

import pytest
import torch

from kvbaton.kernels.cuda import sampler
from kvbaton.kernels.interface import SampleParams
from kvbaton.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda.devices import INTERPRETED, new_backend, on
from tests.support.masks import random_mask

pytestmark = pytest.mark.triton


def random_draw(rng, vocab):
    def tokens():
        return rng.choices(range(min(vocab, rng.choice([5, vocab]))), k=rng.choice([0, 12, 1500]))

    return SampleParams(
        temperature=rng.choice([0, 0.01, 0.8, 1, 2, 100]),
        top_k=rng.choice([0, 0, 1, 5, 9000]),
        top_p=rng.choice([1, 1, 0, 0.3141, 0.9517]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        uniform=rng.random(),
        repetition_penalty=rng.choice([1, 0.5, 1.3]),
        frequency_penalty=rng.choice([0, -2, 0.7]),
        presence_penalty=rng.choice([0, 1.5]),
        prompt=tokens(),
        output=tokens(),
        bias=[(token, rng.choice([-math.inf, -100, 2.5])) for token in set(tokens())],
        logprobs=rng.choice([-1, 0, 1, 20]),
        allowed=rng.choice([b"", b"", random_mask(vocab, 0.02), random_mask(vocab, 0.7)]),
    )


def sample(backend, logits, draws):
    given = on(backend, logits)
    samples = backend.sample(given, draws)
    torch.testing.assert_close(given.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return samples


@pytest.mark.parametrize("vocab", [1, 17, 1301, pytest.param(9001, marks=pytest.mark.gpu)])
def test_samples_match_the_reference_alone_and_in_a_batch(vocab, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(sampler, "_MAX_CHUNK", 512)
    rng, backend, rows = random.Random(vocab), new_backend(), 20 if INTERPRETED else 250
    torch.manual_seed(vocab)
    logits = torch.stack([torch.randn(vocab) * rng.choice([0.01, 1, 4, 40]) for _ in range(rows)])
    logits[::2] = logits[::2].round()  # ties
    draws = [random_draw(rng, vocab) for _ in range(rows)]
    samples = sample(backend, logits, draws)
    for got, expected in zip(samples, ReferenceBackend().sample(logits, draws), strict=True):
        assert got.token == expected.token
        assert got.logprob == pytest.approx(expected.logprob, rel=1e-5, abs=1e-5)
        assert [token for token, _ in got.top] == [token for token, _ in expected.top]
        assert dict(got.top) == pytest.approx(dict(expected.top), rel=1e-5, abs=1e-5)
    for row in range(0, rows, 3):
        assert sample(backend, logits[row : row + 1], [draws[row]]) == [samples[row]]


def test_a_bucket_of_equal_logits_is_searched_by_id():
    draws = [
        SampleParams(temperature=1, top_k=k, uniform=u) for k, u in ((0, 0.5001), (100, 0.995))
    ]
    assert [s.token for s in sample(new_backend(), torch.zeros(2, 1301), draws)] == [650, 99]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_fail_only_their_own_row(bad):
    logits = torch.arange(17.0).repeat(2, 1)
    logits[0, 15] = bad
    draws = [SampleParams(temperature=0.01, uniform=0.5, logprobs=3)] * 2
    assert [each.token for each in sample(new_backend(), logits, draws)] == [-1, 16]


def test_extreme_settings_still_give_a_token():
    draws = [
        SampleParams(
            temperature, uniform=uniform, repetition_penalty=penalty, output=[0, 1], logprobs=4
        )
        for penalty in (1e-6, 1e6)
        for temperature in (1e-5, 1e6)
        for uniform in (0, 1 - 2**-53)
    ]
    logits = torch.tensor([1e35, -1e35, 5] + [0] * 14).repeat(len(draws), 1)
    for each in sample(new_backend(), logits, draws):
        assert 0 <= each.token < 17
        assert all(math.isfinite(logprob) for _, logprob in each.top)


def test_a_token_that_the_host_has_not_seen_is_penalised():
    backend = new_backend()
    logits = on(backend, torch.arange(17.0).repeat(2, 1))
    first = backend.queue_sample(logits, [SampleParams(bias=[(3, 99.0)]), SampleParams()])
    second = backend.queue_sample(
        logits, [SampleParams(presence_penalty=2, output=[~i]) for i in (1, 0)]
    )
    assert [each.token for each in first() + second()] == [3, 16, 15, 16]
