import functools
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from kvbaton.host import has_gpu

if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and torch may import Triton

# Otherwise each of httpx's clients takes 40 ms to load every certificate, even for plain HTTP.
os.environ.pop("SSL_CERT_FILE", None)
os.environ.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")

pytest.register_assert_rewrite("tests.sim", "tests.support")

from tests.support.quantizing import models, quantize  # noqa: E402
from tests.support.tiny_model import save_model  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def quantizable(tmp_path_factory):
    """Gives the folder of a 16-bit model that every layout can quantise."""

    @functools.cache
    def save(model):
        settings = models.SETTINGS | models.MODELS[model]
        return save_model(tmp_path_factory.mktemp("quantizable"), **settings)

    return save


@pytest.fixture
def quantized(quantizable, tmp_path):
    """Quantises such a model into the test's own folder. Gives that, and the float32 weights."""

    def save(layout, model="llama", **options):
        folder = tmp_path / layout
        return folder, quantize(quantizable(model), folder, layout, **{"group_size": 32} | options)

    return save
