"""A record gives the tokens that the first release gave, or a stream would change in an upgrade.

If a change here is meant, workers need another fingerprint: see `kvbaton.executor.fingerprint`.
"""

import pytest

from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from tests.upgrade import golden


@pytest.fixture(scope="module")
def masks():
    return golden.Masks()


@pytest.mark.parametrize("name", golden.SAMPLINGS)
def test_the_sampler_gives_the_released_tokens_and_logprobs(name):
    for isa in instruction_sets():
        assert golden.samples(name, CpuBackend(1, isa)) == golden.recorded("samples")[name], isa


@pytest.mark.parametrize("name", golden.GRAMMARS)
def test_a_grammar_gives_the_released_masks(masks, name):
    assert masks.along(name) == golden.recorded("masks")[name]
