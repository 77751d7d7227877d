"""Quotas: limits on what all tasks, or all of one tenant's, may spend in an hour, day or month."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from callboard.contracts.base import Frozen
from callboard.contracts.usage import Amount
from callboard.contracts.values import digest

Period = Literal["hour", "day", "month"]
QUOTA_PREFIX = "\x1fquota "
"""The start of the reserved task id of a quota's journal."""


class Account(Frozen, frozen=True):
    """One quota in one period. Each has a journal of its own."""

    journal: str
    owner: Literal["team", "tenant"]
    limit: Amount
    per: Period
    ends: float

    @property
    def title(self) -> str:
        return f"the {self.owner}'s quota for this {self.per}"

    @property
    def renewal(self) -> str:
        return f"{datetime.fromtimestamp(self.ends, UTC):%Y-%m-%d %H:%M} UTC"


class Quota(Frozen, frozen=True):
    limit: Amount
    per: Period

    def period_start(self, now: float) -> float:
        return _period_around(datetime.fromtimestamp(now, UTC), self.per)[0].timestamp()

    def account(self, tenant: str | None, now: float) -> Account:
        start, end = _period_around(datetime.fromtimestamp(now, UTC), self.per)
        whose = "team" if tenant is None else digest(tenant)
        journal = f"{QUOTA_PREFIX}{whose} {self.per} {start:%Y-%m-%dT%H}"
        owner: Literal["team", "tenant"] = "team" if tenant is None else "tenant"
        return Account(journal, owner, self.limit, self.per, end.timestamp())


class Quotas(Frozen, frozen=True):
    team: Quota | None = None
    tenant: Quota | None = None
    tenants: dict[str, Quota] = {}
    """Each replaces `tenant` for the tenant that it names."""

    def accounts(self, tenant: str | None, now: float) -> list[Account]:
        """Return what a task draws on, in the order in which it draws."""
        own = None if tenant is None else self.tenants.get(tenant, self.tenant)
        quotas = [(own, tenant), (self.team, None)]
        return [quota.account(whose, now) for quota, whose in quotas if quota]


def _period_around(time: datetime, per: Period) -> tuple[datetime, datetime]:
    hour = time.replace(minute=0, second=0, microsecond=0)
    if per == "hour":
        return hour, hour + timedelta(hours=1)
    day = hour.replace(hour=0)
    if per == "day":
        return day, day + timedelta(days=1)
    month = day.replace(day=1)
    return month, (month + timedelta(days=31)).replace(day=1)
