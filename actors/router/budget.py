"""The task's budgets, lent to assignments before each model call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from callboard.actors.router import actions
from callboard.actors.router.state import Assignment, Pool, TaskState, evolve
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import AssignmentReport, Loan, Stop
from callboard.contracts.usage import NANO, NOTHING, UNLIMITED, Amount, used_since

TASK_POOL = "task"


def hear(turn: RouterTurn, assignment: Assignment, report: AssignmentReport) -> None:
    if report.serial <= assignment.report.serial:
        return
    turn.record(e.Reported(assignment.id, report))
    for index, pool in enumerate(assignment.pools):
        threshold = pool.limit.scaled(turn.state.plan.warn_at)
        reached = (
            pool.charged.tokens >= threshold.tokens or pool.charged.nano_usd >= threshold.nano_usd
        )
        if reached and not pool.warned:
            turn.record(e.BudgetWarned(pool.name, pool.charged, pool.limit, assignment.id, index))


def lend(turn: RouterTurn) -> None:
    """Grants requests whole and in order. One waits as long as a live loan could cover it."""
    queued_on: set[Pool] = set()
    for id, wanted in list(turn.state.borrowers.items()):
        assignment = turn.state.assignments[id]
        pools = assignment.pools
        short = [pool for pool in pools if not _free(pool).covers(wanted)]
        if hopeless := [pool for pool in short if not (_free(pool) + pool.live).covers(wanted)]:
            failure = _refusal(hopeless[0], wanted)
            turn.record(e.LoanRefused(id, failure))
            turn.say(assignment.agent, id, Stop(failure), assignment.hops)
        elif short or queued_on.intersection(pools):
            queued_on.update(short)
        else:
            # While there is plenty, a larger loan saves the next few calls from asking.
            plenty = reduce(Amount.at_most, map(_free, pools)).scaled(1 / 8)
            amount = wanted.scaled(3).at_most(plenty).at_least(wanted)
            turn.record(e.LoanGranted(id, amount))
            turn.say(assignment.agent, id, Loan(amount), assignment.hops)


def _free(pool: Pool) -> Amount:
    return pool.limit - pool.committed


def _refusal(pool: Pool, wanted: Amount) -> Failure:
    def shown(amount: Amount) -> str:
        amount = amount.at_least(NOTHING)
        parts = [f"{amount.tokens:,} tokens"] if pool.limit.tokens < UNLIMITED else []
        parts += [f"${amount.nano_usd / NANO:.6g}"] if pool.limit.nano_usd < UNLIMITED else []
        return " and ".join(parts)

    whose = "the task's" if pool.name == TASK_POOL else f"{pool.name}'s"
    return Failure(
        "budget_exhausted",
        f"The next model call needs up to {shown(wanted)}, and {whose} budget has "
        f"{shown(_free(pool) + pool.live)} left of {shown(pool.limit)}. "
        "Raise the budget, or lower the model's max_output_tokens.",
    )


@contextmanager
def rebooking(assignment: Assignment) -> Iterator[None]:
    """Keeps each pool's sums right across a change to the assignment."""
    before = _books(assignment) if assignment.pools else None
    yield
    if before:
        committed, charged, live = (a - b for a, b in zip(_books(assignment), before, strict=True))
        for pool in assignment.pools:
            pool.committed += committed
            pool.charged += charged
            pool.live += live


def _books(assignment: Assignment) -> tuple[Amount, Amount, Amount]:
    """What has not come back counts as spent, until the assignment says otherwise."""
    report = assignment.report
    committed = (assignment.lent - report.returned).at_least(report.charged)
    return committed, report.charged, NOTHING if assignment.silent else committed - report.charged


def _assignment(state: TaskState, id: str) -> Assignment:
    return state.assignments.get(id) or state.unsettled[id]


@evolve.on(e.Reported)
def _reported(state: TaskState, event: e.Reported, time: float) -> None:
    assignment = _assignment(state, event.assignment)
    state.usage += used_since(assignment.report.usage, event.report.usage)
    state.untrusted |= event.report.untrusted
    actions.apply_report(state, assignment, event.report)
    with rebooking(assignment):
        assignment.report = event.report


@evolve.on(e.LoanRequested)
def _requested(state: TaskState, event: e.LoanRequested, time: float) -> None:
    state.borrowers[event.assignment] = event.amount


@evolve.on(e.LoanGranted)
def _granted(state: TaskState, event: e.LoanGranted, time: float) -> None:
    del state.borrowers[event.assignment]
    with rebooking(assignment := state.assignments[event.assignment]):
        assignment.lent += event.amount


@evolve.on(e.LoanRefused)
def _refused(state: TaskState, event: e.LoanRefused, time: float) -> None:
    del state.borrowers[event.assignment]


@evolve.on(e.BudgetWarned)
def _warned(state: TaskState, event: e.BudgetWarned, time: float) -> None:
    _assignment(state, event.assignment).pools[event.level].warned = True
