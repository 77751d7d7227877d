"""Holds an agent's call for a time. The task's alarm ends the wait, so no process is held."""

from callboard.actors.router.agent_node import answer
from callboard.actors.router.state import Assignment
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, Sleep


def sleep(turn: RouterTurn, assignment: Assignment, request: Sleep) -> None:
    turn.record(e.CallHeard(assignment.id, request.call))
    turn.record(e.CallTimerSet(assignment.id, request.call, turn.now + request.seconds))


def wake(turn: RouterTurn, assignment: Assignment, call: str) -> None:
    answer(turn, assignment, Answer(call))
