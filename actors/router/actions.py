"""Tool calls that need the router's leave: approvals, grants, and outcomes that nobody saw."""

from typing import Any

from msgspec import UNSET

from callboard.actors.expressions import evaluate
from callboard.actors.router.node import REVIEWER, Node
from callboard.actors.router.run import Run
from callboard.actors.router.state import ActionState, Assignment, TaskState, evolve
from callboard.actors.router.working import WorkingNode, answer, refuse, working
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.messages import (
    ActionEnded,
    ActionOutcome,
    Answer,
    Decide,
    Grant,
    RequestAction,
)
from callboard.contracts.plan import HUMAN, ToolRule
from callboard.contracts.values import as_text, digest, field_of


def requested(run: Run, assignment: Assignment, request: RequestAction) -> None:
    state, call = run.state, request.call
    run.record(e.CallHeard(assignment.id, call))
    if request.source not in state.plan.agents[assignment.agent].tools:
        refuse(
            run, assignment, call, "not_allowed", f"{assignment.agent} may not use {request.tool}."
        )
        return
    if cached := state.cached.get(digest(request.source, request.tool, request.arguments)):
        answer(run, assignment, Answer(call, cached.output))
        return
    approvers, reason = _approvers(run, assignment, request, state.plan.tools[request.source])
    run.record(
        e.ActionRequested(
            assignment.id, call, request.tool, request.source, request.arguments, approvers, reason
        )
    )
    _advance(run, assignment, assignment.actions[call], request.parameters)


def _approvers(
    run: Run, assignment: Assignment, request: RequestAction, rule: ToolRule
) -> tuple[tuple[str, ...], str]:
    submit = run.state.opening.request
    approvers, reason = rule.approvers, "This tool always needs approval."
    if rule.when:
        names = {
            "arguments": request.arguments,
            "tool": request.tool,
            "agent": assignment.agent,
            "task_id": run.turn.task,
            "metadata": submit.metadata,
            "untrusted": run.state.untrusted,
        }
        try:
            approvers, reason = (
                approvers if evaluate(rule.when, names) else (),
                f"`{rule.when}` is true.",
            )
        except CallboardError as error:
            reason = f"Its condition could not be worked out, so it needs approval: {error}"
    if submit.fork and request.tool in submit.fork.acted:
        approvers = approvers if HUMAN in approvers else (*approvers, HUMAN)
        reason = f"{request.tool} has already run for {submit.fork.of}, of which this is a fork."
    earlier = run.state.doubted.get(digest(request.source, request.tool, request.arguments), ())
    if rule.effect == "once" and any(action.outcome == "unknown" for action in earlier):
        approvers = approvers if HUMAN in approvers else (*approvers, HUMAN)
        reason = "This very call was made before in this task, and may have taken effect."
    return approvers, reason if approvers else ""


def _advance(run: Run, assignment: Assignment, action: ActionState, schema: Json = None) -> None:
    """Asks the next approver, or grants the call if none is left."""
    request, node = action.request, working(run.state, assignment.step)
    if action.approvals == len(request.approvers):
        _grant(run, assignment, action)
        return
    approver = request.approvers[action.approvals]
    subject = {"agent": assignment.agent, "tool": request.tool, "arguments": action.arguments}
    if approver == HUMAN:
        question, call = (
            f"May {assignment.agent} call {request.tool}?",
            (assignment.id, request.call),
        )
        run.ask(
            node,
            "approval",
            "tool",
            question,
            call,
            reason=request.reason,
            input=node.input,
            schema=schema,
            **subject,
        )
    elif approver == assignment.agent or node.hops > run.state.plan.max_hops:
        _reject(run, assignment, action, f"{approver} cannot review this call.")
    else:
        at, id = run.state.plan.agents[approver].step, _review_id(assignment, action)
        run.begin(node, at, REVIEWER, {**subject, "input": node.input}, id=id)


def _review_id(assignment: Assignment, action: ActionState) -> str:
    return f"{assignment.id}-{action.request.call}r{action.approvals}"


def _grant(run: Run, assignment: Assignment, action: ActionState) -> None:
    run.record(e.ActionGranted(assignment.id, action.request.call))
    answer(run, assignment, Grant(action.request.call, action.arguments))


def _reject(run: Run, assignment: Assignment, action: ActionState, reason: str) -> None:
    run.record(e.ActionSettled(assignment.id, action.request.call, "rejected"))
    refuse(run, assignment, action.request.call, "rejected", reason.strip())


def reviewed(run: Run, node: WorkingNode, review: Node[Any], ended: e.StepEnded) -> None:
    assignment = run.state.assignments[node.assignment or ""]
    action = next(a for a in assignment.actions.values() if _review_id(assignment, a) == review.id)
    if field_of(ended.output, "approve") is True:
        run.record(
            e.ActionApproved(assignment.id, action.request.call, review.label, action.arguments)
        )
        _advance(run, assignment, action)
    elif ended.failure:
        _reject(
            run, assignment, action, f"{review.label} could not review it: {ended.failure.message}"
        )
    else:
        reason = as_text(field_of(ended.output, "reason") or "")
        _reject(run, assignment, action, f"Rejected by {review.label}. {reason}")


def may_edit(state: TaskState, asked: e.QuestionAsked) -> bool:
    """An edit would slip past those who approved the call as it was."""
    return state.assignments[asked.assignment or ""].actions[asked.call or ""].approvals == 0


def decided(run: Run, node: WorkingNode, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
    assert asked.assignment and asked.call
    assignment, call = run.state.assignments[asked.assignment], asked.call
    action, value = assignment.actions[call], decision.value
    match asked.purpose, decision.decision:
        case "approval", "approve":
            arguments = action.arguments if value is UNSET else value
            run.record(e.ActionApproved(assignment.id, call, by, arguments))
            _advance(run, assignment, action)
        case "approval", _:
            _reject(run, assignment, action, f"Rejected by {by}. {decision.reason}")
        case _, "approve":
            run.record(e.ActionSettled(assignment.id, call, "done"))
            answer(run, assignment, Answer(call, value))
        case _, "retry":
            _grant(run, assignment, action)
        case _:
            message = f"It is not known whether {action.request.tool} took effect, and {by} "
            message += f"stopped the step. {decision.reason}"
            run.fail(node, node.failure("unknown_outcome", message.strip()))


def ended(run: Run, assignment: Assignment, notice: ActionEnded) -> None:
    action = assignment.actions.get(notice.call)
    # `unknown` and the late outcome that corrects it can arrive in either order.
    expected = ("running", "unknown") if notice.late else ("running",)
    if not action or action.starts != notice.start or action.outcome not in expected:
        return
    request, was = action.request, action.outcome
    run.record(e.ActionSettled(assignment.id, notice.call, notice.outcome))
    if notice.outcome == "done" and notice.cache:
        run.record(
            e.ResultCached(digest(request.source, request.tool, action.arguments), notice.output)
        )
    if assignment.recalled or run.state.plan.tools[request.source].effect != "once":
        return
    node, call = working(run.state, assignment.step), (assignment.id, notice.call)
    if was == "running" and (notice.late or notice.outcome == "unknown"):
        run.record(e.CallHeard(*call))
    if notice.outcome == "unknown":
        cause = notice.failure.message if notice.failure else ""
        run.ask(
            node,
            "unknown_outcome",
            "unknown_outcome",
            f"Did {request.tool} take effect?",
            call,
            reason=f"{cause} Check before you retry: a process that is only paused may still act.",
            agent=assignment.agent,
            tool=request.tool,
            arguments=action.arguments,
            input=node.input,
        )
    elif notice.late:
        for id in [id for id in node.questions if run.state.questions[id].call == notice.call]:
            run.record(e.QuestionClosed(id, "withdrawn"))
        answer(run, assignment, Answer(notice.call, notice.output, notice.failure))


def close_all(run: Run, assignment: Assignment, outcomes: dict[str, ActionOutcome]) -> None:
    """The assignment's result can overtake its notices, so it restates every outcome."""
    for call, action in assignment.actions.items():
        if action.outcome in ("requested", "running"):
            outcome = outcomes.get(call, "skipped") if action.starts else "skipped"
            run.record(e.ActionSettled(assignment.id, call, outcome))


def _action(state: TaskState, assignment: str, call: str) -> ActionState:
    return (state.assignments.get(assignment) or state.unsettled[assignment]).actions[call]


@evolve.on(e.ActionRequested)
def _requested(state: TaskState, event: e.ActionRequested, time: float) -> None:
    assignment = state.assignments[event.assignment]
    action = assignment.actions[event.call] = ActionState(event, assignment.agent, event.arguments)
    if state.plan.tools[event.source].effect != "read":
        state.actions.append(action)


@evolve.on(e.ActionApproved)
def _approved(state: TaskState, event: e.ActionApproved, time: float) -> None:
    action = _action(state, event.assignment, event.call)
    action.approvals, action.arguments = action.approvals + 1, event.arguments


@evolve.on(e.ActionGranted)
def _granted(state: TaskState, event: e.ActionGranted, time: float) -> None:
    action = _action(state, event.assignment, event.call)
    action.outcome, action.starts = "running", action.starts + 1
    if state.plan.tools[action.request.source].effect == "once":
        node: Node[Any] | None = state.nodes[state.assignments[event.assignment].step]
        while isinstance(node, WorkingNode):
            node.acted, node = True, node.parent


@evolve.on(e.ActionSettled)
def _settled(state: TaskState, event: e.ActionSettled, time: float) -> None:
    action = _action(state, event.assignment, event.call)
    action.outcome, request = event.outcome, action.request
    if event.outcome == "unknown":
        work = digest(request.source, request.tool, action.arguments)
        state.doubted.setdefault(work, []).append(action)


@evolve.on(e.ResultCached)
def _cached(state: TaskState, event: e.ResultCached, time: float) -> None:
    state.cached[event.work] = event
