"""Handles an agent's request for work from another agent, or for an answer from a person."""

from functools import partial
from typing import Any

from callboard.actors.router.agent_node import BaseAgentNode, agent_node, answer, refuse
from callboard.actors.router.handoffs import hops_left
from callboard.actors.router.state import Assignment, StepState, TaskState
from callboard.actors.router.step_ids import DELEGATE
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Answer, AskHuman, Decide, Delegate
from callboard.contracts.values import digest


def delegate(turn: RouterTurn, assignment: Assignment, request: Delegate) -> None:
    turn.record(e.CallHeard(assignment.id, request.call, request.validated))
    _start_or_share(turn, assignment, request)


def _start_or_share(turn: RouterTurn, assignment: Assignment, request: Delegate) -> None:
    """Start the delegate's step, unless identical work is running or has already ended."""
    if assignment.recalled:
        return
    state, node = turn.state, agent_node(turn.state, assignment.step)
    work = digest(request.agent, request.input)
    if refusal := _refusal(state, assignment, request, work):
        refuse(turn, assignment, request.call, *refusal)
    elif done := state.ended_work.get(work):
        answer(turn, assignment, Answer(request.call, done.output, untrusted=state.untrusted))
    else:
        step = state.running_work.get(work)
        if step is None:
            step = f"{assignment.id}-{request.call}"
            turn.begin_agent(node, request.agent, DELEGATE, request.input, id=step)
        turn.record(e.Delegated(assignment.id, request.call, step, work))


def _refusal(
    state: TaskState, assignment: Assignment, request: Delegate, work: str
) -> tuple[str, str] | None:
    agent, done = request.agent, state.ended_work.get(work)
    if agent not in state.plan.agents[assignment.agent].delegates:
        return "not_allowed", f"{assignment.agent} may not delegate to {agent}."
    if _is_passed_back(state, agent_node(state, assignment.step), request.agent, work):
        return "circular", (
            f"{agent} is waiting for you to do this very work, so it cannot be passed back. "
            "Do it yourself, or answer with what is missing."
        )
    if done and done.failure:
        return "already_failed", (
            f"{agent} has already failed at this: {done.failure.message} "
            "Ask for something different, use another agent, or go on without it."
        )
    if hops_left(state, agent_node(state, assignment.step)) <= 0 and not done:
        return "max_hops", (
            f"Delegation may go {state.plan.max_hops} levels deep, and you are at that limit. "
            "Do the work yourself."
        )
    return None


def _is_passed_back(state: TaskState, node: BaseAgentNode, agent: str, work: str) -> bool:
    """Whether `agent` waits for this step, and would be given this step's work or its own."""
    theirs = [each for each in _waiting_on(state, node) if agent in (each.step.agent, each.holder)]
    return bool(theirs) and any(digest(agent, each.input) == work for each in (node, *theirs))


def _waiting_on(state: TaskState, node: BaseAgentNode) -> list[BaseAgentNode]:
    """Return the step, and every step that cannot end before it does."""
    found: dict[str, BaseAgentNode] = {}
    frontier: list[StepState[Any] | None] = [node]
    while frontier:
        each = frontier.pop()
        if isinstance(each, BaseAgentNode) and each.id not in found:
            found[each.id] = each
            waiting = (state.assignments.get(id) for id, _ in each.waiters)
            frontier += [
                each.parent,
                *(state.nodes[a.step] for a in waiting if a and not a.recalled),
            ]
    return list(found.values())


def answer_waiters(turn: RouterTurn, node: BaseAgentNode, ended: e.StepEnded) -> None:
    failure = ended.failure
    if ended.status == "cancelled":
        failure = Failure("cancelled", f"{node.label} was cancelled before it finished.")
    for id, call in node.waiters:
        if not (waiter := turn.state.assignments.get(id)) or waiter.recalled:
            continue
        if ended.status == "cancelled" and not node.acted:
            # Shared work is cancelled with the step that asked first, so restart it for this one.
            again = partial(
                _start_or_share, turn, waiter, Delegate(call, node.step.agent, node.input)
            )
            turn.defer(turn.node(waiter.step), again)
        else:
            answer(turn, waiter, Answer(call, ended.output, failure, turn.state.untrusted))


def ask_person(turn: RouterTurn, assignment: Assignment, request: AskHuman) -> None:
    node = agent_node(turn.state, assignment.step)
    turn.record(e.CallHeard(assignment.id, request.call))
    turn.ask(
        node,
        "question",
        "question",
        request.question,
        (assignment.id, request.call),
        reason=f"{assignment.agent} asks.",
        agent=assignment.agent,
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


def apply_delegated(state: TaskState, event: e.Delegated) -> None:
    node = agent_node(state, event.step)
    node.work = event.work
    node.waiters.append((event.assignment, event.call))
    state.running_work[event.work] = event.step
