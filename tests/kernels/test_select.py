import sys

import pytest

from kvbaton.errors import SetupError
from kvbaton.kernels.select import choose_gpu, load_cpu_backend


def test_the_fast_kernels_are_the_default(caplog):
    assert load_cpu_backend("auto", 1).name == "cpu"
    assert not caplog.text


def test_without_the_extension_plain_torch_serves_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kvbaton.kernels.cpu.backend", None)
    assert load_cpu_backend("auto", 1).name == "reference"
    assert "PLAIN-TORCH" in caplog.text
    assert "extension did not load" in caplog.text
    with pytest.raises(SetupError, match="needs the C"):
        load_cpu_backend("avx2", 1)


def test_a_missing_instruction_set_is_named():
    with pytest.raises(SetupError, match=r"cannot run --kernels neon; it can run .*portable"):
        load_cpu_backend("neon", 1)


@pytest.mark.parametrize(("cuda", "driver"), [("13.0", 580), ("12.6", 525)])
def test_when_torch_finds_no_gpu_the_driver_that_it_needs_is_named(monkeypatch, cuda, driver):
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SetupError, match=f"CUDA {cuda}.* driver {driver} or newer.*LD_LIBRARY"):
        choose_gpu("cuda", "auto")
