"""Finds the tenant that a key belongs to."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.followed_file import FollowedFile
from kvbaton_router.tenants.file import DEFAULT_TENANT, Tenant, hash_key, read_tenants


class Tenants:
    """The keys of --api-key, and those of --tenants as that file is now.

    Without the file there is one tenant, which has no limits and may ask for any priority. Keys are
    looked up by their hashes, so the time that a look-up takes says nothing about any key.
    """

    def __init__(self, api_keys: Sequence[str], path: Path | None) -> None:
        """Raises a SetupError if the file is broken."""
        self.file = FollowedFile(path, read_tenants) if path else None
        self.needs_key = bool(api_keys or path)
        self._api_key_hashes = {hash_key(key.encode()) for key in api_keys}
        self._default = Tenant(DEFAULT_TENANT, priority=0 if path else -MAX_PRIORITY)

    def find(self, key: bytes | None) -> Tenant | None:
        if not self.needs_key:
            return self._default
        if key is None:
            return None
        key_hash = hash_key(key)
        if self.file and key_hash in self.file.value.by_key_hash:
            return self.file.value.by_key_hash[key_hash]
        if key_hash not in self._api_key_hashes:
            return None
        by_name = self.file.value.by_name if self.file else {}
        return by_name.get(DEFAULT_TENANT, self._default)

    def named(self, name: str) -> Tenant | None:
        """Finds the tenant of work that goes on without its client, and so without a key."""
        if self.file and name in self.file.value.by_name:
            return self.file.value.by_name[name]
        return self._default if name == DEFAULT_TENANT else None

    def names(self) -> list[str]:
        names = list(self.file.value.by_name) if self.file else []
        has_default = self._api_key_hashes or not self.file
        return [*names, DEFAULT_TENANT] if has_default else names

    async def follow(self, on_change: Callable[[], None]) -> None:
        if self.file:
            await self.file.follow(on_change)
