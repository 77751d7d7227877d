"""A whole flow, which sees only its input and shows only its output."""

from callboard.actors.router.node import Node
from callboard.actors.router.run import Run
from callboard.contracts.base import Json
from callboard.contracts.plan import FlowStep


class FlowNode(Node[FlowStep]):
    def setup(self) -> None:
        self.names = dict.fromkeys(self.step.names) | {"input": self.input}

    def bindings(self, output: Json) -> dict[str, Json]:
        return {self.step.name: output} if self.step.name else {}

    def start(self, run: Run, previous: Json) -> None:
        run.begin(self, self.step.body, 0, self.input)
