"""Grants: the router's permission for an agent to make one tool call.

A call that needs a grant is an action. The agent sends `RequestAction`, and may run the tool
only after it receives `Grant`. The grant is stored before it is sent, so whichever process dies,
the journal shows every call that may have happened.

    requested --> running --> done, failed
        |          ^   |
        v          |   v
    rejected       unknown

- requested: each approver is asked in turn. A person gets a question, and an agent gets a review
  step. One refusal, or a person's `timeout`, rejects the call. Only the first approver may edit
  the arguments.
- running: every approver has agreed, and the grant is sent. After the grant of a `once` call,
  the step cannot fall back to another agent, which might repeat the call.
- unknown: the agent could not tell how the call ended. For a `once` call, a person reports it
  done, grants it again or stops the step. A late outcome from the agent settles it too.
- skipped: the assignment ended before the call was run.

Grants are numbered, so the outcome of an earlier attempt cannot settle a later one. The rule for
a tool is the stricter of the plan's and the agent's own. `approvers.py` decides who is asked, and
adds a person when an identical call may already have taken effect.
"""

from typing import Any

from msgspec import UNSET

from callboard.actors.router.agent_node import BaseAgentNode, agent_node, answer, refuse
from callboard.actors.router.approvers import approvers_for, rules_for
from callboard.actors.router.state import ActionState, Assignment, TaskState
from callboard.actors.router.step_ids import REVIEWER
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.conversation import ActionOutcome
from callboard.contracts.events import task as e
from callboard.contracts.messages import (
    ActionEnded,
    Answer,
    AssignmentReport,
    Decide,
    Grant,
    RequestAction,
)
from callboard.contracts.plan import HUMAN, ToolEffect, strictest
from callboard.contracts.values import as_text, digest, field_of


def requested(turn: RouterTurn, assignment: Assignment, request: RequestAction) -> None:
    state, call = turn.state, request.call
    turn.record(e.CallHeard(assignment.id, call))
    if not assignment.is_undo and request.source not in state.plan.agents[assignment.agent].tools:
        refuse(
            turn, assignment, call, "not_allowed", f"{assignment.agent} may not use {request.tool}."
        )
        return
    cached = state.cached.get(digest(request.source, request.tool, request.arguments))
    if cached and request.source not in assignment.stricter:
        answer(turn, assignment, Answer(call, cached.output))
        return
    approvers, reason = approvers_for(state, turn.task, assignment, request)
    turn.record(
        e.ActionRequested(
            assignment.id,
            call,
            request.tool,
            request.source,
            request.arguments,
            approvers,
            reason,
            request.written,
            request.key,
        )
    )
    _advance(turn, assignment, assignment.actions[call], request.parameters)


def _advance(
    turn: RouterTurn, assignment: Assignment, action: ActionState, schema: Json = None
) -> None:
    """Ask the next approver, or grant the call if none is left."""
    request, node = action.request, agent_node(turn.state, assignment.step)
    if action.approvals == len(request.approvers):
        _grant(turn, assignment, action)
        return
    approver = request.approvers[action.approvals]
    subject = {"agent": assignment.agent, "tool": request.tool, "arguments": action.arguments}
    if approver == HUMAN:
        earlier = request.approvers[: action.approvals]
        turn.ask(
            node,
            "approval",
            "tool",
            f"May {assignment.agent} call {request.tool}?",
            (assignment.id, request.call),
            reason=request.reason,
            input=node.input,
            schema=schema,
            expires_at=_expiry(turn, assignment, action),
            **subject,
            **({"approved_by": earlier} if earlier else {}),
        )
    elif approver == assignment.agent or node.hops > turn.state.plan.max_hops:
        _reject(turn, assignment, action, f"{approver} cannot review this call.")
    else:
        id = _review_id(assignment, action)
        turn.begin_agent(node, approver, REVIEWER, {**subject, "input": node.input}, id=id)


def _expiry(turn: RouterTurn, assignment: Assignment, action: ActionState) -> float | None:
    rules = rules_for(turn.state, assignment, action.request.source)
    return min((turn.now + r.timeout_seconds for r in rules if r.timeout_seconds), default=None)


def timed_out(turn: RouterTurn, asked: e.QuestionAsked) -> None:
    question, action = asked.question, turn.state.action(asked)
    turn.record(e.QuestionClosed(question.id, "timeout"))
    waited = round((question.expires_at or 0) - question.asked_at, 3)
    assignment = turn.state.assignments[action.request.assignment]
    _reject(turn, assignment, action, f"Rejected, since nobody decided within {waited:g} s.")


def _review_id(assignment: Assignment, action: ActionState) -> str:
    return f"{assignment.id}-{action.request.call}r{action.approvals}"


def _grant(turn: RouterTurn, assignment: Assignment, action: ActionState) -> None:
    turn.record(e.ActionGranted(assignment.id, action.request.call))
    answer(turn, assignment, Grant(action.request.call, action.arguments))


def _reject(turn: RouterTurn, assignment: Assignment, action: ActionState, reason: str) -> None:
    turn.record(e.ActionSettled(assignment.id, action.request.call, "rejected"))
    refuse(turn, assignment, action.request.call, "rejected", reason.strip())


def reviewed(turn: RouterTurn, node: BaseAgentNode, review: Node[Any], ended: e.StepEnded) -> None:
    assignment = turn.state.assignments[node.assignment or ""]
    action = next(a for a in assignment.actions.values() if _review_id(assignment, a) == review.id)
    if field_of(ended.output, "approve") is True:
        turn.record(
            e.ActionApproved(assignment.id, action.request.call, review.label, action.arguments)
        )
        _advance(turn, assignment, action)
    elif ended.failure:
        _reject(
            turn, assignment, action, f"{review.label} could not review it: {ended.failure.message}"
        )
    else:
        reason = as_text(field_of(ended.output, "reason") or "")
        _reject(turn, assignment, action, f"Rejected by {review.label}. {reason}")


def decided(
    turn: RouterTurn, node: BaseAgentNode, asked: e.QuestionAsked, decision: Decide, by: str
) -> None:
    """Apply a person's decision on an approval, or on an unknown outcome."""
    action, value = turn.state.action(asked), decision.value
    assignment, call = turn.state.assignments[action.request.assignment], action.request.call
    match asked.purpose, decision.decision:
        case "approval", "approve":
            arguments = action.arguments if value is UNSET else value
            turn.record(e.ActionApproved(assignment.id, call, by, arguments))
            _advance(turn, assignment, action)
        case "approval", _:
            _reject(turn, assignment, action, f"Rejected by {by}. {decision.reason}")
        case _, "approve":
            report_done(turn, action, value)
            answer(turn, assignment, Answer(call, value))
        case _, "retry":
            _grant(turn, assignment, action)
        case _:
            message = (
                f"It is not known whether {action.request.tool} took effect, and {by} "
                f"stopped the step. {decision.reason}"
            )
            turn.fail(node, node.failure("unknown_outcome", message.strip()))


def report_done(turn: RouterTurn, action: ActionState, result: Json) -> None:
    """Record a person's word that the call took effect."""
    request = action.request
    turn.record(e.ActionSettled(request.assignment, request.call, "done"))
    if action.key:
        turn.record(e.ResultKept(request.assignment, request.call, result))


def ended(turn: RouterTurn, assignment: Assignment, notice: ActionEnded) -> None:
    """Record the outcome that the agent reports for a granted call."""
    action = assignment.actions.get(notice.call)
    # `unknown` and the late outcome that corrects it can arrive in either order.
    expected = ("running", "unknown") if notice.late else ("running",)
    if action and action.key and notice.outcome == "done":
        _keep_result(turn, assignment, action, notice, expected)
    if not action or action.starts != notice.start or action.outcome not in expected:
        return
    request, was = action.request, action.outcome
    turn.record(e.ActionSettled(assignment.id, notice.call, notice.outcome))
    if notice.outcome == "done" and notice.cache and action.effect == "read":
        turn.record(
            e.ResultCached(digest(request.source, request.tool, action.arguments), notice.output)
        )
    if assignment.recalled:
        return
    if notice.outcome == "unknown" and action.effect == "once":
        _ask_outcome(turn, assignment, action, notice.failure.message if notice.failure else "")
    elif notice.late:
        if was == "running":
            turn.record(e.CallHeard(assignment.id, notice.call))
        node = agent_node(turn.state, assignment.step)
        for id in [id for id in node.questions if turn.state.questions[id].call == notice.call]:
            turn.record(e.QuestionClosed(id, "withdrawn"))
        answer(turn, assignment, Answer(notice.call, notice.output, notice.failure))


def _keep_result(
    turn: RouterTurn,
    assignment: Assignment,
    action: ActionState,
    notice: ActionEnded,
    expected: tuple[str, ...],
) -> None:
    """A call that is done must be undoable, whatever has been assumed of it meanwhile."""
    result = notice.output, notice.key, notice.validated
    if action.kept and action.kept.key is None:
        if not _is_what_was_reported(action, action.kept, notice):
            turn.record(e.ResultKept(assignment.id, notice.call, *result, True, may_be_known=True))
        return
    # If a person has had it run again, each start that took effect needs an undo of its own.
    is_rerun = action.starts != notice.start and action.outcome in ("running", "unknown")
    is_twin = is_rerun or action.kept is not None
    if not is_twin and action.outcome != "done" and action.outcome not in expected:
        turn.record(e.ActionSettled(assignment.id, notice.call, "done"))
    turn.record(e.ResultKept(assignment.id, notice.call, *result, is_twin))


def _is_what_was_reported(action: ActionState, word: e.ResultKept, notice: ActionEnded) -> bool:
    """A person is asked about the last start, but may see the effect of an earlier one."""
    return notice.start == action.starts and (not action.has_twin or notice.output == word.output)


def ask_if_stranded(turn: RouterTurn, assignment: Assignment) -> None:
    """Ask about unknown outcomes that a first-release agent waits on without a notice."""
    for call in () if assignment.recalled else assignment.report.parked_on:
        action = assignment.actions.get(call)
        if action and action.outcome == "unknown" and call not in assignment.calls:
            _ask_outcome(turn, assignment, action, "The agent does not know how it ended.")


def _ask_outcome(turn: RouterTurn, assignment: Assignment, action: ActionState, cause: str) -> None:
    request, node = action.request, agent_node(turn.state, assignment.step)
    turn.record(e.CallHeard(assignment.id, request.call))
    turn.ask(
        node,
        "unknown_outcome",
        "unknown_outcome",
        f"Did {request.tool} take effect?",
        (assignment.id, request.call),
        reason=f"{cause} Check before you retry: a process that is only paused may still act.",
        agent=assignment.agent,
        tool=request.tool,
        arguments=action.arguments,
        input=node.input,
    )


def close_all(turn: RouterTurn, assignment: Assignment, outcomes: dict[str, ActionOutcome]) -> None:
    """Settle the open actions from the assignment's result, which can overtake its notices."""
    for call, action in assignment.actions.items():
        if action.outcome in ("requested", "running"):
            outcome = outcomes.get(call, "skipped") if action.starts else "skipped"
            turn.record(e.ActionSettled(assignment.id, call, outcome))


def apply_report(state: TaskState, assignment: Assignment, report: AssignmentReport) -> None:
    """Apply the calls in doubt and the stricter rules, which every report repeats."""
    for call in report.in_doubt:
        if (action := assignment.actions.get(call)) and not action.in_doubt:
            action.in_doubt = True
            _mark_doubted(state, action)
    for source, rule in report.stricter.items():
        if rule not in (known := assignment.stricter.setdefault(source, [])):
            known.append(rule)
            for action in assignment.actions.values():
                if action.request.source == source:
                    _raise_effect(state, assignment, action, rule.effect)


def _raise_effect(
    state: TaskState, assignment: Assignment, action: ActionState, effect: ToolEffect
) -> None:
    """Make the action's effect at least as strict as `effect`."""
    if action.effect == "read" and effect != "read":
        state.actions.append(action)
    action.effect = strictest(action.effect, effect)
    if action.starts:
        _forbid_fallback(state, assignment, action)


def _forbid_fallback(state: TaskState, assignment: Assignment, action: ActionState) -> None:
    """After a `once` call, mark its step and those that delegated to it as having acted."""
    node = state.nodes.get(assignment.step)
    while action.effect == "once" and isinstance(node, BaseAgentNode):
        node.acted, node = True, node.parent


def _mark_doubted(state: TaskState, action: ActionState) -> None:
    """Index a call that may have taken effect, by both its edited and its original arguments."""
    request = action.request
    for arguments in (action.arguments, request.arguments):
        state.doubted.setdefault(digest(request.source, request.tool, arguments), []).append(action)
    if request.written:
        state.doubted.setdefault(request.written, []).append(action)


def apply_action_requested(state: TaskState, event: e.ActionRequested) -> None:
    assignment = state.assignments[event.assignment]
    fork = state.opening.request.fork
    key = None if fork and event.key in fork.standing else event.key
    # An undo starts as `once`, so it is never added to the task's actions.
    effect: ToolEffect = "once" if assignment.is_undo else "read"
    action = ActionState(event, assignment.agent, event.arguments, effect, key=key)
    assignment.actions[event.call] = action
    state.has_undos |= key is not None
    for rule in rules_for(state, assignment, event.source):
        _raise_effect(state, assignment, action, rule.effect)


def apply_action_approved(state: TaskState, event: e.ActionApproved) -> None:
    action = state.action(event)
    action.approvals, action.arguments = action.approvals + 1, event.arguments


def apply_action_granted(state: TaskState, event: e.ActionGranted) -> None:
    action = state.action(event)
    action.outcome, action.starts = "running", action.starts + 1
    action.granted_as = state.grants = state.grants + 1
    _forbid_fallback(state, state.assignments[event.assignment], action)


def apply_action_settled(state: TaskState, event: e.ActionSettled) -> None:
    action = state.action(event)
    action.outcome = event.outcome
    if event.outcome == "unknown":
        _mark_doubted(state, action)


def apply_result_cached(state: TaskState, event: e.ResultCached) -> None:
    state.cached[event.work] = event
