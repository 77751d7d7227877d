"""Watches a task's deadline, its timers and its agents' silence, with one alarm."""

from math import inf

from callboard.actors.router import actions, assignments, lifecycle, signals, sleeps
from callboard.actors.router.state import Assignment, TaskState
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import TASK, WATCHDOG, Alarm, Overdue


def enforce_deadline(turn: RouterTurn, now: float) -> None:
    state = turn.state
    if state.deadline and now >= state.deadline and not state.decided:
        seconds = round(state.deadline - state.opened_at, 3)
        step = next((node.label for node in reversed(state.nodes.values())), None)
        message = f"The task passed its deadline of {seconds:g} s."
        lifecycle.stop(turn, "failed", Failure("deadline", message, step))


def rang(turn: RouterTurn, notice: Overdue) -> None:
    state = turn.state
    if notice.due != state.alarm:
        return
    turn.record(e.AlarmRang(notice.silent))
    now = max(turn.now, notice.due)  # The watchdog's clock may be a little ahead of ours.
    enforce_deadline(turn, now)
    for step, due in sorted(state.timers.items(), key=lambda timer: timer[1]):
        if due <= now and state.timers.get(step) == due:
            turn.record(e.TimerSet(step, None))
            turn.node(step).timed_out(turn)
            turn.run_deferred()
    for asked in state.approvals:
        if asked.question.expires_at and asked.question.expires_at <= now:
            actions.timed_out(turn, asked)
    for asked in state.waits:
        due = asked.question.expires_at or inf
        if due <= now and asked.question.id in state.questions:
            signals.timed_out(turn, asked)
            turn.run_deferred()
    for (id, call), timer in list(state.call_timers.items()):
        if timer.due <= now:
            sleeps.wake(turn, state.assignments[id], call)
    for assignment in list(state.assignments.values()):
        if assignment.agent in notice.silent and _is_watched(assignment):
            failure = assignments.unavailable(turn, assignment.agent)
            assignments.give_up_on(turn, assignment, failure)
            turn.run_deferred()


def _is_watched(assignment: Assignment) -> bool:
    """An undo has no fallback, so it waits for its agent to come back."""
    return not (assignment.parked or assignment.silent or assignment.is_undo)


def arm(turn: RouterTurn) -> None:
    """Set an alarm if one is needed sooner than the current one, which `rang` then ignores."""
    state, now = turn.state, turn.now
    if not state.opened or state.ended:
        return
    if state.decided and now < state.decided_at + lifecycle.GRACE_SECONDS:
        dues = [state.decided_at + lifecycle.GRACE_SECONDS]
    else:
        dues = state.dues(checks=True)
        check = now + state.plan.silence_seconds
        if state.alarm is None or check < state.alarm:
            dues += [check] if any(map(_is_watched, state.assignments.values())) else []
    if dues and (state.alarm is None or min(dues) < state.alarm):
        turn.record(e.AlarmSet(min(dues)))
        turn.say(WATCHDOG, TASK, Alarm(min(dues)))


def apply_alarm_set(state: TaskState, event: e.AlarmSet) -> None:
    state.alarm = event.due


def apply_alarm_rang(state: TaskState, event: e.AlarmRang) -> None:
    state.alarm = None


def apply_call_timer_set(state: TaskState, event: e.CallTimerSet) -> None:
    state.call_timers[event.assignment, event.call] = event


def apply_timer_set(state: TaskState, event: e.TimerSet) -> None:
    if event.due is None:
        state.timers.pop(event.step, None)
    else:
        state.timers[event.step] = event.due
