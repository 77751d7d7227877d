"""Outputs a rendered template, without calling a model."""

from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.plan import ValueStep


class ValueNode(Node[ValueStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        turn.finish(self, turn.render(self, self.step.value, previous))
