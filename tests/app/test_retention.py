"""Purge, backup and restore."""

import asyncio
import base64
import secrets
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import AsyncMock

import pytest

from callboard import CallboardError
from callboard._operations.retention import purge
from callboard.actors.runtime.closed_journals import CLOSED, REMOVED_AT_ONCE
from callboard.actors.watchdog import webhook
from callboard.bus.base import Removal
from callboard.contracts.models import ModelFault
from support.model_server import HANG, echo
from support.stores import store  # noqa: F401
from support.wire import dead_letters, put
from support.world import World, by_agent, system, until, virtual

TEAM = {
    "agents": {"a": {"instructions": "a", "history": 3}, "b": {"instructions": "b"}},
    "flows": {
        "main": ["a", "b"],
        "gated": [{"gate": "blocking"}, "a"],
        "reviewed": [{"gate": "advisory"}, "a"],
    },
}


@pytest.fixture
def hook(monkeypatch):
    """A webhook's settings. Only a team that has one keeps a journal of breakers."""
    monkeypatch.setattr(webhook, "post_once", AsyncMock())
    monkeypatch.setenv("HOOK_SECRET", "whsec_" + base64.b64encode(bytes(24)).decode())
    return {"webhook": {"url": "http://127.0.0.1:1/hook", "secret_env": "HOOK_SECRET"}}


async def purge_all(world, age=0, dry_run=False):
    return await purge(world.service, world.bus.now() - age, dry_run=dry_run)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def test_purge_frees_the_space_and_leaves_unfinished_tasks_whole(store):  # noqa: F811
    address, folder, _ = store
    async with World(TEAM, bus=address) as world:
        waiting = await world.run("wait", flow="gated")
        reviewed = await world.run("look", flow="reviewed")
        for _ in range(4):
            await world.run(secrets.token_hex(1_000_000))
        await world.stop()
        full = stored_bytes(folder)

        assert (await purge_all(world, age=3600)).tasks == 0
        dry = await purge_all(world, dry_run=True)
        assert (dry.tasks, dry.kept, len(await world.client.tasks())) == (4, 1, 6)
        assert await purge_all(world) == dry
        assert {result.id for result in await world.client.tasks()} == {waiting.id, reviewed.id}

        await world.start()
        assert (await world.approve(waiting)).output == "a(wait)"
    await until(lambda: stored_bytes(folder) < full / 4)


@virtual
async def test_a_sessions_history_goes_only_once_the_session_is_idle_and_old():
    async with World(TEAM) as world:
        await world.run("a secret", session="chat")
        await asyncio.sleep(100)
        held = await world.run("later", session="chat", flow="gated")
        await purge_all(world, age=50)
        await world.approve(held)
        assert "a secret" in str(world.model.requests[-1])

        await put(world, "router", b"a secret")
        await asyncio.sleep(100)
        await purge_all(world, age=50)
        assert "secret" not in str((world.broker.logs, world.broker.statuses, world.broker.blobs))
        assert await dead_letters(world, "router") == []
        assert (await world.run("anew", session="chat")).output == "b(a(anew))"


@virtual
async def test_a_purge_that_was_interrupted_is_finished_by_the_next():
    async with World(TEAM) as world:
        await world.run("a secret", session="chat")
        await asyncio.sleep(1)
        shred = world.bus.shred

        async def fail_on_the_session(removal):
            if removal.records:
                raise ConnectionError
            await shred(removal)

        world.bus.shred = fail_on_the_session
        with pytest.raises(ConnectionError):
            await purge_all(world)
        world.bus.shred = shred
        await purge_all(world, age=3600)

        assert "secret" not in str(world.broker.logs)
        with pytest.raises(CallboardError, match="purged"):
            await world.client.task("task0").status()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["session", "breakers", "quota"])
@virtual
async def test_a_purge_that_stalls_on_a_closed_journal_spares_what_is_written_anew(kind, hook):
    team = TEAM | hook | {"quotas": {"tenant": {"tokens": 100_000, "per": "hour"}}}
    async with World(team, lambda _: ModelFault("exhausted", "No.")) as world:
        await world.run(session="chat", tenant="acme")
        await asyncio.sleep(10_000)
        await world.stop()
        bus, append, anew = world.bus, world.bus.append, []

        async def be_overtaken(subject, after, data):
            position = await append(subject, after, data)
            if data == CLOSED and subject.endswith(f".{kind}"):
                await bus.shred(Removal(logs=[subject]))
                anew.append((subject, await append(subject, None, b"new")))
            return position

        bus.append = be_overtaken
        await purge_all(world)

        [(subject, position)] = anew
        assert await bus.read(subject) == [(position, b"new")]


@virtual
async def test_a_closed_journal_of_many_pages_goes_whole():
    async with World(TEAM, start=False) as world:
        subject = "journal.router.topic.quota"
        for _ in range(2 * REMOVED_AT_ONCE):
            await world.bus.append(subject, None, b"old")
        await world.bus.append(subject, None, CLOSED)

        await purge_all(world)

        assert await world.bus.read(subject) == []


@pytest.mark.full
@pytest.mark.parametrize("is_interrupted", [False, True])
@virtual
async def test_the_journal_of_breakers_goes_once_it_is_old_and_later_openings_are_told(
    monkeypatch, hook, is_interrupted
):
    told = []

    async def post(url, headers, body):
        if b"breaker.opened" in body and b"model:default" in body:
            told.append(headers["webhook-id"])

    def journals():
        return [name for name, log in world.broker.logs.items() if "breakers" in str(name) and log]

    monkeypatch.setattr(webhook, "post_once", post)
    async with World(TEAM | hook, lambda _: ModelFault("exhausted", "No.")) as world:
        await world.run()
        await asyncio.sleep(1000)
        await purge_all(world, age=2000)
        assert journals()
        if is_interrupted:
            await world.bus.append(*journals(), None, CLOSED)
        else:
            await purge_all(world, age=500)
            assert not journals()

        world.model.script = echo
        await world.run()
        await asyncio.sleep(10)
        world.model.script = lambda _: ModelFault("exhausted", "No.")
        await world.run()
        await asyncio.sleep(10)

    assert len(told) == len(set(told)) == 2


async def test_a_backup_taken_mid_task_restores_and_carries_on(store, tmp_path):  # noqa: F811
    address, folder, server = store
    backup = tmp_path / "backup"
    async with World(TEAM, by_agent(b=HANG), bus=address) as world:
        waiting = await world.run("wait", flow="gated")
        running = await world.submit()
        await until(lambda: len(world.model.requests) == 2)
        if server is None:
            backup.mkdir()
            with closing(sqlite3.connect(address)) as database:
                database.execute("VACUUM INTO ?", (str(backup / "store.db"),))
    if server:
        server.stop()
        shutil.copytree(folder, backup)
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    if server:
        server.start()

    world.model.script, world.processes = echo, []
    async with world:
        assert (await world.result(world.client.task(running.id))).output == "b(a(go))"
        assert (await world.approve(waiting)).output == "a(wait)"
        assert [system(request) for request in world.model.requests] == list("abba")
