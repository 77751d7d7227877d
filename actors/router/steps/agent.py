"""Assigns work to an agent, and then to each of its fallbacks until one succeeds."""

from typing import Any

from callboard.actors.router import actions, assignments, delegation, handoffs, relaying
from callboard.actors.router.agent_node import BaseAgentNode, answer
from callboard.actors.router.session import history
from callboard.actors.router.state import Assignment, StepState, TaskState
from callboard.actors.router.step_ids import REVIEWER, SUMMARISER
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.conversation import Handoff
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, Decide
from callboard.contracts.plan import HUMAN, MODEL, wait_for


class AgentNode(BaseAgentNode):
    def apply_child_ended(self, child: StepState[Any], ended: e.StepEnded) -> None:
        """A delegate's output goes to the agent that asked, not to the flow."""

    def apply_ended(self, state: TaskState, ended: e.StepEnded) -> None:
        if self.slot == SUMMARISER and ended.status == "completed":
            history.apply_summarised(state, ended.output)
        if self.work:
            del state.running_work[self.work]
            if ended.status != "cancelled":
                state.ended_work[self.work] = ended

    def start(self, turn: RouterTurn, previous: Json) -> None:
        handoffs.resume_holder(turn, self)
        self._try_from(turn, 0, None)

    def hand_off(self, turn: RouterTurn, assignment: Assignment, handoff: Handoff) -> None:
        if failure := handoffs.refusal(turn.state, self, assignment, handoff):
            self.assignment_failed(turn, failure)
            return
        turn.clear(self)
        turn.record(e.HandedOff(self.id, handoff))
        self._try_from(turn, 0, None)

    def assignment_failed(self, turn: RouterTurn, failure: Failure) -> None:
        turn.clear(self)
        self._try_from(turn, self.attempt + 1, self.failure(failure.code, failure.message))

    def _try_from(self, turn: RouterTurn, first: int, failure: Failure | None) -> None:
        """Assign the work to the first usable candidate from position `first` on."""
        candidates = self.candidates(turn.state)
        for attempt, name in list(enumerate(candidates))[first:]:
            if failure and name != HUMAN and (self.acted or failure.code == "content_refused"):
                # Another agent could repeat the `once` call, or evade the content filter.
                continue
            if failure:
                message = f"{failure.message} Fell back to {name}."
                turn.degrade(self, self.failure(failure.code, message))
            if failure and name == HUMAN:
                self._ask_a_person(turn, failure)
                return
            failure = self._why_unusable(turn, name, last=attempt == len(candidates) - 1)
            if failure is None:
                assignments.dispatch(turn, self, name, attempt)
                return
        assert failure
        turn.fail(self, failure)

    def _why_unusable(self, turn: RouterTurn, agent: str, *, last: bool) -> Failure | None:
        request, waits = turn.state.opening.request, turn.state.plan.agents[agent].max_wait
        if not last and agent in turn.breakers.view.silent:
            return assignments.unavailable(turn, agent)
        if last and wait_for(MODEL, waits, batch=request.batch):
            return None  # The agent parks it, if its model is why the breaker is open.
        if not turn.breakers.admits(f"agent:{agent}", turn.task, request.tenant):
            return self.failure(
                "breaker_open",
                f"{agent} keeps failing, so its breaker is open. "
                "It is tried again after its `cooldown`.",
            )
        return None

    def _ask_a_person(self, turn: RouterTurn, failure: Failure) -> None:
        agent, rules = self.holder, turn.state.plan.agents
        warning = " It had already acted: see the task's actions." if self.acted else ""
        turn.ask(
            self,
            "fallback",
            "question",
            f"{agent} could not do this. What is the answer?",
            reason=failure.message + warning,
            agent=agent,
            input=self.input,
            schema=rules[self.step.agent].output_schema or rules[agent].output_schema,
        )

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if asked.purpose == "question":
            delegation.person_answered(turn, asked, decision, by)
        elif asked.purpose == "remote":
            relaying.decided(turn, asked, decision)
        elif asked.purpose != "fallback":
            actions.decided(turn, self, asked, decision, by)
        elif decision.decision == "approve":
            turn.finish(self, decision.value)
        else:
            message = f"{asked.question.reason} {by} gave no answer. {decision.reason}"
            turn.fail(self, self.failure("rejected", message.strip()))

    def signalled(self, turn: RouterTurn, asked: e.QuestionAsked, value: Json) -> None:
        answer(turn, turn.state.assignment(asked.assignment or ""), Answer(asked.call or "", value))

    def expired(self, turn: RouterTurn, asked: e.QuestionAsked, reason: str) -> None:
        late = Answer(asked.call or "", failure=Failure("timeout", reason))
        answer(turn, turn.state.assignment(asked.assignment or ""), late)

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot == REVIEWER:
            actions.reviewed(turn, self, child, ended)

    def before_end(self, turn: RouterTurn, ended: e.StepEnded) -> None:
        if self.assignment:
            assignments.recall(turn, turn.state.assignments[self.assignment])
        delegation.answer_waiters(turn, self, ended)
