"""What a worker states about itself, and what its host tier takes from its pool."""

from unittest import mock

import pytest

from kvbaton.errors import NotEnoughMemory
from kvbaton.models.options import ModelOptions
from kvbaton.models.shard import WHOLE
from kvbaton.offload.settings import TierSettings
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.worker import service
from kvbaton.worker.ranks import loading


@pytest.mark.parametrize(
    ("backend", "numerics", "is_audited"),
    [
        ("cpu", "fast", True),
        ("cuda", "exact", True),
        ("cuda", "fast", False),
        ("reference", "exact", False),
    ],
)
def test_only_a_worker_with_exact_numerics_takes_part_in_audits(backend, numerics, is_audited):
    model = mock.Mock()
    model.backend.name, model.backend.is_async = backend, backend == "cuda"
    features = service._features(model, mock.Mock(options=ModelOptions(numerics=numerics)))
    assert set(FEATURES) - set(features) == (set() if is_audited else {Feature.AUDITS})


def test_on_a_cpu_the_host_tier_leaves_less_memory_for_the_model(tiny, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda _, __, plan, *rest, **options: plan)
    monkeypatch.setattr(loading, "load_cpu_backend", mock.Mock())

    def plan(host_mib):
        task = mock.Mock(model=str(tiny), revision=None, options=ModelOptions(device="cpu"))
        task.configure_mock(shard=WHOLE, threads=1, core_board=None, local_world_size=1)
        task.configure_mock(memory_bytes=1 << 30, num_ranks_on_host=1)
        task.tiers = TierSettings(host_bytes=host_mib << 20)
        return loading.load_for(task, None, print, print)

    assert plan(515).blocks < plan(0).blocks
    with pytest.raises(NotEnoughMemory, match="--kv-host-gib takes another 900 MiB"):
        plan(900)
