"""The file of --tenants. docs/tenants.md describes it."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType

from kvbaton.errors import SetupError
from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.followed_file import read_yaml
from kvbaton_router.settings import Name

DEFAULT_TENANT = "default"  # of the keys of --api-key, and of everyone if there are no keys

_MAX_TENANTS = 1000  # each has eight series for each model, and a scrape pauses the streams
_NUMBER_FIELDS = ("weight", "priority", "max_open_requests", "tokens_per_minute")
_HASH_PREFIX = "sha256:"
_Limit = Annotated[int, Meta(ge=1, le=10**15)]


class Tenant(Struct, frozen=True, forbid_unknown_fields=True):
    """What one team may do. It holds no key, and any thread may use it."""

    name: Name
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0  # its most urgent
    models: tuple[str, ...] | None = None  # and adapters; None allows all
    max_open_requests: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    cache_namespace: Name | None = None  # by default its name

    def may_use(self, names: tuple[str, ...]) -> bool:
        """`names` are all that one model or adapter has."""
        return self.models is None or any(name in self.models for name in names)


_Words = list[str] | str | None  # a list whose last line is commented out is null


class _Entry(Tenant, frozen=True, kw_only=True):
    keys: _Words
    models: _Words | UnsetType = UNSET  # type: ignore[assignment]

    def to_tenant(self) -> Tenant:
        fields = {field: getattr(self, field) for field in Tenant.__struct_fields__}
        fields["models"] = None if self.models is UNSET else tuple(_listed(self.models))
        return Tenant(**fields)


class _File(Struct, forbid_unknown_fields=True):
    tenants: Annotated[list[_Entry], Meta(max_length=_MAX_TENANTS)] | None


class TenantTable(NamedTuple):
    by_name: dict[str, Tenant]
    by_key_hash: dict[bytes, Tenant]


def hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read_tenants(path: Path) -> TenantTable:
    """Raises a SetupError, which shows no key."""
    table = TenantTable({}, {})
    fields = ("tenants", *_Entry.__struct_fields__)
    for entry in read_yaml(path, _File, fields, _NUMBER_FIELDS).tenants or []:
        tenant = entry.to_tenant()
        if table.by_name.setdefault(tenant.name, tenant) is not tenant:
            raise SetupError(f"{path} has two tenants named {tenant.name!r}")
        for number, key in enumerate(_listed(entry.keys), 1):
            which = f"{path}: key {number} of {tenant.name!r}"
            owner = table.by_key_hash.setdefault(_hash_of(key.strip(), which), tenant)
            if owner is not tenant:
                raise SetupError(f"{which} is also a key of {owner.name!r}")
    return table


def _listed(words: _Words) -> list[str]:
    return [words] if isinstance(words, str) else words or []


def _hash_of(key: str, which: str) -> bytes:
    if key.lower().startswith(_HASH_PREFIX):
        digits = key[len(_HASH_PREFIX) :].strip()
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digits):
            raise SetupError(f"{which} needs 64 hexadecimal digits after {_HASH_PREFIX}")
        key_hash = bytes.fromhex(digits)
    elif re.search(r"\s", key) or not key.isprintable():
        raise SetupError(f"{which} holds white space or control characters; give keys as a list")
    else:
        key_hash = hash_key(key.encode())
    if key_hash == hash_key(b""):  # as from a script whose variable was not set
        raise SetupError(f"{which} is empty")
    return key_hash
