"""Undoes one call. No flow has this step: `undoing.py` starts it, once the task is decided."""

from callboard.actors.router import actions, assignments
from callboard.actors.router.agent_node import BaseAgentNode
from callboard.actors.router.state import ActionState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure, shortened
from callboard.contracts.events import task as e
from callboard.contracts.files import marks_held
from callboard.contracts.messages import Assign, Decide
from callboard.contracts.values import as_text


class UndoNode(BaseAgentNode):
    def setup(self) -> None:
        super().setup()
        self.index = 0
        """The call's place among the task's actions."""

    def action(self, turn: RouterTurn) -> ActionState:
        return turn.state.actions[self.index]

    def start(self, turn: RouterTurn, previous: Json) -> None:
        if (action := self.action(turn)).outcome == "done":
            self._dispatch(turn, action)
        elif action.kept:
            returned = shortened(as_text(action.kept.output), 200)
            self._leave(
                turn,
                f"It was retried, and one run returned {returned}. Check "
                "whether that is the effect which a person reported, or a second one.",
            )
        elif action.is_given_up:
            self._leave(turn, "It is not known whether it took effect.")
        else:
            turn.ask(
                self,
                "unknown_outcome",
                "unknown_outcome",
                f"Did {action.request.tool} take effect?",
                reason="The task has stopped, and must undo this call if it did. Give its result "
                "if so. Retry says that it did not, and runs nothing. Reject leaves it as it is.",
                agent=action.agent,
                tool=action.request.tool,
                arguments=action.arguments,
            )

    def _dispatch(self, turn: RouterTurn, action: ActionState) -> None:
        """The agent that made the call undoes it, since its processes can reach what it did."""
        state, id = turn.state, f"{self.id}-a0"
        assert action.kept
        request, input = state.opening.request, {**self.input, "result": action.kept.output}
        turn.record(e.Dispatched(self.id, id, action.agent))
        order = Assign(
            input,
            state.plan.agents[action.agent].timeout_seconds,
            metadata=request.metadata,
            validated=marks_held(input, state.validated),
            tenant=request.tenant,
            priority=request.priority,
            undo=action.request.source,
        )
        turn.say(action.agent, id, order, self.hops)

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        action = self.action(turn)
        if asked.call:  # The outcome of the undo itself was unknown.
            actions.decided(turn, self, asked, decision, by)
        elif decision.decision == "approve":
            actions.report_done(turn, action, decision.value)
            self._dispatch(turn, action)
        elif decision.decision == "retry":
            turn.record(e.ActionSettled(action.request.assignment, action.request.call, "failed"))
            turn.cancel(self)
        else:
            self._leave(turn, f"{by} did not say whether it took effect. {decision.reason}")

    def _leave(self, turn: RouterTurn, why: str) -> None:
        turn.fail(self, self.failure("unknown_outcome", why.strip()))

    def assignment_failed(self, turn: RouterTurn, failure: Failure) -> None:
        turn.fail(self, self.failure(failure.code, failure.message))

    def before_end(self, turn: RouterTurn, ended: e.StepEnded) -> None:
        if self.assignment:
            assignments.recall(turn, turn.state.assignments[self.assignment])
        if ended.status != "cancelled":
            turn.record(e.UndoEnded(self.index, "failed" if ended.failure else "done"))
        if ended.failure:
            message = f"{self.action(turn).request.tool} was not undone. {ended.failure.message}"
            turn.degrade(self, self.failure("undo_failed", message))
