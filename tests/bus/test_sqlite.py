"""What can go wrong with a file."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from callboard import CallboardError
from callboard.bus.address import open_bus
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
