"""An agent hands work to another agent, or a question to a person, and waits for the answer."""

from functools import partial
from typing import Any

from callboard.actors.router.node import Node
from callboard.actors.router.state import Assignment, TaskState, evolve
from callboard.actors.router.step_ids import DELEGATE
from callboard.actors.router.turn import RouterTurn
from callboard.actors.router.working import WorkingNode, answer, refuse, working
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, AskHuman, Decide, Delegate
from callboard.contracts.values import digest


def delegate(turn: RouterTurn, assignment: Assignment, request: Delegate) -> None:
    turn.record(e.CallHeard(assignment.id, request.call, request.validated))
    _hand_over(turn, assignment, request)


def _hand_over(turn: RouterTurn, assignment: Assignment, request: Delegate) -> None:
    if assignment.recalled:
        return
    state, node = turn.state, working(turn.state, assignment.step)
    work = digest(request.agent, request.input)
    if refusal := _refusal(state, assignment, request, work):
        refuse(turn, assignment, request.call, *refusal)
    elif done := state.work_done.get(work):
        answer(turn, assignment, Answer(request.call, done.output, untrusted=state.untrusted))
    else:
        step = state.work_under_way.get(work)
        if step is None:
            at, step = state.plan.agents[request.agent].step, f"{assignment.id}-{request.call}"
            turn.begin(node, at, DELEGATE, request.input, id=step)
        turn.record(e.Delegated(assignment.id, request.call, step, work))


def _refusal(
    state: TaskState, assignment: Assignment, request: Delegate, work: str
) -> tuple[str, str] | None:
    agent, done = request.agent, state.work_done.get(work)
    if agent not in state.plan.agents[assignment.agent].delegates:
        return "not_allowed", f"{assignment.agent} may not delegate to {agent}."
    if _is_passed_back(state, working(state, assignment.step), request.agent, work):
        return "circular", (
            f"{agent} is waiting for you to do this very work, so it cannot be passed back. "
            "Do it yourself, or answer with what is missing."
        )
    if done and done.failure:
        return "already_failed", (
            f"{agent} has already failed at this: {done.failure.message} "
            "Ask for something different, use another agent, or go on without it."
        )
    if assignment.hops >= state.plan.max_hops and not done:
        return "max_hops", (
            f"Delegation may go {state.plan.max_hops} levels deep, and you are at that limit. "
            "Do the work yourself."
        )
    return None


def _is_passed_back(state: TaskState, node: WorkingNode, agent: str, work: str) -> bool:
    """Whether `agent` waits for this step, and would be given this step's work or its own."""
    theirs = [each for each in _waiting_on(state, node) if each.step.agent == agent]
    return bool(theirs) and any(digest(agent, each.input) == work for each in (node, *theirs))


def _waiting_on(state: TaskState, node: WorkingNode) -> list[WorkingNode]:
    """The step, and every step that cannot end before it does."""
    found: dict[str, WorkingNode] = {}
    frontier: list[Node[Any] | None] = [node]
    while frontier:
        each = frontier.pop()
        if isinstance(each, WorkingNode) and each.id not in found:
            found[each.id] = each
            waiting = (state.assignments.get(id) for id, _ in each.waiters)
            frontier += [
                each.parent,
                *(state.nodes[a.step] for a in waiting if a and not a.recalled),
            ]
    return list(found.values())


def answer_waiters(turn: RouterTurn, node: WorkingNode, ended: e.StepEnded) -> None:
    failure = ended.failure
    if ended.status == "cancelled":
        failure = Failure("cancelled", f"{node.label} was cancelled before it finished.")
    for id, call in node.waiters:
        if not (waiter := turn.state.assignments.get(id)) or waiter.recalled:
            continue
        if ended.status == "cancelled" and not node.acted:
            # Shared work goes down with the step that asked first. This one still wants it.
            again = partial(_hand_over, turn, waiter, Delegate(call, node.step.agent, node.input))
            turn.soon(turn.state.nodes[waiter.step], again)
        else:
            answer(turn, waiter, Answer(call, ended.output, failure, turn.state.untrusted))


def remember(state: TaskState, node: WorkingNode, ended: e.StepEnded) -> None:
    if node.work:
        del state.work_under_way[node.work]
        if ended.status != "cancelled":
            state.work_done[node.work] = ended


def ask_person(turn: RouterTurn, assignment: Assignment, request: AskHuman) -> None:
    node = working(turn.state, assignment.step)
    turn.record(e.CallHeard(assignment.id, request.call))
    call, agent = (assignment.id, request.call), assignment.agent
    reason = f"{agent} asks."
    turn.ask(
        node,
        "question",
        "question",
        request.question,
        call,
        reason=reason,
        agent=agent,
        input=node.input,
    )


def person_answered(turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
    assert asked.assignment and asked.call
    assignment = turn.state.assignments[asked.assignment]
    if decision.decision == "approve":
        answer(turn, assignment, Answer(asked.call, decision.value))
    else:
        refuse(
            turn,
            assignment,
            asked.call,
            "rejected",
            f"{by} did not answer. {decision.reason}".strip(),
        )


@evolve.on(e.Delegated)
def _delegated(state: TaskState, event: e.Delegated, time: float) -> None:
    node = working(state, event.step)
    node.work = event.work
    node.waiters.append((event.assignment, event.call))
    state.work_under_way[event.work] = event.step
