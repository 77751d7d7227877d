"""Starts a new task from an earlier one, keeping the steps that it finished."""

from msgspec.structs import replace

from callboard._client import Client
from callboard._task import Task
from callboard.actors.router.node import REVIEWER
from callboard.actors.runtime.records import read_record
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.messages import Fork, Kept
from callboard.contracts.values import digest
from callboard.observability.record import TaskRecord, open_record
from callboard.observability.verify import verify


async def fork_failed(client: Client, of: str, id: str) -> Task:
    """The rest runs with today's team. Repeating a `once` tool needs a person's approval."""
    post = client._desk.post
    client._desk.require("approve")
    sealed = await read_record(post, of)
    # What is kept skips gates and approvals, so it must be what the router really recorded.
    if faults := verify(sealed, post.keys.roster):
        raise CallboardError("bad_record", f"Task {of!r} cannot be forked: {faults[0]}")
    record = open_record(sealed)
    if record.opened is None:
        raise CallboardError("unknown_task", f"There is no record of task {of!r}.")
    refs = {
        name for entries in record.journals.values() for entry in entries for name in entry.refs
    }
    await post.put_blobs(id, {name: record.blobs[name] for name in refs})
    fork = Fork(of, _finished_steps(record), _once_tools_started(record, record.opened))
    return await client._submit(id, replace(record.opened.request, fork=fork, after=None))


def _finished_steps(record: TaskRecord) -> dict[str, Kept]:
    started: dict[str, e.StepStarted] = {}
    notes: list[e.Degraded] = []
    kept = {}
    for event in (event for entry in record.router for event in entry.events):
        if isinstance(event, e.StepStarted):
            started[event.step] = event
        elif isinstance(event, e.Degraded):
            notes.append(event)
        elif isinstance(event, e.StepEnded) and event.status == "completed":
            step = started[event.step]
            if step.kind in ("agent", "gate") and step.slot != REVIEWER:
                own = tuple(n.note for n in notes if f"{n.step}-".startswith(f"{step.step}-"))
                kept[step.step] = Kept(step.name, digest(step.input), event.output, own)
    return kept


def _once_tools_started(record: TaskRecord, opened: e.TaskOpened) -> tuple[str, ...]:
    requests: dict[tuple[str, str], e.ActionRequested] = {}
    tools = set(opened.request.fork.acted if opened.request.fork else ())
    for event in (event for entry in record.router for event in entry.events):
        if isinstance(event, e.ActionRequested):
            requests[event.assignment, event.call] = event
        elif isinstance(event, e.ActionGranted) and opened.plan:
            request = requests[event.assignment, event.call]
            if opened.plan.tools[request.source].effect == "once":
                tools.add(request.tool)
    return tuple(sorted(tools))
