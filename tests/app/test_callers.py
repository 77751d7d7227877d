"""Whose `deps` and context variables a task's functions get."""

import asyncio
import uuid
from contextvars import ContextVar

import pytest

from callboard import Agent, Context, Team, Tool
from callboard._hosting import runs
from support.world import World, until, virtual

user = ContextVar("user", default=None)


class Shop:
    """Each `team()` has actors of its own, as another process would."""

    def __init__(self, bus, **settings):
        self.bus, self.settings, self.name = bus, settings, f"t{uuid.uuid4().hex}"
        self.paid, self.open = {}, asyncio.Event()
        self.open.set()

    def team(self):
        async def pay(order: str, context: Context):
            self.paid[order] = (context.deps, user.get())
            user.set("left behind by a tool")
            await self.open.wait()

        async def clerk(order: str, context: Context):
            await context.call("pay", order=order)
            await context.call("pay", order=f"{order} again")

        tool = Tool("pay", python=pay, **self.settings)
        return Team(self.name, agents=[Agent("clerk", python=clerk, tools=[tool])])

    def run(self, team, name, order=None, **options):
        async def as_that_user():
            user.set(name)
            return await team.run(
                order or name, id=order or name, deps=name, bus=self.bus, **options
            )

        return asyncio.create_task(as_that_user())

    async def approve(self, id):
        async with self.team().connect(self.bus) as client:
            await client.approve(id)


def paid_by(name, order=None):
    return {order or name: (name, name), f"{order or name} again": (name, name)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


FIRST_ONLY = {"by": "human", "when": "arguments.order == 'ann'"}


@pytest.mark.parametrize("processes", [1, 3])
async def test_overlapping_runs_each_get_their_own(bus, processes):
    shop, names = Shop(bus), [f"user{n}" for n in range(6)]
    teams = [shop.team() for _ in range(processes)]

    await asyncio.gather(*(shop.run(teams[n % processes], name) for n, name in enumerate(names)))

    assert shop.paid == {k: v for name in names for k, v in paid_by(name).items()}


@pytest.mark.parametrize("session", [None, "bobs"])
async def test_an_approved_call_waits_for_its_own_caller(bus, session):
    shop = Shop(bus, approval=FIRST_ONLY)
    assert (await shop.run(shop.team(), "ann")).status == "waiting"
    await shop.approve("ann")

    await shop.run(shop.team(), "bob", session=session)
    assert shop.paid == paid_by("bob")

    assert (await shop.run(shop.team(), "ann")).status == "completed"
    assert shop.paid == paid_by("bob") | paid_by("ann")


async def test_a_run_finishes_the_abandoned_task_ahead_of_it_in_its_session(bus):
    shop = Shop(bus, approval=FIRST_ONLY)
    await shop.run(shop.team(), "ann", session="chat")
    await shop.approve("ann")

    async with asyncio.timeout(45):
        assert (await shop.run(shop.team(), "bob", session="chat")).status == "completed"
    assert shop.paid == paid_by("bob", "ann") | paid_by("bob")


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_run_leaves_the_task_ahead_to_the_live_run_that_holds_it(
    bus, processes, monkeypatch
):
    looks, is_held = [], runs._is_held
    monkeypatch.setattr(runs, "_is_held", lambda *a: looks.append(is_held(*a)) or looks[-1])
    shop = Shop(bus)
    teams = [shop.team() for _ in range(processes)]
    shop.open.clear()
    first = shop.run(teams[0], "ann", session="chat")
    await until(lambda: shop.paid)
    second = shop.run(teams[-1], "bob", session="chat")
    await until(lambda: looks)
    shop.open.set()
    await asyncio.gather(first, second)

    assert shop.paid == paid_by("ann") | paid_by("bob")
    assert looks[0] == (processes == 2)


async def test_a_service_gives_its_own_to_whatever_it_takes(bus):
    shop = Shop(bus, approval=FIRST_ONLY)
    await shop.run(shop.team(), "ann")

    user.set("service")
    async with shop.team().start(bus, deps="service") as client:
        user.set("a later request")
        await (await client.approve("ann")).result()

    assert shop.paid == paid_by("service", "ann")


@virtual
async def test_what_a_models_client_sets_does_not_reach_the_next_call():
    def model(request):
        seen = user.get()
        user.set("left behind by a client")
        return str(seen)

    async with World({"agents": {"a": {}}, "flows": {"main": ["a", "a"]}}, model) as world:
        assert (await world.run()).output == "None"
