"""Starts a new task from an earlier one, keeping the steps that it finished."""

from itertools import takewhile

from msgspec import UNSET
from msgspec.structs import replace

from callboard._tasks.undos import Undos, undos_of
from callboard.actors.router.step_ids import REVIEWER, SUMMARISER
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as a
from callboard.contracts.events import task as e
from callboard.contracts.files import Files, marks_for
from callboard.contracts.messages import Fork, FromAgent, Kept, Submit
from callboard.contracts.plan import ToolEffect, strictest
from callboard.contracts.validated import marks_in
from callboard.contracts.values import digest, suggestion
from callboard.observability.record import TaskRecord, open_record
from callboard.observability.verify import verify

CORRECTABLE = ("agent", "gate", "value", "sleep", "wait")
"""The kinds of step whose output a fork can be given."""


async def fork_request(
    signed: SignedBus, of: str, id: str, from_step: str | None, output: Json
) -> Submit:
    """Return the request for task `id` as a fork of `of`, and copy the blobs that it will need."""
    sealed = await read_record(signed, of)
    if id == of or not sealed.status:
        message = "A fork needs an id of its own." if id == of else f"There is no task {of!r}."
        raise CallboardError("id_conflict" if id == of else "unknown_task", message)
    # Kept steps skip their gates and approvals, so the record must be verified first.
    if faults := verify(sealed, signed.keys.roster):
        raise CallboardError("bad_record", f"Task {of!r} cannot be forked: {faults[0]}")
    record = open_record(sealed)
    if record.opened is None:
        raise CallboardError("unknown_task", f"There is no record of task {of!r}.")
    refs = {
        name for entries in record.journals.values() for entry in entries for name in entry.refs
    }
    undos = undos_of(record)
    if undos.may_come:
        message = f"Task {of!r} may yet undo calls that a fork would rely on."
        raise CallboardError("unfinished", f"{message} Let it end, or cancel it, first.")
    kept, files = _finished_steps(record, undos.steps), Files()
    if from_step is not None:
        given = output if output is UNSET else files.take_from(output, "The value")
        kept = _before(record, kept, from_step, given)
    await signed.put_blobs(id, {name: record.blobs[name] for name in refs} | files.blobs)
    fork = _fork_of(record, record.opened, kept, undos)
    fork = replace(fork, validated=fork.validated | files.marks)
    request = replace(record.opened.request, fork=fork, after=None, if_busy="queue", seen_ended=())
    return replace(request, guarded=request.guarded and replace(request.guarded, sent_digest=None))


def _before(record: TaskRecord, kept: dict[str, Kept], name: str, output: Json) -> dict[str, Kept]:
    events = list(record.router_events())
    starts = [event for event in events if isinstance(event, e.StepStarted)]
    named = [start for start in starts if name in (start.name, start.step)]
    if not named:
        hint = suggestion(name, {start.name for start in starts})
        raise CallboardError("unknown_step", f"No step {name!r} ran in that task. {hint}")
    named = [start for start in named if start.parent] or named  # The first has the flow's name.
    if len(named) > 1:
        ids = ", ".join(start.step for start in named[:20])
        raise CallboardError("unknown_step", f"{name} ran {len(named)} times. Name one: {ids}.")
    [chosen] = named
    earlier = takewhile(
        lambda x: not (isinstance(x, e.StepEnded) and x.step == chosen.step), events
    )
    # Keep parallel branches, which do not depend on the chosen step. Drop its ancestors and
    # descendants.
    before = {
        event.step: kept[event.step]
        for event in earlier
        if isinstance(event, e.StepStarted)
        and event.step in kept
        and not f"{event.step}-".startswith(f"{chosen.step}-")
        and not chosen.step.startswith(f"{event.step}-")
    }
    if output is UNSET:
        return before
    if chosen.kind not in CORRECTABLE:
        message = f"{name} is a {chosen.kind} step. Give a value for an agent, gate or value in it."
        raise CallboardError("unknown_step", message)
    note = Failure(
        "corrected", f"A person gave this output, in a fork of {record.task}.", chosen.name
    )
    corrected = Kept(chosen.name, digest(chosen.input), output, (note,))
    return before | {chosen.step: corrected}


def _finished_steps(record: TaskRecord, undone: set[str]) -> dict[str, Kept]:
    """Return those that ended before the first of the `undone` steps began."""
    started: dict[str, e.StepStarted] = {}
    notes: list[e.Degraded] = []
    kept = {}
    for event in record.router_events():
        if isinstance(event, e.StepStarted):
            if event.step in undone:
                break
            started[event.step] = event
        elif isinstance(event, e.Degraded):
            notes.append(event)
        elif isinstance(event, e.StepEnded) and event.status == "completed":
            step = started[event.step]
            if step.kind in ("agent", "gate", "sleep", "wait") and step.slot not in (
                REVIEWER,
                SUMMARISER,
            ):
                own = tuple(n.note for n in notes if f"{n.step}-".startswith(f"{step.step}-"))
                kept[step.step] = Kept(step.name, digest(step.input), event.output, own)
    return kept


def _fork_of(record: TaskRecord, opened: e.TaskOpened, kept: dict[str, Kept], undos: Undos) -> Fork:
    """Summarise this task, and any that it was forked from, for the new task."""
    earlier = opened.request.fork or Fork(record.task)
    started = _tools_started(record, opened, undos.calls)
    untrusted, tainted, marks = earlier.untrusted, False, dict(earlier.validated)
    cited = [each for each in earlier.citations if any(k.name == each.step for k in kept.values())]
    for event in record.router_events():
        if isinstance(event, e.Reported):
            untrusted |= event.report.untrusted
        elif isinstance(event, e.AssignmentClosed):
            marks |= event.validated
            is_kept = any(
                event.assignment.startswith(f"{step}-") for step in kept if event.citations
            )
            cited += event.citations if is_kept else ()
        elif isinstance(event, e.SignalReceived):
            marks |= marks_for(event.signal.files)
        elif isinstance(event, e.QuestionClosed):
            marks |= marks_for(event.files)
        elif isinstance(event, e.StepEnded) and event.step in kept:
            tainted |= untrusted
    gave_out_keys = any(effect != "read" for _, effect in started) or any(
        isinstance(event, a.Assigned) and event.brief.model is None
        for entries in record.journals.values()
        for entry in entries
        for event in entry.events
    )

    def tools_with(effect: ToolEffect, before: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({*before, *(tool for tool, each in started if each == effect)}))

    return Fork(
        record.task,
        kept,
        acted=tools_with("once", earlier.acted),
        repeatable=tools_with("idempotent", earlier.repeatable),
        origin=earlier.origin or (record.task if gave_out_keys else None),
        untrusted=tainted,
        validated=marks_in([each.output for each in kept.values()], marks),
        citations=tuple(cited),
        undone=tuple(sorted({*earlier.undone, *undos.keys})),
        standing=tuple(sorted({*earlier.standing, *undos.standing_keys})),
    )


def _tools_started(
    record: TaskRecord, opened: e.TaskOpened, undone: set[tuple[str, str]]
) -> set[tuple[str, ToolEffect]]:
    """Return each tool with a call that stands, with its plan's or agent's stricter effect."""
    effects = {name: rule.effect for name, rule in opened.plan.tools.items()} if opened.plan else {}
    requests: dict[tuple[str, str], e.ActionRequested] = {}
    granted = []
    for event in record.router_events():
        if isinstance(event, e.ActionRequested):
            requests[event.assignment, event.call] = event
        elif isinstance(event, e.ActionGranted) and (event.assignment, event.call) not in undone:
            granted.append(requests[event.assignment, event.call])
    # Read the agents' own journals, since the router may not have received every report yet.
    for said in (said for log in record.journals.values() for entry in log for said in entry.said):
        stricter = said.body.report.stricter if isinstance(said.body, FromAgent) else {}
        for source, rule in stricter.items():
            effects[source] = strictest(effects.get(source, "read"), rule.effect)
    return {
        (request.tool, effects[request.source]) for request in granted if request.source in effects
    }
