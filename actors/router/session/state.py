"""What the router knows about a session, and how events change that."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from callboard.contracts.conversation import Exchange, Summary
from callboard.contracts.events import session as e
from callboard.contracts.session_messages import Enqueue, Leave
from callboard.contracts.status import LATEST_COPY_SECONDS

MOST_EXTRA_PENDING = 20
"""While summaries fail, this many more turns are kept for them. Older ones are dropped."""
S = TypeVar("S", bound=e.SessionSnapshot)


@dataclass(slots=True)
class SessionState:
    owner: str | None = None
    members: dict[str, Enqueue] = field(default_factory=dict)
    """The tasks that have not left, in order of joining. Each is queued, current or aside."""
    queue: dict[str, Enqueue] = field(default_factory=dict)
    pushing: dict[str, Enqueue] = field(default_factory=dict)
    """Those in the queue that would interrupt or overtake."""
    current: str | None = None
    asked_to_make_way: bool = False
    aside: dict[str, bool] = field(default_factory=dict)
    """The tasks that have given up the turn, and whether each wants it back."""
    yields: dict[str, int] = field(default_factory=dict)
    """How often each member has given it up."""
    interrupted: set[str] = field(default_factory=set)
    left: dict[str, None] = field(default_factory=dict)
    has_forgotten: bool = False
    """A checkpoint has dropped older tasks from `left`, or an erasure the entries about them."""
    is_restated: bool = False
    """An erasure has cut the journal since the last checkpoint."""
    skipped: dict[str, str | None] = field(default_factory=dict)
    """Tasks that left out of order, each with the one that it was behind."""
    untold: set[str] = field(default_factory=set)
    """Tasks that joined between two turns, and so have not been told that they are queued."""
    opened_at: float = 0
    idle_since: float = 0
    history: tuple[Exchange, ...] = ()
    authors: tuple[str, ...] = ()
    """The task of each exchange in `history`."""
    summary: Summary | None = None
    holders: dict[str, str] = field(default_factory=dict)
    erased: dict[str, float] = field(default_factory=dict)
    """The tasks in `left` that have been erased, each with the time."""
    joins: int = 0
    """How many tasks have joined since the last checkpoint."""
    newest: str | None = None
    """The last to join."""

    def knows(self, task: str, now: float) -> bool:
        """Whether the task has joined. Once its tombstone may be gone, its id is free again."""
        is_free = now - self.erased.get(task, now) >= LATEST_COPY_SECONDS
        return task in self.members or (task in self.left and not is_free)

    def ahead_of(self, request: Enqueue) -> str | None:
        """Return the task that must end before this one starts, or None."""
        return self.first_unfinished(request.after)

    def first_unfinished(self, task: str | None) -> str | None:
        """Return this task if it has not left, or else the one to which it passed its place."""
        ahead, seen = task, set()
        while ahead in self.skipped and ahead not in seen:
            seen.add(ahead)
            ahead = self.skipped[ahead]
        return None if ahead in self.left else ahead

    @property
    def in_front(self) -> str | None:
        """The task that the queue is waiting for."""
        return self.current or next(iter(self.aside), None)

    def snapshot(self, kind: type[S]) -> S:
        return kind(
            owner=self.owner,
            members=tuple(self.members.values()),
            current=self.current,
            asked_to_make_way=self.asked_to_make_way,
            aside=dict(self.aside),
            yields=dict(self.yields),
            interrupted=tuple(sorted(self.interrupted)),
            left=tuple(self.left),
            skipped=dict(self.skipped),
            idle_since=self.idle_since,
            history=self.history,
            authors=self.authors,
            summary=self.summary,
            holders=dict(self.holders),
            erased=dict(self.erased),
            opened_at=self.opened_at,
            has_forgotten=self.has_forgotten,
        )


def evolve(state: SessionState, event: Any, time: float) -> None:
    match event:
        case e.SessionJoined(request, checkpoint):
            if checkpoint:
                _restore(state, checkpoint)
            _joined(state, request, time)
        case e.SessionTurnGiven(task):
            _dequeue(state, task)
            state.aside.pop(task, None)
            state.current, state.untold, state.asked_to_make_way = task, set(), False
        case e.SessionWayAsked():
            state.asked_to_make_way = True
        case e.SessionSteppedAside(notice):
            state.aside[notice.task], state.yields[notice.task] = notice.returning, notice.count
            if notice.task == state.current:
                state.holders |= notice.holders
            _free_turn(state, notice.task, time)
        case e.SessionInterrupted(tasks):
            state.interrupted.update(tasks)
        case e.SessionLeft(notice):
            _left(state, notice, time)
        case e.SessionRestated():
            _restore(state, event)


def _joined(state: SessionState, request: Enqueue, time: float) -> None:
    state.owner = state.owner or request.submitter
    state.opened_at, state.newest = state.opened_at or time, request.task
    state.joins += 1
    if not state.in_front:
        state.untold.add(request.task)
    if not state.queue:
        state.idle_since = time
    state.members[request.task] = request
    _enqueue(state, request)
    if state.erased.pop(request.task, None):
        state.left.pop(request.task, None)
        state.skipped.pop(request.task, None)


def _enqueue(state: SessionState, request: Enqueue) -> None:
    state.queue[request.task] = request
    if request.if_busy in ("interrupt", "overtake"):
        state.pushing[request.task] = request


def _dequeue(state: SessionState, task: str) -> bool:
    state.pushing.pop(task, None)
    return state.queue.pop(task, None) is not None


def _free_turn(state: SessionState, task: str, time: float) -> None:
    if state.current == task:
        state.current, state.idle_since, state.asked_to_make_way = None, time, False


def _left(state: SessionState, notice: Leave, time: float) -> None:
    task = notice.task
    request, was_queued = state.members.pop(task, None), _dequeue(state, task)
    ahead = state.first_unfinished(request.after if request else notice.after)
    if ((was_queued or not request) and ahead) or ahead in state.members:
        state.skipped[task] = ahead
    state.left[task] = None
    state.aside.pop(task, None)
    if state.yields.pop(task, 0) != notice.aside or not notice.aside:
        state.holders |= notice.holders
    state.interrupted.discard(task)
    _free_turn(state, task, time)
    if notice.exchange:
        _remember(state, notice, notice.exchange)


def _remember(state: SessionState, notice: Leave, exchange: Exchange) -> None:
    turns = [*zip(state.authors, state.history, strict=True), (notice.task, exchange)]
    state.summary = _summary_after(state, notice) if notice.summarises else None
    newest = max(notice.keep_any, state.summary.pending if state.summary else 0)
    completed = [at for at, (_, each) in enumerate(turns) if each.error is None]
    kept = {*completed[::-1][: notice.keep], *range(len(turns))[::-1][:newest]}
    state.authors = tuple(turns[at][0] for at in sorted(kept))
    state.history = tuple(turns[at][1] for at in sorted(kept))


def _summary_after(state: SessionState, notice: Leave) -> Summary:
    summary, new = state.summary or Summary(pending=len(state.history)), notice.summary
    # Otherwise another task's summary got here first, or an erasure has voided this one.
    if new and new.serial == summary.serial:
        summary = replace(new, pending=summary.pending - new.pending, serial=new.serial + 1)
    if summary.pending >= notice.keep_any + MOST_EXTRA_PENDING:
        return replace(summary, serial=summary.serial + 1)
    return replace(summary, pending=summary.pending + 1)


def _restore(state: SessionState, saved: e.SessionSnapshot) -> None:
    state.owner, state.current, state.opened_at = saved.owner, saved.current, saved.opened_at
    state.members = {request.task: request for request in saved.members}
    state.queue, state.pushing, state.aside = {}, {}, dict(saved.aside)
    for request in saved.members:
        if request.task != saved.current and request.task not in saved.aside:
            _enqueue(state, request)
    state.asked_to_make_way, state.yields = saved.asked_to_make_way, dict(saved.yields)
    state.interrupted, state.has_forgotten = set(saved.interrupted), saved.has_forgotten
    state.left, state.skipped = dict.fromkeys(saved.left), dict(saved.skipped)
    state.idle_since, state.erased = saved.idle_since, dict(saved.erased)
    state.history, state.authors = saved.history, saved.authors
    state.summary, state.holders = saved.summary, dict(saved.holders)
    state.untold = set() if state.in_front else set(state.queue)
    state.joins, state.newest = 0, None
    state.is_restated = isinstance(saved, e.SessionRestated)
