"""A session's journal: its tasks run one at a time, in order, and see what came before."""

from dataclasses import dataclass, field
from typing import Any

from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts import messages as m
from callboard.contracts.errors import Failure
from callboard.contracts.events.session import SessionJoined, SessionLeft, SessionTurnGiven

STRAGGLER_SECONDS = 10.0
"""How long a task waits for the one submitted before it, if that has not even arrived."""


@dataclass(slots=True)
class SessionState:
    owner: str | None = None
    queue: dict[str, m.Enqueue] = field(default_factory=dict)
    current: str | None = None
    left: set[str] = field(default_factory=set)
    history: tuple[m.Exchange, ...] = ()


class Session(Behaviour[SessionState]):
    def initial(self) -> SessionState:
        return SessionState()

    def evolve(self, state: SessionState, event: Any, time: float) -> None:
        match event:
            case SessionJoined(request):
                state.owner = state.owner or request.submitter
                state.queue[request.task] = request
            case SessionTurnGiven(task):
                del state.queue[task]
                state.current = task
            case SessionLeft(notice):
                state.queue.pop(notice.task, None)
                state.left.add(notice.task)
                if state.current == notice.task:
                    state.current = None
                if notice.exchange:
                    state.history = (*state.history, notice.exchange)[-notice.keep :]

    def decide(self, turn: Turn[SessionState], input: Input) -> None:
        body = input.body if isinstance(input, m.AgentMessage) else None
        if isinstance(body, m.Enqueue) and body.task not in turn.state.left:
            _join(turn, body)
        elif isinstance(body, m.Leave):
            turn.record(SessionLeft(body))
        if body and turn.state.queue and not turn.state.current:
            _give_turn(turn, out_of_patience=isinstance(body, m.Overdue))


def _join(turn: Turn[SessionState], request: m.Enqueue) -> None:
    state = turn.state
    if state.owner not in (None, request.submitter) and not request.trusted:
        turn.record(SessionLeft(m.Leave(request.task, 0)))
        refusal = Failure("forbidden", "That session belongs to someone else. Use another name.")
        turn.say(m.ROUTER, m.TASK, m.Admit(refusal=refusal), task=request.task)
        return
    turn.record(SessionJoined(request))
    if state.current:
        turn.say(m.ROUTER, m.TASK, m.Queued(state.current), task=request.task)


def _give_turn(turn: Turn[SessionState], *, out_of_patience: bool) -> None:
    """Replicas can hear tasks out of order, so each names the one that was submitted before it."""
    state = turn.state
    ready = [r for r in state.queue.values() if r.after is None or r.after in state.left]
    if not ready and out_of_patience:
        waiting = list(state.queue.values())
        ready = [request for request in waiting if request.after not in state.queue] or waiting
    if not ready:
        turn.say(m.WATCHDOG, m.SESSION, m.Alarm(turn.now + STRAGGLER_SECONDS))
        return
    task = ready[0].task
    turn.record(SessionTurnGiven(task))
    turn.say(m.ROUTER, m.TASK, m.Admit(state.history), task=task)
    for waiting_task in state.queue:
        turn.say(m.ROUTER, m.TASK, m.Queued(task), task=waiting_task)
