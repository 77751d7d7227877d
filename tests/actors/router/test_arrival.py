"""The router guards a submission that its client did not guard."""

import asyncio

import pytest

from callboard import CallboardError, Context, File
from callboard.actors.router.arrival import MAX_CRASHES
from callboard.actors.runtime.records import read_record
from callboard.contracts.conversation import Exchange
from callboard.contracts.messages import Submit
from callboard.contracts.values import blob_name
from callboard.observability.audit import audit
from support.cards import CARD, mask
from support.wire import message, put, sealed
from support.world import World, system, until, user, virtual

PLAIN = {"agents": {"a": {"instructions": "a", "history": {"turns": 5}}}}


def guarded(guard=mask, **more):
    return PLAIN | {"guard": {"input": guard}} | more


async def start_guarded(world, team):
    """The world's clients keep a team with no guard."""
    await (process := world.spawn(definition=world.define(team))).started
    return process


def places_of_the_card(world):
    """Everywhere but the clients' own requests, and the proofs that are copies of them."""
    broker = world.broker
    stores = {"statuses": broker.statuses, "signals": broker.signals, "model": world.model.requests}
    stores |= {k: v for k, v in broker.logs.items() if not k.startswith("requests.")}
    return {
        name.rsplit(".", 2)[0]: str(held).count(CARD)
        for name, held in stores.items()
        if CARD in str(held)
    }


@pytest.mark.parametrize(
    ("words", "code"), [("pay", None), ("rude", "input_refused"), ("crash", "guard_failed")]
)
@virtual
async def test_only_the_clients_own_message_keeps_the_raw_value(words, code):
    async with World(PLAIN, start=False) as world:
        await start_guarded(world, guarded())
        result = await world.run(f"{words} {CARD}", session="s")
        assert (result.error and result.error.code) == code
        assert (await world.run("next", session="s")).output == "a(next)"

        assert ("pay [card]" in str(world.model.requests[-1])) == (code is None)
        assert places_of_the_card(world) == {"journal.router": 1}
        assert CARD not in str(list(audit(await world.record("task0"))))


@virtual
async def test_a_handmade_message_is_guarded_with_its_history_before_the_screen():
    screened = []
    screen = {"python": lambda text: screened.append(text) or True}
    async with World(guarded(agents=PLAIN["agents"] | {"s": screen}, screen="s")) as world:
        body = Submit(CARD, history=(Exchange(f"my {CARD}", f"your {CARD}"),))
        await put(world, "router", sealed(world, "alice", message("alice", "router", body)))
        world.tasks.append("task0")
        await until(lambda: world.signed.status("task0"))

        assert (await world.client.task("task0").result()).status == "completed"
        said = [each["content"] for each in world.model.requests[0]["messages"][1:]]
        assert (screened, said) == (["[card]"], ["my [card]", "your [card]", "[card]"])


@virtual
async def test_a_task_that_is_cancelled_while_it_is_guarded_keeps_nothing_raw():
    async def slow(text):
        await asyncio.sleep(5)
        return mask(text)

    async with World(PLAIN, start=False) as world:
        await start_guarded(world, guarded(slow))
        task = await world.submit(CARD, session="s")
        await task.cancel()

        assert (await task.result()).status == "cancelled"
        await world.run("next", session="s")
        assert places_of_the_card(world) == {"journal.router": 1}


@virtual
async def test_a_router_that_dies_in_the_guard_leaves_it_to_the_next():
    entered = asyncio.Event()

    async def hang(text):
        entered.set()
        await asyncio.Future()

    async with World(PLAIN, start=False) as world:
        first, task = await start_guarded(world, guarded(hang)), await world.submit(CARD)
        await entered.wait()
        await first.stop()
        await start_guarded(world, guarded())

        assert (await task.result()).output == "a([card])"


@virtual
async def test_either_kind_of_client_finds_its_task_again_and_a_fork_is_not_guarded_twice():
    team = guarded(lambda text: f"<{text}>")
    async with World(PLAIN, start=False) as world:
        await world.submit("x", id="t")
        world.edit(team)
        early = await world.submit("x", id="t")
        await world.start()
        assert (await early.result()).output == "a(<x>)"
        assert (await (await world.fork("t", "f", "a")).result()).output == "a(<x>)"

        for client in (team, PLAIN):
            world.edit(client)
            assert (await world.run("x", id="t")).output == "a(<x>)"
            with pytest.raises(CallboardError, match="id"):
                await world.submit("y", id="t")


@virtual
async def test_a_fork_of_a_task_from_before_the_guard_is_guarded():
    async with World(PLAIN) as world:
        await world.run(CARD)
        world.edit(guarded())

        assert (await (await world.fork("task0", "again")).result()).output == "a([card])"


@virtual
async def test_a_fork_of_a_refused_task_is_refused_too():
    async with World(PLAIN, start=False) as world:
        await start_guarded(world, guarded())
        await world.run("rude")

        again = await (await world.fork("task0", "again")).result()
        assert (again.error.code, list(map(system, world.model.requests))) == ("input_refused", [])


@virtual
async def test_the_guard_has_the_routers_deps_and_can_replace_a_file():
    def guard(value, context: Context[str]):
        return mask(value) | {"by": context.deps}

    def read(value: dict[str, File | str]):
        return f"{value['by']}: {value['file'].data.decode()}"

    team = {"agents": {"a": {"python": read}}}
    async with World(team, start=False, deps="shop") as world:
        await start_guarded(world, team | {"guard": {"input": guard}})
        result = await world.run({"file": File(CARD.encode(), name="a.txt")})

        assert result.output == "shop: [card]"
        assert len((await read_record(world.signed, "task0")).blobs) == 1


@pytest.mark.parametrize("blob", [None, b"not json"])
@virtual
async def test_a_file_that_cannot_be_read_fails_only_its_task(blob):
    async with World(guarded()) as world:
        name = blob_name(blob or b"lost")
        await world.signed.put_blobs("bad", {name: blob} if blob else {})
        file = {"name": "a", "media_type": "text/plain", "size": 1, "ref": f"file:{name}-9"}
        sent = message("alice", "router", Submit({"$file": file}, files=(file,)), task="bad")
        await put(world, "router", sealed(world, "alice", sent))
        await until(lambda: world.signed.status("bad"))

        assert (await world.client.task("bad").result()).error.code == "bad_message"
        await world.run("fine")
        assert list(map(user, world.model.requests)) == ["fine"]


@pytest.mark.full
@pytest.mark.parametrize("kills", [MAX_CRASHES - 1, MAX_CRASHES])
@virtual
async def test_a_guard_that_keeps_killing_the_router_fails_its_task(kills):
    entered = []

    async def fatal(text):
        entered.append(text)
        if len(entered) <= kills:
            await asyncio.Event().wait()
        return mask(text)

    async with World(PLAIN, start=False) as world:
        task = await world.submit(f"pay {CARD}")
        for deaths in range(kills):
            process = await start_guarded(world, guarded(fatal))
            await until(lambda deaths=deaths: len(entered) > deaths)
            await process.stop()
        await start_guarded(world, guarded(fatal))
        result = await task.result()

        ending = (None, "guard_failed") if kills == MAX_CRASHES else ("a(pay [card])", None)
        assert (result.output, result.error and result.error.code) == ending
        assert len(entered) == MAX_CRASHES
        assert places_of_the_card(world) == {"journal.router": 1}
