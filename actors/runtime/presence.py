"""This process's signals: the heartbeats and aborts that it sends, and the breakers it obeys."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import all_of, wait_until_set
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, WATCHDOG
from callboard.contracts.signals import Abort, Breakers, Health, Heartbeat, Notice, Outcome, Signal
from callboard.contracts.values import key_of
from callboard.contracts.versions import FIRST_VERSION, VERSION, TooNewError
from callboard.observability.metrics import Tally

HEARTBEAT_SECONDS = 2.0
HEARTBEAT_TTL_SECONDS = 600.0
"""Long, because the outcomes in a heartbeat must outlast the process that saw them."""
ALIVE_SECONDS = 4 * HEARTBEAT_SECONDS
OUTCOMES_KEPT = 16
PROBE_SECONDS = 30.0
TOO_NEW_REPORTED_SECONDS = 15.0
"""Longer than a message stays postponed, so that the report lasts as long as the message waits."""
_ALL_CLOSED = Breakers()
log = logging.getLogger("callboard.runtime")


class Presence:
    def __init__(
        self, signed: SignedBus, replica: str, beat_seconds: float = HEARTBEAT_SECONDS
    ) -> None:
        self.replica = replica
        self.on_stuck: Callable[[str, CallboardError], None] = lambda task, error: None
        """Called with a task that this process cannot continue."""
        self.holds: Callable[[], tuple[str, ...]] = tuple
        """Returns the keys of the sessions' tasks that a `run` in this process holds."""
        self.tally = Tally()
        self._started = signed.bus.now()
        self._signed = signed
        self.beat_seconds = beat_seconds
        self._breakers, self._breakers_time, self._breakers_expire = _ALL_CLOSED, 0.0, 0.0
        self._probes: dict[str, tuple[str, float]] = {}
        self._outcomes: dict[str, dict[str, deque[Outcome]]] = defaultdict(
            lambda: defaultdict(lambda: deque(maxlen=OUTCOMES_KEPT))
        )
        self._too_new: dict[str, tuple[int, float]] = {}
        self._urgent = asyncio.Event()
        self._beating = asyncio.Lock()
        self._announced_holds: set[str] = set()

    async def signal(self, sender: str, subject: str, notice: Notice, ttl_seconds: float) -> None:
        now = self._signed.bus.now()
        signal = Signal(FIRST_VERSION, sender, self.replica, now, now + ttl_seconds, notice)
        sealed = self._signed.seal_signal(signal)
        await self._signed.bus.signal(subject, sealed, ttl_seconds)

    async def hint_abort(self, agent: str, task: str, step: str) -> None:
        await self.signal(agent, f"abort.{agent}.{key_of(task)}.{step}", Abort(task, step), 60)

    async def send_heartbeats(self, loads: dict[str, Callable[[], int]]) -> None:
        while True:
            self._urgent.clear()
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
            seen = [outcome for recent in self._outcomes[actor].values() for outcome in recent]
            needs, until = self._too_new.get(actor, (0, 0))
            return Heartbeat(
                loads[actor](),
                tuple(seen),
                leaving,
                self.tally.counts(actor),
                self._started,
                reads=VERSION,
                needs=needs if self._signed.bus.monotonic() < until else 0,
                holds=self.holds() if actor == ROUTER and not leaving else (),
            )

        # One at a time, or an older list of holds could replace a newer one.
        async with self._beating:
            if unless_held in self._announced_holds:
                return
            self._announced_holds.clear()
            holds, beats = self.holds(), {actor: heartbeat(actor) for actor in loads}
            await all_of(
                *(
                    self.signal(actor, f"beat.{actor}.{self.replica}", beat, HEARTBEAT_TTL_SECONDS)
                    for actor, beat in beats.items()
                )
            )
            self._announced_holds = set(holds)

    def note_too_new(self, actor: str, task: str | None, error: TooNewError) -> None:
        """Log that work was postponed for a newer replica, and report it in heartbeats."""
        log.warning("Postponed work for a newer %s. %s", actor, error, extra={"task": task})
        self._too_new[actor] = error.needs, self._signed.bus.monotonic() + TOO_NEW_REPORTED_SECONDS

    def record_outcome(self, actor: str, breaker: str, task: str, result: Health) -> None:
        outcome = Outcome(breaker, key_of(task), self._signed.bus.now(), result)
        self._outcomes[actor][breaker].append(outcome)
        if result != "ok" or breaker in self._view().states:
            self._urgent.set()

    def on_breakers(self, sealed: bytes) -> None:
        signal = self._signed.open_signal(sealed)
        if not signal or signal.sender != WATCHDOG or not isinstance(signal.notice, Breakers):
            return
        bus = self._signed.bus
        # Once our view has expired, an earlier time means that the watchdog's clock went back.
        if signal.time >= self._breakers_time or self._view() is _ALL_CLOSED:
            self._breakers, self._breakers_time = signal.notice, signal.time
            self._breakers_expire = bus.monotonic() + signal.expires - max(signal.time, bus.now())
            states = signal.notice.states
            self._probes = {k: v for k, v in self._probes.items() if states.get(k) == "half_open"}

    def admits(self, breaker: str, task: str) -> bool:
        """Whether the task may pass. A half-open breaker admits one per process, as a probe."""
        view = self._view()
        if breaker.startswith("silent:"):
            return breaker.removeprefix("silent:") not in view.silent
        state = view.states.get(breaker, "closed")
        if state != "half_open":
            return state == "closed"
        now = self._signed.bus.monotonic()
        if self._probes.get(breaker, ("", 0))[1] < now:
            self._probes[breaker] = (task, now + PROBE_SECONDS)
        return self._probes[breaker][0] == task

    def _view(self) -> Breakers:
        """Return the watchdog's latest view. Once it expires, every breaker counts as closed."""
        current = self._breakers_expire > self._signed.bus.monotonic()
        return self._breakers if current else _ALL_CLOSED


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
