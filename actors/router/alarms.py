"""Deadlines, timeouts and silent agents, all watched through one alarm per task."""

from callboard.actors.router import assignments, lifecycle
from callboard.actors.router.run import Run
from callboard.actors.router.state import TaskState, evolve
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import TASK, WATCHDOG, Alarm, Overdue


def enforce_deadline(run: Run, now: float) -> None:
    state = run.state
    if state.deadline and now >= state.deadline and not state.decided:
        seconds = round(state.deadline - state.opened_at, 3)
        step = next((node.label for node in reversed(state.nodes.values())), None)
        message = f"The task passed its deadline of {seconds:g} s."
        lifecycle.stop(run, "failed", Failure("deadline", message, step))


def rang(run: Run, notice: Overdue) -> None:
    state = run.state
    if notice.due != state.alarm:
        return
    run.record(e.AlarmRang(notice.silent))
    now = max(run.turn.now, notice.due)  # The watchdog's clock may be a little ahead of ours.
    enforce_deadline(run, now)
    for step, due in sorted(state.timers.items(), key=lambda timer: timer[1]):
        if due <= now and state.timers.get(step) == due:
            run.record(e.TimerSet(step, None))
            state.nodes[step].timed_out(run)
            run.settle()
    for assignment in list(state.assignments.values()):
        if assignment.agent in notice.silent and not assignment.silent and not assignment.parked:
            failure = assignments.unavailable(run, assignment.agent)
            assignments.give_up_on(run, assignment, failure, silent=True)
            run.settle()


def arm(run: Run) -> None:
    """Sets a new alarm only if it is sooner than the one outstanding, which is then stale."""
    state, now = run.state, run.turn.now
    if not state.opened or state.ended:
        return
    if state.decided:
        dues = [state.decided_at + lifecycle.GRACE_SECONDS]
    else:
        dues = [*state.timers.values(), *([state.deadline] if state.deadline else [])]
        check = now + state.plan.silence_seconds
        if state.alarm is None or check < state.alarm:
            working = any(not (a.parked or a.silent) for a in state.assignments.values())
            dues += [check] if working else []
    if dues and (state.alarm is None or min(dues) < state.alarm):
        run.record(e.AlarmSet(min(dues)))
        run.turn.say(WATCHDOG, TASK, Alarm(min(dues)))


@evolve.on(e.AlarmSet)
def _set(state: TaskState, event: e.AlarmSet, time: float) -> None:
    state.alarm = event.due


@evolve.on(e.AlarmRang)
def _rang(state: TaskState, event: e.AlarmRang, time: float) -> None:
    state.alarm = None
