"""`Client` does to tasks whatever the command line does, under the same rights."""

import asyncio
import inspect
import json
from importlib import import_module

import pytest

from callboard import CallboardError, Client
from callboard._cli.entry import COMMANDS
from callboard._operations import exports
from callboard._operations.verification import Verified
from callboard.contracts.models import ModelFault
from callboard.observability.verify import Fault
from support.model_server import echo
from support.world import TENANTS, World, system, virtual

TEAM = {
    "agents": {"a": {"instructions": "A"}, "b": {"instructions": "B"}},
    "flows": {"main": ["a", "b"]},
}
WITHOUT_A_METHOD = {
    "init": "It writes a team's files, before there is a team to connect to.",
    "check": "Building a Team checks it.",
    "run": "Team.run hosts the actors, which a client does not.",
    "chat": "It is a terminal's loop over Team.run with a session.",
    "resume": "Team.start carries on with unfinished tasks.",
    "up": "It supervises processes.",
    "actor": "Team.start(actors=...).",
    "serve": "It is a server.",
    "mcp": "It is a server.",
    "show": "Task.result and Task.events, and Client.prompts.",
    "replay": "callboard.testing.replay, which needs no bus.",
    "eval": "It runs a copy of the team on a bus of its own.",
    "keys": "It changes key files, which a service should not be able to write.",
}
WITHOUT_A_KEYWORD = {
    "submit": {"text", "task", "batch", "wait"},  # The input, its options, a loop, Task.result.
    "fork": {"wait"},
    "retry": {"ids", "failed"},  # One call for each id, or retry_failed.
}
FUNCTIONS = {name: path for group in COMMANDS.values() for name, path, _ in group}


def parameters(*functions):
    return {name for each in functions for name in inspect.signature(each).parameters}


async def refusal(work):
    with pytest.raises(CallboardError) as raised:
        await work
    return raised.value.code


def test_every_command_is_a_method_or_has_a_reason():
    assert {name for name in FUNCTIONS if not hasattr(Client, name)} == set(WITHOUT_A_METHOD)


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - WITHOUT_A_METHOD.keys()))
def test_every_option_is_a_keyword(name):
    module, _, function = FUNCTIONS[name].partition(":")
    options = parameters(getattr(import_module(f"callboard._cli.{module}"), function))
    methods = [getattr(Client, name), *([Client.retry_failed] if name == "retry" else [])]

    assert options - parameters(*methods) == {"shared", *WITHOUT_A_KEYWORD.get(name, ())}


@virtual
async def test_a_fork_from_an_agent_is_not_confused_by_a_flow_of_its_name():
    async with World(TEAM | {"flows": {"b": ["a", "b"]}}) as world:
        await world.run(id="t", flow="b")

        await world.result(await world.client.fork("t", from_="b"))

        assert list(map(system, world.model.requests)) == ["A", "B", "B"]


async def test_a_task_is_forked_exported_and_verified(bus, tmp_path):
    async with World(TEAM, bus=bus) as world:
        client = world.client
        await world.run(id="t")

        again = await world.result(await client.fork("t", from_="b", id="again"))
        corrected = await world.result(await client.fork("t", "a", value="mine"))
        trail = await client.export("t")
        path = tmp_path / "t.json"
        path.write_text(await client.export("t", format="record"))

        assert (again.id, again.output, corrected.output) == ("again", "B(A(go))", "B(mine)")
        assert list(map(system, world.model.requests)) == ["A", "B", "B", "B"]
        calls = [row for row in json.loads(json.dumps(trail)) if row["kind"] == "model_call"]
        assert [row["step"] for row in calls] == ["a", "b"]
        assert await client.verify("t")
        assert await client.verify(path)
        assert {task.id for task in (await client.verify()).tasks} == {"t", "again", corrected.id}
        path.write_text(path.read_text().replace("A(go)", "A(no)"))
        forged = await client.verify(path)
        assert not forged
        assert forged.tasks[0].faults


@virtual
async def test_a_damaged_record_is_exported_only_as_a_trail_that_says_so(monkeypatch):
    async def damaged(tasks, id):
        fault = Fault("router/task", 1, "bad_signature", "It was changed.")
        return await tasks.task(id).record(), Verified(id, 1, [fault])

    monkeypatch.setattr(exports, "verify_task", damaged)
    async with World(TEAM) as world:
        await world.run(id="t")

        assert (await world.client.export("t"))[0]["kind"] == "damage"
        assert await refusal(world.client.export("t", "record")) == "bad_record"
        assert await refusal(world.client.export("t", "otlp")) == "bad_record"


@virtual
async def test_the_failed_are_retried_once_and_the_old_are_purged():
    async with World(TEAM) as world:
        client = world.client
        world.model.script = lambda request: ModelFault("rejected", "No.")
        await world.run(id="x")
        await world.run(id="y")
        world.model.script = echo

        assert await client.retry_failed(code="timeout") == []
        assert [task.id for task in await client.retry_failed(dry_run=True)] == ["x", "y"]
        retried = [await world.result(task) for task in await client.retry_failed(since="1h")]
        assert [(each.id, each.status) for each in retried] == [
            ("x~retry1", "completed"),
            ("y~retry1", "completed"),
        ]
        assert await client.retry_failed() == []

        await asyncio.sleep(120)
        await world.run(id="new")
        assert (await client.purge(older_than="1m", dry_run=True)).tasks == 4
        assert (await client.purge(older_than=60)).tasks == 4
        assert [each.id for each in await client.tasks()] == ["new"]


@virtual
async def test_health_names_an_agent_that_is_not_running():
    async with World(TEAM) as world:
        assert (await world.client.health()).ok
        await world.stop()
        await world.start("router", "a")
        await world.submit()
        await asyncio.sleep(60)

        health = await world.client.health()

        assert not health.ok
        assert [actor.name for actor in health.actors if actor.is_stuck] == ["b"]


@virtual
async def test_a_wrong_argument_is_refused():
    async with World(TEAM) as world:
        client = world.client
        await world.run(id="t")

        assert await refusal(client.export("t", "adit")) == "bad_request"
        assert await refusal(client.export("t", "record", file="a.txt")) == "bad_request"
        assert await refusal(client.export("t", file="a.txt")) == "unknown_file"
        assert await refusal(client.purge("t", older_than="1d")) == "bad_request"
        assert await refusal(client.purge(older_than="soon")) == "bad_request"
        assert await refusal(client.fork("t", "c")) == "unknown_step"
        for method in (client.export, client.verify, client.prompts):
            assert await refusal(method("other")) == "unknown_task"


@virtual
async def test_roles_and_tenants_hold():
    async with World(TEAM) as world:
        ours, theirs = map(world.client_of, TENANTS[:2])
        await world.result(await ours.submit("go", id="t"))

        assert (await world.result(await ours.fork("t", "b", id="f"))).id == "f"
        assert [task.id for task in (await ours.verify("t")).tasks] == ["t"]
        assert len(await ours.prompts("t")) == 2
        assert (
            TENANTS[1] not in json.loads(await ours.export("t", "record"))["roster"]["identities"]
        )
        for id in ("t", f"{TENANTS[0]}/t"):
            for work in (theirs.export, theirs.verify, theirs.prompts):
                assert await refusal(work(id)) == "unknown_task"
            assert await refusal(theirs.fork(id, "b")) == "unknown_task"
        for whole_team in (ours.verify(), ours.health(), ours.purge(older_than=0)):
            assert await refusal(whole_team) == "forbidden"
        submitter = world.client_of("alice")
        for work in (submitter.fork("t", "b"), submitter.retry_failed()):
            assert await refusal(work) == "forbidden"
