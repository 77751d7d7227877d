"""What the synthesizer records about a join."""

from typing import TypeAlias

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import Failure


class BranchArrived(Frozen, frozen=True, tag="branch.arrived.v1"):
    index: int
    output: Json = None
    failure: Failure | None = None


class TimeRanOut(Frozen, frozen=True, tag="branch.time_ran_out.v1"):
    sent: int


class VerdictGiven(Frozen, frozen=True, tag="branch.verdict_given.v1"):
    pass


JoinEvent: TypeAlias = BranchArrived | TimeRanOut | VerdictGiven
