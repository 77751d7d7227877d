"""A value from a template, without a model."""

from callboard.actors.router.node import Node
from callboard.actors.router.run import Run
from callboard.contracts.base import Json
from callboard.contracts.plan import ValueStep


class ValueNode(Node[ValueStep]):
    def start(self, run: Run, previous: Json) -> None:
        run.finish(self, run.render(self, self.step.value, previous))
