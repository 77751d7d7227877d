"""What users' tools and functions really raise and declare."""

import sys
import uuid
from http.client import IncompleteRead

import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from support.model_server import calls
from support.world import World, in_turn, tool_results, virtual


def team(function, **tool):
    return {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": function, **tool}}}


def paying(**arguments):
    return in_turn(calls(("pay", arguments)), lambda request: tool_results(request)[-1])


class Panic(BaseException):
    pass


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ExceptionGroup("tasks", [ValueError(), ExceptionGroup("", [TimeoutError()])]), "unknown"),
        (ExceptionGroup("tasks", [ValueError()]), "failed"),
        (IncompleteRead(b""), "unknown"),
        (BrokenPipeError(), "unknown"),
        (Panic(), "failed"),
        (GeneratorExit(), "failed"),
    ],
)
@virtual
async def test_whatever_a_tool_raises_has_the_right_outcome_and_spares_the_process(error, outcome):
    async def pay():
        raise error

    async with World(team(pay), paying()) as world:
        assert [action.outcome for action in (await world.run()).actions] == [outcome]


@virtual
async def test_an_async_function_that_exits_fails_only_its_step():
    async def leave(input):
        sys.exit(3)

    async with World({"agents": {"a": {"python": leave}}}) as world:
        assert (await world.run()).error.code == "agent_error"


@virtual
async def test_a_tool_gets_what_was_approved_validated_once():
    class Payment(BaseModel):
        amount: int
        pin: SecretStr

        @field_validator("amount")
        @classmethod
        def in_cents(cls, amount):
            return amount * 100

    def pay(payment: Payment):
        return f"{payment.amount} {payment.pin.get_secret_value()}"

    script = paying(payment={"amount": 1, "pin": "1234"})
    async with World(team(pay, approval="human"), script) as world:
        waiting = await world.run()

        assert waiting.waiting_for[0].arguments["payment"]["amount"] == 100
        assert (await world.approve(waiting)).output == "100 1234"


@virtual
async def test_a_fresh_default_is_not_called_a_persons_edit():
    def pay(id: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return id

    async with World(team(pay), paying()) as world:
        result = await world.run()

        assert result.output == result.actions[0].arguments["id"]


def by_order(order: str):
    return "paid"


def by_invoice(invoice: int):
    return "paid"


@pytest.mark.parametrize(
    ("edited", "code"),
    [({"agents": {"a": {}}}, "not_allowed"), (team(by_invoice), "bad_arguments")],
)
@virtual
async def test_the_model_is_told_if_a_tool_changed_while_its_call_waited(edited, code):
    async with World(team(by_order, approval="human"), paying(order="17")) as world:
        waiting = await world.run()
        await world.stop()
        world.edit(edited)
        await world.start()
        result = await world.approve(waiting)

        assert (result.status, [note.code for note in result.degraded]) == ("completed", [code])
