"""The router keeps tenants apart and budgets low, whatever is published straight on the bus."""

import asyncio

import pytest

from callboard import CallboardError, Context
from callboard.contracts.messages import Cancel, Decide, Fork, Submit
from callboard.contracts.usage import UNLIMITED, Amount
from support.wire import dead_letters, message
from support.world import World, until, virtual

TEAM = {
    "agents": {"a": {"instructions": "A"}},
    "flows": {"main": "a", "gated": ["a", {"gate": "blocking"}]},
}


async def publish(world, sender, task, body):
    """Send a request with none of a client's checks, and return its id."""
    await world.signed.send(sent := message(sender, "router", body, task=task, id=repr(body)))
    return sent.id


async def outcome(world, task):
    await until(lambda: world.signed.status(task))
    return await world.result(world.client.task(task))


@pytest.mark.parametrize(
    ("sender", "task", "body"),
    [
        ("acme", "t", Submit("hi")),
        ("acme", "acme/t", Submit("hi")),
        ("acme", "globex/t", Submit("hi", tenant="globex")),
        ("acme", "globex/t", Submit("hi", tenant="acme")),
        ("acme", "acmes/t", Submit("hi", tenant="acme")),
        ("acme", "acme/t", Submit("hi", tenant="acme", session="globex/s")),
        ("acme", "acme/t", Submit("hi", tenant="acme", fork=Fork("globex/t"))),
        ("acme", "acme/t", Submit("hi", tenant="acme", fork=Fork("acme/u", origin="globex/t"))),
        ("acme", "globex/t", Cancel()),
        ("acme", "globex/t", Decide("any", "approve")),
        ("alice", "globex/t", Submit("hi", tenant="acme")),
        ("alice", "a/b/t", Submit("hi", tenant="a/b")),
        ("alice", "t", Submit("hi", tenant="")),
    ],
)
@virtual
async def test_a_request_that_reaches_outside_its_tenant_touches_no_journal(sender, task, body):
    async with World(TEAM) as world:
        await publish(world, sender, task, body)
        await until(lambda: dead_letters(world, "router"))

        assert [letter.code for letter in await dead_letters(world, "router")] == ["forbidden"]
        assert not (await world.record(task)).router


@virtual
async def test_a_bound_identity_can_submit_decide_and_cancel_within_its_tenant():
    async with World(TEAM) as world:
        for task in ("acme/t", "acme/u"):
            await publish(world, "operator", task, Submit("hi", "gated", tenant="acme"))
        await publish(world, "acme", "acme/v", Submit("hi", tenant="acme", session="acme/s"))
        [question] = (await outcome(world, "acme/t")).waiting_for
        await publish(world, "acme", "acme/t", Decide(question.id, "approve"))
        await publish(world, "acme", "acme/u", Cancel())
        await asyncio.sleep(10)

        ended = [(await outcome(world, f"acme/{id}")).status for id in "tuv"]
        assert ended == ["completed", "cancelled", "completed"]


@virtual
async def test_a_task_with_no_tenant_belongs_to_none_whatever_its_id():
    async with World(TEAM) as world:
        await publish(world, "acme", "acme/t", Cancel("Before it was opened."))
        await asyncio.sleep(10)
        [question] = (await world.run(id="acme/t", flow="gated")).waiting_for
        requests = [Cancel(), Decide(question.id, "approve"), Submit("go", "gated", tenant="acme")]
        sent = [await publish(world, "acme", "acme/t", each) for each in requests]
        await asyncio.sleep(10)

        status = await world.signed.status("acme/t")
        assert (status.result.status, status.tenant) == ("waiting", None)
        assert [status.receipts[id].code for id in sent] == [*["forbidden"] * 2, "id_conflict"]


@virtual
async def test_a_bound_approvers_cancel_that_overtakes_its_tenants_task_holds():
    async with World(TEAM) as world:
        await publish(world, "acme", "acme/t", Cancel())
        await asyncio.sleep(10)

        assert (await world.run(id="t", tenant="acme")).status == "cancelled"


@virtual
async def test_a_tenant_cannot_follow_a_task_with_no_tenant_that_won_the_race_for_its_id():
    async with World(TEAM, start=False) as world:
        await publish(world, "operator", "acme/t", Submit("classified"))
        task = await world.client_of("acme").submit("mine", id="t")
        first_event = asyncio.ensure_future(anext(task.events()))
        await asyncio.sleep(1)
        await world.start()

        with pytest.raises(CallboardError, match="no task 't'"):
            await first_event
        with pytest.raises(CallboardError, match="already exists"):
            await task.result()


@virtual
async def test_a_bound_identity_forks_only_its_own_tasks_and_the_fork_stays_its_tenants():
    async with World(TEAM) as world:
        for options in ({"id": "t", "by": "acme"}, {"id": "u", "by": "globex"}, {"id": "acme/v"}):
            await world.run(**options)
        acme = world.service_of("acme")

        assert (await (await acme.fork("t", "again", "a")).result()).id == "again"
        assert (await world.signed.status("acme/again")).tenant == "acme"
        for name in ("u", "globex/u", "v", "acme/v", "nothing"):
            with pytest.raises(CallboardError, match=f"There is no task '{name}'"):
                await acme.fork(name, "stolen")


@virtual
async def test_a_function_is_told_its_tasks_tenant():
    def whose(input, context: Context):
        return [context.task_id, context.tenant]

    async with World({"agents": {"a": {"python": whose}}}) as world:
        assert (await world.run(id="t", by="acme")).output == ["acme/t", "acme"]
        assert (await world.run(id="acme/u")).output == ["acme/u", None]


@pytest.mark.parametrize(
    ("teams", "own", "holds"),
    [
        (None, {"tokens": 50}, "50 tokens"),
        ({"tokens": 100_000}, {"tokens": 50}, "50 tokens"),
        ({"tokens": 50}, {"tokens": 100_000}, "50 tokens"),
        ({"tokens": 50}, {"usd": 5}, "50 tokens and $5"),
        ({"usd": 5}, {"usd": 0.00001}, "$1e-05"),
        ({"usd": 0.00001}, {"usd": 5, "tokens": 100_000}, "100,000 tokens and $1e-05"),
    ],
)
@virtual
async def test_a_submissions_budget_can_only_lower_the_teams(teams, own, holds):
    async with World(TEAM | {"budget": teams}) as world:
        error = (await world.run(budget=own)).error

        assert error.code == "budget_exhausted" and f"left of {holds}." in error.message
        assert world.model.requests == []


@virtual
async def test_a_submissions_budget_that_suffices_binds_no_other_task():
    async with World(TEAM) as world:
        results = [await world.run(budget=each) for each in ({"tokens": 5000}, {"tokens": 5}, None)]

        assert [each.status for each in results] == ["completed", "failed", "completed"]


@pytest.mark.parametrize(
    ("budget", "code"),
    [
        (Amount(UNLIMITED, 10**9), "bad_request"),
        (Amount(-5, UNLIMITED), "budget_exhausted"),
        (Amount(), "budget_exhausted"),
    ],
)
@virtual
async def test_a_budget_that_no_client_would_send_buys_nothing(budget, code):
    price = None if code == "bad_request" else {"input": 1, "output": 2}
    async with World(TEAM | {"model": {"price": price}}) as world:
        await publish(world, "alice", "t", Submit("hi", budget=budget))

        assert (await outcome(world, "t")).error.code == code
        assert world.model.requests == []
