"""What the heartbeats say: which agents are silent, and which breakers are open."""

from callboard.actors.definition import Definition
from callboard.actors.watchdog.breakers import Breaker
from callboard.contracts.signals import Breakers, Heartbeat, Outcome, Signal
from callboard.contracts.team import BreakerSpec

FORGET_REPLICA_SECONDS = 3600


class HeartbeatMonitor:
    def __init__(self, definition: Definition, now: float) -> None:
        self._definition = definition
        self.attentive_since = now
        """Silence from before this proves nothing: we were not listening."""
        self._last_heard: dict[str, float] = {}
        self._counted_until: dict[tuple[str, str], float] = {}
        self._fresh: list[Outcome] = []
        self._breakers: dict[str, Breaker] = {}

    def hear(self, signal: Signal, now: float) -> bool:
        """Whether it told of anything that could change a breaker."""
        if not isinstance(signal.notice, Heartbeat):
            return False
        source = (signal.sender, signal.replica)
        self._last_heard[signal.sender] = now
        counted = self._counted_until.get(source, 0)
        fresh = [
            o for o in signal.notice.outcomes if o.time > counted and self._spec(signal.sender, o)
        ]
        if fresh:
            self._counted_until[source] = max(outcome.time for outcome in fresh)
            self._fresh += fresh
        return bool(fresh)

    def silent(self, now: float, agents: list[str] | None = None) -> tuple[str, ...]:
        spec = self._definition.spec
        names = {*spec.agents, *(agents or ())}
        heard = {name: max(self._last_heard.get(name, 0), self.attentive_since) for name in names}
        return tuple(sorted(name for name in names if now - heard[name] >= spec.silence))

    def view(self, now: float) -> Breakers:
        for outcome in sorted(self._fresh, key=lambda outcome: outcome.time):
            self._breakers[outcome.breaker].hear(outcome)
        self._fresh.clear()
        oldest = now - FORGET_REPLICA_SECONDS
        self._counted_until = {k: time for k, time in self._counted_until.items() if time > oldest}
        states = {name: breaker.state(now) for name, breaker in self._breakers.items()}
        return Breakers(
            {k: state for k, state in states.items() if state != "closed"}, self.silent(now)
        )

    def tripped_at(self, breaker: str) -> float:
        """By a witness's clock, so replicas that heard the same outcomes agree on it."""
        return self._breakers[breaker].tripped_at

    def _spec(self, witness: str, outcome: Outcome) -> BreakerSpec | None:
        """An agent is believed only about itself, its own model and its own tools."""
        definition, team = self._definition, self._definition.spec
        kind, _, name = outcome.breaker.partition(":")
        agent = team.agents.get(witness)
        if agent and kind == "agent" and name == witness:
            own = agent.breaker
        elif agent and kind == "model" and name == definition.model_of(witness):
            own = team.models[name].breaker
        elif agent and kind == "tool" and name in agent.tools:
            own = definition.tool_spec(name).breaker
        else:
            return None
        return self._breakers.setdefault(outcome.breaker, Breaker(own or team.breaker)).spec
