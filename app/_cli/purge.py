"""`purge`."""

import time
from functools import partial

from msgspec.structs import asdict

from callboard import _words as words
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Flag, Shared, seconds_in
from callboard._operations import erasure, retention
from callboard.contracts.errors import CallboardError


def purge(
    *ids: str,
    session: str | None = None,
    tenant: str | None = None,
    older_than: str | None = None,
    dry_run: Flag = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Erase finished tasks, and free their space. An unfinished task is never touched.

    Exits 1 if a session or a tenant has tasks that had to be kept.

    Parameters
    ----------
    ids
        The tasks to erase, with their workspaces, their memory and their place in a session.
    session
        Erase this session's tasks and its history.
    tenant
        Erase this tenant's tasks, sessions and memory. With ids or --session, whose those are.
    older_than
        Instead, remove from the store every task that last changed this long ago, such as 30d.
    dry_run
        Only say what would be removed.
    """
    named = bool(ids) or session is not None or tenant is not None
    if named == (older_than is not None) or (ids and session is not None):
        raise CallboardError("usage", "Give one of: ids, --session, --tenant or --older-than.")
    if older_than is None:
        work = partial(erasure.erase, ids=ids, session=session, tenant=tenant, dry_run=dry_run)
        why = "as unfinished, damaged or of a later format. Purging one by its id says what to do."
    else:
        before = time.time() - seconds_in("--older-than", older_than)
        work = partial(retention.purge, before=before, dry_run=dry_run)
        why = "with an open review, an unreported agent or a later format."
    totals = shared.call(work, lambda: "Run it again to finish.")
    verb = "Would remove" if dry_run else "Removed"
    text = f"{verb} {words.count(totals.tasks, 'task')}, {totals.bytes / 1e6:,.1f} MB."
    if totals.kept:
        text += f"\nKept {words.count(totals.kept, 'task')} {why}"
    shared.emit({"dry_run": dry_run, **asdict(totals)}, text)
    return FAILED if named and totals.kept else OK
