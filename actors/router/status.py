"""Derives a task's status from the router's state."""

from callboard.actors.router.outages import outages_of
from callboard.actors.router.shares import waits_of
from callboard.actors.router.spending import spent_by
from callboard.actors.router.state import ActionState, TaskState
from callboard.contracts.conversation import ActionOutcome
from callboard.contracts.status import Action, Result, Status, request_digest
from callboard.contracts.versions import FIRST_VERSION


def status_of(state: TaskState, task: str, now: float) -> Status | None:
    if not state.opened:
        return None
    questions = [asked.question for asked in state.questions.values()]
    decided = state.decided if state.ended else None
    cut_short = decided and decided.failure and decided.failure.code in ("cancelled", "deadline")
    result = Result(
        id=task,
        status=decided.status if decided else "waiting" if state.is_waiting() else "running",
        output=state.partial if cut_short else decided and decided.output,
        error=decided.failure if decided else None,
        degraded=[event.note for event in state.degraded],
        actions=[
            Action(
                each.agent, each.request.tool, each.arguments, outcome_of(state, each), each.undo
            )
            for each in state.actions
        ],
        waiting_for=[
            question for question in questions if not (question.advisory or question.signal)
        ],
        usage=state.usage,
        trace_id=state.opened.trace_id,
        citations=list(state.citations),
        outages=outages_of(state) + waits_of(state),
        wakes_at=state.wakes_at,
    )
    request = state.opened.request
    digest, sent = request_digest(request), request.guarded and request.guarded.sent_digest
    return Status(
        version=FIRST_VERSION,
        task=task,
        result=result,
        flow=request.flow,
        submitter=state.opened.submitter,
        request_digest=sent or digest,
        guarded_digest=digest if sent else None,
        opened_at=state.opened_at,
        updated_at=now,
        session=request.session,
        behind=state.behind,
        goes_ahead=bool(state.behind) and (state.is_aside or request.if_busy != "queue"),
        due=min(state.dues(checks=False), default=None),
        checks_at=state.checks_at,
        reviews=[question for question in questions if question.advisory],
        receipts=state.receipts,
        open_assignments=len(state.assignments),
        asked_nothing=not (state.questions or state.closed_questions),
        tenant=request.tenant,
        spent=spent_by(state),
        signals=[question for question in questions if question.signal],
        is_asleep=state.is_asleep(),
        is_undoing=bool(state.decided and state.nodes),
    )


def outcome_of(state: TaskState, action: ActionState) -> ActionOutcome:
    """If its assignment has stopped, an ungranted call is skipped and a running one unknown."""
    assignment = state.assignments.get(action.request.assignment)
    if assignment and assignment.recalled and action.outcome == "requested":
        return "skipped"
    unreported = assignment and (assignment.silent or state.ended)
    return "unknown" if unreported and action.outcome == "running" else action.outcome
