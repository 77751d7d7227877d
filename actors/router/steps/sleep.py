"""Passes its input on after a time. The task's alarm ends it, so no process is held."""

from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.plan import SleepStep
from callboard.contracts.waits import time_of


class SleepNode(Node[SleepStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        if isinstance(when := self.step.when, str):
            try:
                due = time_of(turn.evaluate(self, when, previous))
            except ValueError as error:
                raise CallboardError("bad_expression", f"`{when}`: {error}") from None
        else:
            due = turn.now + when
        if due > turn.now:
            turn.record(e.TimerSet(self.id, due))
        else:
            turn.finish(self, self.input)

    def timed_out(self, turn: RouterTurn) -> None:
        turn.finish(self, self.input)
