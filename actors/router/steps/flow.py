"""Runs a whole flow in its own scope.

A task's root flow first has its input screened, and updates its session's summary beside its work.
"""

from typing import Any

from callboard.actors.router.session import history
from callboard.actors.router.state import StepState
from callboard.actors.router.step_ids import REVIEWER, SUMMARISER
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.plan import FlowStep
from callboard.contracts.values import field_of


class FlowNode(Node[FlowStep]):
    def setup(self) -> None:
        self.names = dict.fromkeys(self.step.names) | {"input": self.input}
        self.body_end: e.StepEnded | None = None
        """Its output or failure, which may have to wait for the summary."""

    def bindings(self, output: Json) -> dict[str, Json]:
        return {self.step.name: output} if self.step.name else {}

    def start(self, turn: RouterTurn, previous: Json) -> None:
        state, summary = turn.state, turn.state.plan.summary
        if self.parent is None and summary and history.pending_turns(state):
            turn.begin(self, summary.step, SUMMARISER, history.text_to_summarise(state, summary))
        if self.parent is None and (screen := turn.state.plan.screen):
            turn.begin_agent(self, screen, REVIEWER, self.input, id=f"{self.id}-screen")
        else:
            turn.begin(self, self.step.body, 0, self.input)

    def apply_child_ended(self, child: StepState[Any], ended: e.StepEnded) -> None:
        if child.slot not in (REVIEWER, SUMMARISER):
            super().apply_child_ended(child, ended)
            self.body_end = ended if ended.status != "cancelled" else None

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot == SUMMARISER and ended.failure:
            message = f"Earlier turns stay as they are, for now. {ended.failure.message}"
            turn.degrade(self, child.failure("not_compacted", message))
        if child.slot == SUMMARISER or self.body_end:
            if self.body_end and not self.children:
                turn.end_as(self, self.body_end)
        elif child.slot != REVIEWER or ended.failure:
            turn.end_as(self, ended)
        elif field_of(ended.output, "approve") is True:
            turn.begin(self, self.step.body, 0, self.input)
        else:
            message = f"The input was refused. {field_of(ended.output, 'reason') or ''}"
            turn.fail(self, child.failure("refused", message.strip()))
