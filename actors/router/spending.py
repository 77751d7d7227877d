"""Splits a task's usage by agent and model, from the reports in the router's own record."""

from callboard.actors.router.state import Assignment, TaskState
from callboard.contracts.messages import AssignmentReport
from callboard.contracts.status import Spent
from callboard.contracts.usage import Usage


def apply_report(state: TaskState, assignment: Assignment, report: AssignmentReport) -> None:
    """Move the assignment's totals from its last report to this one."""
    last, spent = assignment.report, state.spent
    # Replicas of two releases may take turns at one assignment, and only one names its model.
    before, after = (assignment.agent, last.model), (assignment.agent, report.model)
    if before != after and before in spent:
        spent[before] -= last.usage
    elif before in spent:
        spent[after] += report.usage - last.usage
        return
    spent[after] = spent.get(after, Usage()) + report.usage


def spent_by(state: TaskState) -> tuple[Spent, ...]:
    return tuple(Spent(*key, usage) for key, usage in state.spent.items() if usage != Usage())
