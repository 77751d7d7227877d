"""A task's side of its session: joining, making way, coming back and leaving."""

from msgspec.structs import replace

from callboard.actors.router.session import history
from callboard.actors.router.state import TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts import messages as m
from callboard.contracts import session_messages as s
from callboard.contracts.events import task as e
from callboard.contracts.files import blob_of
from callboard.contracts.routing import session_task


def _session_of(state: TaskState) -> str:
    request = state.opening.request
    assert request.session is not None
    return session_task(request.session, request.tenant)


def _tell(turn: RouterTurn, body: s.SessionMessage) -> None:
    turn.say(m.ROUTER, m.SESSION, body, task=_session_of(turn.state))


def join(turn: RouterTurn, *, trusted: bool) -> None:
    opened = turn.state.opening
    asked = opened.request
    how = asked.after, asked.if_busy, asked.seen_ended
    _tell(turn, s.Enqueue(turn.task, opened.submitter, trusted, *how))


def queued(turn: RouterTurn, notice: s.Queued) -> None:
    state = turn.state
    wants_turn = not state.admitted or bool(state.withheld)
    if wants_turn and not state.decided and notice.serial > state.queued_serial:
        turn.record(e.TaskQueued(notice.behind, notice.serial))


def asked_to_make_way(turn: RouterTurn) -> None:
    if not (turn.state.ended or turn.state.must_make_way):
        turn.record(e.WayRequested())


def readmitted(turn: RouterTurn, notice: s.Readmit) -> None:
    state = turn.state
    if state.is_aside and notice.count == state.yields and not state.ended:
        withheld = state.withheld
        turn.record(e.TaskReadmitted())
        for each in withheld:
            if (assignment := state.assignments.get(each.assignment)) and not assignment.recalled:
                turn.say(assignment.agent, assignment.id, each.body, assignment.hops)


def keep_to_turn(turn: RouterTurn) -> None:
    """End a turn of the router's: step aside if asked, and start nothing while aside."""
    state = turn.state
    if state.is_aside and not state.decided:  # An undo needs no turn.
        _withhold(turn)
    elif state.must_make_way and not (state.is_aside or state.ended) and state.is_suspended():
        turn.record(e.TaskSteppedAside())
        _tell(turn, s.StepAside(turn.task, state.yields, False, dict(state.new_holders)))


def _withhold(turn: RouterTurn) -> None:
    state, was_returning = turn.state, bool(turn.state.withheld)
    said, turn.said = turn.said, []
    for each in said:
        if isinstance(each.body, m.Assign | m.Grant | m.Answer):
            turn.record(e.MessageWithheld(each.step, each.body))
        else:
            turn.said.append(each)
    if state.withheld and not was_returning:
        _tell(turn, s.StepAside(turn.task, state.yields, True, dict(state.new_holders)))


def leave(turn: RouterTurn) -> None:
    state, plan = turn.state, turn.state.opening.plan
    notice = s.Leave(turn.task, 0)
    if plan and (exchange := history.exchange_of(state)):
        turn.copies += [(blob_of(file["ref"]), _session_of(state)) for file in exchange.all_files]
        kept = plan.history, exchange, plan.full_history, plan.summarises, state.new_summary
        notice = s.Leave(turn.task, *kept)
    aside = state.yields if state.is_aside else 0
    after = None if state.admitted else state.opening.request.after
    _tell(turn, replace(notice, holders=dict(state.new_holders), aside=aside, after=after))


def apply_task_queued(state: TaskState, event: e.TaskQueued) -> None:
    state.behind, state.queued_serial = event.behind, event.serial


def apply_way_requested(state: TaskState, event: e.WayRequested) -> None:
    state.must_make_way = True


def apply_task_stepped_aside(state: TaskState, event: e.TaskSteppedAside) -> None:
    state.is_aside, state.must_make_way = True, False
    state.yields += 1


def apply_message_withheld(state: TaskState, event: e.MessageWithheld) -> None:
    state.withheld.append(event)


def apply_task_readmitted(state: TaskState, event: e.TaskReadmitted) -> None:
    state.is_aside, state.withheld, state.behind, state.new_holders = False, [], None, {}
