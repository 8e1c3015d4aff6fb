import pytest

from kvbaton.errors import SetupError
from kvbaton_cli.runtime import cluster_token


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv(cluster_token.VARIABLE, raising=False)
    monkeypatch.setenv(cluster_token.FILE_VARIABLE, str(tmp_path / "token"))
    return tmp_path / "token"


def test_tokens_follow_their_file_and_outlive_it(file):
    file.write_text("old")
    tokens = cluster_token.required()
    file.write_bytes(b"\xef\xbb\xbfold\r\n\r\n new \r\n")
    assert (tokens(), cluster_token.find(1)) == (["old", "new"], "old")
    file.write_text("")
    assert tokens() == ["old", "new"]
    file.unlink()
    assert tokens() == ["old", "new"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "the cluster token is missing"),
        (b" \n", "must hold 1 to 4"),
        (b"a\nb\nc\nd\ne", "must hold 1 to 4"),
        (b"a\0b", "must hold 1 to 4"),
        (b"a" * 5000, "must hold 1 to 4"),
        (b"\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_stops_start_up_with_its_cause(file, content, cause):
    if content:
        file.write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        cluster_token.required()
