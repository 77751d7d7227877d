"""Signals: values that clients send to a task, for a `wait` step or `context.wait`.

A wait is a question that only a signal can answer. A signal is kept until a wait of its name takes
it, and each goes to one wait: the oldest signal to the oldest wait.
"""

from collections.abc import Iterable
from typing import Any

from callboard.actors.router.state import Assignment, TaskState
from callboard.actors.router.step_ids import ROOT
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.files import blobs_of, marks_for
from callboard.contracts.messages import AgentMessage, SendSignal
from callboard.contracts.waits import MOST_KEPT_SIGNALS, signal_fault


def received(turn: RouterTurn, message: AgentMessage, signal: SendSignal) -> None:
    state = turn.state
    refusal = _refusal(turn, message.sender, signal)
    turn.record(e.RequestApplied(message.id, refusal))
    if refusal or state.ended or (signal.name, signal.key) in state.signal_keys:
        return
    turn.record(e.SignalReceived(message.id, signal, message.sender, message.time))
    turn.uses += blobs_of(signal.files)
    for asked in state.waits:
        if asked.question.signal == signal.name and _offer_to(turn, asked):
            return


def _refusal(turn: RouterTurn, sender: str, signal: SendSignal) -> Failure | None:
    state = turn.state
    if state.opened and not turn.may_steer(sender):
        return Failure("forbidden", "This is not your task.")
    if fault := signal_fault(signal.name, signal.key):
        return Failure("bad_request", fault)
    is_awaited = any(asked.question.signal == signal.name for asked in state.waits)
    if len(state.signals) >= MOST_KEPT_SIGNALS and not is_awaited:
        message = f"The task holds {MOST_KEPT_SIGNALS:,} signals that no wait has taken."
        return Failure("too_many_signals", f"{message} Check their names, or send it later.")
    return None


def drop_forbidden(turn: RouterTurn) -> None:
    """A signal can overtake its task, before anyone knows whose that is."""
    for early in list(turn.state.signals.values()):
        if not turn.may_steer(early.by):
            turn.record(e.SignalTaken(early.id, None))


def wait(
    turn: RouterTurn,
    node: Node[Any],
    name: str,
    timeout_seconds: float | None,
    call: tuple[str, str] | tuple[None, None] = (None, None),
) -> None:
    """Wait for a signal. The node's `signalled` or `expired` is called."""
    agent = turn.state.assignments[call[0]].agent if call[0] else None
    due = None if timeout_seconds is None else turn.now + timeout_seconds
    question = f"Waits for the signal {name}."
    _offer_to(
        turn,
        turn.ask(
            node, "signal", "signal", question, call, signal=name, agent=agent, expires_at=due
        ),
    )


def _offer_to(turn: RouterTurn, asked: e.QuestionAsked) -> bool:
    """Give the wait the oldest signal of its name, unless that was sent after it expired."""
    question, node = asked.question, turn.node(asked.step)
    named = (each for each in turn.state.signals.values() if each.signal.name == question.signal)
    if not (kept := next(named, None)) or kept.sent_at > (question.expires_at or kept.sent_at):
        return False
    turn.record(e.SignalTaken(kept.id, question.id))
    turn.record(e.QuestionClosed(question.id, "approve", kept.by))
    node.signalled(turn, asked, kept.signal.value)
    return True


def take_back(turn: RouterTurn, assignment: Assignment, calls: Iterable[str]) -> None:
    """Keep again the signals that these waits took, and that the agent's function never got."""
    for call in calls:
        if call in assignment.signals:
            turn.record(e.SignalReturned(assignment.id, call))


def offer_returned(turn: RouterTurn) -> None:
    state = turn.state
    if state.signals and any(isinstance(event, e.SignalReturned) for event in turn.events):
        for asked in state.waits:
            if asked.question.id in state.questions:
                _offer_to(turn, asked)
                turn.run_deferred()


def timed_out(turn: RouterTurn, asked: e.QuestionAsked) -> None:
    question = asked.question
    turn.record(e.QuestionClosed(question.id, "timeout"))
    waited = round((question.expires_at or 0) - question.asked_at, 3)
    reason = f"Timeout: the signal {question.signal} did not come within {waited:.12g} s."
    turn.node(asked.step).expired(turn, asked, reason)


def note_unused(turn: RouterTurn) -> None:
    """A misspelt or late signal must not vanish unseen."""
    for name in dict.fromkeys(each.signal.name for each in turn.state.signals.values()):
        message = f"The signal {name} was sent, and nothing was waiting for it."
        turn.record(e.Degraded(ROOT, Failure("signal_unused", message)))


def apply_signal_received(state: TaskState, event: e.SignalReceived) -> None:
    state.signals[event.id] = event
    if event.signal.key is not None:
        state.signal_keys.add((event.signal.name, event.signal.key))


def apply_signal_taken(state: TaskState, event: e.SignalTaken) -> None:
    signal = (kept := state.signals.pop(event.id)).signal
    if event.question is None:
        state.signal_keys.discard((signal.name, signal.key))
        return
    state.validated |= marks_for(signal.files)
    if (asked := state.questions[event.question]).assignment and asked.call:
        state.assignments[asked.assignment].signals[asked.call] = kept


def apply_signal_returned(state: TaskState, event: e.SignalReturned) -> None:
    kept = [state.assignments[event.assignment].signals.pop(event.call), *state.signals.values()]
    state.signals = {each.id: each for each in sorted(kept, key=lambda each: each.sent_at)}
