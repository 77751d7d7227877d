"""Purging by id, session and tenant."""

import asyncio
import itertools
import random
from pathlib import Path

import pytest

from callboard import CallboardError, File
from callboard._operations.retention import purge
from callboard.actors.runtime.keys import Keyring
from callboard.bus.simulated import Broker, Faults, SimulatedBus
from callboard.contracts import messages as m
from callboard.contracts.routing import ERASURE_TASK, session_task
from callboard.contracts.status import Purged
from support.erasure import TEAM, client_on, everything, script
from support.stores import files_with
from support.wire import crash_before, dead_letters, message, put, sealed
from support.world import World, until, virtual

SECRET = "zq7secret"


async def code_of(work):
    with pytest.raises(CallboardError) as raised:
        await work
    return raised.value.code


def with_tenants(world):
    roles = {name: each.roles for name, each in world.keys.roster.identities.items()}
    roles |= {name: (f"submit@{name}", f"approve@{name}") for name in ("acme", "zeta")}
    world.keys = Keyring.for_tests(world.name, roles)
    return world


async def is_idle(world):
    actors = [name for name in world.actors if name != "watchdog"]
    lanes = itertools.product(actors, ("control", "resume", "work"))
    return not any([await world.bus.peek(*lane, 1) for lane in lanes])


@pytest.mark.parametrize("how", ["ids", "session", "tenant"])
async def test_no_byte_of_an_erased_task_is_left_and_its_neighbours_are_whole(store, tmp_path, how):
    address, folder, _ = store
    team = TEAM | ({} if how == "tenant" else {"retention": "30d"})
    whose = {"session": "chat"} | ({"tenant": "acme"} if how == "tenant" else {})
    async with World(team, script, bus=address, base=tmp_path) as world:
        note = File(SECRET.encode(), "text/plain", "note.txt")
        inputs = [("main", SECRET), ("wide", SECRET * 100_000), ("acting", SECRET), ("main", note)]
        erased = []
        for flow, input in inputs:
            kept = await world.run("ordinary", flow="acting")
            await world.approve(kept)
            result = await world.run(input, flow=flow, metadata={"who": SECRET}, **whose)
            result = await world.approve(result) if result.waiting_for else result
            assert result.status == "completed"
            erased.append(result.id)
        forged = message("operator", "router", m.Submit(SECRET), task=erased[0])
        await put(world, "router", sealed(world, "alice", forged))
        await put(world, "router", b"another's dead letter")
        await until(lambda: is_idle(world))
        await until(lambda: files_with(folder, SECRET) and files_with(tmp_path / "work", SECRET))

        chosen = {} if how == "ids" else {how: whose[how]}
        purged = await world.client.purge(*(erased if how == "ids" else ()), **chosen)

        assert (purged.tasks, purged.kept) == (4, 0) and purged.bytes > 900_000
        assert files_with(tmp_path, SECRET) == []
        assert (
            len(files_with(tmp_path / "work", "ordinary")) == len(await world.client.tasks()) == 4
        )
        assert len(await dead_letters(world, "router")) == 1
        assert await code_of(world.client.task(erased[0]).status()) == "purged"
        assert await world.client.purge(*erased) == Purged()
        assert (await world.run("anew", **whose)).output == "re anew"
        assert SECRET not in str(world.model.requests[-1])


@virtual
async def test_an_unfinished_or_unknown_task_is_refused_and_nothing_is_erased():
    async with World(TEAM, script) as world:
        done = await world.run("one", session="chat")
        waiting = await world.run("two", session="chat", flow="gated")
        reviewed = await world.run("three", flow="reviewed")
        await world.stop()
        unopened = await world.submit("four", session="chat")
        client, before = world.client, everything(world)

        for id in (waiting.id, reviewed.id, unopened.id):
            assert await code_of(client.purge(done.id, id)) == "unfinished"
        assert await code_of(client.purge(done.id, "typo")) == "unknown_task"
        assert await code_of(client.purge()) == "bad_request"
        assert await code_of(client.purge(done.id, session="chat")) == "bad_request"
        assert await code_of(client.purge(session="")) == "bad_request"
        assert await code_of(world.client_of("alice").purge(done.id)) == "forbidden"
        dry = await client.purge(session="chat", dry_run=True)
        assert (dry.tasks, dry.kept, everything(world)) == (1, 2, before)

        assert await client.purge(session="chat") == dry
        await world.start()
        assert (await world.approve(waiting)).output == "re two"
        assert (await world.result(unopened)).output == "re four"
        assert "one" not in str(world.model.requests[-1]["messages"])


@pytest.mark.parametrize("size", [1, 10_000])
async def test_one_exchange_leaves_a_session_that_two_routers_go_on_using(store, size):
    address, folder, _ = store
    async with World(TEAM, script, bus=address) as world:
        await world.start("router")
        await world.run("first " * size, session="chat", by="alice")
        await world.run("second", session="chat", by="alice")
        secret = await world.run(SECRET * size, session="chat", by="alice")

        await world.client.purge(secret.id)

        await until(lambda: not files_with(folder, SECRET))
        remote = world.service.for_caller("bob")
        request = m.Submit("mine", session="chat")
        assert await code_of(remote.submit_request(None, request)) == "forbidden"
        assert (await world.run("mine", session="chat", by="bob")).error.code == "forbidden"
        for text in ("third", "fourth"):
            await world.run(text, session="chat", by="alice")
        said = [each["content"] for each in world.model.requests[-1]["messages"][1::2]]
        assert said == ["first " * size, "second", "third", "fourth"]


@virtual
async def test_a_task_whose_session_has_not_heard_that_it_ended_is_erased_and_frees_the_turn():
    async with World(TEAM, script, start=False) as world:
        first, second = [await world.submit(text, session="chat") for text in (SECRET, "next")]
        process = await world.start()
        crash_before(process, "append", lambda _, __, data: b"session.left" in data)
        await first.result()
        await asyncio.wait([process.task])
        [leave] = [each for each in await world.bus.peek("router", "resume", 9) if b"leave" in each]

        await world.client.purge(first.id)
        assert SECRET not in everything(world)

        await put(world, "router", leave, "resume")
        await world.start()
        assert (await world.result(second)).output == "re next"
        await asyncio.sleep(20)
        assert SECRET not in everything(world)


@pytest.mark.full
@pytest.mark.parametrize("by_age", [False, True])
@virtual
async def test_a_long_queues_status_outlasts_an_erasure_and_goes_with_its_session(by_age):
    async with World(TEAM, script) as world:
        first = await world.run(SECRET, session="chat", flow="gated")
        tasks = [await world.submit(n, session="chat", flow="gated") for n in "1234567"]
        await world.approve(first)
        await world.client.purge(first.id)

        for task in tasks:
            await asyncio.sleep(1)
            assert [each.task for each in (await tasks[-1].result()).waiting_for] == [task.id]
            await world.client.approve(task.id)
        await asyncio.sleep(1)
        assert await world.signed.status(session_task("chat", None))

        if by_age:
            await purge(world.service, world.bus.now(), dry_run=False)
        else:
            await world.client.purge(session="chat")
        assert await world.signed.status(session_task("chat", None)) is None


@pytest.mark.full
@pytest.mark.parametrize("is_in_use_again", [False, True])
@virtual
async def test_late_copies_do_not_bring_an_erased_session_back(is_in_use_again):
    async with World(TEAM, script) as world:
        sent, send = [], world.processes[0].bus.send
        world.processes[0].bus.send = lambda outgoing: sent.append(outgoing) or send(outgoing)
        await world.run(SECRET, session="chat")
        await world.client.purge(session="chat")
        await world.stop()  # The router that saw the first copies would know the second.
        await world.start()
        if is_in_use_again:
            await world.run(session="chat", by="bob")

        for outgoing in sent:
            await world.bus.send(outgoing)
            await asyncio.sleep(1)
        await asyncio.sleep(200)

        assert SECRET not in everything(world) and ("chat" in everything(world)) == is_in_use_again
        assert (await world.run("anew", session="chat", by="bob")).output == "re anew"
        assert SECRET not in str(world.model.requests[-1])


@pytest.mark.full
@virtual
async def test_what_older_than_leaves_is_erased_later(tmp_path):
    async with World(TEAM, script, base=tmp_path) as world:
        await world.run("earlier", session="chat")
        said = await world.run(SECRET, session="chat")
        acted = await world.approve(await world.run(SECRET, flow="acting", tenant="acme"))
        await asyncio.sleep(100)
        await world.run("later", session="chat", flow="acting")
        await world.client.cancel(world.tasks[-1])
        await asyncio.sleep(10)

        assert (await purge(world.service, world.bus.now() - 50, dry_run=False)).tasks == 3
        assert SECRET in everything(world) and files_with(tmp_path, SECRET)

        await world.client.purge(said.id, world.tasks[-1])
        await world.client.purge(tenant="acme")
        assert SECRET not in everything(world) and not files_with(tmp_path, SECRET)
        assert "earlier" in everything(world) and acted.status == "completed"
        await world.client.purge(session="chat")
        assert "earlier" not in everything(world)


@pytest.mark.parametrize("through_router", [False, True])
@virtual
async def test_a_tenants_identity_erases_only_its_own(through_router):
    async with with_tenants(World(TEAM, script)) as world:
        for name in ("acme", "zeta"):
            await (await world.client_of(name).submit(f"{name} text", id="t", session="s")).result()
        await world.run("nobody's text", id="acme/other", session="acme/s")
        acme = client_on(world, world.bus, "acme", *([] if through_router else ["router"]))

        assert await code_of(acme.purge(tenant="zeta")) == "forbidden"
        assert await code_of(acme.purge("zeta/t")) == "unknown_task"
        assert await code_of(acme.purge("other")) == "unknown_task"
        assert await code_of(world.client.purge(session="acme/s")) == "bad_request"
        assert (await acme.purge(session="zeta/s")).tasks == 0
        for n, body in enumerate(
            [m.Erase(("zeta/t",)), m.Erase(tenant="zeta"), m.Erase((), "zeta/s", "acme")]
        ):
            request = message("acme", "router", body, task=f"acme/{ERASURE_TASK}", id=n)
            await put(world, "router", sealed(world, "acme", request, version=2))
        await asyncio.sleep(5)
        assert len(await world.client.tasks()) == 3

        assert (await acme.purge(session="s")).tasks == 1
        assert await code_of(acme.task("t").status()) == "purged"
        assert "acme text" not in everything(world)
        await world.run("more", session="s", tenant="zeta")
        assert "zeta text" in str(world.model.requests[-1])
        await world.run("more", session="acme/s")
        assert "nobody's text" in str(world.model.requests[-1])


@virtual
async def test_a_tenants_refused_submissions_go_with_it_and_no_others():
    async with World(TEAM, script) as world:
        for tenant, input in (("acme", SECRET), ("zeta", {"tenant": "acme", "task": "acme/t"})):
            forged = message("operator", "router", m.Submit(input, tenant=tenant), task="refused")
            await put(world, "router", sealed(world, "alice", forged))
        await world.run(id="t", tenant="acme")

        await world.client.purge(tenant="acme")

        assert SECRET not in everything(world) and len(await dead_letters(world, "router")) == 1


@virtual
async def test_a_workspace_that_is_a_link_or_holds_the_teams_files_is_kept(tmp_path):
    team = TEAM | {"tools": TEAM["tools"] | {"write_file": {"roots": ["{{ task_id }}"]}}}
    for name in ("plain/note.txt", "project/.git/HEAD", "elsewhere/note.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(SECRET)
    (tmp_path / "linked").symlink_to(tmp_path / "elsewhere")
    async with World(team, script, base=tmp_path) as world:
        ids = [(await world.run(id=id)).id for id in ("plain", "project", "linked")]

        await world.client.purge(*ids)

    assert {Path(each).relative_to(tmp_path).parts[0] for each in files_with(tmp_path, SECRET)} == {
        "project",
        "elsewhere",
    }


@virtual
async def test_without_the_routers_key_a_router_must_be_running():
    async with World(TEAM | {"silence": 8}, script) as world:
        client, done = client_on(world, world.bus, "operator"), await world.run(SECRET)
        await world.stop()
        await asyncio.sleep(20)
        assert await code_of(client.purge(done.id)) == "no_router"

        crash_before(await world.start(), "scrub")
        await asyncio.sleep(1)
        assert await code_of(client.purge(done.id)) == "no_router"

        await world.start()
        await asyncio.sleep(20)
        assert (await world.signed.status(done.id)).erased_at and SECRET not in everything(world)
        assert await client.purge(done.id) == Purged()


class DyingBus(SimulatedBus):
    keeps_replaced_statuses = spans_machines = True

    def __init__(self, broker, breaths):
        super().__init__(broker)
        self.breaths = breaths

    async def breathe(self):
        self.breaths -= 1
        if self.breaths < 0:
            self.kill()
        await super().breathe()


@pytest.mark.full
@pytest.mark.parametrize(
    ("finisher", "others", "stride"),
    [
        ("router", 1, 9),
        ("purge", 1, 1),
        ("router", 0, 1),
        ("router", 1, 1),
    ],
)
def test_a_purge_that_is_killed_at_any_point_is_finished(tmp_path, finisher, others, stride):
    @virtual
    async def killed_after(breaths):
        async with World(TEAM, script, base=tmp_path) as world:
            for _ in range(others):
                await world.run("earlier", session="chat")
            task = await world.approve(
                await world.run(SECRET * 4000, session="chat", flow="acting")
            )
            await asyncio.sleep(1)
            await world.stop()
            before, bus = everything(world), DyingBus(world.broker, breaths)
            purging = asyncio.create_task(
                client_on(world, bus, "operator", "router").purge(task.id)
            )
            await asyncio.wait([purging])
            await bus.close()
            if everything(world) == before:
                return True
            if finisher == "purge":
                await world.client.purge(task.id)
            await world.start()
            await asyncio.sleep(1)

            assert SECRET not in everything(world) and not files_with(tmp_path, SECRET)
            assert (await world.signed.status(task.id)).erased_at
            assert (await world.run("next", session="chat")).output == "re next"
            assert len(world.model.requests[-1]["messages"]) == 2 + 2 * others
            return purging.cancelled()

    assert next(n for n in itertools.count(0, stride) if not killed_after(n)) > 50


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
@virtual
async def test_a_busy_session_keeps_its_order_while_its_tasks_are_erased_on_a_bad_bus(seed):
    faults = Faults(delay=0.3, duplicate=0.2, reorder=0.2, lost_ack=0.1, early_redelivery=0.1)
    async with World(TEAM, script, broker=Broker(seed, faults)) as world:
        await world.start("router")
        client, chance = client_on(world, world.bus, "operator"), random.Random(seed)
        tasks, erased = [await world.submit(f"<{n}>", session="chat") for n in range(8)], set()
        for n, task in enumerate(tasks):
            assert (await world.result(task)).output == f"re <{n}>"
            if chance.random() < 0.6:
                await client.purge(task.id)
                erased.add(n)
        await asyncio.sleep(30)
        await world.run("last", session="chat")

        asked = [request["messages"][-1]["content"] for request in world.model.requests]
        assert list(dict.fromkeys(asked)) == [*(f"<{n}>" for n in range(8)), "last"]
        history = str(world.model.requests[-1]["messages"])
        assert not any(f"<{n}>" in history for n in erased)
        assert 7 in erased or "<7>" in history
        await client.purge(session="chat")
        await asyncio.sleep(30)
        assert "re <" not in everything(world)
