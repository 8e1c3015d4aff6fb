"""A convolution's weights are loaded unrounded and tap by tap, and each rank gets its channels."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from kvbaton.errors import SetupError
from kvbaton.executor.tensors import StoredTensors
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models.shard import WHOLE, Shard
from kvbaton.models.symbols import ConvWeight, Outputs, Split, Stored

NAME = "layers.0.mixer.conv1d.weight"
# Three state heads have two of the first six channels each, and one of the last three.
WEIGHT = ConvWeight(
    (
        Stored(NAME, Outputs(6 * 4, Split.BY_STATE_HEAD), rows_after=3 * 4),
        Stored(NAME, Outputs(3 * 4, Split.BY_STATE_HEAD), rows_before=6 * 4),
    ),
    conv_size=4,
)


def load(folder, stored, shard=WHOLE):
    path = folder / "model.safetensors"
    save_file({NAME: stored}, path)
    architecture = SimpleNamespace(num_state_heads=3)
    loader = WeightLoader(
        StoredTensors([path]), ReferenceBackend(), architecture, shard, dtype=torch.bfloat16
    )
    return loader.load_vector(WEIGHT), loader.hasher.result()


@pytest.mark.parametrize(
    ("shard", "channels"),
    [(WHOLE, list(range(9))), (Shard(0, 2), [0, 1, 6]), (Shard(1, 2), [2, 3, 4, 5, 7, 8])],
)
def test_a_rank_gets_its_channels_and_hashes_all(tmp_path, shard, channels):
    stored = torch.randn(9, 1, 4, generator=torch.Generator().manual_seed(0))
    vector, weight_hash = load(tmp_path, stored, shard)
    assert torch.equal(vector.view(4, -1), stored[channels, 0].t())
    assert weight_hash == load(tmp_path, stored)[1]
    stored[8, 0, 3] += 1
    assert weight_hash != load(tmp_path, stored, shard)[1]


def test_another_kernel_size_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"is \[12, 1, 3\], but config.json implies \[9, 1, 4\]"):
        load(tmp_path, torch.zeros(12, 1, 3))
