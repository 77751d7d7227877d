"""Validates a person's decision, and passes it to the step that asked."""

from msgspec import UNSET

from callboard.actors.router.state import TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.decisions import EDIT_AFTER_APPROVAL, objection
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.files import blobs_of, marks_for
from callboard.contracts.messages import AgentMessage, Decide
from callboard.contracts.tenants import has_role


def decided(turn: RouterTurn, message: AgentMessage, decision: Decide) -> None:
    asked, by = turn.state.questions.get(decision.question), message.sender
    opened = turn.state.opened
    if opened and not has_role(turn.roles(by), "approve", opened.request.tenant):
        turn.record(e.RequestApplied(message.id, Failure("forbidden", "This is not your task.")))
        return
    refusal = _refusal(turn.state, asked, decision, message.time)
    turn.record(e.RequestApplied(message.id, refusal))
    if refusal or not asked:
        return
    files = decision.files
    turn.record(e.QuestionClosed(decision.question, decision.decision, by, decision.reason, files))
    turn.uses += blobs_of(files)
    if not asked.question.advisory:
        node = turn.node(asked.step)
        turn.defer(node, lambda: node.decided(turn, asked, decision, by))


def _refusal(
    state: TaskState, asked: e.QuestionAsked | None, decision: Decide, sent_at: float
) -> Failure | None:
    if asked is None and decision.question not in state.closed_questions:
        return Failure("not_asked", "The task has not asked that question, so nothing was decided.")
    if asked is None:
        return Failure(
            "already_decided",
            "That question has been decided or withdrawn. The first decision stands.",
        )
    if asked.question.expires_at and sent_at > asked.question.expires_at:
        # An expired question is still open if no actor was running to ring its alarm.
        return Failure("already_decided", "That question timed out before this decision was made.")
    edited = decision.decision == "approve" and decision.value is not UNSET
    if asked.purpose == "approval" and edited and state.action(asked).approvals:
        # A question that an earlier release asked does not name them.
        return Failure("bad_decision", EDIT_AFTER_APPROVAL)
    return objection(asked.question, decision)


def apply_question_asked(state: TaskState, event: e.QuestionAsked) -> None:
    state.questions[event.question.id] = event
    if not event.question.advisory:
        state.nodes[event.step].questions[event.question.id] = None


def apply_question_closed(state: TaskState, event: e.QuestionClosed) -> None:
    asked = state.questions.pop(event.question)
    state.closed_questions.add(event.question)
    if (asked.purpose, event.decision) == ("unknown_outcome", "reject") and asked.call:
        state.action(asked).is_given_up = True
    state.decided_files += event.files
    state.validated |= marks_for(event.files)
    if not asked.question.advisory:
        del state.nodes[asked.step].questions[event.question]
