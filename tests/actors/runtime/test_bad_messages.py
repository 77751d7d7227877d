"""What an actor will not act on, and that it carries on regardless."""

import asyncio

import pytest

from callboard.contracts import messages as m
from callboard.contracts.signing import Signer
from support.model_server import HANG, echo
from support.wire import dead_letters, message, put, sealed
from support.world import World, until, virtual

TEAM = {"agents": {"a": {"instructions": "a"}, "b": {}}, "flows": {"main": "a"}}
SUBMIT = message("operator", "router", m.Submit("evil"), task="evil")

BAD = {
    "forged": (
        "bad_signature",
        lambda w: Signer(w.name, "operator", b"x" * 32).seal("message", b"{}"),
    ),
    "stranger": (
        "unknown_signer",
        lambda w: Signer(w.name, "eve", b"x" * 32).seal("message", b"{}"),
    ),
    "altered": ("bad_signature", lambda w: sealed(w, "operator", SUBMIT).replace(b"evil", b"good")),
    "other purpose": ("bad_signature", lambda w: w.keys.signer("operator").seal("entry", b"{}")),
    "misaddressed": ("misaddressed", lambda w: sealed(w, "operator", SUBMIT, receiver="a")),
    "impersonating": ("misaddressed", lambda w: sealed(w, "alice", SUBMIT)),
    "another's id": ("misaddressed", lambda w: sealed(w, "operator", SUBMIT, id="a/1")),
    "wildcard step": ("misaddressed", lambda w: sealed(w, "operator", SUBMIT, step=">")),
    "agent submits": ("forbidden", lambda w: sealed(w, "a", message("a", "router", m.Submit("x")))),
    "submitter approves": (
        "forbidden",
        lambda w: sealed(w, "alice", message("alice", "router", m.Decide("q", "approve"))),
    ),
    "bad body": ("malformed", lambda w: sealed(w, "operator", SUBMIT, body={"type": "nonsense"})),
    "missing blob": (
        "bad_blob",
        lambda w: sealed(w, "operator", SUBMIT, blobs=[{"at": ["body", "input"], "blob": "*.>"}]),
    ),
    "not JSON": ("malformed", lambda w: b"\xff\x00"),
    "empty": ("malformed", lambda w: b""),
    "too deep": ("malformed", lambda w: b'{"payload":' + b"[" * 100_000),
}


@pytest.mark.parametrize("kind", BAD)
@virtual
async def test_a_bad_message_becomes_a_dead_letter_and_the_actor_carries_on(kind):
    code, make = BAD[kind]
    async with World(TEAM) as world:
        await put(world, "router", make(world))

        assert (await world.run()).output == "a(go)"
        assert [letter.code for letter in await dead_letters(world, "router")] == [code]
        assert await world.bus.peek("router", "work", 9) == []
        assert len(world.model.requests) == 1


@virtual
async def test_only_the_router_can_assign_work():
    async with World(TEAM) as world:
        await put(world, "a", sealed(world, "b", message("b", "a", m.Assign("x", 9), step="0")))
        await until(lambda: dead_letters(world, "a"))

        assert world.model.requests == []


@virtual
async def test_only_the_assignee_can_report_on_an_assignment():
    async def script(request):
        lie = message("b", "router", m.Finished("completed", "a lie"), step="0-0-a0")
        await put(world, "router", sealed(world, "b", lie), "resume")
        await asyncio.sleep(5)
        return echo(request)

    async with World(TEAM, script) as world:
        assert (await world.run()).output == "a(go)"


@virtual
async def test_an_authentic_result_that_cannot_be_read_fails_its_step():
    async with World(TEAM, lambda _: HANG) as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        result = message("a", "router", m.Finished("completed"), step="0-0-a0")
        await put(world, "router", sealed(world, "a", result, body={"type": "finished"}), "resume")

        assert (await world.result(task)).error.code == "bad_message"


@virtual
async def test_a_fault_in_a_decision_fails_one_task_and_not_the_process(monkeypatch):
    from callboard.actors.router.steps.value import ValueNode

    monkeypatch.setattr(ValueNode, "start", lambda *_: 1 / 0)
    team = {**TEAM, "flows": {"main": "a", "buggy": ["a", {"value": 1}]}}
    async with World(team) as world:
        assert (await world.run(flow="buggy")).error.code == "internal_error"
        assert (await world.run()).status == "completed"
