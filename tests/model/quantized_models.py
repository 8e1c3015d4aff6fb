"""Loads and edits the checkpoints that the tests of quantisation use."""

import contextlib
import json

import torch
from safetensors.torch import load_file, save_file

from kvbaton.kernels.interface import Batch, Span
from kvbaton.kernels.ops import Matrix
from tests.support.tiny_model import load

TOKENS = [(7 * i) % 301 for i in range(14)]


def load_reference(folder, collectives=None, **options):
    defaults = {"kernels": "reference", "kv_dtype": "float32", "kv_cache_tokens": 64}
    return load(folder, None, collectives, **defaults | options)


def loader_warnings(caplog):
    return [each.message for each in caplog.records if each.name.startswith("kvbaton.executor")]


def logits_of(model):
    batch = Batch(TOKENS, [Span(0, len(TOKENS), [1])], range(len(TOKENS)))
    return model.decoder.forward(batch).clone()


def matrices_of(model):
    operands = (operand for op in model.decoder.ops for operand in vars(op).values())
    return list(dict.fromkeys(each for each in operands if isinstance(each, Matrix)))


def assert_same_matrices(a, b):
    """The reference back end keeps every matrix as float32."""
    for ours, theirs in zip(matrices_of(a), matrices_of(b), strict=True):
        assert torch.equal(ours.storage, theirs.storage)


def checking_the_format(fill_quantized):
    """The reference back end takes any rows, but the others count on the matrix's format."""

    def check_and_fill(backend, matrix, first_row, rows):
        weight_format, num_rows = matrix.format, len(rows.codes)
        by_group = (num_rows, weight_format.num_groups(matrix.num_inputs))
        expected = {
            "codes": (torch.uint8, (num_rows, matrix.num_inputs)),
            "scales": (getattr(torch, weight_format.scale_dtype), by_group),
            "row_scales": (torch.float32, (num_rows,)),
        }
        if weight_format.has_zero_points:
            expected["zero_points"] = (torch.uint8, by_group)
        if weight_format.is_reordered:
            expected["input_order"] = (torch.int32, (matrix.num_inputs,))
        given = {name: each for name, each in vars(rows).items() if each is not None}
        assert {name: (each.dtype, each.shape) for name, each in given.items()} == expected
        assert all(each.is_contiguous() for each in given.values())
        fill_quantized(backend, matrix, first_row, rows)

    return check_and_fill


@contextlib.contextmanager
def editing_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    yield tensors
    save_file({name: each.contiguous() for name, each in tensors.items()}, path)


@contextlib.contextmanager
def editing_quantization_config(folder):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    yield config["quantization_config"]
    path.write_text(json.dumps(config))
