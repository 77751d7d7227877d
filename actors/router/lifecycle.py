"""Opens a task, queues it in its session, cancels it and ends it."""

from collections.abc import Mapping
from functools import reduce

from callboard.actors.router import signals
from callboard.actors.router.budget import TASK_POOL
from callboard.actors.router.session import membership
from callboard.actors.router.state import Pool, TaskState
from callboard.actors.router.step_ids import ROOT
from callboard.actors.router.turn import RouterTurn
from callboard.contracts import messages as m
from callboard.contracts.base import Json
from callboard.contracts.conversation import Ending, Exchange
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.files import blobs_of, files_in, marks_for
from callboard.contracts.plan import Plan
from callboard.contracts.session_messages import Admit
from callboard.contracts.status import request_digest
from callboard.contracts.tenants import has_role
from callboard.contracts.usage import Amount
from callboard.contracts.values import suggestion

GRACE_SECONDS = 5.0
"""How long a task's end waits for its recalled assignments. Later reports update its status."""


def submitted(
    turn: RouterTurn, message: m.AgentMessage, request: m.Submit, plans: Mapping[str, Plan]
) -> None:
    state, sender = turn.state, message.sender
    if state.opened:
        same = request_digest(request) == request_digest(state.opened.request)
        conflict = Failure("id_conflict", "This id belongs to a task with another input.")
        turn.record(e.RequestApplied(message.id, None if same else conflict))
        return
    plan, trusted = plans.get(request.flow), has_role(turn.roles(sender), "approve", request.tenant)
    turn.record(e.TaskOpened(request, sender, message.trace_id, plan, message.parent_id))
    signals.drop_forbidden(turn)
    kept = [each.output for each in request.fork.kept.values()] if request.fork else []
    _keep_in_record(turn, [*request.files, *files_in(kept, state.validated)], request.history)
    if plan is None:
        cause = f"There is no flow {request.flow[:64]!r}. {suggestion(request.flow, plans)}"
        stop(turn, "failed", Failure("unknown_flow", cause))
    elif request.guarded and request.guarded.refusal:
        stop(turn, "failed", request.guarded.refusal)
    elif request.fork and not trusted:
        stop(
            turn,
            "failed",
            Failure("forbidden", "A fork can skip a gate, so it needs the `approve` role."),
        )
    elif early := next((c for c in state.cancels if _holds_once_opened(turn, c)), None):
        stop(turn, "cancelled", _cancellation(early))
    elif request.session is None:
        admitted(turn, Admit())
    else:
        membership.join(turn, trusted=trusted)


def _keep_in_record(turn: RouterTurn, files: list[Json], history: tuple[Exchange, ...]) -> None:
    files += [file for past in history for file in past.all_files]
    turn.uses += blobs_of(files)


def admitted(turn: RouterTurn, notice: Admit) -> None:
    if turn.state.decided or turn.state.admitted:
        return
    if notice.refusal:
        stop(turn, "failed", notice.refusal)
    else:
        turn.record(e.TaskAdmitted(notice.history, notice.summary, notice.holders))
        _keep_in_record(turn, [], notice.history)
        turn.begin(None, turn.state.plan.root, 0, turn.state.opening.request.input)


def cancelled(turn: RouterTurn, message: m.AgentMessage, request: m.Cancel) -> None:
    opened, sender = turn.state.opened, message.sender
    tenant = opened.request.tenant if opened else None
    event = e.CancelRequested(
        sender, has_role(turn.roles(sender), "approve", tenant), request.reason
    )
    if opened and not turn.may_steer(sender):
        turn.record(e.RequestApplied(message.id, Failure("forbidden", "This is not your task.")))
        return
    turn.record(e.RequestApplied(message.id))
    if not turn.state.decided:
        turn.record(event)
        if opened:
            stop(turn, "cancelled", _cancellation(event))


def interrupted(turn: RouterTurn) -> None:
    if not turn.state.decided:
        stop(turn, "cancelled", Failure("cancelled", "Interrupted by a later task of its session."))


def _holds_once_opened(turn: RouterTurn, early: e.CancelRequested) -> bool:
    """A cancel can overtake its task, before anyone knows whose that is."""
    return early.trusted or turn.may_steer(early.by)


def _cancellation(event: e.CancelRequested) -> Failure:
    return Failure("cancelled", f"Cancelled by {event.by}. {event.reason}".strip())


def stop(turn: RouterTurn, status: Ending, failure: Failure) -> None:
    """Cancel the flow, and decide the task with this status."""
    if ROOT in turn.state.nodes:
        turn.cancel(turn.node(ROOT))
    if not turn.state.decided:
        turn.record(e.TaskDecided(status, failure=failure))


def end_if_ready(turn: RouterTurn, *, tracing: bool) -> None:
    state = turn.state
    if not state.decided or state.ended:
        return
    reporting = any(not assignment.silent for assignment in state.assignments.values())
    if reporting and turn.now < state.decided_at + GRACE_SECONDS:
        return
    signals.note_unused(turn)
    turn.record(e.TaskEnded(state.decided.status))
    if state.opening.request.session is not None:
        membership.leave(turn)
    if tracing:
        turn.say(m.WATCHDOG, m.TASK, m.ExportTrace())


def apply_task_opened(state: TaskState, event: e.TaskOpened) -> None:
    state.opened, state.opened_at = event, state.updated_at
    if fork := event.request.fork:
        state.untrusted, state.validated = fork.untrusted, dict(fork.validated)
        state.citations = dict.fromkeys(fork.citations)
    state.validated |= marks_for(event.request.files)
    if limits := [
        each for each in (event.plan and event.plan.budget, event.request.budget) if each
    ]:
        state.pool = Pool(TASK_POOL, reduce(Amount.at_most, limits))


def apply_task_admitted(state: TaskState, event: e.TaskAdmitted) -> None:
    state.admitted, state.behind = True, None
    state.session_history, state.summary, state.holders = (
        event.history,
        event.summary,
        event.holders,
    )
    state.validated |= marks_for(file for past in state.history for file in past.all_files)


def apply_cancel_requested(state: TaskState, event: e.CancelRequested) -> None:
    state.cancels.append(event)


def apply_task_decided(state: TaskState, event: e.TaskDecided) -> None:
    state.decided, state.decided_at, state.behind = event, state.updated_at, None


def apply_task_ended(state: TaskState, event: e.TaskEnded) -> None:
    state.ended = True


def apply_request_applied(state: TaskState, event: e.RequestApplied) -> None:
    state.receipts[event.message] = event.refusal
