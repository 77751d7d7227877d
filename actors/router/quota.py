"""A quota's journal: it lends slices to tasks, as a task's budget lends to its assignments.

    task                       quota
    Draw              -->      joins the queue
                      <--      DrawWaits, if it is not answered at once
                      <--      Drawn: a slice, or a refusal
    Repay             -->      closes slices, and says how much of them was spent

What is spent, plus the open slices, never exceeds the limit. A slice that is never repaid stays
open, so it counts as spent. Draws are answered in order, as `budget.py` answers loans: lent if
there is room, kept waiting if open slices could make room, and otherwise refused.

While the quota has plenty left, a slice is enough for several calls, and the task may keep it from
step to step. Once it is scarce, a slice is for one call and comes straight back.

The journal is long and busy, so it has checkpoints, takes messages in batches, and does not keep
all their ids. Every message is therefore safe to handle twice, and a task asks again until it has
its answer. `shares.py` is the task's side.
"""

from dataclasses import dataclass, field
from typing import Any

from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts import messages as m
from callboard.contracts.errors import Failure
from callboard.contracts.events import quota as e
from callboard.contracts.quota_messages import Draw, Drawn, DrawWaits, Repay
from callboard.contracts.quotas import Account
from callboard.contracts.usage import NOTHING, Amount
from callboard.contracts.values import digest

CHECKPOINT_EVENTS = 256
OVERDUE_SECONDS = 600.0
"""Nobody waits for a slice that has been out for this long."""
WARN_AT = 0.8


@dataclass(slots=True)
class QuotaState:
    account: Account | None = None
    """As the latest draw gave it. Its limit changes when the team's file does."""
    spent: Amount = NOTHING
    on_loan: Amount = NOTHING
    slices: dict[str, e.QuotaLent] = field(default_factory=dict)
    latest: dict[str, Drawn] = field(default_factory=dict)
    """By task, its newest slice, if that is open."""
    waiting: dict[str, Draw] = field(default_factory=dict)
    refused_at: float | None = None
    """Set if the latest answer was a refusal, and the limit has not changed since."""
    warned: bool = False
    events: int = 0
    """How many there have been since the last checkpoint."""


class QuotaLedger(Behaviour[QuotaState]):
    has_checkpoints = takes_batches = True

    def is_checkpoint(self, event: Any) -> bool:
        return isinstance(event, e.QuotaCheckpoint)

    def initial(self) -> QuotaState:
        return QuotaState()

    def trace_id(self, state: QuotaState) -> str:
        """Its answers belong to no one task's trace."""
        return digest(m.QUOTA)

    def evolve(self, state: QuotaState, event: Any, time: float) -> None:
        state.events += 1
        match event:
            case e.QuotaAsked(draw):
                if draw.account != state.account:
                    state.account, state.refused_at, state.warned = draw.account, None, False
                state.waiting[draw.task] = draw
            case e.QuotaLent():
                del state.waiting[event.task]
                state.refused_at = None
                _open_slice(state, event)
            case e.QuotaRefused(task):
                del state.waiting[task]
                state.refused_at = time
            case e.QuotaRepaid(slices, spent):
                state.spent += spent
                for lent in map(state.slices.pop, slices):
                    state.on_loan -= lent.answer.amount
                    if state.latest.get(lent.task) == lent.answer:
                        del state.latest[lent.task]
            case e.QuotaWarned():
                state.warned = True
            case e.QuotaCheckpoint():
                _restore(state, event)

    def decide(self, turn: Turn[QuotaState], input: Input) -> None:
        _checkpoint_if_due(turn)
        match body := input.body if isinstance(input, m.AgentMessage) else None:
            case Draw() as draw:
                _on_draw(turn, draw)
            case Repay(slices, spent) if all(each in turn.state.slices for each in slices):
                turn.record(e.QuotaRepaid(slices, spent))
                _warn_if_nearly_spent(turn)
        while turn.state.waiting and _answer(turn, next(iter(turn.state.waiting.values()))):
            pass
        if isinstance(body, Draw) and turn.state.waiting.get(body.task) == body:
            newest = next(reversed(turn.state.slices.values()))
            notice = DrawWaits(body.account, body.serial, newest.time + OVERDUE_SECONDS)
            turn.say(m.ROUTER, m.TASK, notice, task=body.task)


def _on_draw(turn: Turn[QuotaState], draw: Draw) -> None:
    lent, waiting = turn.state.latest.get(draw.task), turn.state.waiting.get(draw.task)
    if lent and lent.serial == draw.serial:
        turn.say(m.ROUTER, m.TASK, lent, task=draw.task)
    elif waiting != draw and not (waiting and waiting.serial > draw.serial):
        turn.record(e.QuotaAsked(draw))


def _answer(turn: Turn[QuotaState], draw: Draw) -> bool:
    """Lend or refuse, and return False if the draw must wait."""
    state, account = turn.state, draw.account
    unspent = account.limit - state.spent
    free = unspent - state.on_loan
    if free.covers(draw.needed):
        is_scarce = not unspent.scaled(1 / 2).covers(state.on_loan + draw.wanted)
        amount, id = draw.needed if is_scarce else draw.wanted, f"{turn.seq}.{len(turn.events)}"
        answer = Drawn(account, draw.serial, id, amount, is_scarce)
        turn.record(e.QuotaLent(draw.task, answer, turn.now))
    elif (free + _returnable(state, turn.now)).covers(draw.needed):
        return False
    else:
        answer = Drawn(
            account, draw.serial, refusal=_refusal(draw, is_lent=unspent.covers(draw.needed))
        )
        turn.record(e.QuotaRefused(draw.task))
    turn.say(m.ROUTER, m.TASK, answer, task=draw.task)
    return True


def _returnable(state: QuotaState, now: float) -> Amount:
    recent = (each for each in state.slices.values() if now < each.time + OVERDUE_SECONDS)
    return sum((each.answer.amount for each in recent), NOTHING)


def _refusal(draw: Draw, *, is_lent: bool) -> Failure:
    """The team's limit and spending are left out, since a tenant may read this."""
    account = draw.account
    lent = " The rest is lent to tasks that are slow or stopped, and may come back." * is_lent
    return Failure(
        "quota_exhausted",
        f"The next model call needs up to {draw.needed.described(account.limit)}, and "
        f"{account.title} has less left.{lent} It renews at {account.renewal}. "
        "Retry the task then, or raise the quota.",
    )


def _warn_if_nearly_spent(turn: Turn[QuotaState]) -> None:
    state = turn.state
    if state.account and not state.warned and state.spent.reaches(state.account.limit, WARN_AT):
        turn.record(e.QuotaWarned(state.account, state.spent))


def _open_slice(state: QuotaState, lent: e.QuotaLent) -> None:
    state.slices[lent.answer.slice], state.latest[lent.task] = lent, lent.answer
    state.on_loan += lent.answer.amount


def _checkpoint_if_due(turn: Turn[QuotaState]) -> None:
    """A large state is written less often, so that checkpoints cost the same for each event."""
    s = turn.state
    if not turn.events and s.events >= max(CHECKPOINT_EVENTS, len(s.slices) + len(s.waiting)):
        unsettled = tuple(s.slices.values()), tuple(s.waiting.values())
        turn.record(e.QuotaCheckpoint(s.account, s.spent, *unsettled, s.refused_at, s.warned))


def _restore(state: QuotaState, saved: e.QuotaCheckpoint) -> None:
    state.events, state.account, state.spent = 0, saved.account, saved.spent
    state.refused_at, state.warned = saved.refused_at, saved.warned
    state.waiting = {draw.task: draw for draw in saved.waiting}
    state.on_loan, state.slices, state.latest = NOTHING, {}, {}
    for lent in saved.slices:
        _open_slice(state, lent)
