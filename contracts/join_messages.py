"""Between the router and the synthesizer. Each restates the join, since any may come first."""

from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import Failure
from callboard.contracts.plan import Join


class Branch(Frozen, frozen=True):
    index: int
    output: Json = None
    failure: Failure | None = None


class Branches(Frozen, frozen=True, tag="branches"):
    """Some of a join's branches, in the order in which they ended."""

    join: Join
    total: int
    ended: tuple[Branch, ...]


class CloseJoin(Frozen, frozen=True, tag="close_join"):
    """The join's timeout has passed: decide on the `sent` branches that ended before it."""

    join: Join
    total: int
    sent: int


class Conflict(Frozen, frozen=True):
    field: str
    values: dict[int, Json]


class Joined(Frozen, frozen=True, tag="joined"):
    results: list[Json] = []
    missing: dict[int, Failure] = {}
    conflicts: tuple[Conflict, ...] = ()
    winner: int | None = None
    """The first branch whose output is the decision."""
    unanimous: bool = False
    failure: Failure | None = None
