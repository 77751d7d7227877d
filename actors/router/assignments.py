"""Sends assignments to agents, recalls them, and handles their results."""

from functools import reduce
from typing import Any

from msgspec.structs import replace

from callboard.actors.router import actions, budget, handoffs, signals
from callboard.actors.router.agent_node import BaseAgentNode, agent_node
from callboard.actors.router.session import history
from callboard.actors.router.state import Assignment, Pool, StepState, TaskState
from callboard.actors.router.step_ids import REVIEWER, SUMMARISER
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.files import marks_for, marks_held
from callboard.contracts.messages import Assign, Cancel, Finished
from callboard.contracts.plan import HistoryForm
from callboard.contracts.usage import Amount


def dispatch(turn: RouterTurn, node: BaseAgentNode, agent: str, attempt: int) -> None:
    state, handed = turn.state, tuple(node.handoffs)
    id = f"{node.id}-h{len(handed)}a{attempt}" if handed else f"{node.id}-a{attempt}"
    turn.record(e.Dispatched(node.id, id, agent, attempt))
    rule, limits = state.plan.agents[agent], [pool.limit for pool in state.assignments[id].pools]
    limits += [account.limit for account in turn.accounts()]
    is_full_job = node.step.summary_tokens is None
    tools, request = rule.tools if is_full_job else (), state.opening.request
    assign = Assign(
        input=node.input,
        timeout_seconds=rule.timeout_seconds,
        tools=tools,
        delegates=rule.delegates if is_full_job else (),
        deadline=state.deadline,
        budget=reduce(Amount.at_most, limits) if limits else None,
        metadata=request.metadata,
        stands_in_for=node.holder if attempt else None,
        summary_tokens=node.step.summary_tokens,
        review=node.slot == REVIEWER,
        untrusted=state.untrusted,
        rules={tool: state.rule_of(tool) for tool in tools},
        origin=request.fork.origin if request.fork else None,
        undone=request.fork.undone if request.fork else (),
        validated=marks_held(node.input, state.validated),
        tenant=request.tenant,
        priority=request.priority,
        batch=request.batch,
        max_wait=rule.max_wait,
        quiet=_is_quiet(state, node),
    )
    if is_full_job:
        assign = _with_conversation(assign, state, node, agent)
    turn.say(agent, id, assign, node.hops)


def _with_conversation(assign: Assign, state: TaskState, node: BaseAgentNode, agent: str) -> Assign:
    """An agent that is handed a step, and has no `history`, gets that of the step's own agent."""
    own, is_handed = state.plan.agents[agent], node.holder != node.step.agent
    rule = state.plan.agents[node.step.agent] if is_handed and not own.history else own
    if not (rule.history or own.handoffs or is_handed or node.handoffs):
        return assign
    turns, form = history.shown_to(state, agent, rule), rule.history_form or HistoryForm()
    summary = state.summary if form.summary and state.summary and state.summary.text else None
    files = [file for past in turns for file in past.all_files]
    files += [file for each in node.handoffs for call in each.calls for file in call.files]
    may_hand_off = bool(own.handoffs) and node.is_own_work
    return replace(
        assign,
        history=turns,
        summary=summary,
        remember=form.tools and node.is_own_work and state.opening.request.session is not None,
        handoffs=own.handoffs if may_hand_off else (),
        hops_left=handoffs.hops_left(state, node) if may_hand_off else 0,
        handed=tuple(node.handoffs),
        step_agent=node.step.agent if is_handed else None,
        untrusted=any(each and each.untrusted for each in (assign, summary, *turns)),
        validated=assign.validated | marks_for(files),
    )


def _is_quiet(state: TaskState, node: BaseAgentNode) -> bool:
    """A guard that could still refuse this text may be that of an agent which delegated it."""
    around: StepState[Any] | None = node
    while isinstance(around, BaseAgentNode):
        names = around.step.agent, around.holder, around.candidates(state)[around.attempt]
        if around.slot == SUMMARISER or any(state.plan.agents[name].guarded for name in names):
            return True
        around = around.parent
    return False


def recall(turn: RouterTurn, assignment: Assignment, *, silent: bool = False) -> None:
    if not assignment.recalled:
        turn.say(assignment.agent, assignment.id, Cancel(), assignment.hops)
    turn.record(e.Recalled(assignment.id, silent))


def give_up_on(turn: RouterTurn, assignment: Assignment, failure: Failure) -> None:
    """Fail an assignment whose result will never arrive."""
    wanted = not assignment.recalled
    signals.take_back(turn, assignment, assignment.report.parked_on)
    recall(turn, assignment, silent=True)
    if wanted:
        agent_node(turn.state, assignment.step).assignment_failed(turn, failure)


def unavailable(turn: RouterTurn, agent: str) -> Failure:
    return Failure(
        "unavailable",
        f"No replica of {agent} has been heard from for {turn.state.plan.silence_seconds:g} s. "
        f"Start one with `callboard actor {agent}`.",
    )


def finished(turn: RouterTurn, assignment: Assignment, result: Finished) -> None:
    actions.close_all(turn, assignment, result.actions)
    signals.take_back(turn, assignment, result.unused_waits)
    wanted, complete = not assignment.recalled, result.status == "completed"
    partial = None if complete else result.output
    step = turn.node(assignment.step).label if wanted else ""
    cited = tuple(replace(each, step=step) for each in result.citations if wanted and complete)
    closed = assignment.id, result.status, result.failure, partial, result.validated, cited
    turn.record(e.AssignmentClosed(*closed, result.calls))
    if not wanted:
        return
    node = agent_node(turn.state, assignment.step)
    for note in result.degraded:
        turn.degrade(node, node.failure(note.code, note.message))
    if result.handoff:
        node.hand_off(turn, assignment, result.handoff)
    elif complete:
        turn.finish(node, result.output)
    else:
        node.assignment_failed(turn, result.failure or Failure("cancelled", "It was cancelled."))


def apply_dispatched(state: TaskState, event: e.Dispatched) -> None:
    node = agent_node(state, event.step)
    node.assignment, node.attempt = event.assignment, event.attempt
    pools: tuple[Pool, ...] = (state.pool,) if state.pool else ()
    if isinstance(node.parent, BaseAgentNode) and node.parent.assignment:
        pools = state.assignments[node.parent.assignment].pools
    pools, payers = node.inherited_pools or pools, [event.agent]
    if node.holder != node.step.agent and not node.handoffs:
        payers.insert(0, node.step.agent)  # As in the task in which it handed the step off.
    pools += tuple(
        Pool(name, limit) for name in payers if (limit := state.plan.agents[name].budget)
    )
    node.last_pools = pools
    state.assignments[event.assignment] = Assignment(
        event.assignment, event.agent, node.id, node.hops, pools
    )


def _detach(state: TaskState, assignment: Assignment) -> None:
    if not assignment.recalled:
        agent_node(state, assignment.step).assignment = None
    assignment.recalled = True
    state.loan_requests.pop(assignment.id, None)
    for call in assignment.calls:
        state.call_timers.pop((assignment.id, call), None)


def apply_recalled(state: TaskState, event: e.Recalled) -> None:
    assignment = state.assignments[event.assignment]
    _detach(state, assignment)
    with budget.updating_pools(assignment):
        assignment.silent |= event.silent


def apply_assignment_closed(state: TaskState, event: e.AssignmentClosed) -> None:
    assignment = state.assignments.pop(event.assignment)
    state.validated |= event.validated
    state.citations |= dict.fromkeys(event.citations)
    for call in event.calls:
        state.calls.setdefault(assignment.agent, []).append(replace(call, agent=assignment.agent))
    _detach(state, assignment)
    with budget.updating_pools(assignment):
        # A closed assignment spends nothing more, so a loan that it never received is freed.
        assignment.silent = True
        assignment.lent = assignment.report.returned + assignment.report.charged
    if event.partial and not assignment.hops:
        state.partial = event.partial
    usage = assignment.report.usage
    lost_a_call = assignment.report.charged.tokens > usage.input_tokens + usage.output_tokens
    # An undo needs a result that this has overtaken, or the late one of an earlier start.
    awaited = (
        a.outcome == "unknown" or (a.key and (a.starts > 1 or not a.kept))
        for a in assignment.actions.values()
    )
    if lost_a_call or any(awaited):
        state.unsettled[assignment.id] = assignment
