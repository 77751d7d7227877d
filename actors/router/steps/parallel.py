"""Runs several steps at once, on the same input."""

from callboard.actors.router.steps.joining import JoiningNode
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.plan import ParallelStep


class ParallelNode(JoiningNode[ParallelStep]):
    def branch_name(self, index: int) -> str:
        return list(self.step.branches)[index]

    def start(self, turn: RouterTurn, previous: Json) -> None:
        self.open_join(turn, len(self.step.branches))
        for index, at in enumerate(self.step.branches.values()):
            turn.begin(self, at, index, self.input)
