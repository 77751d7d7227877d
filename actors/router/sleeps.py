"""Holds an agent's call for a time or a signal. The agent needs no process meanwhile."""

from callboard.actors.router import signals
from callboard.actors.router.agent_node import answer
from callboard.actors.router.state import Assignment
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, AwaitSignal, Sleep


def sleep(turn: RouterTurn, assignment: Assignment, request: Sleep) -> None:
    turn.record(e.CallHeard(assignment.id, request.call))
    due = turn.now + request.seconds
    turn.record(e.CallTimerSet(assignment.id, request.call, due, request.is_poll))


def await_signal(turn: RouterTurn, assignment: Assignment, request: AwaitSignal) -> None:
    turn.record(e.CallHeard(assignment.id, request.call))
    call = assignment.id, request.call
    signals.wait(turn, turn.node(assignment.step), request.name, request.timeout_seconds, call)


def wake(turn: RouterTurn, assignment: Assignment, call: str) -> None:
    answer(turn, assignment, Answer(call))
