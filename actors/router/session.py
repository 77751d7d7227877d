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

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts import messages as m
from callboard.contracts.errors import Failure
from callboard.contracts.events.session import (
    SessionJoined,
    SessionLeft,
    SessionRestated,
    SessionTurnGiven,
)
from callboard.contracts.files import blob_of
from callboard.contracts.status import LATEST_COPY_SECONDS, Result, Status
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
    authors: tuple[str, ...] = ()
    """The task of each exchange in `history`."""
    erased: dict[str, float] = field(default_factory=dict)
    """The tasks in `left` that have been erased, each with the time."""

    def knows(self, task: str, now: float) -> bool:
        """Whether the task has joined. Once its tombstone may be gone, its id is free again."""
        is_free = now - self.erased.get(task, now) >= LATEST_COPY_SECONDS
        return task == self.current or task in self.queue or (task in self.left and not is_free)

    def ahead_of(self, request: m.Enqueue) -> str | None:
        """Return the task that must end before this one starts, or None."""
        ahead, seen = request.after, set()
        while ahead in self.skipped and ahead not in seen:
            seen.add(ahead)
            ahead = self.skipped[ahead]
        return None if ahead in self.left else ahead


class Session(Behaviour[SessionState]):
    is_erasable = True

    def initial(self) -> SessionState:
        return SessionState()

    def task_to_check(self, task: str, input: Input, entries: int) -> str | None:
        # A session that has begun anew would give an erased task the turn, and never get it back.
        body = input.body if isinstance(input, m.AgentMessage) else None
        if isinstance(body, m.Enqueue) or (isinstance(body, m.Leave) and not entries):
            return body.task
        return None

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
                if state.erased.pop(request.task, None):
                    state.left.discard(request.task)
                    state.skipped.pop(request.task, None)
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
                    state.authors = (*state.authors, notice.task)[-notice.keep :]
            case SessionRestated():
                state.owner, state.current = event.owner, event.current
                state.queue = {request.task: request for request in event.queue}
                state.left, state.skipped = set(event.left), dict(event.skipped)
                state.idle_since, state.erased = event.idle_since, dict(event.erased)
                state.history, state.authors = event.history, event.authors
                state.opened_at = event.opened_at
                state.untold = set() if event.current else set(state.queue)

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
        # An erasure deletes the entries by which the runtime knows a second copy of a message.
        if isinstance(body, m.Enqueue) and not turn.state.knows(body.task, turn.now):
            _join(turn, body)
        elif isinstance(body, m.Leave) and body.task not in turn.state.left:
            held_turn = body.task == turn.state.current
            turn.record(SessionLeft(body if held_turn else m.Leave(body.task, 0)))
        if body and turn.state.queue and not turn.state.current:
            give_turn(turn, rang_for=body.due if isinstance(body, m.Overdue) else 0)


def _join(turn: Turn[SessionState], request: m.Enqueue) -> None:
    state = turn.state
    turn.record(SessionJoined(request))
    if state.owner != request.submitter and not request.trusted:
        turn.record(SessionLeft(m.Leave(request.task, 0)))
        refusal = Failure("forbidden", "That session belongs to someone else. Use another name.")
        turn.say(m.ROUTER, m.TASK, m.Admit(refusal=refusal), task=request.task)
    elif state.current:
        turn.say(m.ROUTER, m.TASK, m.Queued(state.current, turn.seq), task=request.task)


def give_turn(turn: Turn[SessionState], *, rang_for: float) -> None:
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
    admit(turn, task, {*islice(state.queue, TOLD_OF_EACH_TURN), *(untold & state.queue.keys())})


def admit(turn: Turn[SessionState], task: str, told: Iterable[str]) -> None:
    """`told` are the queued tasks that are to hear who holds the turn."""
    state, turn.status_changed = turn.state, True
    turn.copies += [(blob_of(file["ref"]), task) for past in state.history for file in past.files]
    turn.say(m.ROUTER, m.TASK, m.Admit(state.history), task=task)
    for waiting_task in sorted(told):
        turn.say(m.ROUTER, m.TASK, m.Queued(task, turn.seq), task=waiting_task)
