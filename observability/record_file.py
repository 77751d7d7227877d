"""A task's record as one JSON file, with the public keys that verify it."""

import msgspec

from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Identity, Roster

FORMAT = "callboard.record"
VERSION = 1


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
    """Each signed part is on a line of its own, byte for byte."""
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
    """`name` is what an error calls the file."""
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
