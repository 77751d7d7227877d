"""Erases tasks by id, session or tenant: here if the router's key is, and else through a router."""

import asyncio
import secrets
from collections.abc import Sequence

from callboard._tasks.service import TaskService
from callboard._tasks.submissions import checked_tenant, full_name
from callboard.actors.runtime.presence import live_replicas
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import wait_until_set
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, Erase
from callboard.contracts.routing import ERASURE_TASK
from callboard.contracts.signals import Erased
from callboard.contracts.status import Purged

RECHECK_SECONDS = 2.0


async def erase(
    tasks: TaskService,
    ids: Sequence[str] = (),
    session: str | None = None,
    tenant: str | None = None,
    *,
    dry_run: bool = False,
) -> Purged:
    """The names are the caller's own. With ids or a session, `tenant` says whose they are."""
    from callboard.actors.router.erasure.requests import carry_out

    access, signed = tasks.access, tasks.connection.signed
    access.require("purge")
    if (ids and session is not None) or not (ids or session is not None or tenant is not None):
        raise CallboardError(
            "bad_request", "Name either tasks, or a session, or a tenant to purge."
        )
    tenant = access.chosen_tenant(None if tenant is None else checked_tenant(tenant))
    if session is not None:
        session = full_name(session, tenant, access.tenant, "A session's name")
    named = tuple(full_name(id, tenant, access.tenant) for id in ids)
    request = Erase(named, session, tenant, dry_run)
    if signed.keys.has_key(ROUTER):
        return await carry_out(signed, tasks.deployment.definition, request, access.identity)
    return await _ask_router(tasks, request)


async def _ask_router(tasks: TaskService, request: Erase) -> Purged:
    signed, answered, answers = tasks.connection.signed, asyncio.Event(), list[Erased]()
    message = tasks.requests.message(
        tasks.access.full_name(ERASURE_TASK), request, secrets.token_hex(16)
    )

    def on_signal(sealed: bytes) -> None:
        signal = signed.open_signal(sealed)
        notice = signal.notice if signal and signal.sender == ROUTER else None
        if isinstance(notice, Erased) and notice.request == message.id:
            answers.append(notice)
            answered.set()

    await _require_router(signed, "Nothing was purged. Start one")
    await tasks.requests.send_unlogged(message)
    while not answers:
        # Listening anew gives the current signals, in case the answer came during an outage.
        async with signed.bus.listen(f"beat.{ROUTER}", on_signal):
            if not await wait_until_set(answered, RECHECK_SECONDS):
                await _require_router(signed, "The request is stored for the next one. Start it")
    if refusal := answers[0].refusal:
        raise CallboardError(refusal.code, refusal.message)
    return answers[0].purged


async def _require_router(signed: SignedBus, cure: str) -> None:
    beats = live_replicas(await signed.current_signals(f"beat.{ROUTER}"), ROUTER, signed.bus.now())
    if not any(beat.reads >= Erase.__format_version__ for beat in beats):
        raise CallboardError(
            "no_router",
            f"Only the router can purge, and none of this release is running. {cure}, or run "
            "`callboard purge` where the keys were made.",
        )
