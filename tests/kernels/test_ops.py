"""What holds for every operation, whichever it is."""

import dataclasses

import pytest
import torch

from kvbaton.errors import SetupError
from kvbaton.kernels import ops, recurrent_ops, sparse_ops
from kvbaton.kernels.reference.ops import compute
from tests.kernels.backends import REFERENCE, cpu
from tests.kernels.running import rows_batch

KINDS = {
    kind
    for module in (ops, recurrent_ops, sparse_ops)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, ops.Op)
}
# The others are only base classes.
OPERATIONS = {ops.LatentAttention, *(kind for kind in KINDS if not kind.__subclasses__())}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class UnheardOf(ops.Op):
    x: torch.Tensor


def gpu():
    from tests.kernels.cuda.devices import new_backend

    return new_backend()


def test_the_reference_defines_every_operation():
    assert set(compute.registry) - {object} == OPERATIONS


@pytest.mark.parametrize(
    ("new_backend", "name"),
    [
        (lambda: cpu("portable"), "CPU"),
        (lambda: REFERENCE, "plain-torch"),
        pytest.param(gpu, "GPU", marks=pytest.mark.triton),
    ],
    ids=["cpu", "reference", "gpu"],
)
def test_a_back_end_refuses_an_operation_that_it_lacks_by_name(new_backend, name):
    op = UnheardOf(x=torch.zeros(1, 8), out=torch.zeros(1, 8))
    with pytest.raises(SetupError, match=f"operation UnheardOf, which the {name} back end"):
        new_backend().lower([op])


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"x": torch.zeros(2, 9)}, "x must have 8 columns"),
        ({"x": torch.zeros(8, 2).T}, "x is not contiguous"),
        ({"x": torch.zeros(16)}, "x has the wrong number of dimensions"),
        ({"out": torch.zeros(2, 4, dtype=torch.float16)}, "out is not float32"),
        ({"bias": torch.zeros(3)}, "bias must have 4 values"),
        ({"norm": ops.RmsNorm(torch.zeros(7), 1e-5)}, "norm.weight must have 8 values"),
        ({"weight": torch.zeros(4, 8)}, "weight is of another kind"),
        ({"weight": None}, "weight is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cpu_names_an_operand_that_its_kernel_would_misread(change, fault):
    backend = cpu("portable")
    weight = backend.new_matrix(4, 8, torch.float32)
    operands = {"x": torch.zeros(2, 8), "weight": weight, "out": torch.zeros(2, 4)}
    with pytest.raises(ValueError, match=f"linear: {fault}"):
        backend.lower([ops.Linear(**operands | change)])


def test_a_program_keeps_its_operands_alive():
    backend, out = cpu("portable"), torch.zeros(1, 1 << 16)
    program = backend.lower([ops.RotaryTable(frequencies=torch.zeros(1 << 15), out=out)])
    reusers = [torch.full([1 << 15], torch.nan) for _ in range(20)]
    program.run(rows_batch(1))
    assert out[0].tolist() == [1.0] * (1 << 15) + [0.0] * (1 << 15), len(reusers)
