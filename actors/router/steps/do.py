"""Runs steps in order, giving each the output of the one before."""

from typing import Any

from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.plan import DoStep


class DoNode(Node[DoStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        turn.begin(self, self.step.steps[0], 0, self.input)

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        following = child.slot + 1
        if ended.status == "completed" and following < len(self.step.steps):
            turn.begin(self, self.step.steps[following], following, ended.output)
        else:
            turn.end_as(self, ended)
