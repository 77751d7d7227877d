"""`purge`."""

import time
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations import retention
from callboard.contracts.errors import CallboardError
from callboard.contracts.spec import seconds_of


def purge(
    *,
    older_than: str,
    dry_run: Annotated[bool, Parameter(show_default=False)] = False,
    shared: Shared = DEFAULTS,
) -> None:
    """Remove finished tasks, and free their space. An unfinished task is never touched.

    Parameters
    ----------
    older_than
        How long ago a task must have last changed, such as 30d.
    dry_run
        Only say what would be removed.
    """
    try:
        before = time.time() - seconds_of(older_than)
    except ValueError as error:
        raise CallboardError("usage", f"--older-than: {error}.") from None
    remove = partial(retention.purge, before=before, dry_run=dry_run)
    totals = shared.call(remove, lambda: "Run it again to finish.")
    if shared.json:
        terminal.out_json({"dry_run": dry_run, **vars(totals)})
        return
    verb = "Would remove" if dry_run else "Removed"
    terminal.out(f"{verb} {words.count(totals.tasks, 'task')}, {totals.bytes / 1e6:,.1f} MB.")
    if totals.kept:
        kept = words.count(totals.kept, "task")
        terminal.out(f"Kept {kept} with an open review, an unreported agent or a later format.")
