"""What has been spent of the quotas in their current periods."""

import msgspec

from callboard._operations.usage import ERASED, usage_by
from callboard._tasks.service import TaskService
from callboard.actors.router.quota import QuotaLedger
from callboard.actors.runtime.journal import Journal
from callboard.actors.watchdog.survey import QuotaUse
from callboard.bus.concurrency import all_of
from callboard.contracts.messages import QUOTA, ROUTER
from callboard.contracts.quotas import Account, Quota, Quotas

MOST_TENANTS = 20
"""Of those under the quota for every tenant. Each costs a read of its journal."""


class Standing(msgspec.Struct):
    tenant: str | None
    """None for the team's quota."""
    use: QuotaUse
    refused_at: float | None
    """Set if it had too little left for the latest call."""


async def standing_of(tasks: TaskService, account: Account, tenant: str | None = None) -> Standing:
    journal = Journal(tasks.connection.signed, QuotaLedger(), ROUTER, account.journal, QUOTA)
    await journal.catch_up()
    state = journal.state
    use = QuotaUse(account.per, account.ends, account.limit.shown(), state.spent.shown())
    return Standing(tenant, use, state.refused_at if state.account == account else None)


async def quotas_of(tasks: TaskService, tenant: str | None = None) -> list[Standing]:
    """Return the team's quota and the tenants', or only that of `tenant` or a bound identity."""
    tasks.access.require_if_remote("see_usage")
    quotas, now = tasks.deployment.definition.quotas(), tasks.now()
    only = tasks.access.chosen_tenant(tenant)
    owners: dict[str | None, Quota | None] = {} if only else {None: quotas.team}
    for name in [only] if only else [*quotas.tenants, *await _biggest_spenders(tasks, quotas)]:
        owners[name] = quotas.tenants.get(name, quotas.tenant)
    accounts = {name: quota.account(name, now) for name, quota in owners.items() if quota}
    return list(await all_of(*(standing_of(tasks, each, name) for name, each in accounts.items())))


async def _biggest_spenders(tasks: TaskService, quotas: Quotas) -> list[str]:
    """Return the tenants with no quota of their own that have used most of the common one."""
    if not (quota := quotas.tenant):
        return []
    limit, shares = quota.limit.shown(), dict[str, float]()
    now = tasks.now()
    for total in await usage_by(tasks, "tenant", max(now - quota.period_start(now), 1)):
        used = total.usage
        spent = {"tokens": used.input_tokens + used.output_tokens, "usd": used.known_usd}
        if total.key and total.key not in quotas.tenants and not total.key.startswith(ERASED):
            parts = [spent[name] / most for name, most in limit.items() if most]
            shares[total.key] = max(parts, default=0)
    return sorted(shares, key=lambda name: -shares[name])[:MOST_TENANTS]
