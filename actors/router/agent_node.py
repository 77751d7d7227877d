"""The part of an agent's step that assignments, delegation and actions share."""

from msgspec.structs import replace

from callboard.actors.router.state import Assignment, Pool, TaskState
from callboard.actors.router.step_ids import REVIEWER
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.conversation import Handoff
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.files import files_in, marks_for, marks_held
from callboard.contracts.messages import Answer, Grant
from callboard.contracts.plan import HUMAN, AgentStep


class BaseAgentNode(Node[AgentStep]):
    def setup(self) -> None:
        self.assignment: str | None = None
        """The id of the assignment whose result the step waits for."""
        self.holder = self.step.agent
        """The agent whose work this is: the step's own, until a handoff."""
        self.attempt = 0
        self.last_pools: tuple[Pool, ...] = ()
        self.inherited_pools: tuple[Pool, ...] = ()
        """The budgets of the agents that have handed the step off."""
        self.acted = False
        """A `once` call was granted here or below, so the step must not start over."""
        self.work: str | None = None
        """For a delegate: the digest of its agent and input."""
        self.waiters: list[tuple[str, str]] = []
        """For a delegate: the assignments and calls that wait for its output."""

    @property
    def is_own_work(self) -> bool:
        """Whether the agent does its own job here, and not a review or a summary."""
        return not self.step.summary_tokens and self.slot != REVIEWER

    def candidates(self, state: TaskState) -> list[str]:
        """Return the step's holder, and then its fallbacks and those of the step's own agent."""
        if not self.is_own_work:
            return [self.holder]
        own = state.plan.agents[self.holder].fallback
        if self.holder == self.step.agent:
            return [self.holder, *own]
        both = dict.fromkeys([self.holder, *own, *state.plan.agents[self.step.agent].fallback])
        return sorted(both, key=lambda name: name == HUMAN)

    def hand_off(self, turn: RouterTurn, assignment: Assignment, handoff: Handoff) -> None:
        raise NotImplementedError

    def assignment_failed(self, turn: RouterTurn, failure: Failure) -> None:
        raise NotImplementedError


def agent_node(state: TaskState, step: str) -> BaseAgentNode:
    node = state.nodes[step]
    assert isinstance(node, BaseAgentNode)
    return node


def answer(
    turn: RouterTurn, assignment: Assignment, body: Answer | Grant, refusal: Failure | None = None
) -> None:
    known = turn.state.validated
    if isinstance(body, Answer):
        marks = marks_held(body.output, known)
    else:  # A person's edit may have added a file.
        marks = marks_for(
            file for file in files_in(body.arguments, known) if file in turn.state.decided_files
        )
    body = replace(body, validated=marks) if marks else body
    turn.record(e.CallAnswered(assignment.id, body.call, refusal))
    turn.say(assignment.agent, assignment.id, body, assignment.hops)


def refuse(turn: RouterTurn, assignment: Assignment, call: str, code: str, message: str) -> None:
    failure = Failure(code, message)
    answer(turn, assignment, Answer(call, failure=failure), failure)


def apply_call_received(state: TaskState, event: e.CallHeard) -> None:
    state.assignments[event.assignment].calls.add(event.call)
    state.validated |= event.validated


def apply_call_answered(state: TaskState, event: e.CallAnswered) -> None:
    state.assignments[event.assignment].calls.discard(event.call)
    state.call_timers.pop((event.assignment, event.call), None)
