"""`replay`."""

from pathlib import Path

from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._simulation.replay import Difference, replay_record


def replay(file: Path, /, *, shared: Shared = DEFAULTS) -> int:
    """Run today's team on a record's answers, and show the first thing that it asks differently.

    No model or tool is called. Function agents run.

    Parameters
    ----------
    file
        What `callboard export ID --format record` printed.
    """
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
    if shared.json:
        terminal.out_json({"ok": True, "difference": None})
    else:
        terminal.out(
            terminal.mark("completed"), "The team asks for the same things, and ends the same."
        )
    return OK
