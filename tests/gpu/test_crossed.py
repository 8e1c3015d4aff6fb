"""The drill with every feature on at once, but for ranks, so that one GPU is enough."""

import pytest

from benchmarks.server import Server
from tests.e2e.test_crossed import assert_drills_use_every_feature, everything_on

pytestmark = pytest.mark.gpu

OF_RANKS = ("--prefill-tp=2", "--enable-expert-parallel")


def test_the_drill_uses_every_other_feature_and_finds_nothing_wrong(tmp_path):
    arguments = [each for each in everything_on(tmp_path) if each not in OF_RANKS]
    with Server(*arguments, "--device=cuda") as server:
        assert_drills_use_every_feature(server)
        assert "audit mismatch" not in server.process.log()
