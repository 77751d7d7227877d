"""A value from a template, without a model."""

from callboard.actors.router.node import Node
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.plan import ValueStep


class ValueNode(Node[ValueStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        turn.finish(self, turn.render(self, self.step.value, previous))
