"""A delivery while this process handles it, and the input of each turn that it leads to."""

import asyncio

from msgspec import Struct

from callboard.actors.runtime.batching import Batch
from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.turn import Input
from callboard.bus.base import Delivery
from callboard.contracts.entries import Heard, Owner


class Lease(Struct, eq=False):
    """A delivery that this process is handling."""

    delivery: Delivery
    owner: Owner
    caller: Caller
    done: bool = False
    """Whether it has been acknowledged, postponed or given up."""
    waiter: asyncio.Future[None] | None = None
    checked_at: float = 0
    """When its task was last looked up among the tombstones, or found to need no look."""

    def end(self) -> None:
        self.done = True
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class Trigger(Struct, frozen=True, gc=False):
    """The input of a turn, with the fields by which its entry records that input."""

    input: Input
    heard: Heard | None = None
    closes: tuple[str, ...] = ()
    takeover: bool = False
    batch: Batch | None = None

    def mark_handled(self) -> None:
        if self.batch:
            self.batch.is_handled = True
