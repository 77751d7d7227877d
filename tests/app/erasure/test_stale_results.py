"""The results of `stale` tools: who is served them, how long they last, and how they go."""

import asyncio
import json
import time
from functools import partial

import pytest

from callboard import Agent, Context, File, Team, Tool
from callboard._api.team import deployment_of
from callboard._operations.retention import purge
from callboard._tasks.service import TaskService
from callboard.actors.agent import stale
from callboard.actors.router.erasure.retention import expire
from callboard.contracts.signing import read_envelope
from support.stores import files_with


class Source:
    """A service that gives `answer`, or raises it."""

    def __init__(self):
        self.answer = "first"

    def fail(self):
        self.answer = ConnectionError("down")

    def team(self, deps=None, **settings):
        """Each is new, so it remembers nothing that another has fetched."""

        async def look(key: str):
            """Look it up."""
            if isinstance(self.answer, Exception):
                raise self.answer
            return await self.answer() if callable(self.answer) else self.answer

        async def clerk(input, context: Context):
            found = await context.call("look", key=input)
            return found.data.decode() if isinstance(found, File) else found

        tool = Tool("look", python=look, effect="read", stale=True, **settings)
        agents = [Agent("clerk", python=clerk, tools=[tool], retries=0)]
        breaker = {"failures": 50, "window": 50}
        return Team("shop", agents=agents, flows={"main": "clerk"}, deps=deps, breaker=breaker)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Source()


async def served(team, key="k", **options):
    result = await team.run(key, **options)
    assert result.status == "failed" or [note.code for note in result.degraded] == ["stale"]
    return result.output


async def logs(signed):
    return await signed.bus.topics_with_log("journal.clerk", "_stale")


async def test_a_result_outlives_its_actors_and_serves_only_the_same_call(source, store):
    mine = {"bus": store[0], "tenant": "acme", "metadata": {"user": 1}}
    await source.team().run("k", **mine)
    source.answer = File(b"second", "text/plain")
    await source.team().run("k", **mine)
    source.fail()

    assert await served(source.team(), **mine) == "second"
    assert await served(source.team(), "other", **mine) is None
    for change in ({"tenant": "globex"}, {"tenant": None}, {"metadata": {"user": 2}}):
        assert await served(source.team(), **mine | change) is None


async def test_the_note_gives_the_age(source, monkeypatch):
    await source.team().run("k")
    source.fail()
    monkeypatch.setattr(time, "time", partial(lambda now: now() + 3.5 * 86400, time.time))

    assert "It is 3 days old." in (await source.team().run("k")).degraded[0].message


@pytest.mark.full
async def test_it_is_served_after_a_timeout_but_not_before_a_retry_or_for_a_bad_input(source):
    await source.team().run("k")
    source.answer = asyncio.Event().wait
    assert await served(source.team(timeout=0.05)) == "first"

    source.answer = ValueError("no such key")
    assert await served(source.team()) is None

    async def flaky():
        source.answer = "second"
        raise ConnectionError

    source.answer = flaky
    result = await source.team(retries=1).run("k")
    assert (result.output, result.degraded) == ("second", [])


@pytest.mark.full
async def test_what_a_runs_own_deps_fetched_is_not_stored_and_serves_no_other_caller(source):
    team, alice, bob = source.team(), {"token": "x"}, {"token": "x"}
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Future()

    source.answer = hang
    keeping_alive = asyncio.create_task(team.run("other"))
    await began.wait()
    source.answer = "alice's"
    await team.run("k", deps=alice, id="t1")
    source.fail()

    assert [await served(team, deps=each) for each in (alice, bob, None)] == ["alice's", None, None]
    assert await served(source.team(), deps=alice) is None
    async with team.connect() as client:
        await client.purge("t1")
    assert await served(team, deps=alice) is None
    keeping_alive.cancel()
    await asyncio.wait([keeping_alive])


async def test_what_the_teams_deps_fetched_serves_only_those_who_get_them(source):
    await source.team(deps=object).run("k")
    source.fail()

    assert await served(source.team(deps=object)) == "first"
    assert await served(source.team(deps=object), deps="own") is None
    assert await served(source.team()) is None


async def test_a_large_result_stays_in_memory(source, monkeypatch):
    monkeypatch.setattr(stale, "MOST_STORED_BYTES", 10)
    async with source.team().start() as client:
        await (await client.submit("k")).result()
        source.fail()
        assert (await (await client.submit("k")).result()).output == "first"
    assert await served(source.team()) is None


@pytest.mark.parametrize("how", ["id", "session", "tenant", "retention", "older-than"])
async def test_it_goes_with_the_task_that_fetched_it(source, store, how):
    bus, folder, _ = store
    source.answer = "a-private-answer"
    await source.team().run("k", bus=bus, id="t1", session="s", tenant="acme")
    assert files_with(folder, source.answer)

    deployment = deployment_of(source.team()).on(bus)
    async with source.team().connect(bus) as client, TaskService.over(deployment) as tasks:
        signed = tasks.connection.signed
        assert await logs(signed)
        [(_, note)] = await signed.bus.read(f"journal.clerk.{(await logs(signed))[0]}._stale")
        pointers = f"journal.clerk._stale.{json.loads(note)['key']}"
        assert await signed.bus.read(pointers)
        if how == "retention":
            await expire(signed, deployment.definition, 0)
        elif how == "older-than":
            await purge(tasks, time.time(), dry_run=False)
        else:
            ids, session = ["t1"] * (how == "id"), "s" if how == "session" else None
            await client.purge(*ids, session=session, tenant="acme")
        assert (await logs(signed), await signed.bus.read(pointers)) == ([], [])

    assert how == "older-than" or not files_with(folder, source.answer)
    source.fail()
    assert await served(source.team(), bus=bus, tenant="acme") is None


async def test_a_purge_leaves_what_other_tasks_fetched(source, store):
    bus = store[0]
    for source.answer in ("t1", "t2", "t3"):
        await source.team().run("k", bus=bus, id=source.answer)
    source.fail()

    for purged, last in (("t2", "t3"), ("t3", "t1")):
        async with source.team().connect(bus) as client:
            await client.purge(purged)
        assert await served(source.team(), bus=bus) == last

    source.answer = "t4"
    await source.team().run("k", bus=bus)
    source.fail()
    assert await served(source.team(), bus=bus) == "t4"


async def test_what_was_outside_text_when_it_was_fetched_stays_so(source):
    await source.team(untrusted=True).run("k")
    source.fail()
    await source.team().run("k", id="t")

    async with TaskService.over(deployment_of(source.team())) as tasks:
        journals = (await tasks.task("t").record()).journals
    [own] = [b"".join(entries) for (actor, _), entries in journals.items() if actor == "clerk"]
    assert b'"untrusted":true,"stale":true' in own


@pytest.mark.full
@pytest.mark.parametrize("fault", ["signer", "place"])
async def test_a_pointer_of_another_identity_or_call_is_not_served(source, caplog, fault):
    for key in ("a", "b"):
        await source.team().run(key, id=key)
    source.fail()
    async with deployment_of(source.team()).connect() as connection:
        bus, keys = connection.bus, connection.signed.keys
        notes = [await bus.read_last(f"journal.clerk.{task}._stale") for task in "ab"]
        own, other = (f"journal.clerk._stale.{json.loads(note.data)['key']}" for note in notes)
        payload = bytes(read_envelope((await bus.read_last(own)).data).payload)
        by_router = keys.signer("router").seal("stale", payload)
        moved = (await bus.read_last(other)).data
        await bus.append(own, None, by_router if fault == "signer" else moved)

    assert await served(source.team(), "a") is None
    assert "The last result of look cannot be served" in caplog.text
