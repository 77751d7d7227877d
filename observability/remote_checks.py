"""Thins out a remote agent's checks in a timeline, where a long task would have hundreds."""

from callboard.contracts.base import Json
from callboard.observability.nodes import Node


def drop_idle_checks(assignment: Node) -> None:
    """Keep the checks that failed, brought news or are running, and the pause that is under way.

    While a person is asked, that pause is left out too, since it is not what the agent waits for.
    """
    calls, kept = assignment.children, []
    is_asking = any(call.variant == "human" and call.end is None for call in calls)
    last_report: Json = None
    for call in calls:
        if call.variant == "poll":
            is_kept = call.end is None and not is_asking
        elif call.kind == "tool" and call.name == f"{assignment.actor}.check":
            is_news = call.output not in (None, last_report)
            is_kept = is_news or call.status in ("running", "failed", "lost")
            last_report = call.output or last_report
        else:
            is_kept = True
        if is_kept:
            kept.append(call)
    assignment.children = kept
