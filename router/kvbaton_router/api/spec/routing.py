"""What a request says of where and when it should run, before its prompt is looked at."""

from typing import NamedTuple

from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.api.spec.types import Scheduling
from kvbaton_router.tenants.file import Tenant

_TIER_PRIORITIES = {"priority": -1, "flex": 1}  # any other tier has 0


class Routing(NamedTuple):
    model: str | None = None
    priority: int | None = None  # as in vLLM; it overrules the tier
    service_tier: str | None = None  # as in OpenAI's API


def resolve_scheduling(routing: Routing, tenant: Tenant, *, has_tenants: bool) -> Scheduling:
    """A request that asks for more urgency than its tenant may have gets the most that it may."""
    wanted = routing.priority
    if wanted is None:
        wanted = _TIER_PRIORITIES.get(routing.service_tier or "", 0)
    priority = min(max(wanted, tenant.priority), MAX_PRIORITY)
    return Scheduling(
        priority=priority,
        tenant=tenant.name if has_tenants else "",
        weight=tenant.weight,
        service_tier=_tier_of(priority) if routing.service_tier else None,
    )


def _tier_of(priority: int) -> str:
    if priority == 0:
        return "default"
    return "priority" if priority < 0 else "flex"
