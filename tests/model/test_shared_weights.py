"""A model that is loaded into shared memory is the same model, and shares only with its like."""

import itertools
import os

import pytest
from msgspec.structs import replace

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor import vocabulary, weights
from kvbaton.executor.loading import load_model
from kvbaton.executor.tensors import StoredTensors
from kvbaton.executor.weight_store import SharedCopy
from kvbaton.kernels.select import load_cpu_backend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.shared_memory import SharedMemory
from tests.support.shared_weights import mapped_copies
from tests.support.threaded_ranks import Ranks
from tests.support.tiny_model import save_model, save_tokenizer
from tests.support.variants import VARIANTS


@pytest.fixture
def memory():
    created = SharedMemory.create("weights")
    yield created
    os.close(created.descriptor)


def load(folder, memory=None, collectives=None, kernels="auto", **options):
    checkpoint = Checkpoint(folder)
    config = ModelConfig.read(checkpoint)
    plan = plan_memory(config, ModelOptions(kv_cache_tokens=64, **options), 1 << 40)
    backend = load_cpu_backend(kernels, 1)
    return load_model(
        checkpoint, config, plan, backend, collectives=collectives, weights_memory=memory
    )


def count_copies(memory):
    return len({each.offset for each in mapped_copies(os.getpid(), memory.name)})


@pytest.mark.parametrize("variant", ["qwen2, yarn", "qwen3 moe"])
def test_a_rank_that_only_maps_has_the_same_fingerprint(tmp_path, memory, monkeypatch, variant):
    folder = save_model(tmp_path, **VARIANTS[variant])
    expected = load(folder).fingerprint
    assert load(folder, memory).fingerprint == expected
    monkeypatch.delattr(StoredTensors, "read")
    assert load(folder, memory).fingerprint == expected


def test_a_packer_reports_progress_within_a_matrix(tiny, memory, monkeypatch):
    shares = []
    monkeypatch.setattr(SharedCopy, "report_progress", lambda _, share: shares.append(share))
    monkeypatch.setattr(weights, "_SLICE_VALUES", 1000)
    load(tiny, memory)
    assert min(steps := [b - a for a, b in itertools.pairwise(shares)]) >= 0
    assert max(steps) < 0.03


def test_each_type_and_layout_has_a_copy_of_its_own(tiny, memory):
    # The first two have matrices of the same sizes.
    kinds = [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"kernels": "portable"}]
    for options in kinds:
        assert load(tiny, memory, **options).fingerprint == load(tiny, **options).fingerprint
    layouts = {load_cpu_backend(name, 1).weight_layout for name in ("auto", "portable")}
    assert count_copies(memory) == 2 + len(layouts)


def test_only_equal_shards_share(tiny, memory):
    expected = load(tiny).fingerprint
    for num_ranks in (2, 1, 2):
        models = Ranks(num_ranks).run(lambda collectives: load(tiny, memory, collectives))
        assert {model.fingerprint for model in models} == {expected}
    assert count_copies(memory) == 3


def test_changed_files_get_a_new_copy(tiny_copy, memory):
    before = load(tiny_copy, memory).fingerprint
    save_model(tiny_copy, seed=1)
    assert load(tiny_copy, memory).fingerprint == load(tiny_copy).fingerprint != before


def test_files_that_change_during_the_packing_are_refused(tiny_copy, memory, monkeypatch):
    read = StoredTensors.read

    def read_and_touch(*arguments):
        os.utime(tiny_copy / "model.safetensors", (1, 1))
        return read(*arguments)

    monkeypatch.setattr(StoredTensors, "read", read_and_touch)
    with pytest.raises(SetupError, match="changed while they were loaded"):
        load(tiny_copy, memory)
    assert count_copies(memory) == 0


def test_memory_of_another_host_means_a_private_load(tiny, memory):
    model = load(tiny, replace(memory, name="kvbaton-weights-elsewhere"))
    assert (model.shared_weights, model.fingerprint) == (None, load(tiny).fingerprint)


def test_a_preloaded_vocabulary_serves_until_its_files_change(tiny_copy, monkeypatch):
    monkeypatch.setattr(vocabulary, "_preloaded", {})
    checkpoint = Checkpoint(tiny_copy)
    vocabulary.preload_vocabulary(checkpoint)
    first = vocabulary.load_vocabulary(checkpoint)
    assert vocabulary.load_vocabulary(checkpoint) is first
    save_tokenizer(tiny_copy, added=["<new>"])
    assert vocabulary.load_vocabulary(checkpoint).digest != first.digest
