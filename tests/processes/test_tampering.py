"""`verify` against changes made in the real stores, behind the runtime's back."""

import asyncio
import sqlite3
from contextlib import closing

import nats
import pytest


class SqliteJournal:
    def __init__(self, address, team):
        self._address = address

    def _run(self, sql, *values):
        with closing(sqlite3.connect(self._address)) as store, store:
            return store.execute(sql, values).fetchall()

    async def read(self):
        return self._run(
            "SELECT id, data FROM logs WHERE subject LIKE '%journal.two.%' ORDER BY id"
        )

    async def remove(self, position):
        self._run("DELETE FROM logs WHERE id = ?", position)

    async def replace(self, position, data):
        self._run("UPDATE logs SET data = ? WHERE id = ?", data, position)


class NatsJournal:
    def __init__(self, address, team):
        self._address, self._stream = address, f"callboard-{team}-journal-two"

    async def _messages(self, jetstream):
        state = (await jetstream.stream_info(self._stream)).state
        positions = range(state.first_seq, state.last_seq + 1)
        return [await jetstream.get_msg(self._stream, position) for position in positions]

    async def read(self):
        async with await nats.connect(self._address) as client:
            return [(each.seq, each.data) for each in await self._messages(client.jetstream())]

    async def remove(self, position):
        async with await nats.connect(self._address) as client:
            await client.jetstream().delete_msg(self._stream, position)

    async def replace(self, position, data):
        """A stream cannot be edited, so it is emptied and written again."""
        async with await nats.connect(self._address) as client:
            jetstream = client.jetstream()
            messages = await self._messages(jetstream)
            await jetstream.purge_stream(self._stream)
            for each in messages:
                await jetstream.publish(each.subject, data if each.seq == position else each.data)


@pytest.fixture
async def journal(site, bus):
    """The journal of the second of three agents, in a task that verifies."""
    site.write(["one", "two", "three"], bus=bus)
    assert (await site.team().run("go", id="audited")).status == "completed"
    return (NatsJournal if "://" in bus else SqliteJournal)(bus, site.name)


async def faults(site, exit_code=1):
    verifying = site.start("verify", "audited", "--json")
    [task] = (await asyncio.to_thread(verifying.result, exit_code))["tasks"]
    return [(f["journal"].partition("/")[0], f["entry"], f["code"]) for f in task["faults"]]


async def test_verify_names_the_entry_in_which_one_byte_was_changed(site, journal):
    assert await faults(site, exit_code=0) == []
    entries = await journal.read()
    number = next(n for n, (_, data) in enumerate(entries, 1) if b"two(one(go))" in data)
    position, data = entries[number - 1]

    await journal.replace(position, data.replace(b"two(one(go))", b"two(one(no))", 1))

    assert await faults(site) == [("two", number, "bad_signature")]


@pytest.mark.parametrize("which", ["first", "last"])
async def test_verify_names_the_entry_that_was_removed(site, journal, which):
    entries = await journal.read()
    number = 1 if which == "first" else len(entries)

    await journal.remove(entries[number - 1][0])

    assert len(entries) > 1
    assert await faults(site) == [("two", number, "missing")]
