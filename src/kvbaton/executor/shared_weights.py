"""Lays a rank's weights out in the copy that its host's workers share, and packs them there."""

import dataclasses
import mmap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from kvbaton.executor.fingerprint import config_digest
from kvbaton.executor.weight_hash import WeightHash
from kvbaton.executor.weight_store import SharedCopy, WeightStore
from kvbaton.executor.weights import WeightLoader
from kvbaton.kernels.ops import Matrix
from kvbaton.kernels.padding import round_up
from kvbaton.models.graph import Graph, Parameter, weight_of
from kvbaton.protocol.fingerprint import digest


class SharedWeights(NamedTuple):
    copy: SharedCopy
    hash: WeightHash  # as the rank that packed the copy computed it


def share_weights(
    loader: WeightLoader,
    graph: Graph,
    store: WeightStore,
    on_progress: Callable[[float], None],
    check_files: Callable[[], None],
) -> SharedWeights:
    """Makes `loader` give views of a shared copy, which this rank packs if no other has.

    The copy holds the vectors too, so a rank that only maps it takes no weight from the files.
    A packer calls `check_files` last. If that raises, nobody gets to use what was packed.

    Raises SetupError as the loader does, and OSError as the store does. The loader is then spent.
    """
    # These give only shapes and sizes. Their own storage is never touched, and costs no memory.
    matrices = {
        each: loader.new_matrix(each) for each in graph.parameters if isinstance(each, Matrix)
    }
    places: list[tuple[Parameter, slice]] = []
    size = 0
    for parameter in graph.parameters:
        if isinstance(parameter, Matrix):
            num_bytes = matrices[parameter].storage.nbytes
        else:
            num_bytes = loader.num_own_rows(weight_of(parameter)) * torch.float32.itemsize
        places.append((parameter, slice(size, size + num_bytes)))
        size += round_up(num_bytes, mmap.PAGESIZE)

    def matrix_at(data: memoryview, like: Matrix[Tensor]) -> Matrix[Tensor]:
        return dataclasses.replace(like, storage=torch.frombuffer(data, dtype=torch.uint8))

    def report(copy: SharedCopy, place: slice, share_of_place: float) -> None:
        copy.report_progress((place.start + share_of_place * (place.stop - place.start)) / size)

    def pack(copy: SharedCopy) -> bytes:
        for parameter, place in places:
            copy.prepare(place.stop)
            data = copy.data[place]
            if isinstance(parameter, Matrix):
                matrix = matrix_at(data, matrices[parameter])
                loader.fill_matrix(parameter, matrix, partial(report, copy, place))
            else:
                _vector_at(data).copy_(loader.load_vector(weight_of(parameter)))
            report(copy, place, 1)
        check_files()
        return msgspec.json.encode(loader.hasher.result())

    contents = [(weight_of(parameter), place) for parameter, place in places]
    key = digest(repr([loader.packing, config_digest(graph), contents]).encode())
    copy = store.get(key, size, pack, on_progress)
    for parameter, place in places:
        data = copy.data[place]
        if isinstance(parameter, Matrix):
            loader.packed_matrices[parameter] = matrix_at(data, matrices[parameter])
        else:
            loader.packed_vectors[weight_of(parameter)] = _vector_at(data)
    on_progress(1.0)
    return SharedWeights(copy, msgspec.json.decode(copy.note, type=WeightHash))


def _vector_at(data: memoryview) -> Tensor:
    return torch.frombuffer(data, dtype=torch.float32)
