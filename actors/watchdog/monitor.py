"""Works out from heartbeats which agents are silent and which circuit breakers are open."""

from cachetools import FIFOCache

from callboard.actors.definition import Definition
from callboard.contracts.signals import Breakers, BreakerState, Heartbeat, Outcome, Signal
from callboard.contracts.team import BreakerSpec

FORGET_REPLICA_SECONDS = 3600
CLOCK_JUMP_SECONDS = 15
"""A time that goes back by more than this is a jump of the clock, not news that came late."""


class Breaker:
    """A circuit breaker: closed, open after failures, and half-open after its cooldown."""

    def __init__(self, spec: BreakerSpec) -> None:
        self.spec = spec
        self.opened_at: float | None = None
        self.recent: FIFOCache[str, bool] = FIFOCache(spec.window)
        """For each recent task, whether its last call failed. So a task counts only once."""
        self.tripped_at = 0.0
        """When it last went from closed to open. A failed probe does not move this."""

    def state(self, now: float) -> BreakerState:
        if self.opened_at is None:
            return "closed"
        cooling = -CLOCK_JUMP_SECONDS < now - self.opened_at < self.spec.cooldown
        return "open" if cooling else "half_open"

    def record(self, outcome: Outcome) -> None:
        state, failed = self.state(outcome.time), outcome.result != "ok"
        if state == "open":
            return  # The call began before the breaker opened.
        if state == "half_open":
            self.opened_at = outcome.time if failed else None
            return
        self.recent.pop(outcome.task, None)
        self.recent[outcome.task] = failed
        if outcome.result == "exhausted" or sum(self.recent.values()) >= self.spec.failures:
            self.opened_at = self.tripped_at = outcome.time
            self.recent.clear()


class HeartbeatMonitor:
    """Silence is measured on a monotonic clock. Outcomes carry their reporters' wall clocks."""

    def __init__(self, definition: Definition, now: float) -> None:
        self._definition = definition
        self.listening_since = now
        """Silence before this time is ignored, since the watchdog was not receiving signals."""
        self._last_seen: dict[str, float] = {}
        self._counted_until: dict[tuple[str, str], float] = {}
        self._uncounted: list[Outcome] = []
        self._breakers: dict[str, Breaker] = {}

    def record(self, signal: Signal, now: float) -> bool:
        """Record a heartbeat, and return whether it has new outcomes for a breaker."""
        if not isinstance(signal.notice, Heartbeat):
            return False
        source = (signal.sender, signal.replica)
        self._last_seen[signal.sender] = now
        counted = self._counted_until.get(source, 0)
        if counted > signal.time + CLOCK_JUMP_SECONDS:
            counted = self._counted_until[source] = signal.time - CLOCK_JUMP_SECONDS
        recent = (o for o in signal.notice.outcomes if counted < o.time <= signal.time)
        fresh = [outcome for outcome in recent if self._spec(signal.sender, outcome)]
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
            self._breakers[outcome.breaker].record(outcome)
        self._uncounted.clear()
        oldest = now - FORGET_REPLICA_SECONDS
        self._counted_until = {k: time for k, time in self._counted_until.items() if time > oldest}
        states = {name: breaker.state(now) for name, breaker in self._breakers.items()}
        return Breakers(
            {k: state for k, state in states.items() if state != "closed"}, self.silent(monotonic)
        )

    def tripped_at(self, breaker: str) -> float:
        """When the breaker opened. Uses the reporting agent's clock, so all replicas agree."""
        return self._breakers[breaker].tripped_at

    def _spec(self, reporter: str, outcome: Outcome) -> BreakerSpec | None:
        """Return the breaker's settings, if it guards the reporter, its model or its tool."""
        definition, team = self._definition, self._definition.spec
        kind, _, name = outcome.breaker.partition(":")
        agent = team.agents.get(reporter)
        if agent and kind == "agent" and name == reporter:
            own = agent.breaker
        elif agent and kind == "model" and name == definition.model_of(reporter):
            own = team.models[name].breaker
        elif agent and kind == "tool" and name in agent.tools:
            own = definition.tool_spec(name).breaker
        else:
            return None
        return self._breakers.setdefault(outcome.breaker, Breaker(own or team.breaker)).spec
