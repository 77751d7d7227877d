"""A task's stored bytes, decoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from callboard.contracts.entries import Entry, SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import ROUTER, TASK, AgentMessage
from callboard.contracts.packing import read_preamble, unpack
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


@dataclass(frozen=True)
class TaskRecord:
    team: str
    task: str
    status: Status | None
    journals: dict[JournalKey, list[Entry]]
    blobs: dict[str, bytes]
    """Those that entries were packed with are already in the entries. `ref:` values are here."""

    @property
    def router(self) -> list[Entry]:
        return self.journals.get(ROUTER_JOURNAL, [])

    @property
    def opened(self) -> TaskOpened | None:
        events = (event for entry in self.router for event in entry.events)
        return next((event for event in events if isinstance(event, TaskOpened)), None)


def open_record(sealed: SealedRecord) -> TaskRecord:
    """Raises if a part cannot be read. Signatures and chains are left to `verify`."""

    def opened(data: bytes, decoder: msgspec.json.Decoder[T], where: str) -> T:
        try:
            return open_payload(read_envelope(data), sealed.blobs, decoder)
        except CallboardError as error:
            message = f"Cannot read {where} of task {sealed.task!r}. {error.message}"
            if error.code == "too_new":
                raise CallboardError("too_new", message) from None
            raise CallboardError(
                "bad_record", f"{message} `callboard verify` names everything that is damaged."
            ) from None

    journals = {
        (actor, instance): [
            opened(data, ENTRIES, f"entry {seq} in {actor}/{instance}")
            for seq, data in enumerate(stored, 1)
        ]
        for (actor, instance), stored in sealed.journals.items()
    }
    status = None if sealed.status is None else opened(sealed.status, STATUSES, "the status")
    return TaskRecord(sealed.team, sealed.task, status, journals, sealed.blobs)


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
