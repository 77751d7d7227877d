"""Waits for a signal, and outputs its value."""

from callboard.actors.router import signals
from callboard.actors.router.step_ids import OTHERWISE
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.plan import WaitStep


class WaitNode(Node[WaitStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        signals.wait(turn, self, self.step.signal, self.step.timeout_seconds)

    def signalled(self, turn: RouterTurn, asked: e.QuestionAsked, value: Json) -> None:
        turn.finish(self, value)

    def expired(self, turn: RouterTurn, asked: e.QuestionAsked, reason: str) -> None:
        if self.step.otherwise is None:
            turn.fail(self, self.failure("timeout", reason))
        else:
            turn.begin(
                self, self.step.otherwise, OTHERWISE, {"value": self.input, "reason": reason}
            )
