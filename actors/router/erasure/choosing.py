"""Finds the tasks that a request to erase means, and refuses what it may not have."""

from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from msgspec.structs import replace

from callboard.actors.definition import Definition
from callboard.actors.router.erasure import copies
from callboard.actors.router.erasure.agents import AgentCheck
from callboard.actors.router.erasure.tombstones import can_go, tombstone_of
from callboard.actors.router.router import Router
from callboard.actors.router.status import status_of
from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.signed_bus import STATUS_PAGE, SignedBus
from callboard.bus.base import BusError
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, TASK, Erase
from callboard.contracts.packing import encode
from callboard.contracts.routing import tombstone_subject
from callboard.contracts.status import ENDED, PURGED, PURGING, Status, labels_of
from callboard.contracts.tenants import prefix_of
from callboard.contracts.values import key_of
from callboard.contracts.versions import TooNewError


class Chosen(NamedTuple):
    tasks: list[Status]
    unfinished: int = 0
    sessions: frozenset[tuple[str, str | None]] = frozenset()
    """Those that go whole, each with its tenant."""


async def choose(signed: SignedBus, team: Definition, request: Erase, bound: str | None) -> Chosen:
    """`bound` is the tenant of the identity that asks, if it has one."""
    session, tenant = request.session, request.tenant
    if bound is not None and tenant != bound:
        raise CallboardError("forbidden", f"This identity acts only for the tenant {bound!r}.")
    if request.tasks:
        agents, tasks = AgentCheck(signed, team), dict.fromkeys(request.tasks)
        named = [await _named(signed, agents, each, tenant, bound) for each in tasks]
        return Chosen([status for status in named if status.erased_at is None])
    if session is None and tenant is None:
        raise CallboardError("bad_request", "Name the tasks, the session or the tenant to purge.")
    if session is not None and not session.startswith(prefix_of(tenant)):
        raise CallboardError("bad_request", "A tenant's session starts with `TENANT/`.")
    return await _matching(signed, session, tenant)


async def oldest_first(
    signed: SignedBus,
    holding: bytes = b"",
    on_damaged: Callable[[bytes], None] = lambda sealed: None,
) -> AsyncGenerator[Status]:
    """Yield tasks and tombstones, skipping most that lack these bytes.

    In this order a task that changes meanwhile is met again, where newest first would miss it.
    """
    labels, after = [*labels_of(), PURGED, PURGING], 0
    while page := await signed.bus.statuses_after(labels, after, STATUS_PAGE):
        after = page[-1].position
        for _, sealed in page:
            if holding in sealed or b'"blobs":' in sealed:
                if status := await signed.open_unless_damaged(sealed):
                    yield status
                elif holding in sealed:
                    on_damaged(sealed)


async def _named(
    signed: SignedBus, agents: AgentCheck, task: str, tenant: str | None, bound: str | None
) -> Status:
    name, status = task.removeprefix(prefix_of(bound)), await _status_of(signed, task)
    if status and tenant in (None, status.tenant):
        why = await agents.obstacle(status) if can_go(status) else _why_unfinished(status)
        if why is None:
            return without_text(status)
    elif not status and any(
        each.task == task and tenant in (None, each.body.tenant)
        for each in await copies.unopened(signed.bus)
    ):
        why = "has not begun. Cancel it, let the actors run"
    else:
        message = f"There is no task {name!r}, so none was purged. `callboard tasks` lists them."
        raise CallboardError("unknown_task", message)
    raise CallboardError("unfinished", f"Task {name!r} {why}, and purge again. Nothing was purged.")


async def _status_of(signed: SignedBus, task: str) -> Status | None:
    """Nothing is taken from a damaged status: the tombstone or the journal stands in for it."""
    sealed = await signed.bus.get_status(key_of(task))
    try:
        if sealed:
            return await signed.open_status(sealed)
    except (BusError, TooNewError):
        raise
    except CallboardError:
        pass
    if stone := await signed.bus.read_last(tombstone_subject(task)):
        return await signed.open_status(stone.data)  # Or an erasure was interrupted.
    if not sealed:
        return None
    journal = Journal(signed, Router({}), ROUTER, task, TASK)
    await journal.catch_up()
    if status := status_of(journal.state, task, journal.state.updated_at):
        return status
    raise CallboardError(
        "bad_journal",
        "A task's status is damaged and its journal is missing, so nothing was purged. "
        "`callboard verify` names it. Restore a backup, and purge again.",
    )


def _why_unfinished(status: Status) -> str:
    if status.result.status not in ENDED:
        return f"is {status.result.status}. Cancel it or let it end"
    if status.is_undoing:
        return "is undoing a call that was reported late. Let that end"
    return "has an open review. Decide that"


async def _matching(signed: SignedBus, session: str | None, tenant: str | None) -> Chosen:
    # The inbox is read first, since tasks move from there to the statuses.
    queued = await copies.unopened(signed.bus)
    unfinished = {each.task for each in queued if each.submits_to(session, tenant)}
    finished, sessions, damaged = {}, set(), list[bytes]()
    name = encode(tenant if session is None else session)
    async for status in oldest_first(signed, name, damaged.append):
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
    return Chosen(list(finished.values()), len(unfinished) + len(damaged), frozenset(sessions))


def without_text(status: Status) -> Status:
    """A tenant may have more results than fit in memory."""
    return replace(tombstone_of(status), purged=status.purged)
