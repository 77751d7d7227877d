"""What assignments, delegation and actions need to know of an agent's step."""

from msgspec.structs import replace

from callboard.actors.router.node import Node
from callboard.actors.router.state import Assignment, TaskState, evolve
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, Grant
from callboard.contracts.plan import AgentStep
from callboard.contracts.validated import marks_in


class WorkingNode(Node[AgentStep]):
    def setup(self) -> None:
        self.assignment: str | None = None
        """The one whose result is wanted."""
        self.attempt = 0
        self.acted = False
        """A `once` call was granted here or below, so this step must not be done afresh."""
        self.work: str | None = None
        self.waiters: list[tuple[str, str]] = []
        """If it is a delegate: the assignments and calls that want its output."""

    def assignment_failed(self, turn: RouterTurn, failure: Failure) -> None:
        raise NotImplementedError


def working(state: TaskState, step: str) -> WorkingNode:
    node = state.nodes[step]
    assert isinstance(node, WorkingNode)
    return node


def answer(
    turn: RouterTurn, assignment: Assignment, body: Answer | Grant, refusal: Failure | None = None
) -> None:
    if isinstance(body, Answer) and (marks := marks_in(body.output, turn.state.validated)):
        body = replace(body, validated=marks)
    turn.record(e.CallAnswered(assignment.id, body.call, refusal))
    turn.say(assignment.agent, assignment.id, body, assignment.hops)


def refuse(turn: RouterTurn, assignment: Assignment, call: str, code: str, message: str) -> None:
    failure = Failure(code, message)
    answer(turn, assignment, Answer(call, failure=failure), failure)


@evolve.on(e.CallHeard)
def _heard(state: TaskState, event: e.CallHeard, time: float) -> None:
    state.assignments[event.assignment].calls.add(event.call)
    state.validated |= event.validated


@evolve.on(e.CallAnswered)
def _answered(state: TaskState, event: e.CallAnswered, time: float) -> None:
    state.assignments[event.assignment].calls.discard(event.call)
