"""What can go wrong with a file."""

import asyncio
import sqlite3
import threading
import time
from contextlib import AsyncExitStack, closing

import pytest

from callboard import CallboardError
from callboard.bus.address import open_bus
from callboard.bus.base import Outgoing
from callboard.bus.sqlite import inboxes
from callboard.bus.sqlite.database import WriteLock
from support.world import World, until

TEAM = {"agents": {"a": {"instructions": "a"}}}


async def test_a_full_disk_is_a_clear_error_and_loses_nothing_that_was_stored(tmp_path):
    release = asyncio.Event()

    async def script(request):
        await release.wait()
        return "x" * 20_000

    async with World(TEAM, script, bus=tmp_path / "store.db") as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        for bus in (world.bus, world.processes[0].bus):
            # SQLite's own limit fails a write just as a full disk does: with SQLITE_FULL.
            await bus._db.write(
                lambda w=bus._db.writer: w.execute("PRAGMA max_page_count = 1").fetchall()
            )
        with pytest.raises(CallboardError, match="free some space"):
            await world.client.submit("y" * 20_000, id="refused")
        release.set()
        with pytest.raises(CallboardError, match="free some space"):
            await world.processes.pop().task

        assert len(await world.bus.peek("a", "work", 9)) == 1
        await world.start()
        assert (await world.result(task)).output == "x" * 20_000
        assert [result.id for result in await world.client.tasks()] == [task.id]


@pytest.mark.parametrize("start", [0, 4096])
async def test_a_corrupt_file_is_a_clear_error_and_is_left_as_it_is(tmp_path, start):
    path = tmp_path / "store.db"
    async with World(TEAM, bus=path) as world:
        await world.run()
    whole = path.read_bytes()
    path.write_bytes(damaged := whole[:start] + b"\x5a" * (len(whole) - start))

    with pytest.raises(CallboardError, match="damaged"):
        async with World(TEAM, bus=path) as world:
            await world.run()
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 2", "Upgrade callboard"),
        ("PRAGMA application_id = 7", "another program"),
    ],
)
async def test_a_store_that_is_not_ours_to_write_is_refused_untouched(tmp_path, change, message):
    path = tmp_path / "store.db"
    await (await open_bus(str(path), "team", "test", patient=False)).close()
    with closing(sqlite3.connect(path)) as database:
        database.execute(change)
    before = path.read_bytes()

    with pytest.raises(CallboardError, match=message):
        await open_bus(str(path), "team", "test", patient=False)
    assert path.read_bytes() == before


async def test_a_damaged_journal_holds_up_its_own_task_and_no_other(tmp_path):
    path, team = tmp_path / "store.db", {**TEAM, "flows": {"main": [{"gate": "blocking"}, "a"]}}
    async with World(team, bus=path) as world:
        damaged, sound = await world.run("one"), await world.run("two")
        await world.stop()
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(
                "UPDATE logs SET data = CAST(replace(CAST(data AS TEXT), 'one', 'own') AS BLOB) "
                "WHERE subject LIKE '%.journal.router.task0.%'"
            )
        world.tasks.remove(damaged.id)
        await world.start()
        await world.client.approve(damaged.id)

        assert (await world.approve(sound)).output == "a(two)"
        assert len(await world.bus.peek("router", "resume", 9)) == 1
        assert len(world.model.requests) == 1


@pytest.fixture
def jump(monkeypatch):
    wall = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: wall() + seconds)


async def send(bus, data):
    await bus.send(Outgoing("clerk", "work", "router", "topic", data))


async def receive(bus):
    return await asyncio.wait_for(bus.receive("clerk", "work", 9), 30)


@pytest.mark.full
async def test_a_jump_forwards_ends_no_lease(connect, jump):
    holder, rival = await connect(), await connect()
    await send(holder, b"held")
    await receive(holder)

    jump(3600)
    await send(rival, b"new")
    assert [delivery.data for delivery in await receive(rival)] == [b"new"]

    async def is_renewed():
        return (await rival.depth("clerk", "work")).held == 2

    await asyncio.wait_for(until(is_renewed), inboxes.LENIENCE_SECONDS)


@pytest.mark.full
async def test_a_jump_back_strands_no_postponed_message(connect, jump):
    bus = await connect()
    await send(bus, b"postponed")
    await bus.postpone((await receive(bus))[0], 1)

    jump(-3600)

    assert [delivery.data for delivery in await receive(bus)] == [b"postponed"]


@pytest.mark.full
async def test_a_jump_back_does_not_bring_sleepers_forward(connect, jump):
    bus = await connect()
    for data, seconds in ((b"asleep", 86_400), (b"postponed", 1)):
        await send(bus, data)
        await bus.postpone((await receive(bus))[0], seconds)

    jump(-3600)

    assert [delivery.data for delivery in await receive(bus)] == [b"postponed"]


@pytest.mark.full
async def test_a_write_that_outlasts_the_leases_ends_none(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(inboxes, "LEASE_SECONDS", 1.0)
    holder, rival = await connect(), await connect()
    await send(holder, b"held")
    await receive(holder)

    with WriteLock(tmp_path / "store.db"):
        receiving = asyncio.create_task(receive(rival))
        sending = asyncio.create_task(send(rival, b"new"))
        await until(lambda: rival._db.query("SELECT 1 FROM inbox WHERE due < ?", (time.time(),)))
    await sending

    assert [delivery.data for delivery in await receiving] == [b"new"]


async def test_nobody_writes_until_a_commit_and_its_checkpoint_have_returned(connect):
    first, second = await connect(), await connect()
    committed, go_on, writer = threading.Event(), threading.Event(), first._db.writer

    class SlowCheckpoint:
        """SQLite has given up its own write lock by the time that it checkpoints."""

        def __getattr__(self, name):
            return getattr(writer, name)

        def commit(self):
            writer.commit()
            committed.set()
            go_on.wait(30)

    first._db.writer, first._db._commit_seconds = SlowCheckpoint(), 1
    writing = asyncio.create_task(first.append("log.first", 0, b"one"))
    await until(committed.is_set)
    following = asyncio.create_task(second.append("log.second", 0, b"two"))
    await until(lambda: following.done() or second._db.waited_seconds > 0.05)
    waited = not following.done()
    go_on.set()

    assert waited
    assert await writing < await following


@pytest.mark.full
@pytest.mark.parametrize("how", ["moved", "in place"])
async def test_a_store_that_is_restored_takes_no_more_writes(connect, tmp_path, how):
    bus, store, backup = await connect(), tmp_path / "store.db", tmp_path / "backup.db"
    receiving = asyncio.create_task(receive(bus))
    with closing(sqlite3.connect(store)) as database:
        database.execute("VACUUM INTO ?", (str(backup),))
    for entry in (b"after", b"the backup"):
        await bus.append("log.forgotten", None, entry)

    if how == "moved":
        backup.replace(store)
    else:  # What `.restore` does in the sqlite3 shell.
        with closing(sqlite3.connect(backup)) as source, closing(sqlite3.connect(store)) as target:
            source.backup(target)

    for waiting in (bus.append("log.lost", 0, b"nobody would see it"), receiving):
        with pytest.raises(CallboardError, match="replaced or restored") as refusal:
            await waiting
        assert refusal.value.code == "store_restored"


async def test_reopening_leaves_the_first_connections_alone(tmp_path):
    """A thread reopens the bus while its owner may be in the middle of a query."""
    async with AsyncExitStack() as stack:
        bus = await open_bus(str(tmp_path / "s.db"), "t", "u", patient=False)
        stack.push_async_callback(bus.close)
        statements = []
        for connection in (bus._db.reader, bus._db.writer):
            connection.set_trace_callback(lambda sql: statements.append(threading.get_ident()))

        async def reopen():
            await (await bus.reopen()).close()

        await asyncio.to_thread(lambda: asyncio.run(reopen()))

        assert set(statements) <= {threading.get_ident()}
