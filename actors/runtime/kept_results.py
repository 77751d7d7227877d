"""Stores the results that `stale` tools may serve again, and erases them with their tasks.

A result is a blob of the task that fetched it, so any purge of that task takes its text. To find
it, the agent appends a signed `_Pointer` to a log that is named by the call's key. Before that, it
adds a `_Note` to a log of the task, through which a purge finds the pointer. Both logs are among
the agent's journals, so they need no right that it and the router do not have already.
"""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError, ConflictError, Removal
from callboard.bus.concurrency import all_of
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.packing import encode
from callboard.contracts.routing import journal_subject
from callboard.contracts.signing import read_envelope, signing_key
from callboard.contracts.values import blob_name, key_of

_STALE = "_stale"
"""No task's key or assignment's id has this form."""


class _Pointer(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    task: str
    blob: str


class _Note(msgspec.Struct):
    key: str
    after: int
    """The pointer is the next record after this position, unless another got there first."""


def _pointers(agent: str, key: str) -> str:
    return f"journal.{agent}.{_STALE}.{key_of(key)}"


def _notes(agent: str, task: str) -> str:
    return journal_subject(agent, task, _STALE)


async def keep(
    signed: SignedBus, agent: str, task: str, key: str, result: bytes, blobs: Mapping[str, bytes]
) -> None:
    """Make this the last result for the key. `blobs` are those that it names."""
    bus, subject, name = signed.bus, _pointers(agent, key), blob_name(result)
    after = last.position if (last := await bus.read_last(subject)) else 0

    async def note() -> None:
        await bus.append(_notes(agent, task), None, encode(_Note(key, after)))

    await all_of(note(), signed.put_blobs(task, {**blobs, name: result}))
    sealed = signed.keys.signer(agent).seal("stale", encode(_Pointer(key, task, name)))
    with suppress(ConflictError):  # The other writer's result is as fresh as this one.
        await bus.append(subject, after, sealed)


async def find(signed: SignedBus, agent: str, key: str) -> tuple[str, bytes] | None:
    """Return the last result for the key, after its task. Raise if it is damaged or forged."""
    if (last := await signed.bus.read_last(_pointers(agent, key))) is None:
        return None
    envelope, keys = signed.signed_by(agent, "stale", last.data), signed.keys
    if signing_key(keys.roster, keys.team, "stale", envelope).state == "revoked":
        raise CallboardError("revoked_key", f"{agent!r} signed it with a revoked key.")
    pointer = msgspec.json.decode(envelope.payload, type=_Pointer)
    if pointer.key != key:
        raise CallboardError("misaddressed", "It is the result of another call.")
    if await signed.is_purged(pointer.task):
        return None
    return pointer.task, await signed.get_blob(pointer.task, pointer.blob)


def agents_in(record: SealedRecord) -> set[str]:
    return {actor for actor, _ in record.journals if actor not in SYSTEM_ACTORS}


async def forget(signed: SignedBus, task: str, agents: set[str]) -> None:
    """Shred what points to the task's results, so that earlier tasks' are the last again."""
    bus = signed.bus
    for agent in sorted(agents):
        if notes := await bus.read(_notes(agent, task)):
            own = [await _pointer_of(signed, agent, task, note) for _, note in notes]
            await bus.shred(Removal(records=[*filter(None, own)], logs=[_notes(agent, task)]))


async def _pointer_of(
    signed: SignedBus, agent: str, task: str, noted: bytes
) -> tuple[str, int] | None:
    try:
        note = msgspec.json.decode(noted, type=_Note)
        subject = _pointers(agent, note.key)
        for position, sealed in await signed.bus.read(subject, note.after, 1):
            if msgspec.json.decode(read_envelope(sealed).payload, type=_Pointer).task == task:
                return subject, position
    except BusError:
        raise
    except (CallboardError, msgspec.MsgspecError):
        pass  # Damage must not make the task impossible to erase.
    return None
