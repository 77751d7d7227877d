"""`verify`."""

import os
from pathlib import Path

import msgspec

from callboard._cli import terminal, words
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._client import Client
from callboard._listing import PAGE
from callboard._record_file import read_record_file
from callboard._team import run_loop
from callboard.actors.runtime.post import Post
from callboard.actors.runtime.records import read_record
from callboard.bus.base import BusError
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER
from callboard.contracts.status import labels_of
from callboard.observability.verify import Fault
from callboard.observability.verify import verify as faults_in


class Checked(msgspec.Struct):
    id: str | None
    """None if the status is so damaged that it no longer says whose it is."""
    entries: int
    faults: list[Fault]


def verify(id: str | None = None, *, shared: Shared = DEFAULTS) -> int:
    """Check the signatures and chains of what is stored, and name what is wrong.

    Parameters
    ----------
    id
        Only this task, or this exported record.
    """

    checked = run_loop(_check(id, shared))
    faults = [(task.id, fault) for task in checked for fault in task.faults]
    if shared.json:
        terminal.out_json({"ok": not faults, "tasks": checked})
        return FAILED if faults else OK
    for task, fault in faults:
        whose = "A task" if task is None else f"Task {words.name(task)}"
        terminal.out(words.mark("failed"), f"{whose}: {words.name(str(fault))}")
    entries = sum(task.entries for task in checked)
    extent = f"{words.count(len(checked), 'task')}, {entries:,} signed entries"
    if faults:
        terminal.out(f"{words.count(len(faults), 'fault')} in {extent}.")
        return FAILED
    terminal.out(words.mark("completed"), f"No faults in {extent}.")
    return OK


async def _check(id: str | None, shared: Shared) -> list[Checked]:
    file = Path(id) if id and os.path.isfile(id) else None
    if file and file.suffix.lower() == ".json":
        return [_check_file(file)]
    try:
        async with shared.load().connect(shared.bus) as client:
            return await _check_all(client) if id is None else [await _check_one(client, id)]
    except CallboardError as error:
        # A task may be named after a file, so the task comes first.
        if file and error.code in ("unknown_task", "bad_team"):
            return [_check_file(file)]
        raise


def _check_file(path: Path) -> Checked:
    record, roster = read_record_file(path)
    router = roster.identities.get(ROUTER)
    keys = ", ".join(key.key for key in router.keys) if router else "none"
    terminal.say(f"Checked against the keys in the file. Compare its router's with yours: {keys}")
    return Checked(record.task, sum(map(len, record.journals.values())), faults_in(record, roster))


async def _check_one(client: Client, id: str) -> Checked:
    task, post = client.task(id), client._desk.post
    record = await read_record(post, id)
    entries = sum(map(len, record.journals.values()))
    if record.status is None and not entries:
        await task._known()  # Raises unless the task is still in the router's inbox.
        return Checked(id, 0, [])
    return Checked(id, entries, faults_in(record, post.keys.roster))


async def _check_all(client: Client) -> list[Checked]:
    post, before = client._desk.post, None
    checked: list[Checked] = []
    while page := await post.bus.list_status(labels_of(), PAGE, before):
        checked += [await _check_listed(client, post, record.data) for record in page]
        before = page[-1].position
    return checked


async def _check_listed(client: Client, post: Post, sealed: bytes) -> Checked:
    try:
        return await _check_one(client, (await post.open_status(sealed)).task)
    except BusError:
        raise
    except CallboardError as error:
        fault = Fault("status", None, error.code, error.message)
    try:
        claimed = msgspec.json.decode(sealed)["payload"]["task"]
        checked = await _check_one(client, claimed)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, CallboardError):
        return Checked(None, 0, [fault])
    # The damage may be in the id itself, which then names another task, and a sound one.
    return checked if checked.faults else Checked(None, 0, [fault])
