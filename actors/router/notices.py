"""Notices for the webhook. Each is stored in the entry that caused it, so none is lost.

Notices carry ids, codes and counts, and never prompts, arguments or results.
"""

from collections.abc import Iterator

from callboard.actors.router.state import TaskState
from callboard.actors.runtime.turn import Behaviour, Input, Turn
from callboard.contracts import messages as m
from callboard.contracts.base import Json
from callboard.contracts.events import task as e


def notify(turn: Turn[TaskState], *, was_waiting: bool) -> None:
    state = turn.state
    for kind, facts in _notices(turn, was_waiting):
        about = {"task": turn.task, "flow": state.known_flow, "trace_id": state.opening.trace_id}
        if (tenant := state.opening.request.tenant) is not None:
            about["tenant"] = tenant
        turn.say(m.WATCHDOG, m.TASK, m.Notify(kind, about | facts))


def _notices(turn: Turn[TaskState], was_waiting: bool) -> Iterator[tuple[str, dict[str, Json]]]:
    state, newly_asked = turn.state, False
    for event in turn.events:
        match event:
            case e.BudgetWarned():
                amounts = {"spent": event.spent.shown(), "limit": event.limit.shown()}
                yield "budget.warning", {"budget": event.pool, **amounts}
            case e.TaskEnded():
                yield f"task.{event.status}", _outcome_facts(state)
            case e.QuestionAsked():
                newly_asked |= not event.question.advisory
    if state.is_waiting() and (newly_asked or not was_waiting):
        questions = [asked.question for asked in state.questions.values()]
        waiting_for = [
            {"id": q.id, "kind": q.kind, "agent": q.agent, "tool": q.tool}
            | ({"signal": q.signal, "expires_at": q.expires_at} if q.signal else {})
            for q in questions
            if not q.advisory
        ]
        yield "task.waiting", {"waiting_for": waiting_for}


def _outcome_facts(state: TaskState) -> dict[str, Json]:
    failure, usage = state.decided and state.decided.failure, state.usage
    undos = [action.undo for action in state.actions if action.undo]
    counts = {"done": undos.count("done"), "failed": undos.count("failed")}
    return ({"undos": counts} if undos else {}) | {
        "error": failure.code if failure else None,
        "degraded": sorted({event.note.code for event in state.degraded}),
        "tokens": usage.input_tokens + usage.output_tokens,
        "usd": usage.usd,
    }


class BreakerLog(Behaviour[None]):
    """Notifies once when a breaker opens, though every watchdog replica reports it by one id."""

    def initial(self) -> None:
        return None

    def decide(self, turn: Turn[None], input: Input) -> None:
        if isinstance(input, m.AgentMessage) and isinstance(body := input.body, m.BreakerOpened):
            turn.say(m.WATCHDOG, m.BREAKERS, m.Notify("breaker.opened", {"breaker": body.breaker}))
