"""The least NATS permissions that each role needs."""

from collections.abc import Sequence

from callboard.bus.nats.permissions import Rights
from callboard.contracts.messages import ROUTER, SYNTHESIZER, WATCHDOG
from callboard.contracts.roster import Identity
from callboard.contracts.routing import AGENT, LANES, dead_letters_subject

_LOGS = ("status", "flagged", "blob", "requests", "sessions", "dead", "tombstone")
_SIGNALS = ("beat", "breakers", "abort", "text")


def every_subject(actors: Sequence[str]) -> list[str]:
    own = [f"{kind}.{actor}.>" for actor in actors for kind in ("inbox", "journal")]
    return [*own, *(f"{log}.>" for log in _LOGS), *(f"signal.{kind}.>" for kind in _SIGNALS)]


def rights_of(team: str, name: str, identity: Identity, actors: Sequence[str]) -> Rights:
    rights, roles = Rights(team, name), identity.role_names
    if identity.tenant is not None:
        # Tenants share each stream, and NATS grants reading by whole stream. So it reads none.
        if {"submit", "approve"} & set(roles):
            rights.write_blind(f"inbox.{ROUTER}.*.{name}")
        return rights
    rights.read("blob.>")
    if name in actors:
        _grant_actor(rights, name)
    else:
        _grant_client(rights)
    if {AGENT, SYNTHESIZER, ROUTER} & set(roles):
        rights.write(f"journal.{name}.>")
        rights.read(f"journal.{name}.>", "tombstone.>")
    if AGENT in roles:
        rights.write(f"signal.abort.{name}.>", f"signal.text.*.{name}.>")
        rights.listen(f"abort.{name}")
    if ROUTER in roles:
        rights.write("status.>", *(f"inbox.{actor}.*.{ROUTER}" for actor in actors))
        rights.read("status.>")
        rights.write("flagged.>")
        rights.remove("flagged.>")
        _grant_erasure(rights, actors)
    if WATCHDOG in roles:
        rights.write("signal.breakers.>")
        rights.listen("beat")
        rights.read("status.>", "flagged.>")
        rights.read(*_journals(actors))  # Traces are made from whole records.
        _grant_inbox_depths(rights, actors)
    if {"submit", "approve"} & set(roles):
        rights.write(f"inbox.{ROUTER}.*.{name}", "requests.>", "blob.>")
    if "submit" in roles:
        rights.write("sessions.>")
        rights.read("sessions.>", "dead.>")  # A submitter learns of a refusal from a dead letter.
    if "read" in roles:
        _grant_reader(rights, actors)
    return rights


def _grant_actor(rights: Rights, name: str) -> None:
    for lane in LANES:
        rights.receive(name, lane)
    rights.write(f"inbox.{ROUTER}.*.{name}", f"signal.beat.{name}.>", "blob.>")
    rights.write(dead_letters_subject(name))
    rights.listen("breakers")


def _grant_erasure(rights: Rights, actors: Sequence[str]) -> None:
    rights.write("tombstone.>")
    rights.listen("beat")  # To tell whether an agent that has not reported is gone.
    rights.shred(*_journals(actors), *(f"inbox.{name}.>" for name in actors if name != WATCHDOG))
    rights.shred(*(f"{log}.>" for log in _LOGS if log != "flagged"), "signal.text.>")


def _grant_client(rights: Rights) -> None:
    rights.follow("status.>")
    rights.read("requests.>", "flagged.>")
    rights.listen(f"beat.{ROUTER}")


def _grant_reader(rights: Rights, actors: Sequence[str]) -> None:
    rights.read(f"inbox.{ROUTER}.>", *_journals(actors))
    rights.follow(f"journal.{ROUTER}.>")
    rights.listen("beat", "breakers", "text")
    _grant_inbox_depths(rights, actors)


def _grant_inbox_depths(rights: Rights, actors: Sequence[str]) -> None:
    rights.read("dead.>")
    for actor in actors:
        for lane in LANES:
            rights.measure(actor, lane)


def _journals(actors: Sequence[str]) -> list[str]:
    return [f"journal.{actor}.>" for actor in actors if actor != WATCHDOG]
