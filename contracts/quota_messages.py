"""Between a task's journal and a quota's, both the router's."""

from callboard.contracts.base import Frozen
from callboard.contracts.errors import Failure
from callboard.contracts.quotas import Account
from callboard.contracts.usage import NOTHING, Amount


class Draw(Frozen, frozen=True, tag="draw"):
    __format_version__ = 2

    task: str
    serial: int
    """Tells the task's draws apart: the highest is the newest."""
    account: Account
    needed: Amount
    wanted: Amount
    """The size of the slice, if the quota can spare it."""


class Drawn(Frozen, frozen=True, tag="drawn"):
    __format_version__ = 2

    account: Account
    serial: int
    slice: str = ""
    """The slice's id in the quota's journal."""
    amount: Amount = NOTHING
    is_scarce: bool = False
    refusal: Failure | None = None


class DrawWaits(Frozen, frozen=True, tag="draw_waits"):
    """The draw is queued until other slices come back."""

    __format_version__ = 2

    account: Account
    serial: int
    until: float


class Repay(Frozen, frozen=True, tag="repay"):
    __format_version__ = 2

    slices: tuple[str, ...]
    spent: Amount
