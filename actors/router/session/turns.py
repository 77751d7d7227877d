"""Decides which of a session's tasks has the turn, and tells them."""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from callboard.actors.router.session.state import SessionState
from callboard.actors.runtime.turn import Turn
from callboard.contracts import session_messages as s
from callboard.contracts.events import session as e
from callboard.contracts.files import blob_of
from callboard.contracts.messages import ROUTER, SESSION, TASK, WATCHDOG, Alarm

STRAGGLER_SECONDS = 10.0
"""How long a task waits for the one submitted before it, if that has not even arrived."""
TOLD_OF_EACH_TURN = 3
SessionTurn = Turn[SessionState]


def tell(turn: SessionTurn, task: str, body: s.SessionMessage) -> None:
    turn.say(ROUTER, TASK, body, task=task)


def advance(turn: SessionTurn, *, rang_for: float = 0) -> None:
    """Give the turn if it is free, and ask for it if a task may not be kept waiting."""
    state = turn.state
    if not state.current and (state.queue or state.aside):
        _give_turn(turn, rang_for)
    overtaking = (each.if_busy == "overtake" for each in state.pushing.values())
    is_wanted = any(state.aside.values()) or any(overtaking)
    if state.current and is_wanted and not state.asked_to_make_way:
        turn.record(e.SessionWayAsked())
        tell(turn, state.current, s.MakeWay())


def _give_turn(turn: SessionTurn, rang_for: float) -> None:
    state = turn.state
    task = next(
        (t for t, wants in state.aside.items() if wants and t not in state.interrupted), None
    )
    task = task or next((each.task for each in _free(state) if _is_next(state, each)), None)
    stragglers = [] if task else [each for each in _free(state) if _awaits_a_straggler(state, each)]
    # An alarm that is left from an earlier wait must not end this one.
    if stragglers and rang_for < (due := state.idle_since + STRAGGLER_SECONDS):
        turn.say(WATCHDOG, SESSION, Alarm(due))
    elif stragglers:
        first = (each for each in stragglers if state.ahead_of(each) not in state.members)
        task = next(first, stragglers[0]).task
    untold = state.untold
    if task:
        turn.record(e.SessionTurnGiven(task))
        admit(turn, task)
    if turn.events:
        first_few = islice(state.queue, TOLD_OF_EACH_TURN)
        tell_who_is_ahead(turn, {*first_few, *(untold & state.queue.keys())})


def _free(state: SessionState) -> Iterator[s.Enqueue]:
    """Yield the queued tasks that no task which has stepped aside is holding up."""
    if not state.aside:
        yield from state.queue.values()
        return
    earlier = takewhile(lambda each: each.task not in state.aside, state.members.values())
    yield from (each for each in earlier if each.task in state.queue)
    yield from (each for each in state.pushing.values() if each.if_busy == "overtake")


def _is_next(state: SessionState, request: s.Enqueue) -> bool:
    if state.ahead_of(request) is None:
        return True
    if request.if_busy != "overtake" or not state.aside:
        return False
    for ahead in _before(state, request):
        if ahead in state.aside:
            return True
        if ahead not in state.queue or ahead in state.pushing:
            return False
    return True


def _awaits_a_straggler(state: SessionState, request: s.Enqueue) -> bool:
    """Whether no task that has started is ahead of it, but only one that has not arrived."""
    return (
        not any(ahead in state.aside for ahead in _before(state, request)) if state.aside else True
    )


def _before(state: SessionState, request: s.Enqueue) -> Iterator[str]:
    """Yield the unfinished tasks that were submitted before this one, the latest first."""
    seen, ahead = {request.task}, state.ahead_of(request)
    while ahead and ahead not in seen:
        yield ahead
        seen.add(ahead)
        ahead = state.ahead_of(state.members[ahead]) if ahead in state.members else None


def is_behind(state: SessionState, task: str | None, request: s.Enqueue) -> bool:
    """Whether the task is queued, and was submitted after this request."""
    return task in state.queue and request.task in _before(state, state.queue[task])


def _interrupted_by(state: SessionState, request: s.Enqueue) -> Iterator[str]:
    """Yield the tasks submitted before this one, and those that raced with them and joined first.

    One that is behind some other task which has yet to arrive may have been submitted later.
    """
    earlier = dict.fromkeys(_before(state, request))
    yield from earlier
    for each in takewhile(lambda each: each.task != request.task, state.members.values()):
        if each.task not in earlier and each.task not in state.interrupted:
            between = takewhile(lambda task: task not in earlier, _before(state, each))
            if all(task in state.members and task != request.task for task in between):
                yield each.task


def interrupt(turn: SessionTurn) -> None:
    """Interrupt whatever is now known to be ahead of an interrupting task."""
    state, victims = turn.state, dict[str, None]()
    for each in state.pushing.values():
        if each.if_busy == "interrupt" and each.task in state.interrupted:
            # It has lost its races, but a task that was submitted before it can still arrive.
            for task in takewhile(lambda task: task not in victims, _before(state, each)):
                victims[task] = None
        elif each.if_busy == "interrupt":
            victims.update(dict.fromkeys(_interrupted_by(state, each)))
    if new := tuple(t for t in victims if t in state.members and t not in state.interrupted):
        turn.record(e.SessionInterrupted(new))
        for task in new:
            if task not in state.queue:
                tell(turn, task, s.Interrupt())


def admit(turn: SessionTurn, task: str) -> None:
    state = turn.state
    if task in state.interrupted:
        tell(turn, task, s.Interrupt())
    elif task in state.yields:
        tell(turn, task, s.Readmit(state.yields[task]))
    else:
        turn.copies += [(blob_of(f["ref"]), task) for past in state.history for f in past.all_files]
        tell(turn, task, s.Admit(state.history, None, state.summary, dict(state.holders)))


def tell_who_is_ahead(turn: SessionTurn, tasks: Iterable[str]) -> None:
    state = turn.state
    if ahead := state.in_front:
        turn.status_changed = True
        returning = {task for task, wants in state.aside.items() if wants} - {ahead}
        for task in sorted({*tasks, *returning}):
            tell(turn, task, s.Queued(ahead, turn.seq))


def repeat_messages(turn: SessionTurn) -> None:
    """Say again all that the tasks may have missed, since an erasure cuts the journal."""
    state = turn.state
    for task in sorted(state.interrupted & state.aside.keys()):
        tell(turn, task, s.Interrupt())
    if state.current:
        admit(turn, state.current)
        if state.asked_to_make_way:
            tell(turn, state.current, s.MakeWay())
        tell_who_is_ahead(turn, state.queue)
