"""What a failed call proves, and which calls count as the same one again."""

import asyncio
import errno
import socket
import sqlite3
import ssl
import uuid

import aiohttp
import httpx2
import psycopg
import pytest
import requests
from pydantic import Field

from callboard import CallboardError, Context, ToolError
from callboard.bus.simulated import Broker, Faults
from support.model_server import calls
from support.world import World, in_turn, virtual

PAY = calls(("pay", {"order": "17"}))


class Bank:
    """Acts, and then raises the next of `errors`, if any is left."""

    def __init__(self, *errors):
        self.errors, self.keys = list(errors), []

    async def pay(self, order: str, context: Context):
        self.keys.append(context.idempotency_key)
        if error := self.errors and self.errors.pop(0):
            raise error
        return "paid"

    def team(self, flow="clerk", **tool):
        agents = {"clerk": {"tools": ["pay"]}}
        tools = {"pay": {"python": self.pay, **tool}}
        return {"agents": agents, "tools": tools, "flows": {"main": flow}}


def caused(error, cause):
    error.__cause__ = cause
    return error


def kinds(result):
    return [question.kind for question in result.waiting_for]


@pytest.mark.parametrize(
    "error",
    [
        ConnectionError(),
        ssl.SSLEOFError(),
        ssl.SSLZeroReturnError(),
        psycopg.OperationalError(),
        psycopg.errors.AdminShutdown(),
        psycopg.InterfaceError(),
        httpx2.WriteError(""),
        aiohttp.ClientPayloadError(),
        requests.exceptions.ChunkedEncodingError(),
        OSError(errno.ENETRESET, ""),
        caused(ValueError(), ssl.SSLEOFError()),
        ExceptionGroup("", [KeyError(), ConnectionError()]),
    ],
    ids=repr,
)
@virtual
async def test_a_broken_connection_is_an_unknown_outcome(error):
    bank = Bank(error)
    async with World(bank.team(), in_turn(PAY, PAY, "done")) as world:
        result = await world.run()

        assert (kinds(result), len(bank.keys)) == (["unknown_outcome"], 1)
        assert [action.outcome for action in result.actions] == ["unknown"]


@pytest.mark.parametrize(
    "error",
    [
        KeyError(),
        EOFError(),
        SystemExit(),
        CallboardError("unknown_task", ""),
        ConnectionRefusedError(),
        sqlite3.OperationalError("no such table"),
        caused(requests.ConnectionError(), socket.gaierror()),
    ],
    ids=repr,
)
@virtual
async def test_after_any_other_exception_the_same_call_needs_a_person(error):
    bank = Bank(error)
    async with World(bank.team(), in_turn(PAY, PAY, "done")) as world:
        result = await world.run()
        assert (kinds(result), len(bank.keys)) == (["tool"], 1)
        assert "may have taken effect" in result.waiting_for[0].reason

        result = await world.approve(result)
        assert [action.outcome for action in result.actions] == ["failed", "done"]


@pytest.mark.parametrize("seed", range(8))
@virtual
async def test_that_holds_for_another_step_whichever_message_comes_first(seed):
    bank, broker = Bank(KeyError()), Broker(seed, Faults(reorder=0.5))
    async with World(bank.team(["clerk", "clerk"]), in_turn(PAY, "done"), broker=broker) as world:
        assert (kinds(await world.run()), len(bank.keys)) == (["tool"], 1)


@pytest.mark.parametrize(
    ("error", "second"),
    [(caused(ToolError("No."), ConnectionError()), "17"), (KeyError(), "18")],
)
@virtual
async def test_nobody_is_asked_after_a_tool_error_or_about_other_arguments(error, second):
    bank, script = Bank(error), in_turn(PAY, calls(("pay", {"order": second})), "done")
    async with World(bank.team(), script) as world:
        assert ((await world.run()).status, len(bank.keys)) == ("completed", 2)


@virtual
async def test_a_repeat_in_another_step_is_known_despite_an_id_that_is_new_each_time():
    paid = []

    def pay(order: str, id: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        paid.append(order)
        raise KeyError

    team = Bank().team(["clerk", "clerk"], python=pay)
    async with World(team, in_turn(PAY, "done")) as world:
        assert (kinds(await world.run()), paid) == (["tool"], ["17"])


@virtual
async def test_a_repeat_that_is_spelled_differently_keeps_the_key():
    bank = Bank(TimeoutError())

    async def pay(cents: float, context: Context, note: str = ""):
        return await bank.pay("17", context)

    spellings = [{"cents": 5}, {"cents": 5, "note": "new"}, {"note": "", "cents": 5.0}]
    script = in_turn(*(calls(("pay", each)) for each in spellings), "done")
    async with World(bank.team(python=pay, effect="idempotent"), script) as world:
        await world.run()

        assert [bank.keys.index(key) for key in bank.keys] == [0, 1, 0]


@virtual
async def test_a_late_exception_leaves_the_call_in_doubt():
    paid = []

    async def pay(order: str):
        paid.append(order)
        try:
            await asyncio.sleep(60)
        finally:
            raise KeyError

    team = {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay, "timeout": 1}}}
    async with World(team, in_turn(PAY, PAY, "done")) as world:
        task = await world.submit()
        await asyncio.sleep(30)

        assert (kinds(await task.status()), paid) == (["tool"], ["17"])


@virtual
async def test_an_idempotent_call_keeps_its_key_until_it_has_succeeded():
    bank = Bank(TimeoutError(), KeyError(), None, ToolError("No."))
    async with World(bank.team(effect="idempotent"), in_turn(*[PAY] * 6, "done")) as world:
        await world.run()

        assert [bank.keys.index(key) for key in bank.keys] == [0, 0, 0, 3, 3, 5]


@virtual
async def test_forks_of_forks_have_the_keys_of_the_first_task():
    bank = Bank(TimeoutError())
    async with World(bank.team(effect="idempotent"), in_turn(PAY, "done")) as world:
        await world.run(id="first")
        for of, id in [("first", "second"), ("second", "third")]:
            await world.result(await world.fork(of, id, "clerk"))
        await world.run(id="unrelated")

        assert [bank.keys.index(key) for key in bank.keys] == [0, 0, 0, 3]


@pytest.mark.parametrize(("then", "now"), [("idempotent", "once"), ("once", "read")])
@virtual
async def test_a_fork_asks_before_a_tool_that_ran_if_it_is_or_was_once(then, now):
    bank = Bank()
    async with World(bank.team(effect=then), in_turn(PAY, "done")) as world:
        await world.run(id="first")
        await world.stop()
        world.edit(bank.team(effect=now))
        await world.start()

        result = await world.result(await world.fork("first", "second", "clerk"))
        assert (kinds(result), len(bank.keys)) == (["tool"], 1)
