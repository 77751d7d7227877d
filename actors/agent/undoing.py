"""Decides for an assignment that only undoes a call: it makes one `once` call, and ends with it."""

from callboard.actors.agent import calls
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Assign
from callboard.contracts.models import ToolOffer
from callboard.contracts.plan import UNDO_SUFFIX


def accept(turn: AgentTurn, order: Assign) -> None:
    name, source = f"{order.undo}{UNDO_SUFFIX}", order.undo or ""
    if not (spec := turn.agent.spec_with_undo(source)):
        turn.record(e.Assigned(order, e.Brief()))
        turn.halt("not_allowed", f"{turn.agent.name} no longer has an `undo` for {source}.")
        return
    tool = ToolOffer(name, f"Undoes {source}.", {"type": "object"})
    offer = e.Offer(tool, name, effect="once", needs_grant=True, timeout_seconds=spec.timeout)
    turn.record(e.Assigned(order, e.Brief(offers=(offer,))))
    calls.make(turn, name, order.input, None, order.validated)


def end(turn: AgentTurn) -> None:
    [call] = turn.state.calls.values()
    assert call.result
    if failure := call.result.failure:
        turn.halt(failure.code, failure.message)
    else:
        turn.complete(call.result.output, {})
