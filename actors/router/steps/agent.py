"""One agent's step: an assignment, and then its fallbacks in order."""

from typing import Any

from callboard.actors.router import actions, assignments, delegation
from callboard.actors.router.node import REVIEWER, Node
from callboard.actors.router.run import Run
from callboard.actors.router.state import TaskState
from callboard.actors.router.working import WorkingNode
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Decide
from callboard.contracts.plan import HUMAN


class AgentNode(WorkingNode):
    def absorb(self, child: Node[Any], ended: e.StepEnded) -> None:
        """A delegate's output goes to the agent that asked, not to the flow."""

    def retire(self, state: TaskState, ended: e.StepEnded) -> None:
        delegation.remember(state, self, ended)

    def start(self, run: Run, previous: Json) -> None:
        self._try_from(run, 0, None)

    def assignment_failed(self, run: Run, failure: Failure) -> None:
        run.clear(self)
        self._try_from(run, self.attempt + 1, self.failure(failure.code, failure.message))

    def _try_from(self, run: Run, first: int, failure: Failure | None) -> None:
        candidates = self._candidates(run)
        for attempt, name in list(enumerate(candidates))[first:]:
            if failure and name != HUMAN and (self.acted or failure.code == "content_refused"):
                # Another agent would act again, or take the same content round the filter.
                continue
            if failure:
                message = f"{failure.message} Fell back to {name}."
                run.degrade(self, self.failure(failure.code, message))
            if failure and name == HUMAN:
                self._ask_a_person(run, failure)
                return
            failure = self._obstacle(run, name, last=attempt == len(candidates) - 1)
            if failure is None:
                assignments.dispatch(run, self, name, attempt)
                return
        assert failure
        run.fail(self, failure)

    def _candidates(self, run: Run) -> tuple[str, ...]:
        agent = self.step.agent
        if self.step.summary_tokens or self.slot == REVIEWER:
            return (agent,)
        return (agent, *run.state.plan.agents[agent].fallback)

    def _obstacle(self, run: Run, agent: str, *, last: bool) -> Failure | None:
        if not last and not run.turn.admits(f"silent:{agent}", run.turn.task):
            return assignments.unavailable(run, agent)
        if not run.turn.admits(f"agent:{agent}", run.turn.task):
            message = f"{agent} keeps failing, so its breaker is open. "
            message += "It is tried again after its `cooldown`."
            return self.failure("breaker_open", message)
        return None

    def _ask_a_person(self, run: Run, failure: Failure) -> None:
        agent = self.step.agent
        warning = " It had already acted: see the task's actions." if self.acted else ""
        run.ask(
            self,
            "fallback",
            "question",
            f"{agent} could not do this. What is the answer?",
            reason=failure.message + warning,
            agent=agent,
            input=self.input,
            schema=run.state.plan.agents[agent].output_schema,
        )

    def decided(self, run: Run, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if asked.purpose == "question":
            delegation.person_answered(run, asked, decision, by)
        elif asked.purpose != "fallback":
            actions.decided(run, self, asked, decision, by)
        elif decision.decision == "approve":
            run.finish(self, decision.value)
        else:
            message = f"{asked.question.reason} {by} gave no answer. {decision.reason}"
            run.fail(self, self.failure("rejected", message.strip()))

    def child_ended(self, run: Run, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot == REVIEWER:
            actions.reviewed(run, self, child, ended)

    def ending(self, run: Run, ended: e.StepEnded) -> None:
        if self.assignment:
            assignments.recall(run, run.state.assignments[self.assignment])
        delegation.answer_waiters(run, self, ended)
