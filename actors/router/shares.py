"""A task's shares of its quotas: the slices that it has drawn, from which it lends to assignments.

A loan needs room in a share of each quota, as well as in each budget. `quota.py` is the other side.

A share is repaid whole, once none of it is on loan. Deadlock is avoided by order: a task draws on
its tenant's quota before the team's, and while it waits for one it keeps only those before it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from callboard.actors.router.state import Pool, Share, TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts import messages as m
from callboard.contracts.events import task as e
from callboard.contracts.quota_messages import Draw, Drawn, DrawWaits, Repay
from callboard.contracts.quotas import Account
from callboard.contracts.usage import NOTHING, Amount

CALLS_PER_SLICE = 3
KEEP_SECONDS = 30.0
"""How long a task may keep a share that it is not using."""


def spare_in(state: TaskState, account: Account) -> Amount:
    share = state.shares.get(account.journal)
    return share.pool.limit - share.pool.committed if share else NOTHING


def first_short(state: TaskState, accounts: Sequence[Account], needed: Amount) -> Account | None:
    """Return the first quota of which the task holds too little for this loan."""
    for account in accounts:
        if account.journal not in state.shares or not spare_in(state, account).covers(needed):
            return account
    return None


def rebalance(turn: RouterTurn, accounts: Sequence[Account], unmet: Sequence[Amount]) -> None:
    """Repay the shares that the task should not keep, and draw for the first of the unmet loans."""
    state = turn.state
    short = first_short(state, accounts, unmet[0]) if unmet else None
    wanted = [each.journal for each in accounts[: accounts.index(short) if short else None]]
    for journal, share in list(state.shares.items()):
        keeps = journal in wanted and (short or _may_keep(turn, share))
        if not keeps and share.pool.returnable == NOTHING:
            repay = Repay(tuple(share.slices), share.pool.committed)
            turn.record(e.ShareRepaid(journal))
            turn.say(m.ROUTER, m.QUOTA, repay, task=journal)
    if short and short.journal not in state.draws:
        total = sum(unmet, NOTHING).scaled(CALLS_PER_SLICE)
        draw = Draw(turn.task, turn.seq, short, unmet[0], total)
        turn.record(e.ShareRequested(draw))
        turn.say(m.ROUTER, m.QUOTA, draw, task=short.journal)


def _may_keep(turn: RouterTurn, share: Share) -> bool:
    state, working = turn.state, turn.state.assignments.values()
    in_outage = bool(working) and all(each.parked or each.report.outages for each in working)
    is_idle = state.decided or in_outage or state.is_suspended()
    return not (is_idle or share.is_scarce or turn.now > share.drawn_at + KEEP_SECONDS)


def ask_again(turn: RouterTurn) -> None:
    """Repeat the open draws, with today's limits. It also makes the quota look at the time."""
    for account in turn.accounts():
        if draw := turn.state.draws.get(account.journal):
            turn.say(m.ROUTER, m.QUOTA, replace(draw, account=account), task=account.journal)


def drawn(turn: RouterTurn, answer: Drawn) -> None:
    """Take a slice, even an unwanted one, so that it is repaid. Or pass a refusal on."""
    state, journal = turn.state, answer.account.journal
    draw = state.draws.get(journal)
    if not answer.refusal:
        if (journal, answer.slice) not in state.slices_seen:
            turn.record(e.ShareAnswered(answer))
    elif draw and draw.serial == answer.serial:
        turn.record(e.ShareAnswered(answer))
        is_current = any(account.journal == journal for account in turn.accounts())
        for id, needed in list(state.loan_requests.items()) if is_current else ():
            if needed.covers(draw.needed):
                turn.refuse_loan(id, answer.refusal)


def note_wait(turn: RouterTurn, notice: DrawWaits) -> None:
    state, draw = turn.state, turn.state.draws.get(notice.account.journal)
    is_known = state.awaited_share and state.awaited_share[0] == notice
    if draw and draw.serial == notice.serial and not is_known:
        turn.record(e.ShareAwaited(notice))


def waits_of(state: TaskState) -> list[m.Outage]:
    """Show a queued draw as an outage of its quota, for each agent that waits for a loan."""
    if not (state.awaited_share and state.loan_requests):
        return []
    notice, since = state.awaited_share
    reason = f"The rest of {notice.account.title} is lent to tasks under way."
    reason += " If those were stopped, `callboard resume` finishes them."
    agents = dict.fromkeys(state.assignments[id].agent for id in state.loan_requests)
    service = f"{m.QUOTA}:{notice.account.owner}"
    return [m.Outage(agent, service, reason, since, notice.until) for agent in agents]


def apply_share_awaited(state: TaskState, event: e.ShareAwaited) -> None:
    since = state.awaited_share[1] if state.awaited_share else state.updated_at
    state.awaited_share = event.notice, since


def apply_share_requested(state: TaskState, event: e.ShareRequested) -> None:
    state.draws[event.draw.account.journal] = event.draw


def apply_share_answered(state: TaskState, event: e.ShareAnswered) -> None:
    answer, journal = event.answer, event.answer.account.journal
    if (draw := state.draws.get(journal)) and draw.serial == answer.serial:
        del state.draws[journal]
        state.awaited_share = None
    if not answer.refusal:
        share = state.shares.setdefault(journal, Share(Pool(journal, NOTHING)))
        share.pool.limit += answer.amount
        share.slices.append(answer.slice)
        share.is_scarce, share.drawn_at = answer.is_scarce, state.updated_at
        state.slices_seen.add((journal, answer.slice))


def apply_share_repaid(state: TaskState, event: e.ShareRepaid) -> None:
    del state.shares[event.journal]
