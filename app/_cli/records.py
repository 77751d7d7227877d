"""`export`, `verify` and `replay`: the commands that read a task's record."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.verification import Verified, verify_all, verify_record, verify_task
from callboard._simulation.record_file import read_record_file
from callboard._tasks.service import TaskService
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File, blob_of, stored_in
from callboard.contracts.messages import ROUTER
from callboard.contracts.roster import Roster
from callboard.contracts.values import plain
from callboard.observability.audit import audit, damage
from callboard.observability.record import open_record, write_record
from callboard.observability.verify import Fault


def export(
    id: str,
    *,
    format: Literal["record", "audit", "otlp"] = "audit",
    file: str | None = None,
    shared: Shared = DEFAULTS,
) -> int:
    """Print a task's record or audit trail, or send its trace again. It is verified first.

    Parameters
    ----------
    id
        The task.
    format
        `record` prints one file that `verify` and `replay` read. `audit` prints JSON Lines.
        `otlp` sends the spans where the OTEL_* variables say.
    file
        Print the bytes of one of the task's files instead: its ref, or its name in the output.
    """
    if file is not None:
        if format != "audit":
            raise CallboardError("usage", "Give --file or --format, not both.")
        return _export_file(id, file, shared)

    async def read(tasks: TaskService) -> tuple[TaskService, SealedRecord, Verified]:
        return tasks, *await verify_task(tasks, id)

    tasks, record, verified = shared.call(read)
    faults = verified.faults
    for fault in faults:
        terminal.say(terminal.mark("failed"), words.name(str(fault)))
    if format == "audit":
        _print_audit(record, faults)
    elif format == "record" and not faults:
        terminal.out_exact(write_record(record, _roster_for(record, tasks.roster)))
    elif not faults:
        _send_trace(record, tasks.deployment.definition.env, shared)
    elif shared.json:
        terminal.out_json({"id": id, "sent": False, "faults": faults})
    if faults:
        effect = "Do not rely on this trail" if format == "audit" else "Nothing was sent"
        terminal.say((f"The record of task {words.name(id)} is damaged. {effect}.", "bold red"))
    return FAILED if faults else OK


def _roster_for(record: SealedRecord, roster: Roster) -> Roster:
    """Leave out the bound identities that took no part, since the file may go to a tenant."""
    heard = {entry.heard.sender for entry in open_record(record).router if entry.heard}
    kept = {n: each for n, each in roster.identities.items() if each.tenant is None or n in heard}
    return Roster(roster.version, kept)


def _export_file(id: str, wanted: str, shared: Shared) -> int:
    async def read(tasks: TaskService) -> File:
        task = tasks.task(id)
        if blob_of(wanted):
            return await task.file(wanted)
        files = [stored[KEY] for stored in stored_in((await task.status()).output)]
        refs = sorted({each["ref"] for each in files if each["name"] == wanted})
        if len(refs) == 1:
            return await task.file(refs[0])
        cause = f"{len(refs) or 'no'} files named {wanted[:80]!r}"
        cure = f"Give one of the refs that `{shared.command('show', id)}` lists."
        raise CallboardError("unknown_file", f"The output of task {id!r} has {cause}. {cure}")

    if terminal.out_is_terminal() and not shared.json:
        raise CallboardError("usage", "A file's bytes could garble the terminal. Add `> FILE`.")
    found = shared.call(read)
    if shared.json:
        terminal.out_json(plain(found, "The file"))
    else:
        terminal.out_bytes(found.data)
    return OK


def _print_audit(record: SealedRecord, faults: list[Fault]) -> None:
    lines = damage(record.task, faults)
    try:
        lines += audit(open_record(record))
    except (CallboardError, LookupError, TypeError):
        # A damaged record may be unreadable. Then only the lines about its damage are printed.
        if not faults:
            raise
    for line in lines:
        terminal.out_exact(terminal.json_text(line))


def _send_trace(record: SealedRecord, env: Mapping[str, str], shared: Shared) -> None:
    from callboard.observability.export import resend_trace

    trace_id = resend_trace(open_record(record), env)
    sent = {"id": record.task, "sent": True, "trace_id": trace_id}
    shared.emit(sent, terminal.mark("completed"), f"Sent trace {trace_id}.")


def verify(id: str | None = None, *, shared: Shared = DEFAULTS) -> int:
    """Check the signatures and chains of what is stored, and name what is wrong.

    Parameters
    ----------
    id
        Only this task, or this exported record.
    """
    checked = _verify(id, shared)
    faults = [(task.id, fault) for task in checked for fault in task.faults]
    if shared.json:
        terminal.out_json({"ok": not faults, "tasks": checked})
        return FAILED if faults else OK
    for task, fault in faults:
        whose = "A task" if task is None else f"Task {words.name(task)}"
        terminal.out(terminal.mark("failed"), f"{whose}: {words.name(str(fault))}")
    entries = sum(task.entries for task in checked)
    extent = f"{words.count(len(checked), 'task')}, {entries:,} signed entries"
    if faults:
        terminal.out(f"{words.count(len(faults), 'fault')} in {extent}.")
        return FAILED
    terminal.out(terminal.mark("completed"), f"No faults in {extent}.")
    return OK


def _verify(id: str | None, shared: Shared) -> list[Verified]:
    if id is None:
        return shared.call(verify_all)
    file = Path(id) if os.path.isfile(id) else None
    if file and file.suffix.lower() == ".json":
        return [_verify_file(file)]
    try:
        return [shared.call(lambda tasks: verify_task(tasks, id))[1]]
    except CallboardError as error:
        # An id may also be a file's name. The task takes precedence.
        if file and error.code in ("unknown_task", "bad_team"):
            return [_verify_file(file)]
        raise


def _verify_file(path: Path) -> Verified:
    record, roster = read_record_file(path)
    router = roster.identities.get(ROUTER)
    keys = ", ".join(key.key for key in router.keys) if router else "none"
    terminal.say(f"Checked against the keys in the file. Compare its router's with yours: {keys}")
    return verify_record(record, roster)


def replay(file: Path, /, *, shared: Shared = DEFAULTS) -> int:
    """Run today's team on a record's answers, and show the first thing that it asks differently.

    No model or tool is called. Function agents run.

    Parameters
    ----------
    file
        What `callboard export ID --format record` printed.
    """
    from callboard._simulation.replay import Difference, replay_record

    try:
        replay_record(file, shared.load)
    except Difference as found:
        if shared.json:
            difference = {"step": found.step, "message": found.message, "diff": found.diff}
            terminal.out_json({"ok": False, "difference": difference})
            return FAILED
        terminal.out(terminal.mark("failed"), (f"{found.step}: {found.message}", "bold"))
        for line in found.diff.splitlines():
            terminal.out((line, {"-": "red", "+": "green"}.get(line[:1], "")))
        return FAILED
    same = "The team asks for the same things, and ends the same."
    shared.emit({"ok": True, "difference": None}, terminal.mark("completed"), same)
    return OK
