"""Who must approve a tool call, and why."""

from callboard.actors.decimals import with_decimals
from callboard.actors.expressions import evaluate
from callboard.actors.router.state import Assignment, TaskState
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import RequestAction
from callboard.contracts.plan import HUMAN, ToolRule
from callboard.contracts.values import digest


def rules_for(state: TaskState, assignment: Assignment, source: str) -> list[ToolRule]:
    """The plan's rule, and any stricter that the agent has. All of them hold."""
    if assignment.is_undo:
        return []
    return [state.rule_of(source), *assignment.stricter.get(source, ())]


def approvers_for(
    state: TaskState, task: str, assignment: Assignment, request: RequestAction
) -> tuple[tuple[str, ...], str]:
    """Return the approvers, in the order in which they are asked, and the reason to show them."""
    if not (rules := rules_for(state, assignment, request.source)):
        return (), ""
    approvers: list[str] = []
    reason = ""
    for rule in rules:
        if rule.approvers and (why := _why_it_applies(state, task, assignment, request, rule)):
            # An agent's own rule may name a reviewer that this task does not have.
            named = [name if name in state.plan.agents else HUMAN for name in rule.approvers]
            approvers, reason = approvers + [name for name in named if name not in approvers], why
    if why := _why_it_is_a_repeat(state, request, any(rule.effect == "once" for rule in rules)):
        approvers, reason = approvers if HUMAN in approvers else [*approvers, HUMAN], why
    return tuple(approvers), reason


def _why_it_applies(
    state: TaskState, task: str, assignment: Assignment, request: RequestAction, rule: ToolRule
) -> str | None:
    if not rule.when:
        return "This tool always needs approval."
    names = {
        "arguments": with_decimals(request.arguments, state.plan.decimals, arguments=True),
        "tool": request.tool,
        "agent": assignment.agent,
        "task_id": task,
        "metadata": state.opening.request.metadata,
        "untrusted": state.untrusted,
    }
    try:
        return f"`{rule.when}` is true." if evaluate(rule.when, names) else None
    except CallboardError as error:
        return f"Its condition could not be worked out, so it needs approval: {error}"


def _why_it_is_a_repeat(state: TaskState, request: RequestAction, once: bool) -> str | None:
    keys = digest(request.source, request.tool, request.arguments), request.written or ""
    earlier = [action for key in keys for action in state.doubted.get(key, ())]
    if request.repeat or any(
        action.in_doubt or (action.outcome == "unknown" and (once or action.effect == "once"))
        for action in earlier
    ):
        return "This very call was made before in this task, and may have taken effect."
    unanswered = (action for past in state.history if past.error for action in past.actions)
    if any(key in action.keys for action in unanswered for key in keys):
        return "This very call was made in an earlier turn, which ended before it was answered."
    fork = state.opening.request.fork
    if fork and (request.tool in fork.acted or (once and request.tool in fork.repeatable)):
        return f"{request.tool} has already run for {fork.of}, of which this is a fork."
    return None
