"""A task's record: decoded from its stored bytes, and written to or read from one JSON file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from callboard.contracts.entries import Entry, Event, SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import ROUTER, TASK, AgentMessage
from callboard.contracts.packing import read_preamble, unpack
from callboard.contracts.roster import Identity, Roster
from callboard.contracts.signing import Envelope, read_envelope
from callboard.contracts.status import Status
from callboard.contracts.versions import TooNewError

T = TypeVar("T")
JournalKey = tuple[str, str]
"""An actor and an instance."""

ROUTER_JOURNAL: JournalKey = (ROUTER, TASK)
ENTRIES = msgspec.json.Decoder(Entry)
MESSAGES = msgspec.json.Decoder(AgentMessage)
STATUSES = msgspec.json.Decoder(Status)
FORMAT = "callboard.record"
VERSION = 1


@dataclass(frozen=True)
class TaskRecord:
    team: str
    task: str
    status: Status | None
    journals: dict[JournalKey, list[Entry]]
    blobs: dict[str, bytes]
    """The values behind `ref:`.

    Blobs that entries were packed with are already unpacked into them.
    """

    @property
    def router(self) -> list[Entry]:
        return self.journals.get(ROUTER_JOURNAL, [])

    def router_events(self) -> Iterator[Event]:
        return (event for entry in self.router for event in entry.events)

    @property
    def opened(self) -> TaskOpened | None:
        return next(
            (event for event in self.router_events() if isinstance(event, TaskOpened)), None
        )


def open_record(sealed: SealedRecord) -> TaskRecord:
    """Decode a record, and raise if a part is unreadable. `verify` checks signatures and chains."""
    journals = {key: open_entries(sealed, key) for key in sealed.journals}
    stored = sealed.status
    status = None if stored is None else _open_part(sealed, stored, STATUSES, "the status")
    return TaskRecord(sealed.team, sealed.task, status, journals, sealed.blobs)


def open_entries(sealed: SealedRecord, key: JournalKey, skipped: int = 0) -> list[Entry]:
    """Decode one journal, of which `sealed` may lack the first `skipped` entries."""
    return [
        _open_part(sealed, data, ENTRIES, f"entry {seq} in {key[0]}/{key[1]}")
        for seq, data in enumerate(sealed.journals[key], skipped + 1)
    ]


def _open_part(
    sealed: SealedRecord, data: bytes, decoder: msgspec.json.Decoder[T], where: str
) -> T:
    try:
        return open_payload(read_envelope(data), sealed.blobs, decoder)
    except CallboardError as error:
        message = f"Cannot read {where} of task {sealed.task!r}. {error.message}"
        if error.code == "too_new":
            raise CallboardError("too_new", message) from None
        raise CallboardError(
            "bad_record", f"{message} `callboard verify` names everything that is damaged."
        ) from None


def open_payload(
    envelope: Envelope, blobs: Mapping[str, bytes], decoder: msgspec.json.Decoder[T]
) -> T:
    payload = bytes(envelope.payload)
    try:
        value, unknown = unpack(payload, preamble := read_preamble(payload), blobs, decoder)
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CallboardError("malformed", f"It cannot be decoded: {error}.") from None
    if unknown and isinstance(value, Entry):
        raise TooNewError(preamble.version, unknown)
    return value


class _Header(msgspec.Struct):
    format: str
    version: int


class _Journal(msgspec.Struct):
    actor: str
    instance: str
    entries: list[msgspec.Raw]


class _File(_Header):
    team: str
    task: str
    roster: Roster
    status: msgspec.Raw
    journals: list[_Journal]
    blobs: dict[str, str]


def write_record(record: SealedRecord, roster: Roster) -> str:
    """Return the record as JSON, with its public keys. Each signed part keeps its exact bytes."""
    encode = msgspec.json.encode
    public = {name: Identity(each.roles, each.keys) for name, each in roster.identities.items()}
    journals = [
        b'{"actor": %b, "instance": %b, "entries": [\n%b\n]}'
        % (encode(actor), encode(instance), b",\n".join(entries))
        for (actor, instance), entries in record.journals.items()
    ]
    parts = {
        "format": encode(FORMAT),
        "version": encode(VERSION),
        "team": encode(record.team),
        "task": encode(record.task),
        "status": record.status or b"null",
        "journals": b"[\n%b\n]" % b",\n".join(journals),
        "blobs": encode({name: data.decode() for name, data in record.blobs.items()}),
        "roster": encode(Roster(roster.version, public)),
    }
    return "{\n" + ",\n".join(f'"{key}": {data.decode()}' for key, data in parts.items()) + "\n}\n"


def parse_record(text: str, name: str) -> tuple[SealedRecord, Roster]:
    """Parse an exported record. Errors refer to the file as `name`."""
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise ValueError(f"its format is {header.format[:40]!r}")
        if header.version > VERSION:
            message = f"{name} has format {header.version}, and this release reads up to {VERSION}."
            raise CallboardError("too_new", f"{message} Upgrade callboard.")
        file = msgspec.json.decode(text, type=_File)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CallboardError(
            "bad_record",
            f"{name} is not a record: {error}. Save what `callboard export ID --format record` "
            "prints, unchanged, as UTF-8.",
        ) from None
    journals = {(j.actor, j.instance): [bytes(entry) for entry in j.entries] for j in file.journals}
    status = None if bytes(file.status) == b"null" else bytes(file.status)
    blobs = {name: text.encode() for name, text in file.blobs.items()}
    return SealedRecord(file.team, file.task, status, journals, blobs), file.roster
