"""A breaker's rules: closed, open, half-open."""

from dataclasses import dataclass, field

from callboard.contracts.signals import BreakerState, Outcome
from callboard.contracts.team import BreakerSpec


@dataclass
class Breaker:
    spec: BreakerSpec
    opened_at: float | None = None
    recent: dict[str, bool] = field(default_factory=dict)
    """Whether each of the latest tasks last failed. A task counts once, however often it fails."""
    tripped_at: float = 0
    """When it last went from closed to open. A failed probe does not move this."""

    def state(self, now: float) -> BreakerState:
        if self.opened_at is None:
            return "closed"
        return "open" if now < self.opened_at + self.spec.cooldown else "half_open"

    def hear(self, outcome: Outcome) -> None:
        state, failed = self.state(outcome.time), outcome.result != "ok"
        if state == "open":
            return  # A call that began before it opened.
        if state == "half_open":
            self.opened_at = outcome.time if failed else None
            return
        self.recent.pop(outcome.task, None)
        self.recent[outcome.task] = failed
        if len(self.recent) > self.spec.window:
            del self.recent[next(iter(self.recent))]
        if outcome.result == "exhausted" or sum(self.recent.values()) >= self.spec.failures:
            self.opened_at = self.tripped_at = outcome.time
            self.recent.clear()
