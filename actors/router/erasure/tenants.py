"""Erases the name of a purged tenant from the index, once no tombstone holds it either."""

from collections.abc import Iterable
from contextlib import aclosing

from callboard.actors.index.builder import forget_tenant
from callboard.actors.index.pages import Pages
from callboard.actors.router.erasure.choosing import oldest_first
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.contracts.packing import encode


async def forget_name_later(signed: SignedBus, tenant: str) -> None:
    await Pages(signed).mark_purged(tenant)
    await forget_names(signed, [tenant])


async def forget_names(signed: SignedBus, tenants: Iterable[str]) -> None:
    """A tenant whose tasks have only grown old keeps its name, for its bill."""
    for tenant in tenants:
        if await Pages(signed).is_purged(tenant) and not await _has_status(signed, tenant):
            await forget_tenant(signed, tenant)


async def _has_status(signed: SignedBus, tenant: str) -> bool:
    async with aclosing(oldest_first(signed, encode(tenant))) as statuses:
        async for status in statuses:
            if status.tenant == tenant:
                return True
    return False
