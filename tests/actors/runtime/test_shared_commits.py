"""On SQLite, messages that wait for one journal have their turns in one commit."""

import asyncio

import pytest

from callboard.actors.router.router import Router
from callboard.bus.base import BusError, ConflictError, Outgoing
from callboard.bus.sqlite.bus import SqliteBus
from callboard.contracts.messages import ROUTER, TASK, Finished
from callboard.contracts.packing import encode
from callboard.contracts.routing import journal_subject
from support.model_server import calls
from support.world import World, system, until

NAMES = [f"a{n}" for n in range(6)]
TEAM = {
    "agents": {name: {"instructions": name} for name in NAMES},
    "flows": {"main": [{"parallel": NAMES}]},
}


@pytest.fixture
def sizes(monkeypatch):
    """How many of the router's entries each commit has stored."""
    seen, commit = [], SqliteBus.commit

    async def counted(bus, subject, *args):
        position = await commit(bus, subject, *args)
        if subject == journal_subject(ROUTER, "t", TASK):
            seen.append(1 + sum(map(len, args[6:])))
        return position

    monkeypatch.setattr(SqliteBus, "commit", counted)
    return seen


async def router_entries(world):
    records = await world.bus.read(journal_subject(ROUTER, "t", TASK))
    return [await world.signed.open_entry(each.data, ROUTER) for each in records]


async def answers_waiting_for_the_router(world):
    """Leave every branch's answer in the inbox of a router that has stopped."""
    router = await world.start(ROUTER)
    task = await world.submit("go", id="t")
    await until(lambda: world.bus.peek(NAMES[-1], "work", 1))
    await router.stop()
    await world.start(*NAMES, "synthesizer")

    async def all_answered():
        return len(await world.bus.peek(ROUTER, "resume", 99)) == len(NAMES)

    await until(all_answered)
    return task


@pytest.mark.parametrize("padding", ["", "x" * 40_000], ids=["small", "in blobs"])
async def test_answers_that_come_together_are_stored_together(tmp_path, sizes, padding):
    def script(request):
        return system(request) + padding

    async with World(TEAM, script, bus=tmp_path / "bus.db", start=False) as world:
        task = await answers_waiting_for_the_router(world)
        await world.start(ROUTER)

        assert (await task.result()).output == {name: name + padding for name in NAMES}
        assert len(NAMES) - 1 in sizes
        assert len(await router_entries(world)) == 1 + len(NAMES) + 1
        assert await world.bus.depth(ROUTER, "resume") == (0, 0)


@pytest.mark.parametrize("copied", [0, -1], ids=["stored before", "in this commit"])
async def test_a_second_copy_among_them_has_no_turn(tmp_path, monkeypatch, copied):
    decide, decided = Router.decide, []

    def counted(rules, turn, input):
        decided.append(input.id)
        decide(rules, turn, input)

    monkeypatch.setattr(Router, "decide", counted)
    async with World(TEAM, system, bus=tmp_path / "bus.db", start=False) as world:
        task = await answers_waiting_for_the_router(world)
        sealed = (await world.bus.peek(ROUTER, "resume", 99))[copied]
        await world.bus.send(Outgoing(ROUTER, "resume", "any", "t", sealed))
        await world.start(ROUTER)

        assert (await task.result()).usage.model_calls == len(NAMES)
        assert decided == [each.owner.message for each in await router_entries(world)]
        assert len(set(decided)) == len(decided)


async def test_a_turn_that_raises_among_them_is_blamed_on_its_own_step(tmp_path, monkeypatch):
    async with World(TEAM, system, bus=tmp_path / "bus.db", start=False) as world:
        await answers_waiting_for_the_router(world)
        waiting = await world.bus.peek(ROUTER, "resume", 4)
        senders = [(await world.signed.open_message(each, ROUTER)).sender for each in waiting]
        culprit, decide = senders[-1], Router.decide

        def faulty(rules, turn, input):
            decide(rules, turn, input)
            if isinstance(getattr(input, "body", None), Finished) and input.sender == culprit:
                raise KeyError("a bug")

        monkeypatch.setattr(Router, "decide", faulty)
        await world.start(ROUTER)

        async def blamed():
            entries = await router_entries(world)
            return [each.heard.sender for each in entries if b"a bug" in encode(each.events)]

        await until(blamed)
        assert (await blamed())[0] == culprit
        assert [each.heard.sender for each in await router_entries(world)][1:5] == senders


@pytest.mark.parametrize("failing", ["commit", "put_blob"])
async def test_no_turn_builds_on_those_that_the_store_refused(tmp_path, monkeypatch, failing):
    """A disk that is nearly full refuses a large write, and takes the smaller one after it."""

    def script(request):
        return system(request) + "x" * 40_000 * (failing == "put_blob")

    async with World(TEAM, script, bus=tmp_path / "bus.db", start=False) as world:
        task = await answers_waiting_for_the_router(world)
        write, decide, decided = getattr(SqliteBus, failing), Router.decide, []

        def counted(rules, turn, input):
            decided.append(input)
            decide(rules, turn, input)

        async def refused_once(bus, *args):
            if len(decided) < len(NAMES):
                return await write(bus, *args)
            monkeypatch.undo()
            raise BusError("store_full", "The disk is full.")

        monkeypatch.setattr(Router, "decide", counted)
        monkeypatch.setattr(SqliteBus, failing, refused_once)
        router = await world.start(ROUTER)
        with pytest.raises(BusError, match="The disk is full"):
            await router.task
        world.processes.remove(router)

        heard = {each.heard.sender for each in await router_entries(world) if each.events}
        for sealed in await world.bus.peek(ROUTER, "resume", 99):
            heard.add((await world.signed.open_message(sealed, ROUTER)).sender)
        assert heard >= set(NAMES)
        await world.start(ROUTER)
        assert list((await task.result()).output) == NAMES


@pytest.mark.parametrize("fault", ["a rival", "a withdrawn cause"])
async def test_a_commit_stores_all_of_its_records_or_none(tmp_path, fault):
    bus = await SqliteBus.open(tmp_path / "bus.db", "team")
    try:
        await asyncio.gather(*(bus.send(Outgoing("a", "work", "b", "t", b"")) for _ in range(3)))
        first, second, third = await bus.receive("a", "work", 3)
        more = [(b"2", second), (b"3", third)]
        third.is_withdrawn = fault == "a withdrawn cause"
        with pytest.raises(ConflictError):
            await bus.commit("log.a", 7 * (fault == "a rival"), b"1", ack=first, more=more)
        assert (await bus.read("log.a"), await bus.depth("a", "work")) == ([], (0, 3))

        third.is_withdrawn = False
        position = await bus.commit("log.a", 0, b"1", ack=first, more=more)

        records = await bus.read("log.a")
        assert [each.data for each in records] == [b"1", b"2", b"3"]
        assert (records[-1].position, await bus.depth("a", "work")) == (position, (0, 0))
    finally:
        await bus.close()


async def test_no_outcome_builds_on_one_that_the_store_refused(tmp_path, monkeypatch):
    both, commit = asyncio.Barrier(2), SqliteBus.commit

    async def look(what: str):
        if not both.broken:
            await both.wait()
        return f"saw {what}"

    def script(request):
        seen = [each["content"] for each in request["messages"] if each["role"] == "tool"]
        return ", ".join(seen) or calls(("look", {"what": "x"}), ("look", {"what": "y"}))

    async def refused_once(bus, subject, after, entry, *args):
        if b"saw " not in entry:
            return await commit(bus, subject, after, entry, *args)
        monkeypatch.undo()
        await asyncio.sleep(0.05)  # The other outcome is now next in line.
        await both.abort()
        raise BusError("store_full", "The disk is full.")

    tools = {"look": {"python": look, "effect": "read"}}
    team = {"tools": tools, "agents": {"a": {"tools": ["look"]}}}
    async with World(team, script, bus=tmp_path / "bus.db", start=False) as world:
        await world.start(ROUTER)
        monkeypatch.setattr(SqliteBus, "commit", refused_once)
        task, agent = await world.submit("go"), await world.start("a")
        with pytest.raises(BusError, match="The disk is full"):
            await agent.task
        world.processes.remove(agent)

        stored = await world.bus.read(journal_subject("a", task.id, "0-0-a0"))
        assert sum(b'"model.requested.' in each.data for each in stored) == 1
        await world.start("a")
        assert (await task.result()).output == "saw x, saw y"
