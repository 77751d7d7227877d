"""One process's side of the circuit breakers: what it reports, and what it may call.

The watchdog opens and closes breakers, from the outcomes in every process's heartbeats. A failure
does not always mean an outage, since one input can make a sound service fail, and failures return
sooner than answers do. So a doubtful failure is held back while earlier calls to that service are
still under way, and is dropped if any of them is answered.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from callboard.actors.runtime.clock_jumps import JUMP_SECONDS, ClockJumps
from callboard.bus.base import Bus
from callboard.contracts.messages import Wake
from callboard.contracts.signals import Breakers, Health, Outcome, Signal, tenant_breaker
from callboard.contracts.values import digest, key_of

OUTCOMES_KEPT = 16
PROBE_SECONDS = 30.0
DENIAL_REPORTED_SECONDS = 600.0
DENIAL_RETRY_SECONDS = 10.0
LONGEST_POSTPONEMENT_SECONDS = 60.0
_ALL_CLOSED = Breakers()


class Observation(NamedTuple):
    """How a call ended, for the breaker that counts it."""

    breaker: str
    result: Health | Literal["denied"]
    """`denied` is a refused key. Keys belong to a process, so that opens no shared breaker."""
    tenant: str | None = None
    doubted: str = ""
    """The service that failed, if the input may be to blame."""
    reason: str = ""


@dataclass(eq=False, slots=True)
class OpenCall:
    answered: bool = False


class _HeldBack(NamedTuple):
    actor: str
    task: str
    seen: Observation
    calls: set[OpenCall]


class _Denial(NamedTuple):
    actor: str
    reason: str
    time: float


class BreakerClient:
    def __init__(self, clocks: Bus, on_news: Callable[[], None]) -> None:
        """`on_news` is called when the next heartbeat should not wait."""
        self._now, self._wall, self._on_news = clocks.monotonic, clocks.now, on_news
        self.jumps = ClockJumps(clocks)
        self._latest, self._latest_time, self._latest_expires = _ALL_CLOSED, 0.0, 0.0
        self._probes: dict[str, tuple[str, float]] = {}
        self._outcomes: dict[str, dict[str, deque[Outcome]]] = defaultdict(
            lambda: defaultdict(lambda: deque(maxlen=OUTCOMES_KEPT))
        )
        self._calls: dict[str, set[OpenCall]] = defaultdict(set)
        self._held_back: dict[str, list[_HeldBack]] = {}
        self._answered_at: dict[str, tuple[float, float]] = {}
        """On the wall clock, and on the monotonic one."""
        self._denials: dict[str, _Denial] = {}

    @property
    def view(self) -> Breakers:
        """The watchdog's latest view. Once it expires, every breaker counts as closed."""
        return self._latest if self._latest_expires > self._now() else _ALL_CLOSED

    def update(self, signal: Signal, view: Breakers) -> None:
        # Once our view has expired, an earlier time means that the watchdog's clock went back.
        if signal.time >= self._latest_time or self.view is _ALL_CLOSED:
            self._latest, self._latest_time = view, signal.time
            self._latest_expires = self._now() + signal.expires - max(signal.time, self._wall())
            states = view.states
            self._probes = {k: v for k, v in self._probes.items() if states.get(k) == "half_open"}

    def tripped(self, breaker: str, tenant: str | None) -> list[str]:
        """Return which of the breaker and the tenant's own copy of it are not closed."""
        if not (states := self.view.states):
            return []
        names = [breaker, tenant_breaker(breaker, key_of(tenant))] if tenant else [breaker]
        return [name for name in names if name in states]

    def admits(self, breaker: str, task: str, tenant: str | None) -> bool:
        """Whether the task may pass. A half-open breaker admits one per process, as a probe."""
        tripped = self.tripped(breaker, tenant)
        if any(self._blocks(name, task) for name in tripped):
            return False
        for name in tripped:
            if self._probes.get(name, ("", 0))[1] < self._now():
                self._probes[name] = task, self._now() + PROBE_SECONDS
        return True

    def _blocks(self, name: str, task: str) -> bool:
        prober, until = self._probes.get(name, (task, 0))
        return self.view.states.get(name) == "open" or (prober != task and until >= self._now())

    def has_answered(self, service: str, since: float) -> bool:
        date, at = self._answered_at.get(service, (0, 0))
        # After a jump back, an old answer's date would look recent.
        return min(date, self._wall() - (self._now() - at) + JUMP_SECONDS) >= since

    def recent_denial(self, service: str) -> str | None:
        """Return why the service refused this process's key, if it is too soon to ask again."""
        denial = self._denials.get(service)
        is_recent = denial and self._now() < denial.time + DENIAL_RETRY_SECONDS
        return denial.reason if denial and is_recent else None

    def postponement(self, wake: Wake, task: str, tries: int, sent: float) -> float:
        """Return how long to keep parked work waiting, or 0 if it may go on.

        Each task's wait is jittered, so that work comes back gradually when an outage ends.
        """
        now, tripped = self._wall(), self.tripped(wake.service, wake.tenant)
        if tries > 1 and sent > now + JUMP_SECONDS:
            return 0  # The clock has gone back. The agent parks the work again, with new dates.
        dues = [self.view.retry_at.get(name, now) for name in tripped if self._blocks(name, task)]
        if self.recent_denial(wake.service):
            dues.append(now + self._denials[wake.service].time + DENIAL_RETRY_SECONDS - self._now())
        due = wake.due
        if dues:
            jitter = int(digest(task, tries)[:4], 16) / 2**16
            # A call that has not failed itself makes the better probe, so it goes first.
            due = max(due, max(*dues, now) + wake.spread_seconds * (0.1 + jitter + bool(due)))
        return max(0, min(due - now, wake.until - now, LONGEST_POSTPONEMENT_SECONDS))

    @contextmanager
    def calling(self, service: str) -> Iterator[OpenCall]:
        self._calls[service].add(call := OpenCall())
        try:
            yield call
        finally:
            self._calls[service].discard(call)
            held_back = self._held_back.pop(service, ())
            if call.answered:
                self._answered_at[service] = self._wall(), self._now()
                if self._denials.pop(service, None):
                    self._on_news()
            else:
                for held in held_back:
                    self._hold_or_count(held._replace(calls=held.calls - {call}))

    def record(self, actor: str, task: str, seen: Observation) -> None:
        if seen.result == "denied":
            self._denials[seen.breaker] = _Denial(actor, seen.reason, self._now())
            self._on_news()
            return
        is_doubtful = seen.doubted and not self.tripped(seen.breaker, seen.tenant)
        calls = set(self._calls[seen.doubted]) if is_doubtful else set()
        self._hold_or_count(_HeldBack(actor, task, seen, calls))

    def _hold_or_count(self, held: _HeldBack) -> None:
        seen = held.seen
        if held.calls:
            self._held_back.setdefault(seen.doubted, []).append(held)
            return
        assert seen.result != "denied"
        about = key_of(seen.tenant) if seen.tenant else "", bool(seen.doubted), seen.reason
        outcome = Outcome(seen.breaker, key_of(held.task), self._wall(), seen.result, *about)
        self._outcomes[held.actor][seen.breaker].append(outcome)
        if seen.result != "ok" or self.tripped(seen.breaker, seen.tenant):
            self._on_news()

    def outcomes_of(self, actor: str) -> tuple[Outcome, ...]:
        return tuple(outcome for recent in self._outcomes[actor].values() for outcome in recent)

    def denials_of(self, actor: str) -> dict[str, str]:
        oldest = self._now() - DENIAL_REPORTED_SECONDS
        denials = self._denials.items()
        return {name: d.reason for name, d in denials if d.actor == actor and d.time > oldest}
