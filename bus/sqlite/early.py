"""Early delivery: a receiver in this process gets a message while its write is still queued.

The receiver's own write then follows in the same transaction, and the two share one sync. If the
sender's write fails, the delivery is withdrawn, and so the receiver's write fails too. Nobody acts
outside the store until their own write is on disk, so nothing can tell that a message came early.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from callboard.bus.base import Delivery, Outgoing

IDS_AT_ONCE = 256
RENEW_SECONDS = 1.0
USABLE_SECONDS = 5.0
"""Ids give the order of an inbox, which an old one would upset."""


class EarlyDeliveries:
    """A delivery needs its row's id before the row exists, so ids are reserved ahead."""

    def __init__(self, execute: Callable[..., Any]) -> None:
        self._execute = execute
        self.unsynced: set[Delivery] = set()
        self._written: list[Delivery] = []
        """Those that the transaction under way has inserted."""
        self._is_wanted = False
        self._ids, self._reserved_at = range(0), 0.0
        self._reserving = range(0)

    def make(self, message: Outgoing) -> Delivery | None:
        self._is_wanted = True
        if not self._ids or time.monotonic() - self._reserved_at > USABLE_SECONDS:
            return None
        delivery = Delivery(message.actor, message.lane, self._ids[0], 1, message.data)
        self._ids = self._ids[1:]
        self.unsynced.add(delivery)
        return delivery

    def note_written(self, delivery: Delivery) -> None:
        self._written.append(delivery)

    def withdraw(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            delivery.is_withdrawn = True
            self.unsynced.discard(delivery)

    def reserve_ids(self) -> None:
        """Call it in each transaction. The ids can be used once that is on disk."""
        is_old = time.monotonic() - self._reserved_at > RENEW_SECONDS
        if self._is_wanted and (is_old or len(self._ids) < IDS_AT_ONCE // 2):
            where = "WHERE name = 'inbox'"
            self._execute(f"UPDATE sqlite_sequence SET seq = seq + {IDS_AT_ONCE} {where}")
            for (last,) in self._execute(f"SELECT seq FROM sqlite_sequence {where}").fetchall():
                self._reserving = range(last - IDS_AT_ONCE + 1, last + 1)

    def end_transaction(self, *, has_failed: bool) -> None:
        if has_failed:
            self.withdraw(list(self.unsynced))
        elif self._reserving:
            self._ids, self._reserved_at = self._reserving, time.monotonic()
        self.unsynced.difference_update(self._written)
        self._written, self._reserving = [], range(0)
