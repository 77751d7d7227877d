"""Carries out a request to erase: in the caller's process, or in the router for a gateway."""

import logging
from functools import partial

from msgspec.structs import replace

from callboard.actors.definition import Definition
from callboard.actors.router.erasure import copies
from callboard.actors.router.erasure.choosing import choose
from callboard.actors.router.erasure.eraser import Eraser
from callboard.actors.router.erasure.tenants import forget_name_later
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, Delivery, waits_for_room
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.messages import ROUTER, AgentMessage, Erase, Forget
from callboard.contracts.signals import Erased, Signal
from callboard.contracts.status import Purged
from callboard.contracts.values import digest
from callboard.contracts.versions import FIRST_VERSION

ANSWER_SECONDS = 60.0
log = logging.getLogger("callboard.runtime")


async def carry_out(signed: SignedBus, team: Definition, request: Erase, asker: str) -> Purged:
    """The asker must have the role `approve`. Its tenant is checked here."""
    await require_rights(signed)
    chosen = await choose(signed, team, request, signed.keys.roster.tenant(asker))
    eraser = Eraser(signed, team)
    purged = await eraser.erase(chosen.tasks, dry_run=request.dry_run)
    if not request.dry_run:
        for session, tenant in chosen.sessions:
            await eraser.erase_session(session, tenant)
        if not request.tasks:
            refused = partial(copies.is_submission_of, request.session, request.tenant)
            await copies.shred_dead_letters(signed.bus, [ROUTER], refused)
        if not request.tasks and request.session is None and request.tenant is not None:
            await eraser.forget(Forget(tenant=request.tenant))
            await forget_name_later(signed, request.tenant)
        await eraser.finish()
        log.info("Purged for %s", asker, extra={"facts": {"tasks": purged.tasks}})
    return replace(purged, kept=purged.kept + chosen.unfinished)


async def require_rights(signed: SignedBus) -> None:
    try:
        await signed.bus.check_shredding()
    except BusError as error:
        if error.code != "bus_forbidden":
            raise
        raise CallboardError(
            error.code,
            "The router's NATS permissions are older than `retention` and `purge ID`. Where the "
            "keys were made, run `callboard keys export`, reload NATS with the new "
            "nats-users.conf, run `callboard keys provision`, and restart the router.",
        ) from None


async def on_request(
    signed: SignedBus, team: Definition, delivery: Delivery, message: AgentMessage, request: Erase
) -> None:
    """The request is acknowledged last, so after a crash another router takes it again."""
    waiting = waits_for_room.set(False)  # In a full store, an erasure makes room for itself.
    try:
        answer = Erased(message.id, await carry_out(signed, team, request, message.sender))
    except CallboardError as error:
        answer = Erased(message.id, refusal=Failure(error.code, error.message))
    finally:
        waits_for_room.reset(waiting)
    now, subject = signed.bus.now(), f"beat.{ROUTER}.erased-{digest(message.id)}"
    # The answer goes beside the heartbeats, which every client may hear, and which expire.
    signal = Signal(FIRST_VERSION, ROUTER, "erasure", now, now + ANSWER_SECONDS, answer)
    await signed.bus.signal(subject, signed.seal_signal(signal), ANSWER_SECONDS)
    await signed.bus.ack(delivery)
