"""`verify`."""

import os
from pathlib import Path

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.verification import Verified, verify_all, verify_record, verify_task
from callboard._simulation.record_file import read_record_file
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER


def verify(id: str | None = None, *, shared: Shared = DEFAULTS) -> int:
    """Check the signatures and chains of what is stored, and name what is wrong.

    Parameters
    ----------
    id
        Only this task, or this exported record.
    """
    checked = _check(id, shared)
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


def _check(id: str | None, shared: Shared) -> list[Verified]:
    if id is None:
        return shared.call(verify_all)
    file = Path(id) if os.path.isfile(id) else None
    if file and file.suffix.lower() == ".json":
        return [_check_file(file)]
    try:
        return [shared.call(lambda tasks: verify_task(tasks, id))[1]]
    except CallboardError as error:
        # A task may be named after a file, so the task comes first.
        if file and error.code in ("unknown_task", "bad_team"):
            return [_check_file(file)]
        raise


def _check_file(path: Path) -> Verified:
    record, roster = read_record_file(path)
    router = roster.identities.get(ROUTER)
    keys = ", ".join(key.key for key in router.keys) if router else "none"
    terminal.say(f"Checked against the keys in the file. Compare its router's with yours: {keys}")
    return verify_record(record, roster)
