"""Passes on what comes from a remote agent: its questions to a person, and warnings about it."""

from msgspec import UNSET
from msgspec.structs import replace

from callboard.actors.router import assignments
from callboard.actors.router.agent_node import agent_node, answer
from callboard.actors.router.state import Assignment
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, Decide
from callboard.contracts.remote import RemoteQuestion


def ask(turn: RouterTurn, assignment: Assignment, call: str, asked: RemoteQuestion) -> None:
    if call in assignment.report.withdrawn:
        return
    node = agent_node(turn.state, assignment.step)
    turn.record(e.CallHeard(assignment.id, call))
    turn.ask(
        node,
        "remote",
        asked.kind or "question",
        asked.text,
        (assignment.id, call),
        reason=asked.reason,
        agent=assignment.agent,
        tool=asked.tool,
        arguments=asked.arguments,
        input=node.input if asked.input is None else asked.input,
    )


def decided(turn: RouterTurn, asked: e.QuestionAsked, decision: Decide) -> None:
    given = {"decision": decision.decision, "reason": decision.reason}
    given |= {} if decision.value is UNSET else {"value": decision.value}
    answer(turn, turn.state.assignment(asked.assignment or ""), Answer(asked.call or "", given))


def heed_report(turn: RouterTurn, assignment: Assignment) -> None:
    """Every report repeats these, since one message can overtake another."""
    state, report = turn.state, assignment.report
    for note in report.warnings:
        degraded = e.Degraded(assignment.step, replace(note, step=assignment.agent))
        if degraded not in state.degraded:
            turn.record(degraded)
            turn.status_changed = True
    if report.failure and not assignment.recalled:
        assignments.recall(turn, assignment)
        agent_node(state, assignment.step).assignment_failed(turn, report.failure)
    for id, asked in list(state.questions.items()) if report.withdrawn else ():
        if asked.assignment == assignment.id and asked.call in report.withdrawn:
            turn.record(e.QuestionClosed(id, "withdrawn"))
            turn.record(e.CallAnswered(assignment.id, asked.call))
