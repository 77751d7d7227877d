"""`export`, `verify` and `replay`: the commands that read a task's record."""

import os
from pathlib import Path

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.exports import Export, Format, file_named
from callboard._operations.verification import (
    Verification,
    Verified,
    verify_all,
    verify_record,
    verify_task,
)
from callboard._simulation.record_file import read_record_file
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER
from callboard.contracts.values import plain


def export(
    id: str,
    *,
    format: Format = "audit",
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

    found = shared.call(lambda tasks: Export.of(tasks, id))
    faults = found.faults
    for fault in faults:
        terminal.say(terminal.mark("failed"), words.name(str(fault)))
    if format == "audit":
        for line in found.audit_trail():
            terminal.out_exact(terminal.json_text(line))
    elif format == "record" and not faults:
        terminal.out_exact(found.record_file())
    elif not faults:
        trace_id = found.send_trace()
        sent = {"id": found.full_id, "sent": True, "trace_id": trace_id}
        shared.emit(sent, terminal.mark("completed"), f"Sent trace {trace_id}.")
    elif shared.json:
        terminal.out_json({"id": id, "sent": False, "faults": faults})
    if faults:
        effect = "Do not rely on this trail" if format == "audit" else "Nothing was sent"
        terminal.say((f"The record of task {words.name(id)} is damaged. {effect}.", "bold red"))
    return FAILED if faults else OK


def _export_file(id: str, wanted: str, shared: Shared) -> int:
    if terminal.out_is_terminal() and not shared.json:
        raise CallboardError("usage", "A file's bytes could garble the terminal. Add `> FILE`.")
    found = shared.call(
        lambda tasks: file_named(tasks.task(id), wanted, shared.command("show", id))
    )
    if shared.json:
        terminal.out_json(plain(found, "The file"))
    else:
        terminal.out_bytes(found.data)
    return OK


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
        terminal.out_json(Verification.of(checked))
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
