"""Gives work to agents, takes it back, and hears how it ended."""

from functools import reduce

from callboard.actors.router import actions, budget
from callboard.actors.router.state import Assignment, Pool, TaskState, evolve
from callboard.actors.router.step_ids import REVIEWER
from callboard.actors.router.turn import RouterTurn
from callboard.actors.router.working import WorkingNode, working
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Assign, Cancel, Finished
from callboard.contracts.usage import Amount
from callboard.contracts.validated import marks_in


def dispatch(turn: RouterTurn, node: WorkingNode, agent: str, attempt: int) -> None:
    state, id = turn.state, f"{node.id}-a{attempt}"
    turn.record(e.Dispatched(node.id, id, agent, attempt))
    rule, limits = state.plan.agents[agent], [pool.limit for pool in state.assignments[id].pools]
    whole_job = node.step.summary_tokens is None
    tools, fork = rule.tools if whole_job else (), state.opening.request.fork
    history = state.history[-rule.history :] if rule.history and whole_job else ()
    order = Assign(
        input=node.input,
        timeout_seconds=rule.timeout_seconds,
        tools=tools,
        delegates=rule.delegates if whole_job else (),
        deadline=state.deadline,
        budget=reduce(Amount.at_most, limits) if limits else None,
        metadata=state.opening.request.metadata,
        history=history,
        stands_in_for=node.step.agent if attempt else None,
        summary_tokens=node.step.summary_tokens,
        review=node.slot == REVIEWER,
        untrusted=state.untrusted or any(exchange.untrusted for exchange in history),
        rules={tool: state.rule_of(tool) for tool in tools},
        origin=fork.origin if fork else None,
        validated=marks_in(node.input, state.validated),
    )
    turn.say(agent, id, order, node.hops)


def recall(turn: RouterTurn, assignment: Assignment, *, silent: bool = False) -> None:
    if not assignment.recalled:
        turn.say(assignment.agent, assignment.id, Cancel(), assignment.hops)
    turn.record(e.Recalled(assignment.id, silent))


def give_up_on(turn: RouterTurn, assignment: Assignment, failure: Failure, *, silent: bool) -> None:
    """Fails an assignment whose own result will not come."""
    wanted = not assignment.recalled
    recall(turn, assignment, silent=silent)
    if wanted:
        working(turn.state, assignment.step).assignment_failed(turn, failure)


def unavailable(turn: RouterTurn, agent: str) -> Failure:
    return Failure(
        "unavailable",
        f"No replica of {agent} has been heard from for {turn.state.plan.silence_seconds:g} s. "
        f"Start one with `callboard actor {agent}`.",
    )


def finished(turn: RouterTurn, assignment: Assignment, result: Finished) -> None:
    actions.close_all(turn, assignment, result.actions)
    wanted, complete = not assignment.recalled, result.status == "completed"
    partial = None if complete else result.output
    turn.record(
        e.AssignmentClosed(assignment.id, result.status, result.failure, partial, result.validated)
    )
    if not wanted:
        return
    node = working(turn.state, assignment.step)
    for note in result.degraded:
        turn.degrade(node, node.failure(note.code, note.message))
    if complete:
        turn.finish(node, result.output)
    else:
        node.assignment_failed(turn, result.failure or Failure("cancelled", "It was cancelled."))


@evolve.on(e.Dispatched)
def _dispatched(state: TaskState, event: e.Dispatched, time: float) -> None:
    node = working(state, event.step)
    node.assignment, node.attempt = event.assignment, event.attempt
    pools: tuple[Pool, ...] = (state.pool,) if state.pool else ()
    if isinstance(node.parent, WorkingNode) and node.parent.assignment:
        pools = state.assignments[node.parent.assignment].pools
    if limit := state.plan.agents[event.agent].budget:
        pools = (*pools, Pool(event.agent, limit))
    assignment = Assignment(event.assignment, event.agent, node.id, node.hops, pools)
    state.assignments[assignment.id] = assignment


def _let_go(state: TaskState, assignment: Assignment) -> None:
    if not assignment.recalled:
        working(state, assignment.step).assignment = None
    assignment.recalled = True
    state.borrowers.pop(assignment.id, None)


@evolve.on(e.Recalled)
def _recalled(state: TaskState, event: e.Recalled, time: float) -> None:
    assignment = state.assignments[event.assignment]
    _let_go(state, assignment)
    with budget.rebooking(assignment):
        assignment.silent |= event.silent


@evolve.on(e.AssignmentClosed)
def _closed(state: TaskState, event: e.AssignmentClosed, time: float) -> None:
    assignment = state.assignments.pop(event.assignment)
    state.validated |= event.validated
    _let_go(state, assignment)
    with budget.rebooking(assignment):
        # It can spend nothing more, so a loan that it never received is free again.
        assignment.silent = True
        assignment.lent = assignment.report.returned + assignment.report.charged
    if event.partial and not assignment.hops:
        state.partial = event.partial
    usage = assignment.report.usage
    lost_a_call = assignment.report.charged.tokens > usage.input_tokens + usage.output_tokens
    if lost_a_call or any(each.outcome == "unknown" for each in assignment.actions.values()):
        state.unsettled[assignment.id] = assignment
