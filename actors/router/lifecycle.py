"""How a task opens, takes its turn in a session, is cancelled and ends."""

from collections.abc import Mapping

from callboard.actors.router.budget import TASK_POOL
from callboard.actors.router.state import Pool, TaskState, evolve
from callboard.actors.router.step_ids import ROOT
from callboard.actors.router.turn import RouterTurn
from callboard.contracts import messages as m
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.plan import Plan
from callboard.contracts.routing import session_task
from callboard.contracts.status import request_digest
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
    plan, trusted = plans.get(request.flow), "approve" in turn.roles(sender)
    turn.record(e.TaskOpened(request, sender, message.trace_id, plan, message.parent_id))
    if plan is None:
        hint = suggestion(request.flow, plans)
        stop(
            turn,
            "failed",
            Failure("unknown_flow", f"There is no flow {request.flow[:64]!r}. {hint}"),
        )
    elif request.fork and not trusted:
        stop(
            turn,
            "failed",
            Failure("forbidden", "A fork can skip a gate, so it needs the `approve` role."),
        )
    elif early := next((c for c in state.cancels if c.trusted or c.by == sender), None):
        stop(turn, "cancelled", _cancellation(early))
    elif request.session is None:
        admitted(turn, m.Admit())
    else:
        ticket = m.Enqueue(turn.task, sender, trusted, request.after)
        turn.say(m.ROUTER, m.SESSION, ticket, task=session_task(request.session))


def admitted(turn: RouterTurn, notice: m.Admit) -> None:
    if turn.state.decided or turn.state.admitted:
        return
    if notice.refusal:
        stop(turn, "failed", notice.refusal)
        return
    turn.record(e.TaskAdmitted(notice.history))
    turn.begin(None, turn.state.plan.root, 0, turn.state.opening.request.input)


def cancelled(turn: RouterTurn, message: m.AgentMessage, request: m.Cancel) -> None:
    opened, sender = turn.state.opened, message.sender
    event = e.CancelRequested(sender, "approve" in turn.roles(sender), request.reason)
    if opened and not event.trusted and sender != opened.submitter:
        turn.record(e.RequestApplied(message.id, Failure("forbidden", "This is not your task.")))
        return
    turn.record(e.RequestApplied(message.id))
    if not turn.state.decided:
        turn.record(event)
        if opened:
            stop(turn, "cancelled", _cancellation(event))


def _cancellation(event: e.CancelRequested) -> Failure:
    return Failure("cancelled", f"Cancelled by {event.by}. {event.reason}".strip())


def stop(turn: RouterTurn, status: m.Ending, failure: Failure) -> None:
    """Ends the task from outside its flow."""
    if root := turn.state.nodes.get(ROOT):
        turn.cancel(root)
    if not turn.state.decided:
        turn.record(e.TaskDecided(status, failure=failure))


def known_flow(state: TaskState) -> str | None:
    """None if the team has no such flow: the name is then any text that a submitter chose."""
    return state.opening.request.flow if state.opening.plan else None


def end_if_ready(turn: RouterTurn, *, tracing: bool) -> None:
    state = turn.state
    if not state.decided or state.ended:
        return
    reporting = any(not assignment.silent for assignment in state.assignments.values())
    if reporting and turn.now < state.decided_at + GRACE_SECONDS:
        return
    turn.record(e.TaskEnded(state.decided.status))
    request, plan = state.opening.request, state.opening.plan
    if request.session is not None:
        keep = plan.history if plan and state.decided.status == "completed" else 0
        exchange = (
            m.Exchange(request.input, state.decided.output, state.untrusted) if keep else None
        )
        notice = m.Leave(turn.task, keep, exchange)
        turn.say(m.ROUTER, m.SESSION, notice, task=session_task(request.session))
    if tracing:
        turn.say(m.WATCHDOG, m.TASK, m.ExportTrace())


@evolve.on(e.TaskOpened)
def _opened(state: TaskState, event: e.TaskOpened, time: float) -> None:
    state.opened, state.opened_at = event, time
    if fork := event.request.fork:
        state.untrusted, state.validated = fork.untrusted, dict(fork.validated)
    if event.plan and event.plan.budget:
        state.pool = Pool(TASK_POOL, event.plan.budget)


@evolve.on(e.TaskQueued)
def _queued(state: TaskState, event: e.TaskQueued, time: float) -> None:
    state.behind, state.queued_serial = event.behind, event.serial


@evolve.on(e.TaskAdmitted)
def _admitted(state: TaskState, event: e.TaskAdmitted, time: float) -> None:
    state.admitted, state.behind = True, None
    state.history = event.history + state.opening.request.history


@evolve.on(e.CancelRequested)
def _cancel_requested(state: TaskState, event: e.CancelRequested, time: float) -> None:
    state.cancels.append(event)


@evolve.on(e.TaskDecided)
def _decided(state: TaskState, event: e.TaskDecided, time: float) -> None:
    state.decided, state.decided_at, state.behind = event, time, None


@evolve.on(e.TaskEnded)
def _ended(state: TaskState, event: e.TaskEnded, time: float) -> None:
    state.ended = True


@evolve.on(e.RequestApplied)
def _applied(state: TaskState, event: e.RequestApplied, time: float) -> None:
    state.receipts[event.message] = event.refusal
