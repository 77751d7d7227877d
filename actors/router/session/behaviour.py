"""A session's behaviour: who may join it, and when its journal gets a checkpoint."""

from typing import Any

from msgspec.structs import replace

from callboard.actors.router.session import turns
from callboard.actors.router.session.state import SessionState, evolve
from callboard.actors.runtime.turn import Behaviour, Input
from callboard.contracts import session_messages as s
from callboard.contracts.errors import Failure
from callboard.contracts.events import session as e
from callboard.contracts.messages import AgentMessage, Overdue
from callboard.contracts.status import SESSION_BUSY, Result, Status
from callboard.contracts.versions import FIRST_VERSION

CHECKPOINT_JOINS = 8
"""A router that is new to a session reads up to twice this many turns of its journal."""
REMEMBERED_TASKS = 32
_NOT_YOURS = Failure("forbidden", "That session belongs to someone else. Use another name.")


class Session(Behaviour[SessionState]):
    is_erasable = has_checkpoints = True
    evolve = staticmethod(evolve)

    def initial(self) -> SessionState:
        return SessionState()

    def is_checkpoint(self, event: Any) -> bool:
        return isinstance(event, e.SessionJoined) and event.checkpoint is not None

    def task_to_check(self, task: str, input: Input, entries: int) -> str | None:
        # A session that has begun anew would give an erased task the turn, and never get it back.
        body = input.body if isinstance(input, AgentMessage) else None
        if isinstance(body, s.Enqueue) or (isinstance(body, s.Leave) and not entries):
            return body.task
        return None

    def retraction(self, input: Input) -> AgentMessage | None:
        if isinstance(input, AgentMessage) and isinstance(input.body, s.Enqueue):
            return replace(input, id=f"{input.id}.left", body=s.Leave(input.body.task, 0))
        return None

    def has_forgotten(self, state: SessionState) -> bool:
        return state.has_forgotten

    def status(self, state: SessionState, task: str, now: float) -> Status | None:
        # A client that wants to know if the session is busy looks at the newest task, or here.
        is_hidden = state.in_front and state.newest not in state.members
        if len(state.queue) <= turns.TOLD_OF_EACH_TURN and not is_hidden:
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
            behind=state.in_front,
            is_session=True,
        )

    def status_version(self, state: SessionState, seq: int) -> int:
        # The first release's purge removes a session's journal and leaves its status.
        return int(state.opened_at * 1000) + seq

    def decide(self, turn: turns.SessionTurn, input: Input) -> None:
        state = turn.state
        # Erasures and checkpoints drop the entries by which the runtime knows a second copy.
        match body := input.body if isinstance(input, AgentMessage) else None:
            case s.Enqueue() if not state.knows(body.task, turn.now):
                _join(turn, body)
            case s.Enqueue() if body.task not in state.members and state.has_forgotten:
                # Its task has not ended, so it has missed a refusal.
                turns.tell(turn, body.task, s.Admit(refusal=_refusal(state, body) or SESSION_BUSY))
            case s.StepAside() if _is_news(state, body):
                turn.record(e.SessionSteppedAside(body))
                if state.current:
                    turns.tell_who_is_ahead(turn, ())
            case s.Leave() if body.task not in state.left:
                _leave(turn, body)
        if isinstance(body, s.Enqueue | s.Leave):
            turns.interrupt(turn)
        if body:
            turns.advance(turn, rang_for=body.due if isinstance(body, Overdue) else 0)
        if body and state.is_restated and not turn.events:
            # Its first copy's entry may be gone, with messages that a crash kept from being sent.
            turns.repeat_messages(turn)


def _join(turn: turns.SessionTurn, request: s.Enqueue) -> None:
    state, refusal = turn.state, _refusal(turn.state, request)
    turn.record(e.SessionJoined(request, _checkpoint_if_due(state, request)))
    if refusal:
        _leave(turn, s.Leave(request.task, 0))
        turns.tell(turn, request.task, s.Admit(refusal=refusal))
        return
    if state.current or (state.in_front and request.if_busy != "overtake"):
        turns.tell(turn, request.task, s.Queued(state.in_front or "", turn.seq))


def _refusal(state: SessionState, request: s.Enqueue) -> Failure | None:
    if state.owner not in (None, request.submitter) and not request.trusted:
        return _NOT_YOURS
    if request.if_busy == "reject":
        # A task's result can reach its client before its `Leave` gets here.
        unfinished = {*state.members, state.ahead_of(request)} - {None, *request.seen_ended}
        # Later tasks can get here first, too.
        is_busy = any(not turns.is_behind(state, task, request) for task in unfinished)
        return SESSION_BUSY if is_busy else None
    return None


def _leave(turn: turns.SessionTurn, notice: s.Leave) -> None:
    state = turn.state
    has_started = notice.task == state.current or notice.task in state.aside
    counts = has_started or (notice.task in state.queue and notice.keep_any)
    if notice.summary and notice.summary.serial != (state.summary and state.summary.serial):
        notice = replace(notice, summary=None)  # It is void, and may tell of an erased turn.
    turn.record(e.SessionLeft(notice if counts else s.Leave(notice.task, 0, after=notice.after)))
    turn.status_changed |= not has_started or bool(state.in_front)


def _is_news(state: SessionState, notice: s.StepAside) -> bool:
    if notice.task == state.current:
        return notice.count > state.yields.get(notice.task, 0)
    return (
        notice.returning
        and state.aside.get(notice.task) is False
        and notice.count == state.yields[notice.task]
    )


def _checkpoint_if_due(state: SessionState, request: s.Enqueue) -> e.SessionSnapshot | None:
    """Only while no task waits to hear from the session, as earlier entries are not sent again."""
    if state.joins < CHECKPOINT_JOINS or state.current or state.queue:
        return None
    kept = {*list(state.left)[-REMEMBERED_TASKS:], *state.authors, *state.erased}
    kept |= {each.after for each in (*state.members.values(), request) if each.after}
    return replace(
        state.snapshot(e.SessionSnapshot),
        left=tuple(task for task in state.left if task in kept),
        skipped={task: state.first_unfinished(task) for task in state.skipped if task in kept},
        has_forgotten=True,
    )
