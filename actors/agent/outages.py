"""Waiting for a model or tool to come back.

A call that may wait, by `max_wait`, is parked instead of failing. The agent sends `Wait` and
returns its loan, and the router answers with `Wake`. That message stays postponed in the agent's
inbox until a try is worthwhile, so parked work holds no slot or lease, and writes nothing.

A call whose own input makes the service fail must not wait. While the breaker is closed, it gets
`LONE_TRIES` more tries, and then fails alone if either of these holds:

- The service has answered another call since this one first failed.
- The error does not say that the service is down, and only a batch's default lets the call wait.
  In a real outage, the batch's other rows would have opened the breaker by then.
"""

from typing import Literal

from callboard.actors.agent.state import Failing
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.runtime.breakers import Observation
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Outage, Wait
from callboard.contracts.plan import MODEL, wait_for
from callboard.contracts.remote import SOURCE_SUFFIX

LONE_TRIES = 3
LONGEST_SPREAD_SECONDS = 5.0
SHORTEST_PARK_SECONDS = 1.0
DEFAULT_REMOTE_WAIT_SECONDS = 86_400.0
"""For a server that has one of our tasks, and may well be working on it."""
Cause = Literal["unclear", "unreachable", "down", "exhausted", "denied"]
"""`unreachable` looks like an outage, but a tool's input may name the server that it calls."""


def _key(service: str) -> str:
    return MODEL if service.startswith("model:") else service


def _max_waits(turn: AgentTurn) -> dict[str, float]:
    ordered, adopted, agent = turn.state.order.max_wait, turn.state.adopted, turn.agent
    if turn.state.remote and turn.state.remote.report:
        key = f"tool:{agent.name}{SOURCE_SUFFIX}"
        return {key: max(ordered.get(key, 0), DEFAULT_REMOTE_WAIT_SECONDS)}
    if adopted and not agent.spec.model:  # The router cannot know that it calls a model.
        return agent.definition.max_waits_of(agent.name, agent.model) | ordered
    return ordered


def _max_wait(turn: AgentTurn, service: str) -> float:
    return wait_for(_key(service), _max_waits(turn), batch=turn.state.order.batch)


def has_time(turn: AgentTurn, call: str, service: str, pause_seconds: float) -> bool:
    """Whether to pause and retry. Work that may wait parks before slow tries use up its time."""
    tried_seconds = turn.state.failing[call].seconds if _max_wait(turn, service) else 0
    return pause_seconds + tried_seconds < turn.seconds_left


def failed(
    turn: AgentTurn,
    call: str,
    service: str,
    failure: Failure,
    cause: Cause,
    *,
    may_wait: bool = True,
) -> Failure | None:
    """Count a call that retries did not save. Park it, or return the failure to end it with."""
    failing, breakers, order = turn.state.failing[call], turn.breakers, turn.state.order
    doubted = cause in ("unclear", "unreachable")
    is_alone = doubted and not breakers.tripped(service, order.tenant)
    input_at_fault = is_alone and breakers.has_answered(service, failing.since)
    if not input_at_fault:
        result = cause if cause == "exhausted" or cause == "denied" else "failed"
        # A doubted error may quote the input, so other tasks must not be shown it.
        about = (service, "") if doubted else ("", failure.message)
        turn.last_error = Observation(service, result, order.tenant, *about)
        turn.observed.append(turn.last_error)
    by_default = cause == "unclear" and _key(service) not in _max_waits(turn)
    if not may_wait or (
        is_alone and failing.tries >= LONE_TRIES and (input_at_fault or by_default)
    ):
        return failure
    return _park(turn, call, service, failure, tried=True)


def stopped(turn: AgentTurn, call: str, service: str, message: str) -> Failure | None:
    """Park a call that a breaker has stopped, or return the failure to end it with."""
    reason = turn.breakers.view.reasons.get(service, "")
    failure = Failure("breaker_open", f"{message} {reason}".strip())
    return _park(turn, call, service, failure, tried=False)


def park_if_denied(turn: AgentTurn, service: str) -> bool:
    """Park a model call without making it, if this process's key has just been refused."""
    reason = turn.breakers.recent_denial(service)
    return bool(
        reason and not _park(turn, MODEL, service, Failure("model_rejected", reason), tried=False)
    )


def _park(
    turn: AgentTurn, call: str, service: str, failure: Failure, *, tried: bool
) -> Failure | None:
    failing = turn.state.failing.get(call) or Failing(turn.now)
    since = turn.now
    if failing.parked:
        since = failing.parked.outage.since + turn.breakers.jumps.seconds_since(failing.parked_at)
    until = since + _max_wait(turn, service)
    # A call that was not tried this time keeps the error that it last saw for itself.
    failure = failing.parked.failure if failing.parked and not tried else failure
    if turn.state.halted or (turn.now >= until and not failing.parked):
        return failure
    if turn.now >= until:
        advice = f"It waited {turn.now - since:.0f} s: raise `breaker.max_wait` to wait longer."
        return Failure(failure.code, f"{failure.message} {advice}")
    cooldown = turn.agent.definition.breaker_of(service).cooldown
    pause = min(2.0 ** min(failing.tries, 30), max(cooldown, 2.0 ** (LONE_TRIES - 1)))
    due = turn.now + max(pause, failing.retry_after_seconds) if tried else 0
    if failing.parked and not tried:
        # One replica may wake what another then stops, and they must not pass it back and forth.
        due = turn.now + SHORTEST_PARK_SECONDS
    outage = Outage(turn.agent.name, service, failure.message, since, until)
    turn.record(e.Parked(call, outage, failure, tried))
    fails_step = call == MODEL or turn.state.brief.model is None
    turn.to_router(Wait(call, outage, due, min(cooldown / 2, LONGEST_SPREAD_SECONDS), fails_step))
    return None
