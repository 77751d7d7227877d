"""Loans: how a budget holds while many agents spend from it at once.

The router owns every budget, as a `Pool`: one for the task, and one for each assignment whose
agent has a budget. An assignment draws on its own pool and on every pool above it.

An agent may call a model only if its loan covers the most that the call can cost. Otherwise it
sends `Borrow` and waits. Its reports give running totals of what it was charged and what it has
returned, so a repeated or overtaken report does no harm. For each assignment and pool:

    committed  = lent - returned        never more than the pool's limit
    returnable = committed - charged    zero once the assignment is silent

The router answers each request, in order of arrival, in one of three ways:

- It grants it whole, if every pool has that much uncommitted.
- It keeps it waiting, if returnable loans could make up the difference. Later requests on the
  same pool wait behind it, so that a large request is not starved.
- It refuses it, if even the return of every loan would be too little.

A loan to an assignment that has gone silent counts as spent, until a late report says otherwise.
Under a quota, a loan also needs room in the task's share of it: see `shares.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce

from callboard.actors.router import actions, shares, spending
from callboard.actors.router.state import Assignment, Pool, TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import AssignmentReport, Loan
from callboard.contracts.quotas import Account
from callboard.contracts.usage import NOTHING, Amount

TASK_POOL = "task"


def record_report(turn: RouterTurn, assignment: Assignment, report: AssignmentReport) -> None:
    """Record a report that is newer than the last, and warn of any pool that is nearly spent."""
    if report.serial <= assignment.report.serial:
        return
    turn.record(e.Reported(assignment.id, report))
    for index, pool in enumerate(assignment.pools):
        if not pool.warned and pool.charged.reaches(pool.limit, turn.state.plan.warn_at):
            turn.record(e.BudgetWarned(pool.name, pool.charged, pool.limit, assignment.id, index))


def lend(turn: RouterTurn) -> None:
    """Grant or refuse each waiting request that can be decided."""
    state = turn.state
    if not (state.loan_requests or state.shares):
        return
    queued_on: set[Pool] = set()
    accounts = turn.accounts()
    unmet: list[Amount] = []
    for id, wanted in list(state.loan_requests.items()):
        assignment = state.assignments[id]
        pools = assignment.pools
        short = [pool for pool in pools if not _free(pool).covers(wanted)]
        if exhausted := [
            pool for pool in short if not (_free(pool) + pool.returnable).covers(wanted)
        ]:
            turn.refuse_loan(id, _refusal(exhausted[0], wanted))
        elif short or queued_on.intersection(pools):
            queued_on.update(short)
        elif unmet or shares.first_short(state, accounts, wanted):
            unmet.append(wanted)
        else:
            _grant(turn, assignment, wanted, accounts)
    shares.rebalance(turn, accounts, unmet)


def _grant(
    turn: RouterTurn, assignment: Assignment, wanted: Amount, accounts: list[Account]
) -> None:
    """If the pools and shares can spare it, lend extra so that the next few calls need not ask."""
    state = turn.state
    spare = [_free(pool).scaled(1 / 8) for pool in assignment.pools]
    spare += [shares.spare_in(state, a).scaled(1 / len(state.loan_requests)) for a in accounts]
    amount = reduce(Amount.at_most, spare, wanted.scaled(3)).at_least(wanted)
    turn.record(e.LoanGranted(assignment.id, amount, tuple(each.journal for each in accounts)))
    expires = min((each.ends for each in accounts), default=None)
    turn.say(assignment.agent, assignment.id, Loan(amount, expires), assignment.hops)


def _free(pool: Pool) -> Amount:
    return pool.limit - pool.committed


def _refusal(pool: Pool, wanted: Amount) -> Failure:
    shown = partial(Amount.described, limit=pool.limit)
    whose = "the task's" if pool.name == TASK_POOL else f"{pool.name}'s"
    return Failure(
        "budget_exhausted",
        f"The next model call needs up to {shown(wanted)}, and {whose} budget has "
        f"{shown(_free(pool) + pool.returnable)} left of {shown(pool.limit)}. "
        "Raise the budget, or lower the model's max_output_tokens.",
    )


@contextmanager
def updating_pools(assignment: Assignment) -> Iterator[None]:
    """Update the totals of the assignment's pools for a change that is made inside the block."""
    before = _totals(assignment) if assignment.pools or assignment.shares else None
    yield
    if before:
        committed, charged, returnable = (
            a - b for a, b in zip(_totals(assignment), before, strict=True)
        )
        for pool in (*assignment.pools, *assignment.shares):
            pool.committed += committed
            pool.charged += charged
            pool.returnable += returnable


def _totals(assignment: Assignment) -> tuple[Amount, Amount, Amount]:
    """Return the assignment's committed, charged and returnable amounts."""
    report = assignment.report
    committed = (assignment.lent - report.returned).at_least(report.charged)
    return committed, report.charged, NOTHING if assignment.silent else committed - report.charged


def apply_assignment_reported(state: TaskState, event: e.Reported) -> None:
    assignment = state.assignment(event.assignment)
    state.usage += event.report.usage - assignment.report.usage
    state.untrusted |= event.report.untrusted
    actions.apply_report(state, assignment, event.report)
    spending.apply_report(state, assignment, event.report)
    with updating_pools(assignment):
        assignment.report = event.report


def apply_loan_requested(state: TaskState, event: e.LoanRequested) -> None:
    state.loan_requests[event.assignment] = event.amount


def apply_loan_granted(state: TaskState, event: e.LoanGranted) -> None:
    del state.loan_requests[event.assignment]
    assignment = state.assignments[event.assignment]
    # An agent returns all that it holds before it borrows, so it can change shares here.
    assignment.shares = tuple(state.shares[journal].pool for journal in event.quotas)
    with updating_pools(assignment):
        assignment.lent += event.amount


def apply_loan_refused(state: TaskState, event: e.LoanRefused) -> None:
    del state.loan_requests[event.assignment]


def apply_budget_warned(state: TaskState, event: e.BudgetWarned) -> None:
    state.assignment(event.assignment).pools[event.level].warned = True
