"""What the router records about one quota in one period."""

from typing import TypeAlias

from callboard.contracts.base import Frozen
from callboard.contracts.quota_messages import Draw, Drawn
from callboard.contracts.quotas import Account
from callboard.contracts.usage import Amount


class QuotaAsked(Frozen, frozen=True, tag="quota.asked.v1"):
    __format_version__ = 2

    draw: Draw


class QuotaLent(Frozen, frozen=True, tag="quota.lent.v1"):
    __format_version__ = 2

    task: str
    answer: Drawn
    time: float


class QuotaRefused(Frozen, frozen=True, tag="quota.refused.v1"):
    __format_version__ = 2

    task: str


class QuotaRepaid(Frozen, frozen=True, tag="quota.repaid.v1"):
    __format_version__ = 2

    slices: tuple[str, ...]
    spent: Amount


class QuotaWarned(Frozen, frozen=True, tag="quota.warned.v1"):
    __format_version__ = 2

    account: Account
    spent: Amount


class QuotaCheckpoint(Frozen, frozen=True, tag="quota.checkpoint.v1"):
    """The whole state, so that a replay can start here."""

    __format_version__ = 2

    account: Account | None
    spent: Amount
    slices: tuple[QuotaLent, ...]
    waiting: tuple[Draw, ...]
    refused_at: float | None
    warned: bool


QuotaEvent: TypeAlias = (
    QuotaAsked | QuotaLent | QuotaRefused | QuotaRepaid | QuotaWarned | QuotaCheckpoint
)
