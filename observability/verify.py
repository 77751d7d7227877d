"""Finds what has been changed in, moved into or removed from a task's record.

Signatures reveal a changed part, and the hash chain reveals a gap. A missing tail or journal shows
only through a head (an entry's number and hash) that another journal or the status cites.

A record is not a snapshot: the status is read first, then the router's journal, then the others. So
whatever an earlier part cites must be present, but a later part may cite an entry that was appended
in between.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from callboard.contracts.base import Frozen
from callboard.contracts.entries import Entry, SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskEnded
from callboard.contracts.messages import ROUTER, WATCHDOG, Head
from callboard.contracts.packing import checked_blob
from callboard.contracts.roster import Roster
from callboard.contracts.signing import Envelope, Purpose, read_envelope, signing_key
from callboard.contracts.status import Status
from callboard.contracts.values import blob_name, sha256
from callboard.observability.record import (
    ENTRIES,
    MESSAGES,
    ROUTER_JOURNAL,
    STATUSES,
    JournalKey,
    open_payload,
)

T = TypeVar("T")
_CLIENT_KINDS = ("submit", "decide", "cancel")


class Fault(Frozen, frozen=True, omit_defaults=False):
    journal: str
    """`actor/instance`, or `status`, or `blobs` for a blob that no sound entry names."""
    entry: int | None
    code: str
    message: str

    def __str__(self) -> str:
        where = self.journal if self.entry is None else f"{self.journal}, entry {self.entry}"
        return f"{where}: {self.message}"


def verify(sealed: SealedRecord, roster: Roster) -> list[Fault]:
    """Return every fault once. An empty list means that the record is as its actors wrote it."""
    checker = _Checker(sealed, roster)
    status = checker.status()
    chains = {key: checker.journal(key, stored) for key, stored in sealed.journals.items()}
    router = chains.setdefault(ROUTER_JOURNAL, _Chain())
    faults = checker.faults
    if sealed.status is None:
        faults += _status_missed(router)
    if not (status and status.purged):
        faults += _broken_citations(chains, status)
    named = " ".join(fault.message for fault in faults)
    return faults + [
        Fault("blobs", None, "bad_blob", f"Blob {name} is altered. Restore it from a backup.")
        for name, data in sealed.blobs.items()
        if blob_name(data) != name and name not in named
    ]


@dataclass
class _Chain:
    """The entries of one journal that are authentic and belong in it."""

    entries: list[Entry] = field(default_factory=list)
    hashes: dict[int, str] = field(default_factory=dict)
    length: int = 0
    """The number of the last entry, sound or not."""


class _Checker:
    def __init__(self, sealed: SealedRecord, roster: Roster) -> None:
        self._sealed = sealed
        self._roster = roster
        self.faults: list[Fault] = []

    def status(self) -> Status | None:
        if self._sealed.status is None:
            return None
        try:
            status = self._open(self._sealed.status, "status", ROUTER, STATUSES)
            self._check_task(status.task)
        except CallboardError as error:
            self.faults.append(Fault("status", None, error.code, error.message))
            return None
        return status

    def journal(self, key: JournalKey, stored: list[bytes]) -> _Chain:
        chain = _Chain()
        for data in stored:
            try:
                entry = self._entry(key, data)
            except CallboardError as error:
                chain.length += 1
                self.faults.append(Fault(_name(key), chain.length, error.code, error.message))
                continue
            self.faults += _link(key, chain, entry, sha256(data))
            try:
                self._check_proof(entry)
                for name in entry.refs:
                    checked_blob(name, self._sealed.blobs.get(name))
            except CallboardError as error:
                self.faults.append(Fault(_name(key), entry.seq, error.code, error.message))
        return chain

    def _entry(self, key: JournalKey, data: bytes) -> Entry:
        entry = self._open(data, "entry", key[0], ENTRIES)
        self._check_task(entry.task)
        if (home := (entry.actor, entry.instance)) != key:
            raise CallboardError("misplaced", f"It belongs in {_name(home)}.")
        return entry

    def _check_task(self, task: str) -> None:
        if task != self._sealed.task:
            raise CallboardError("misplaced", f"It belongs to another task, {task!r}.")

    def _check_proof(self, entry: Entry) -> None:
        heard = entry.heard
        if heard is None or heard.sender == ROUTER or heard.kind not in _CLIENT_KINDS:
            return
        whose = f"The {heard.kind} request that it holds from {heard.sender!r}"
        if heard.proof is None:
            raise CallboardError("bad_proof", f"{whose} has no signature.")
        try:
            envelope = read_envelope(heard.proof.encode())
            self._check_signature(envelope, "message", heard.sender)
            message = open_payload(envelope, self._sealed.blobs, MESSAGES)
        except CallboardError as error:
            raise CallboardError("bad_proof", f"{whose} does not verify. {error}") from None
        signed = message.task, message.id, message.body.__struct_config__.tag
        if signed != (entry.task, entry.owner.message, heard.kind):
            raise CallboardError("bad_proof", f"{whose} was signed for something else.")

    def _open(
        self, data: bytes, purpose: Purpose, signer: str, decoder: msgspec.json.Decoder[T]
    ) -> T:
        envelope = read_envelope(data)
        self._check_signature(envelope, purpose, signer)
        # The signature covers only the payload, and JSON has many ways to write what is around it.
        if msgspec.json.encode(envelope) != data:
            raise CallboardError("altered", "The bytes around the signed payload were changed.")
        return open_payload(envelope, self._sealed.blobs, decoder)

    def _check_signature(self, envelope: Envelope, purpose: Purpose, signer: str) -> None:
        signing_key(self._roster, self._sealed.team, purpose, envelope)
        if envelope.signer != signer:
            raise CallboardError(
                "wrong_signer", f"It is signed by {envelope.signer!r}, not by {signer!r}."
            )


def _link(key: JournalKey, chain: _Chain, entry: Entry, hash: str) -> list[Fault]:
    """Add the entry to the chain, and return any fault in its position or link."""
    name, expected = _name(key), chain.length + 1
    if entry.seq < expected:
        message = f"It is repeated or out of order: it stands after entry {chain.length}."
        return [Fault(name, entry.seq, "out_of_order", message)]
    before = chain.hashes.get(entry.seq - 1, entry.previous)
    chain.entries.append(entry)
    chain.hashes[entry.seq] = hash
    chain.length = entry.seq
    if entry.seq > expected:
        return [Fault(name, expected, "missing", f"{_span(expected, entry.seq - 1)} missing.")]
    if entry.previous != before:
        message = f"It does not follow from entry {entry.seq - 1}: one of the two was replaced."
        return [Fault(name, entry.seq, "broken_chain", message)]
    return []


def _status_missed(router: _Chain) -> list[Fault]:
    """Report a missing status, unless the task may have opened after the reading began."""
    if not router.length:
        return [Fault("status", None, "missing", "The task has no status and no router's journal.")]
    if any(isinstance(event, TaskEnded) for entry in router.entries for event in entry.events):
        return [Fault("status", None, "missing", "The task has ended, but its status is missing.")]
    return []


def _citations(
    chains: dict[JournalKey, _Chain], status: Status | None
) -> Iterator[tuple[JournalKey, Head, str]]:
    """Yield each head that the record must contain, with its journal and what cites it."""
    router = chains[ROUTER_JOURNAL]
    if status and status.head:
        yield ROUTER_JOURNAL, status.head, "the status"
    # Any sender can put a head in a message, so count only journals that the router addressed.
    addressed = {(said.receiver, said.step) for entry in router.entries for said in entry.said}
    at_rest = status is not None and status.is_at_rest
    for key, chain in chains.items():
        for entry in chain.entries:
            if not (entry.heard and (head := entry.heard.head)):
                continue
            source, citer = (
                (entry.heard.sender, entry.heard.step),
                f"{_name(key)}, entry {entry.seq}",
            )
            if source[0] == ROUTER:
                if at_rest or head.seq <= router.length:
                    yield ROUTER_JOURNAL, head, citer
            elif source in addressed and source[0] != WATCHDOG:
                yield source, head, citer


def _broken_citations(chains: dict[JournalKey, _Chain], status: Status | None) -> list[Fault]:
    furthest: dict[JournalKey, tuple[int, str]] = {}
    replaced: dict[tuple[JournalKey, int], Fault] = {}
    for key, head, citer in _citations(chains, status):
        chain = chains.get(key) or _Chain()
        if head.seq > chain.length:
            furthest[key] = max(furthest.get(key, (0, "")), (head.seq, citer))
        elif chain.hashes.get(head.seq, head.hash) != head.hash:
            message = f"It is not the entry cited by {citer}: one of the two was replaced."
            replaced.setdefault((key, head.seq), Fault(_name(key), head.seq, "replaced", message))
    faults = list(replaced.values())
    for key, (seq, citer) in furthest.items():
        first = chains[key].length + 1 if key in chains else 1
        lost = "The whole journal is" if first == 1 else _span(first, seq)
        message = f"{lost} missing: {citer} cites entry {seq}."
        faults.append(Fault(_name(key), first, "missing", message))
    return faults


def _span(first: int, last: int) -> str:
    return "The entry is" if first == last else f"Entries {first} to {last} are"


def _name(key: JournalKey) -> str:
    return "/".join(key)
