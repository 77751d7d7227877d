"""Works out from heartbeats which agents are silent and which circuit breakers are open."""

from cachetools import FIFOCache

from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import ALIVE_SECONDS
from callboard.contracts.signals import (
    Breakers,
    BreakerState,
    Heartbeat,
    Outcome,
    Signal,
    tenant_breaker,
)
from callboard.contracts.team import BreakerSpec

FORGET_REPLICA_SECONDS = 3600
CLOCK_JUMP_SECONDS = 15
"""A time that goes back by more than this is a jump of the clock, not news that came late."""


class Breaker:
    """A circuit breaker: closed, open after failures, and half-open after its cooldown."""

    def __init__(self, spec: BreakerSpec) -> None:
        self.spec = spec
        self.opened_at: float | None = None
        self.recent: FIFOCache[str, Outcome] = FIFOCache(spec.window)
        self.reason = ""
        self.tripped_at = 0.0
        """When it last went from closed to open. A failed probe does not move this."""

    def state(self, now: float) -> BreakerState:
        if self.opened_at is None:
            return "closed"
        cooling = -CLOCK_JUMP_SECONDS < now - self.opened_at < self.spec.cooldown
        return "open" if cooling else "half_open"

    def record(self, outcome: Outcome, whose: str) -> None:
        """`whose` is the task or tenant that counts once, however often it fails."""
        state, failed = self.state(outcome.time), outcome.result != "ok"
        if state == "open":
            return  # The call began before the breaker opened.
        self.reason = outcome.reason or self.reason if failed else ""
        if state == "half_open":
            self.opened_at = outcome.time if failed else None
            return
        if not failed:  # The service works, so the doubtful failures were their inputs' fault.
            for each in [key for key, earlier in self.recent.items() if earlier.doubtful]:
                del self.recent[each]
        self.recent.pop(whose, None)
        self.recent[whose] = outcome
        if outcome.result == "exhausted" or self.failures >= self.spec.failures:
            self.opened_at = self.tripped_at = outcome.time
            self.recent.clear()

    @property
    def failures(self) -> int:
        return sum(outcome.result != "ok" for outcome in self.recent.values())


class HeartbeatMonitor:
    """Silence is measured on a monotonic clock. Outcomes carry their reporters' wall clocks."""

    def __init__(self, definition: Definition, now: float) -> None:
        self._definition = definition
        self.listening_since = now
        """Silence before this time is ignored, since the watchdog was not receiving signals."""
        self._last_seen: dict[str, float] = {}
        self._counted_until: dict[tuple[str, str], float] = {}
        self._low_work_until: dict[str, float] = {}
        self._uncounted: list[Outcome] = []
        self._breakers: dict[str, Breaker] = {}

    def record(self, signal: Signal, now: float) -> bool:
        """Record a heartbeat, and return whether it has new outcomes for a breaker."""
        if not isinstance(signal.notice, Heartbeat):
            return False
        source = (signal.sender, signal.replica)
        self._last_seen[signal.sender] = now
        if signal.notice.has_low_work:
            self._low_work_until[signal.sender] = now + ALIVE_SECONDS
        counted = self._counted_until.get(source, 0)
        if counted > signal.time + CLOCK_JUMP_SECONDS:
            counted = self._counted_until[source] = signal.time - CLOCK_JUMP_SECONDS
        recent = (o for o in signal.notice.outcomes if counted < o.time <= signal.time)
        fresh = [outcome for outcome in recent if self._may_report(signal.sender, outcome)]
        if fresh:
            self._counted_until[source] = max(outcome.time for outcome in fresh)
            self._uncounted += fresh
        return bool(fresh)

    def silent(self, now: float, agents: list[str] | None = None) -> tuple[str, ...]:
        spec = self._definition.spec
        names = {*spec.agents, *(agents or ())}
        seen = {name: max(self._last_seen.get(name, 0), self.listening_since) for name in names}
        return tuple(sorted(name for name in names if now - seen[name] >= spec.silence))

    def view(self, now: float, monotonic: float) -> Breakers:
        for outcome in sorted(self._uncounted, key=lambda outcome: outcome.time):
            self._count(outcome)
        self._uncounted.clear()
        oldest = now - FORGET_REPLICA_SECONDS
        self._counted_until = {k: time for k, time in self._counted_until.items() if time > oldest}
        tripped = {k: b for k, b in self._breakers.items() if b.opened_at is not None}
        return Breakers(
            {name: breaker.state(now) for name, breaker in tripped.items()},
            self.silent(monotonic),
            {name: breaker.reason for name, breaker in tripped.items() if breaker.reason},
            {k: (b.opened_at or 0) + b.spec.cooldown for k, b in tripped.items()},
            tuple(sorted(name for name, at in self._low_work_until.items() if at > monotonic)),
        )

    def _count(self, outcome: Outcome) -> None:
        """A tenant's errors open its own breaker, and count as one task's for the shared one."""
        spec, tenant = self._definition.breaker_of(outcome.breaker), outcome.tenant
        shared = self._breakers.setdefault(outcome.breaker, Breaker(spec))
        shared.record(outcome, tenant or outcome.task)
        if tenant and outcome.result != "exhausted":
            own = self._breakers.get(name := tenant_breaker(outcome.breaker, tenant), Breaker(spec))
            own.record(outcome, outcome.task)
            self._breakers[name] = own
            if own.opened_at is None and not own.failures:
                del self._breakers[name]

    def tripped_at(self, breaker: str) -> float:
        """When the breaker opened. Uses the reporting agent's clock, so all replicas agree."""
        return self._breakers[breaker].tripped_at

    def _may_report(self, reporter: str, outcome: Outcome) -> bool:
        """Whether the breaker guards the reporter, its model or its tool."""
        if reporter not in self._definition.spec.agents:
            return False
        kind, _, name = outcome.breaker.partition(":")
        own = {"agent": reporter, "model": self._definition.callable_model_of(reporter)}
        return (
            name in self._definition.tools_of(reporter) if kind == "tool" else name == own.get(kind)
        )
