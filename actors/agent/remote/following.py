"""Decides the next call for a remote task, from its start to its output."""

from contextlib import suppress

import msgspec

from callboard.actors.agent import calls, results
from callboard.actors.agent.effects import RunFunction
from callboard.actors.agent.remote_state import ASK, RemoteState, operation_of
from callboard.actors.agent.state import AssignmentState, Call
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.context import Validation
from callboard.actors.models.output import find_json
from callboard.contracts.base import Json
from callboard.contracts.conversation import answer_of
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import AskHuman, Progress, Sleep
from callboard.contracts.remote import (
    NOT_REACHED,
    Operation,
    RemoteQuestion,
    RemoteReport,
    tool_name,
)
from callboard.contracts.values import as_text

HOLD_SECONDS = 5.0
"""How long the first check after a message stays with the task, since most end by then."""
SHORTEST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 300.0
PAUSE_SHARE = 1 / 8
"""Of the remote task's age. So its end is noticed at most that much late."""
_ENDINGS = {"failed": "failed", "rejected": "refused the task", "cancelled": "was cancelled there"}


def advance(turn: AgentTurn, remote: RemoteState) -> None:
    """Call this when no effect is open."""
    state = turn.state
    while not (state.effects or state.halted) and _decide(turn, remote):
        calls.drive(turn)


def _decide(turn: AgentTurn, remote: RemoteState) -> bool:
    """Return whether a call has been made."""
    name, report = turn.agent.name, remote.report
    opened = {operation_of(call.made): call for call in turn.state.open_calls.values()}
    if opened.keys() - {"check", ASK}:
        return False
    if failure := remote.failure:
        code = failure.code if failure.code.startswith("remote_") else NOT_REACHED
        turn.halt(code, failure.message.removeprefix("ConnectionError: "))
    elif report is None:
        return _start(turn, remote)
    elif report.status == "completed":
        _deliver(turn, report)
    elif not report.is_open:
        turn.halt("remote_failed", f"{name} {_ENDINGS[report.status]}. {report.message}".strip())
    else:
        return _follow(turn, remote, report, opened)
    return False


def _start(turn: AgentTurn, remote: RemoteState) -> bool:
    if remote.refusals > turn.agent.spec.retries:
        last = [*turn.state.calls.values()][-1].result
        assert last and last.failure
        turn.halt(NOT_REACHED, last.failure.message)
        return False
    if remote.is_reached:
        _make(turn, "send", _request(turn.state))
    else:
        _make(turn, "card", {}, after=remote.refusals and turn.backoff_seconds(remote.refusals))
    return True


def _request(state: AssignmentState) -> dict[str, Json]:
    """Each assignment is a new conversation to the remote agent, so it is told of ours."""
    order, lines = state.order, []
    for past in order.history:
        lines += [f"User: {as_text(past.input)}", f"Agent: {as_text(answer_of(past))}"]
    lines += [f"Handed over by {each.by}: {each.note}" for each in order.handed if each.note]
    return {"input": order.input} | ({"earlier": "\n".join(lines)} if lines else {})


def _follow(
    turn: AgentTurn, remote: RemoteState, report: RemoteReport, opened: dict[str, Call]
) -> bool:
    check, asking, question = opened.get("check"), opened.get(ASK), report.question
    if remote.decision and question and not remote.is_fresh:
        if not question.kind and remote.decision["decision"] != "approve":
            why = remote.decision.get("reason", "")
            turn.halt("rejected", f"{turn.agent.name}'s question was not answered. {why}".strip())
            return False
        if check and not check.is_sleeping:
            return False  # It is waiting out an outage.
        if check:
            results.end(turn, check)
        to = {"task": report.task, "context": report.context}
        _make(turn, "reply", to | {"answer": _answer(remote.decision, report)})
        return True
    if asking and asking.made.arguments["key"] != (question and question.key):
        results.end(turn, asking)
        turn.to_router(Progress())
        asking = None
    if question and not (asking or remote.decision or remote.is_fresh):
        _ask(turn, question, remote.objection)
    if check:
        return False
    if remote.is_fresh and not remote.refusals:
        hold = round(min(HOLD_SECONDS, turn.seconds_left / 2), 3)
        _make(turn, "check", {"task": report.task, "hold": hold, "answered": remote.answered})
    else:
        _make(turn, "check", {"task": report.task}, after=_pause_seconds(turn, remote))
    return True


def _answer(decision: dict[str, Json], report: RemoteReport) -> Json:
    return decision if report.question and report.question.kind else decision["value"]


def _ask(turn: AgentTurn, question: RemoteQuestion, objection: str) -> None:
    name, id = turn.agent.name, turn.state.next_call
    reason = f"The remote agent {name} asks. {question.reason} {objection}"
    question = msgspec.structs.replace(question, reason=" ".join(reason.split()))
    turn.record(e.CallMade(id, f"{name}.{ASK}", {"key": question.key, "question": question.text}))
    turn.record(e.CallSent(id))
    turn.to_router(AskHuman(id, question.text, relayed=question))


def _pause_seconds(turn: AgentTurn, remote: RemoteState) -> float:
    if remote.refusals:
        return turn.backoff_seconds(remote.refusals)
    share = (turn.now - remote.sent_at) * PAUSE_SHARE
    seconds = min(max(share, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
    left = turn.working_seconds_left
    if not turn.state.relayed_question and left - seconds < SHORTEST_PAUSE_SECONDS:
        seconds = left + 0.001  # A last look, when its `timeout` ends.
    return round(seconds, 3)


def _make(
    turn: AgentTurn, operation: Operation, arguments: dict[str, Json], after: float = 0
) -> None:
    id = turn.state.next_call
    calls.make(turn, tool_name(turn.agent.name, operation), arguments, None, turn.state.validated)
    if after:
        turn.record(e.SleepStarted(id, after))
        turn.to_router(Sleep(id, after))


def _deliver(turn: AgentTurn, report: RemoteReport) -> None:
    """The output goes the way of a function's, since its validators are users' code."""
    state, name, output = turn.state, turn.next_effect(), report.output
    for note in report.degraded:
        turn.note("remote_degraded", f"{turn.agent.name}: {note}")
    schema = state.brief.output_schema
    if schema and schema.get("type") != "string" and isinstance(output, str):
        with suppress(ValueError):
            output = find_json(output)
    context = turn.call_context(Validation(dict(state.validated), output))
    checks = turn.agent.checks(state.order)
    turn.record(e.FunctionStarted(name))
    turn.effects[name] = RunFunction(output, (), 0, (), "", context, turn.seconds_left, 0, checks)
