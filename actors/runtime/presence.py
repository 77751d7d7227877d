"""This process's signals: the heartbeats and aborts that it sends, and those that it obeys."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cachetools import TTLCache

from callboard.actors.runtime.breakers import BreakerClient
from callboard.actors.runtime.priority import LOW_WORK_SECONDS
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import all_of, wait_until_set
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, WATCHDOG
from callboard.contracts.signals import Abort, Breakers, Heartbeat, Notice, Signal
from callboard.contracts.values import key_of
from callboard.contracts.versions import FIRST_VERSION, VERSION, TooNewError
from callboard.observability.metrics import Tally

HEARTBEAT_SECONDS = 2.0
HEARTBEAT_TTL_SECONDS = 600.0
"""Long, because the outcomes in a heartbeat must outlast the process that saw them."""
ALIVE_SECONDS = 4 * HEARTBEAT_SECONDS
TOO_NEW_REPORTED_SECONDS = 15.0
"""Longer than a message stays postponed, so that the report lasts as long as the message waits."""
DAMAGE_REPORTED_SECONDS = 40.0
DAMAGED_LISTED = 10
log = logging.getLogger("callboard.runtime")


class Guest(NamedTuple):
    """Users' code that is running on the loop."""

    name: str
    task: str
    deadline: float
    """On the monotonic clock."""


class Presence:
    def __init__(
        self, signed: SignedBus, replica: str, beat_seconds: float = HEARTBEAT_SECONDS
    ) -> None:
        self.replica = replica
        self.on_stuck: Callable[[str, CallboardError], None] = lambda task, error: None
        """Called with a task that this process cannot continue."""
        self.holds: Callable[[], tuple[str, ...]] = tuple
        """Returns the keys of the sessions' tasks that a `run` in this process holds."""
        self.guests: dict[str, Guest] = {}
        """By the name of the asyncio task that runs each."""
        self.tally = Tally()
        self._started = signed.bus.now()
        self._signed = signed
        self.beat_seconds = beat_seconds
        self._low_work_until: dict[str, float] = {}
        self._too_new: dict[str, tuple[int, float]] = {}
        self._damaged: TTLCache[tuple[str, str], None] = TTLCache(
            DAMAGED_LISTED, DAMAGE_REPORTED_SECONDS, signed.bus.monotonic
        )
        self._urgent = asyncio.Event()
        self.breakers = BreakerClient(signed.bus, self._urgent.set)
        self._beating = asyncio.Lock()
        self._beats: dict[str, Heartbeat] = {}
        self._announced_holds: set[str] = set()

    async def signal(self, sender: str, subject: str, notice: Notice, ttl_seconds: float) -> None:
        await self._send(self._signed, sender, subject, notice, ttl_seconds)

    async def _send(
        self, signed: SignedBus, sender: str, subject: str, notice: Notice, ttl_seconds: float
    ) -> None:
        now = signed.bus.now()
        signal = Signal(FIRST_VERSION, sender, self.replica, now, now + ttl_seconds, notice)
        await signed.bus.signal(subject, signed.seal_signal(signal), ttl_seconds)

    async def hint_abort(self, agent: str, task: str, step: str) -> None:
        await self.signal(agent, f"abort.{agent}.{key_of(task)}.{step}", Abort(task, step), 60)

    async def send_heartbeats(self, loads: dict[str, Callable[[], int]]) -> None:
        while True:
            self._urgent.clear()
            self.breakers.jumps.notice()
            await self.beat(loads)
            if await wait_until_set(self._urgent, self.beat_seconds):
                await asyncio.sleep(0.01)  # Failures come in bursts.

    async def beat(
        self,
        loads: dict[str, Callable[[], int]],
        *,
        leaving: bool = False,
        unless_held: str | None = None,
    ) -> None:
        """Send a heartbeat for each actor, unless the last one listed the task `unless_held`."""

        def heartbeat(actor: str) -> Heartbeat:
            now = self._signed.bus.monotonic()
            needs, until = self._too_new.get(actor, (0, 0))
            return Heartbeat(
                loads[actor](),
                self.breakers.outcomes_of(actor),
                leaving,
                self.tally.counts(actor),
                self._started,
                reads=VERSION,
                needs=needs if now < until else 0,
                holds=self.holds() if actor == ROUTER and not leaving else (),
                denied=self.breakers.denials_of(actor),
                has_low_work=now < self._low_work_until.get(actor, 0),
                full=full.message if (full := self._signed.bus.full) else "",
                damaged=tuple(key for whose, key in self._damaged if whose == actor),
            )

        # One at a time, or an older list of holds could replace a newer one.
        async with self._beating:
            if unless_held in self._announced_holds:
                return
            self._announced_holds.clear()
            holds, beats = self.holds(), {actor: heartbeat(actor) for actor in loads}
            self._beats = beats
            await self.repeat_beats(self._signed)
            self._announced_holds = set(holds)

    async def repeat_beats(self, signed: SignedBus) -> None:
        """Send the latest heartbeats. With a connection of its own, any thread may call this."""
        await all_of(
            *(
                self._send(signed, name, f"beat.{name}.{self.replica}", beat, HEARTBEAT_TTL_SECONDS)
                for name, beat in self._beats.items()
            )
        )

    def note_too_new(self, actor: str, task: str | None, error: TooNewError) -> None:
        """Log that work was postponed for a newer replica, and report it in heartbeats."""
        log.warning("Postponed work for a newer %s. %s", actor, error, extra={"task": task})
        self._too_new[actor] = error.needs, self._signed.bus.monotonic() + TOO_NEW_REPORTED_SECONDS

    def note_damaged(self, actor: str, task: str, error: CallboardError) -> None:
        log.error(error.message, extra={"task": task})
        self._damaged[actor, key_of(task)] = None
        self.on_stuck(task, error)

    def on_breakers(self, sealed: bytes) -> None:
        signal = self._signed.open_signal(sealed)
        if signal and signal.sender == WATCHDOG and isinstance(signal.notice, Breakers):
            self.breakers.update(signal, signal.notice)

    def note_low_work(self, actor: str) -> None:
        now = self._signed.bus.monotonic()
        if self._low_work_until.get(actor, 0) <= now:
            self._urgent.set()
        self._low_work_until[actor] = now + LOW_WORK_SECONDS


def latest_beats(signals: Iterable[Signal]) -> list[tuple[Signal, Heartbeat]]:
    """Return the last heartbeat of each replica of each actor, from signals in order of time."""
    beats = {
        (s.sender, s.replica): (s, s.notice) for s in signals if isinstance(s.notice, Heartbeat)
    }
    return list(beats.values())


def live_replicas(signals: Iterable[Signal], actor: str, now: float) -> list[Heartbeat]:
    return [
        beat
        for signal, beat in latest_beats(signals)
        if signal.sender == actor and not beat.leaving and abs(now - signal.time) < ALIVE_SECONDS
    ]
