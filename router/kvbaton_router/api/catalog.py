"""What the `model` of a request stands for, as far as its tenant may use that."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbaton_router.adapters.copies import AdapterCopy
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.errors import ApiError
from kvbaton_router.pool import ModelPool
from kvbaton_router.tenants.file import Tenant

_MAX_NAMES_IN_ERROR = 8


class Target(NamedTuple):
    """A model, or an adapter with its base model. It keeps that version of the adapter alive."""

    name: str  # the one that replies carry
    pool: ModelPool
    adapter: AdapterCopy | None = None


class Catalog:
    """Any thread may use it. To a tenant, what it may not use does not exist."""

    def __init__(self, pools: Sequence[ModelPool], adapters: AdapterLibrary) -> None:
        self.pools = pools
        self._adapters = adapters
        self._pools_by_name = {name: pool for pool in pools for name in pool.model.names}

    def find(self, name: str | None, tenant: Tenant) -> Target:
        """With no name, it returns the first that the tenant may use. Raises ApiError."""
        if target := self._look_up(name or self.pools[0].model.name, tenant):
            return target
        usable = self.usable_by(tenant)
        if usable and not name:
            return next(iter(usable.values()))
        names = list(dict.fromkeys(target.name for target in usable.values()))
        listed = ", ".join(map(repr, names[:_MAX_NAMES_IN_ERROR])) or "none for this key"
        more = " and more" if len(names) > _MAX_NAMES_IN_ERROR else ""
        message = f"the model {(name or '')[:200]!r} does not exist; this server has {listed}{more}"
        raise ApiError(404, message, param="model", code="model_not_found")

    def with_adapter_version(self, target: Target, digest: str) -> Target:
        """Returns the target with the version that a stream began with. Raises ApiError."""
        if copy := self._adapters.copies[target.pool.model.name].find(digest):
            return target._replace(adapter=copy)
        message = (
            f"this stream began with a version of the adapter {target.name!r} that this router "
            "does not have; another would give other tokens, so send the request anew"
        )
        raise ApiError(410, message, code="adapter_gone")

    def usable_by(self, tenant: Tenant) -> dict[str, Target]:
        """Lists the models under each of their names, and then the adapters.

        The order is the same on every router, in whatever order that has loaded the adapters.
        """
        names = [*self._pools_by_name, *sorted(self._adapters.by_name)]
        return {name: target for name in names if (target := self._look_up(name, tenant))}

    def _look_up(self, name: str, tenant: Tenant) -> Target | None:
        if pool := self._pools_by_name.get(name):
            return Target(pool.model.name, pool) if tenant.may_use(pool.model.names) else None
        adapter = self._adapters.by_name.get(name)
        if adapter is None or not tenant.may_use((name,)):
            return None
        return Target(name, self._pools_by_name[adapter.model.name], adapter)
