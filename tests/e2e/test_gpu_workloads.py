"""What the GPU benchmark sends to its random checkpoints, tried where there is no GPU."""

from benchmarks.gpu import SERVED
from benchmarks.random_models import checkpoint
from kvbaton_cli.tools.bench.load import Load
from tests.support.forking import ForkedServer


def test_a_schema_keeps_a_random_model_writing_to_the_last_token(tmp_path):
    with ForkedServer(checkpoint("tiny", tmp_path, "cpu"), "--mixed=1") as server:
        assert SERVED["schema"](Load(server.client)).run.total("output_tokens") == 32 * 128
