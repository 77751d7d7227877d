"""Sessions: tasks that run one at a time, in order, and see the exchanges before them.

A session has a journal of its own, which works as a lock with a queue. Its tasks talk to it:

    task                       session
    Enqueue           -->      joins the queue
                      <--      Queued, naming the task that holds the turn
                      <--      Admit, with the history: the task may start
    Leave             -->      frees the turn, and adds the task's exchange to the history

The first submitter owns the session. Anyone else is refused, unless they have the `approve` role.

Router replicas can receive tasks out of order, so arrival does not decide who is next. Each
`Enqueue` names the task that was submitted before it, and waits for that task to leave. If the
named task never arrives, an alarm ends the wait after `STRAGGLER_SECONDS`. A task that leaves
before its turn, as when it is cancelled, passes its place to the task behind it.

Telling every task of every turn would cost the square of the queue's length. So only the first few
are told. A longer queue has a status of its own, which names the task that holds the turn.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts import messages as m
from callboard.contracts.errors import Failure
from callboard.contracts.events.session import SessionJoined, SessionLeft, SessionTurnGiven
from callboard.contracts.files import blob_of
from callboard.contracts.status import Result, Status
from callboard.contracts.versions import FIRST_VERSION

STRAGGLER_SECONDS = 10.0
"""How long a task waits for the one submitted before it, if that has not even arrived."""
TOLD_OF_EACH_TURN = 3


@dataclass(slots=True)
class SessionState:
    owner: str | None = None
    queue: dict[str, m.Enqueue] = field(default_factory=dict)
    current: str | None = None
    left: set[str] = field(default_factory=set)
    skipped: dict[str, str | None] = field(default_factory=dict)
    """Tasks that left without a turn, each with the one that it was behind."""
    untold: set[str] = field(default_factory=set)
    """Tasks that joined between two turns, and so have not been told that they are queued."""
    opened_at: float = 0
    idle_since: float = 0
    history: tuple[m.Exchange, ...] = ()

    def ahead_of(self, request: m.Enqueue) -> str | None:
        """Return the task that must end before this one starts, or None."""
        ahead, seen = request.after, set()
        while ahead in self.skipped and ahead not in seen:
            seen.add(ahead)
            ahead = self.skipped[ahead]
        return None if ahead in self.left else ahead


class Session(Behaviour[SessionState]):
    def initial(self) -> SessionState:
        return SessionState()

    def evolve(self, state: SessionState, event: Any, time: float) -> None:
        match event:
            case SessionJoined(request):
                state.owner = state.owner or request.submitter
                state.opened_at = state.opened_at or time
                if not state.current:
                    state.untold.add(request.task)
                if not state.queue:
                    state.idle_since = time
                state.queue[request.task] = request
            case SessionTurnGiven(task):
                del state.queue[task]
                state.current, state.untold = task, set()
            case SessionLeft(notice):
                if queued := state.queue.pop(notice.task, None):
                    state.skipped[notice.task] = queued.after
                state.left.add(notice.task)
                if state.current == notice.task:
                    state.current, state.idle_since = None, time
                if notice.exchange:
                    state.history = (*state.history, notice.exchange)[-notice.keep :]

    def status(self, state: SessionState, task: str, now: float) -> Status | None:
        if len(state.queue) <= TOLD_OF_EACH_TURN:
            return None
        return Status(
            version=FIRST_VERSION,
            task=task,
            result=Result(id=task, status="running"),
            flow="",
            submitter="",
            request_digest="",
            opened_at=state.opened_at,
            updated_at=now,
            behind=state.current,
            is_session=True,
        )

    def status_version(self, state: SessionState, seq: int) -> int:
        # The first release's purge removes a session's journal and leaves its status.
        return int(state.opened_at * 1000) + seq

    def decide(self, turn: Turn[SessionState], input: Input) -> None:
        body = input.body if isinstance(input, m.AgentMessage) else None
        if isinstance(body, m.Enqueue) and body.task not in turn.state.left:
            _join(turn, body)
        elif isinstance(body, m.Leave):
            turn.record(SessionLeft(body))
        if body and turn.state.queue and not turn.state.current:
            _give_turn(turn, rang_for=body.due if isinstance(body, m.Overdue) else 0)


def _join(turn: Turn[SessionState], request: m.Enqueue) -> None:
    state = turn.state
    turn.record(SessionJoined(request))
    if state.owner != request.submitter and not request.trusted:
        turn.record(SessionLeft(m.Leave(request.task, 0)))
        refusal = Failure("forbidden", "That session belongs to someone else. Use another name.")
        turn.say(m.ROUTER, m.TASK, m.Admit(refusal=refusal), task=request.task)
    elif state.current:
        turn.say(m.ROUTER, m.TASK, m.Queued(state.current, turn.seq), task=request.task)


def _give_turn(turn: Turn[SessionState], *, rang_for: float) -> None:
    """Admit the next task, or set an alarm if its predecessor has not arrived."""
    state = turn.state
    waiting, due = state.queue.values(), state.idle_since + STRAGGLER_SECONDS
    ready = list(islice((request for request in waiting if state.ahead_of(request) is None), 1))
    if not ready and rang_for >= due:  # An alarm left from an earlier wait must not end this one.
        ready = [r for r in waiting if state.ahead_of(r) not in state.queue] or list(waiting)
    if not ready:
        turn.say(m.WATCHDOG, m.SESSION, m.Alarm(due))
        return
    task, untold = ready[0].task, state.untold
    turn.record(SessionTurnGiven(task))
    turn.status_changed = True
    turn.copies += [(blob_of(file["ref"]), task) for past in state.history for file in past.files]
    turn.say(m.ROUTER, m.TASK, m.Admit(state.history), task=task)
    told = {*islice(state.queue, TOLD_OF_EACH_TURN), *filter(state.queue.__contains__, untold)}
    for waiting_task in sorted(told):
        turn.say(m.ROUTER, m.TASK, m.Queued(task, turn.seq), task=waiting_task)
