"""Steps in sequence, each given the output of the one before."""

from typing import Any

from callboard.actors.router.node import Node
from callboard.actors.router.run import Run
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.plan import DoStep


class DoNode(Node[DoStep]):
    def start(self, run: Run, previous: Json) -> None:
        run.begin(self, self.step.steps[0], 0, self.input)

    def child_ended(self, run: Run, child: Node[Any], ended: e.StepEnded) -> None:
        following = child.slot + 1
        if ended.status == "completed" and following < len(self.step.steps):
            run.begin(self, self.step.steps[following], following, ended.output)
        else:
            run.pass_on(self, ended)
