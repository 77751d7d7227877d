"""Finds the tasks that a request to erase means, and refuses what it may not have."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from msgspec.structs import replace

from callboard.actors.router.erasure import copies
from callboard.actors.router.erasure.tombstones import can_go, tombstone_of
from callboard.actors.runtime.signed_bus import STATUS_PAGE, SignedBus
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Erase
from callboard.contracts.packing import encode
from callboard.contracts.routing import tombstone_subject
from callboard.contracts.status import ENDED, PURGED, PURGING, Status, labels_of
from callboard.contracts.tenants import prefix_of


class Chosen(NamedTuple):
    tasks: list[Status]
    unfinished: int = 0
    sessions: frozenset[tuple[str, str | None]] = frozenset()
    """Those that go whole, each with its tenant."""


async def choose(signed: SignedBus, request: Erase, bound: str | None) -> Chosen:
    """`bound` is the tenant of the identity that asks, if it has one."""
    session, tenant = request.session, request.tenant
    if bound is not None and tenant != bound:
        raise CallboardError("forbidden", f"This identity acts only for the tenant {bound!r}.")
    if request.tasks:
        named = [await _named(signed, each, tenant, bound) for each in dict.fromkeys(request.tasks)]
        return Chosen([status for status in named if status.erased_at is None])
    if session is None and tenant is None:
        raise CallboardError("bad_request", "Name the tasks, the session or the tenant to purge.")
    if session is not None and not session.startswith(prefix_of(tenant)):
        raise CallboardError("bad_request", "A tenant's session starts with `TENANT/`.")
    return await _matching(signed, session, tenant)


async def oldest_first(signed: SignedBus, holding: bytes = b"") -> AsyncGenerator[Status]:
    """Yield tasks and tombstones, skipping most that lack these bytes.

    In this order a task that changes meanwhile is met again, where newest first would miss it.
    """
    labels, after = [*labels_of(), PURGED, PURGING], 0
    while page := await signed.bus.statuses_after(labels, after, STATUS_PAGE):
        after = page[-1].position
        for _, sealed in page:
            if holding in sealed or b'"blobs":' in sealed:
                yield await signed.open_status(sealed)


async def _named(signed: SignedBus, task: str, tenant: str | None, bound: str | None) -> Status:
    name, status = task.removeprefix(prefix_of(bound)), await signed.status(task)
    if status is None and (stone := await signed.bus.read_last(tombstone_subject(task))):
        status = await signed.open_status(stone.data)  # An erasure was interrupted.
    if status and tenant in (None, status.tenant):
        if can_go(status):
            return without_text(status)
        why = _why_unfinished(status)
    elif not status and any(
        each.task == task and tenant in (None, each.body.tenant)
        for each in await copies.unopened(signed.bus)
    ):
        why = "has not begun. Cancel it, let the actors run"
    else:
        message = f"There is no task {name!r}, so none was purged. `callboard tasks` lists them."
        raise CallboardError("unknown_task", message)
    raise CallboardError("unfinished", f"Task {name!r} {why}, and purge again. Nothing was purged.")


def _why_unfinished(status: Status) -> str:
    if status.result.status not in ENDED:
        return f"is {status.result.status}. Cancel it or let it end"
    if status.reviews:
        return "has an open review. Decide that"
    return "has ended, but one of its agents has not reported. Start the agents"


async def _matching(signed: SignedBus, session: str | None, tenant: str | None) -> Chosen:
    # The inbox is read first, since tasks move from there to the statuses.
    queued = await copies.unopened(signed.bus)
    unfinished = {each.task for each in queued if each.submits_to(session, tenant)}
    finished, sessions = {}, set()
    async for status in oldest_first(signed, encode(tenant if session is None else session)):
        if session not in (None, status.session) or tenant not in (None, status.tenant):
            continue
        if status.session is not None:
            sessions.add((status.session, status.tenant))
        if not can_go(status):
            unfinished.add(status.task)
            continue
        unfinished.discard(status.task)
        if status.erased_at is None:
            finished[status.task] = without_text(status)
    if session is not None and len(sessions) > 1:
        raise CallboardError(
            "bad_request",
            f"Both a tenant and tasks with none have a session {session!r}, so nothing was "
            "purged. Name the tenant too, or name the tasks.",
        )
    if session is not None and not sessions:
        sessions.add((session, tenant))
    return Chosen(list(finished.values()), len(unfinished), frozenset(sessions))


def without_text(status: Status) -> Status:
    """A tenant may have more results than fit in memory."""
    return replace(tombstone_of(status), purged=status.purged)
