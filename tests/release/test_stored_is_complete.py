"""Whatever can be stored is in some set of stored data, so that later releases are held to it."""

import sqlite3
import tarfile
from contextlib import closing
from functools import cache
from pathlib import Path

import msgspec
from msgspec import inspect
from release.formats import ROOTS

from callboard.contracts.base import Frozen
from callboard.contracts.packing import read_preamble, unpack
from callboard.contracts.versions import IGNORABLE, marks_of

STORED = Path(__file__).with_name("stored")
QUERIES = {
    "message": "SELECT data FROM inbox",
    "entry": "SELECT data FROM logs WHERE subject LIKE '%journal.%'"
    " AND subject NOT LIKE '%_stale%'",
    "status": "SELECT data FROM status WHERE label != 'index'",
}
"""Signals expire, so no later release meets them in a store."""
MISSING = {
    "Forget": "It is sent only on NATS. test_stored_0_2.py finds one in that store.",
    "FunctionStopped.validated = file": "Its type allows it, but validators mark no file.",
    "ModelSettled": "It takes a process that is paused past its lease, and then gets its answer.",
}


@cache
def marked_fields(kind):
    """The fields that a reader may not skip, each with its default and marks."""
    found = []
    for field in msgspec.structs.fields(kind):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        marks = [mark for mark in marks_of(kind, field.name) if mark is not IGNORABLE]
        found += [(field.name, default, mark) for mark in marks]
    return found


def field_name(kind, field):
    """By the class that declares it, since one example serves for all its subclasses."""
    owner = next(each for each in kind.__mro__ if field in vars(each).get("__annotations__", ()))
    return f"{owner.__name__}.{field}"


def storable(info):
    """Each tagged type, and each field or value with a `Since`."""
    if isinstance(info, inspect.StructType):
        if info.tag:
            yield info.cls.__name__
        for field, _, mark in marked_fields(info.cls):
            name = field_name(info.cls, field)
            yield from [f"{name} = {value}" for value in mark.values] or [name]
    inner = [field.type for field in getattr(info, "fields", ())] + [*getattr(info, "types", ())]
    for each in (*inner, getattr(info, "item_type", None), getattr(info, "value_type", None)):
        if each:
            yield from storable(each)


def held_by(value):
    if isinstance(value, Frozen):
        kind = type(value)
        yield kind.__name__
        for field, default, mark in marked_fields(kind):
            if (inner := getattr(value, field)) != default:
                yield (name := field_name(kind, field))
                values = inner.values() if isinstance(inner, dict) else [inner]
                yield from (f"{name} = {each}" for each in mark.values if each in values)
        if proof := getattr(value, "proof", None):
            yield from held_by(msgspec.json.decode(payload_of(proof), type=ROOTS["message"]))
        value = msgspec.structs.astuple(value)
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from held_by(part)


def payload_of(envelope):
    return bytes(msgspec.json.decode(envelope, type=dict[str, msgspec.Raw])["payload"])


def payloads(path):
    with closing(sqlite3.connect(path)) as store:
        blobs = dict(store.execute("SELECT name, data FROM blobs"))
        for root, query in QUERIES.items():
            decoder = msgspec.json.Decoder(ROOTS[root])
            for (envelope,) in store.execute(query):
                payload = payload_of(envelope)
                yield unpack(payload, read_preamble(payload), blobs, decoder)[0]


def test_every_tag_and_every_field_of_a_later_version_is_in_a_set(tmp_path):
    held = set()
    for path in STORED.glob("*/sqlite.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extract(".callboard/store.db", tmp_path / path.parent.name, filter="data")
        held |= {*held_by(list(payloads(tmp_path / path.parent.name / ".callboard/store.db")))}
    wanted = {name for root in QUERIES for name in storable(inspect.type_info(ROOTS[root]))}

    advice = "Have freezing/tasks.py leave it, and make the unreleased set with freeze.py."
    assert wanted - held == MISSING.keys(), advice
