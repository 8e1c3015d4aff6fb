"""The file of tenants as people write it, and what follows from it for a request."""

import asyncio
import hashlib
import logging

import pytest

from kvbaton.errors import SetupError
from kvbaton_router import followed_file
from kvbaton_router.api.spec.routing import Routing, resolve_scheduling
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.file import Tenant

SECRET = "sk-very-secret"
HASHED = "sha256:" + hashlib.sha256(SECRET.encode()).hexdigest()


def tenants_of(folder, text, encoding="utf-8", api_keys=()):
    (folder / "tenants.yaml").write_text(text, encoding, newline="")
    return Tenants(api_keys, folder / "tenants.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_and_names_stay_text_in_any_editors_file(tmp_path, encoding):
    text = f"""# teams\r
tenants:\r
  - &first {{name: no, keys: [0123, 1e3, "{HASHED.upper()}"], weight: 2.5, priority: -3}}\r
  - <<: *first\r
    name: équipe\r
    keys: clé\r
    models: [2024, null-model]\r
    tokens_per_minute: 1000\r
    max_open_requests:\r
"""
    tenants = tenants_of(tmp_path, text, encoding, api_keys=["plain"])
    first = Tenant("no", weight=2.5, priority=-3)
    assert [tenants.find(key) for key in (b"0123", b"1e3", SECRET.encode())] == [first] * 3
    assert tenants.find("clé".encode()) == Tenant(
        "équipe", 2.5, -3, models=("2024", "null-model"), tokens_per_minute=1000
    )
    assert tenants.find(b"plain") == Tenant("default")
    assert [tenants.find(key) for key in (b"83", HASHED.encode(), b"", None)] == [None] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("tenants:\n\t- name: a\n", "line 2; indent with spaces"),
        (f"tenants:\n  - name: a\n    keys: [{SECRET}\n", "not valid YAML at line 4"),
        (f"tenants:\n  - name: a\n    keys: [*{SECRET}]\n", "not valid YAML at line 3"),
        (f"tenants:\n  - name: a\n    keys: [!!int {SECRET}]\n", "not valid YAML"),
        (
            f"tenants:\n  - name: a\n    keys: [x]\n    keys: [{SECRET}]",
            "repeats a field at line 4",
        ),
        (f"tenants: [{{name: a, keys: [x], {SECRET}}}]", r"unknown field - at `\$.tenants\[0\]`"),
        (f"tenants: [{{name: a, key: {SECRET}}}]", "did you mean `keys`"),
        (f"tenants: [{{name: a, keys: [x], weight: {SECRET}}}]", "weight"),
        (f"tenants: [{{name: a, keys: [{{{SECRET}: x}}]}}]", r"keys\[0\]"),
        (f"tenants: [{{name: a, keys: x {SECRET}}}]", "give keys as a list"),
        (f"tenants: [{{name: a, keys: ['sha256:{SECRET}']}}]", "64 hexadecimal digits"),
        (
            f"tenants: [{{name: a, keys: {SECRET}}}, {{name: b, keys: '{HASHED}'}}]",
            "also a key of 'a'",
        ),
        ("tenants: [{name: a, keys: x}, {name: a, keys: y}]", "two tenants named 'a'"),
        ("tenants: [{name: a, keys: ['']}]", "key 1 of 'a' is empty"),
        ("tenants: [{name: a, keys: x, weight: 0}]", "weight"),
        ("tenants: [{name: a, keys: x, weight: nan}]", "weight"),
        ('tenants: [{name: "a\\nb", keys: x}]', "name"),
        (f"{SECRET}", "Expected `object`"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_file_is_refused_by_its_cause_and_shows_no_key(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        tenants_of(tmp_path, text)
    assert SECRET not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_change_is_followed_and_a_broken_or_missing_file_keeps_the_last(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(followed_file, "POLL_PERIOD_S", 0.001)
    tenants, path = (
        tenants_of(tmp_path, "tenants: [{name: a, keys: old}]"),
        tmp_path / "tenants.yaml",
    )

    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.001)

    async def run():
        following = asyncio.create_task(tenants.follow(lambda: None))
        for damage in (lambda: path.write_text("tenants: ["), path.unlink):
            path.write_text("tenants: [{name: a, keys: new}]")
            await until(lambda: tenants.find(b"new") and not tenants.file.is_broken)
            damage()
            await until(lambda: tenants.file.is_broken)
            assert (tenants.find(b"new"), tenants.find(b"old")) == (Tenant("a"), None)
        following.cancel()

    asyncio.run(run())
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert "cannot read" in errors[-1]


@pytest.mark.parametrize(
    ("priority", "tier", "highest", "expected"),
    [
        (None, None, -5, (0, None)),
        (None, None, 3, (3, None)),
        (-9, None, -5, (-5, None)),
        (10**30, None, 0, (1000, None)),
        (None, "priority", -5, (-1, "priority")),
        (None, "priority", 0, (0, "default")),
        (None, "flex", 0, (1, "flex")),
        (None, "auto", 0, (0, "default")),
        (0, "flex", 0, (0, "default")),
    ],
)
def test_a_request_gets_no_more_urgency_than_its_tenant_may_have(priority, tier, highest, expected):
    tenant = Tenant("a", priority=highest)
    scheduling = resolve_scheduling(Routing(None, priority, tier), tenant, has_tenants=True)
    assert (scheduling.priority, scheduling.service_tier) == expected


def test_a_list_whose_last_line_is_commented_out_allows_nothing(tmp_path):
    text = """tenants:
  - name: a
    keys:
    # - leaked
  - name: b
    keys: b
    models:
    # - small
"""
    tenants = tenants_of(tmp_path, text)
    assert tenants.find(b"leaked") is None
    assert not tenants.find(b"b").may_use(("small",))
    assert tenants_of(tmp_path, "tenants:").find(b"b") is None


def test_numbers_and_a_single_model_may_be_spelt_as_yaml_allows(tmp_path):
    text = "tenants: [{name: a, keys: 1_0, weight: .5, tokens_per_minute: 500_000, models: small}]"
    expected = Tenant("a", 0.5, models=("small",), tokens_per_minute=500_000)
    assert tenants_of(tmp_path, text).find(b"1_0") == expected
