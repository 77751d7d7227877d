"""A process that has not heard of an erasure must not store the task's text again."""

import asyncio
import itertools
from unittest.mock import patch

import pytest

from callboard._tasks.session_order import SessionOrder
from callboard.actors.router.erasure.sessions import SessionEraser
from callboard.actors.runtime.closed_journals import CLOSED
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.simulated import SimulatedBus
from callboard.contracts.messages import SESSION
from callboard.contracts.routing import journal_subject, session_task
from callboard.contracts.values import key_of
from support.erasure import TEAM, client_on, everything, script
from support.model_server import calls
from support.wire import crash_before, dead_letters
from support.world import World, in_turn, until, virtual

SECRET = "zq7secret"
LARGE = SECRET * 4000


def stall_before(process, verb, when=lambda: True):
    """Pauses a process for a minute, once, just as it is about to use this verb of the bus."""
    proceed, has_stalled = getattr(process.bus, verb), asyncio.Event()

    async def intercept(*arguments):
        if when() and not has_stalled.is_set():
            has_stalled.set()
            process.bus.pause(60)
            await process.bus.breathe()
        return await proceed(*arguments)

    setattr(process.bus, verb, intercept)
    return has_stalled


@virtual
async def test_work_that_was_done_and_never_acknowledged_is_erased():
    async with World(TEAM, script, start=False) as world:
        await world.start("router", "watchdog")
        crash_before(await world.start("a"), "ack")
        done = await (await world.submit(SECRET)).result()
        assert await world.bus.queued("a", "work")

        await world.client.purge(done.id)

        assert SECRET not in everything(world)


@virtual
async def test_a_superseded_agent_stores_no_reply_after_the_purge():
    purged = asyncio.Event()

    async def model(_):
        if len(world.model.requests) == 1:
            await purged.wait()
        return LARGE

    async with World(TEAM, model, start=False) as world:
        await world.start("router", "watchdog")
        stale = await world.start("a")
        task = await world.submit()
        await until(lambda: world.model.requests)
        stale.bus.pause(60)
        await world.start("a")
        await task.result()
        await world.client.purge(task.id)

        purged.set()
        await until(lambda: not stale.host.busy)

        assert SECRET not in everything(world)


@virtual
async def test_a_router_with_an_old_copy_of_a_session_does_not_store_its_erased_exchange():
    async with World(TEAM, script) as world:
        await world.run("first", session="chat")
        secret = await world.run(LARGE, session="chat")
        await until(lambda: not world.processes[0].host.busy)
        await world.client.purge(secret.id)

        await world.run("next", session="chat")

        assert SECRET not in everything(world)


@virtual
async def test_a_late_copy_whose_blobs_were_erased_leaves_no_dead_letter():
    async with World(TEAM, script) as world:
        sent, send = [], world.processes[0].bus.send
        world.processes[0].bus.send = lambda outgoing: sent.append(outgoing) or send(outgoing)
        done = await world.run("large " * 9000, metadata={"who": SECRET}, session="chat")
        await world.client.purge(done.id)

        for outgoing in sent:
            await world.bus.send(outgoing)
        await asyncio.sleep(10)

        assert await dead_letters(world, "a") == await dead_letters(world, "router") == []
        assert SECRET not in everything(world)


@pytest.mark.parametrize(
    ("actor", "verb"),
    [("a", "append"), ("a", "put_blob"), ("a", "announce"), ("router", "append")],
)
@virtual
async def test_a_stalled_process_neither_runs_nor_keeps_a_task_purged_meanwhile(actor, verb):
    async with World(TEAM, script, start=False) as world:
        await world.start(*{"router": ["a"], "a": ["router"]}[actor], "watchdog")
        has_stalled = stall_before(await world.start(actor), verb)
        task = await world.submit(LARGE if verb == "put_blob" else SECRET)
        await has_stalled.wait()
        await world.start(actor)
        await task.result()
        await world.client.purge(task.id)

        await asyncio.sleep(100)

        assert len(world.model.requests) == 1 and SECRET not in everything(world)


@virtual
async def test_a_stalled_agent_calls_no_tool_for_a_task_purged_meanwhile():
    looked = []

    async def look(text: str):
        looked.append(text)

    tools = {"look": {"python": look, "effect": "read"}}
    team = {"tools": tools, "agents": {"a": {"instructions": "a", "tools": ["look"]}}}
    model = in_turn(calls(("look", {"text": SECRET})), "done")
    async with World(team, model, start=False) as world:
        await world.start("router", "watchdog")
        stalled = await world.start("a")
        has_stalled = stall_before(stalled, "announce", lambda: world.model.requests)
        task = await world.submit(SECRET)
        await has_stalled.wait()
        await world.start("a")
        await task.result()
        await world.client.purge(task.id)

        await asyncio.sleep(100)

        assert looked == [SECRET]


@virtual
async def test_a_purge_finishes_a_session_that_another_closes_and_leaves_half_removed():
    async with World(TEAM, script) as world:
        await world.run(SECRET, session="chat")
        await until(lambda: not world.processes[0].host.busy)
        subject = journal_subject("router", session_task("chat", None), SESSION)
        read_last = world.bus.read_last

        async def close_after(name):
            last = await read_last(name)
            if name == subject and last and last.data != CLOSED:
                await world.bus.append(subject, None, CLOSED)
            return last

        world.bus.read_last = close_after
        await world.client.purge(session="chat")

        assert SECRET not in everything(world)


@virtual
async def test_a_router_finishes_a_session_that_a_purge_left_half_removed():
    async with World(TEAM, script) as world:
        await world.run(SECRET, session="chat")
        await until(lambda: not world.processes[0].host.busy)
        subject = journal_subject("router", session_task("chat", None), SESSION)
        await world.bus.append(subject, None, CLOSED)

        task = await world.submit("next", session="chat")
        await asyncio.sleep(20)

        assert (await task.status()).output == "re next"
        assert SECRET.encode() not in b"".join(data for _, data in await world.bus.read(subject))


@pytest.mark.full
@virtual
async def test_a_session_that_is_cut_twice_while_it_is_read_is_not_taken_for_damaged(caplog):
    async with World(TEAM, script) as world:
        earlier = [(await world.run(f"{n}{LARGE}", session="chat")).id for n in range(2)]
        await world.run("stays", session="chat")
        await until(lambda: not world.processes[0].host.busy)
        await world.stop()
        bus, topic = (await world.start()).bus, key_of(session_task("chat", None))
        get_blob, purger = bus.get_blob, client_on(world, world.bus, "operator", "router")

        async def purge_first(of, name):
            if of == topic and earlier:
                await purger.purge(earlier.pop(0))
            return await get_blob(of, name)

        bus.get_blob = purge_first

        assert (await world.run("next", session="chat")).output == "re next"
        assert not earlier
        assert "Cannot use" not in caplog.text


@pytest.mark.parametrize(("first", "output"), [("main", "re next"), ("gated", None)])
@virtual
async def test_a_task_hears_from_its_session_if_a_router_and_a_purge_both_die_unheard(
    first, output
):
    """After `gated`, which goes on waiting, what the task has to hear is a refusal."""
    async with World(TEAM, script) as world:
        erased = await world.run(SECRET, session="chat")
        await world.run("first", session="chat", flow=first)
        await until(lambda: not world.processes[0].host.busy)
        await world.stop()
        subject = journal_subject("router", session_task("chat", None), SESSION)

        def die_after_appending(bus):
            commit = bus.commit

            async def append_only(to, after, entry, *news):
                if to == subject:
                    await bus.append(to, after, entry)
                    bus.kill()
                return await commit(to, after, entry, *news)

            bus.commit = append_only

        die_after_appending(bus := (await world.start()).bus)
        with patch.object(SessionOrder, "_require_idle", return_value=()):  # As in a race.
            task = await world.submit("next", session="chat", if_busy="reject")
        await until(lambda: bus.dead)
        die_after_appending(bus := SimulatedBus(world.broker))
        eraser = SessionEraser(SignedBus(bus, world.keys), "chat", None)
        erasing = asyncio.create_task(eraser.erase([erased.id]))
        await until(lambda: bus.dead)
        erasing.cancel()
        await world.start()
        await asyncio.sleep(100)

        result = await task.status()
        assert (result.status, result.output) == ("completed" if output else "failed", output)


@virtual
async def test_a_session_goes_on_if_a_stalled_router_gives_a_purged_task_the_turn():
    async with World(TEAM, script, start=False) as world:
        stalled, commits = await world.start("router"), itertools.count(1)
        has_stalled = stall_before(stalled, "commit", lambda: next(commits) == 2)
        task = await world.submit(SECRET, session="chat")
        await has_stalled.wait()
        other = await world.start()
        await task.result()
        await world.client.purge(task.id)
        await other.stop()
        await asyncio.sleep(100)

        await world.start()
        later = await world.submit("next", session="chat")
        await asyncio.sleep(100)
        assert (await later.status()).output == "re next"
