"""Users' validators run in effects, and are applied to a value once however far it travels."""

import dataclasses
import threading
import uuid
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    model_validator,
)

from callboard import Context
from callboard.actors.runtime.worker import Worker
from support.model_server import calls
from support.world import World, by_agent, in_turn, tool_results, virtual

runs = []


def in_cents(amount):
    runs.append(amount)
    if amount < 0:
        raise ValueError("it must not be negative")
    return amount * 100


class Price(BaseModel):
    amount: Annotated[int, AfterValidator(in_cents)]


class Basket(BaseModel):
    prices: list[Price]


@dataclasses.dataclass
class Fee:
    amount: int

    def __post_init__(self):
        self.amount = in_cents(self.amount)


@pytest.fixture(autouse=True)
def never_in_a_decision(monkeypatch):
    runs.clear()
    decide = Worker._decide

    def watched(*arguments):
        before = len(runs)
        turn = decide(*arguments)
        assert len(runs) == before
        return turn

    monkeypatch.setattr(Worker, "_decide", watched)


def amount_of(price: Price):
    return price.amount


CASHIER = {"python": amount_of, "accepts": Price}


@pytest.mark.parametrize(
    "clerk",
    [
        {"output": Price},
        {"python": lambda _: Price(amount=5)},
        {"python": lambda _: Price(amount=5), "output": Price},
        {"python": lambda _: {"amount": 5}, "output": Price},
        {"python": lambda _: {"amount": 5}},
    ],
)
@virtual
async def test_once_from_one_step_to_the_next(clerk):
    team = {"agents": {"clerk": clerk, "cashier": CASHIER}, "flows": {"main": ["clerk", "cashier"]}}
    async with World(team, lambda _: {"amount": 5}) as world:
        assert ((await world.run()).output, runs) == (500, [5])


@virtual
async def test_once_for_the_parts_of_an_output_and_in_a_fork():
    agents = {"clerk": {"output": Basket}, "cashier": CASHIER, "end": {"python": lambda x: x}}
    flow = ["clerk", {"map": "clerk.prices", "do": "cashier", "as": "each"}, "end"]
    team = {"agents": agents, "flows": {"main": flow}}
    async with World(team, lambda _: {"prices": [{"amount": 5}, {"amount": 6}]}) as world:
        assert (await world.run()).output == [500, 600]

        forked = await world.result(await world.fork("task0", "again", "each"))
        assert (forked.output, runs) == ([500, 600], [5, 6])


@virtual
async def test_once_for_a_dataclass():
    def take(fee: Fee):
        return fee.amount

    agents = {"a": {"python": lambda _: Fee(5), "output": Fee}, "b": {"python": take}}
    async with World({"agents": agents, "flows": {"main": ["a", "b"]}}) as world:
        assert ((await world.run()).output, runs) == (500, [5])


@virtual
async def test_once_from_a_model_to_its_delegate():
    team = {
        "agents": {"clerk": {"delegates": ["cashier"]}, "cashier": CASHIER},
        "flows": {"main": "clerk"},
    }
    script = in_turn(
        calls(("cashier", {"amount": -1})),
        calls(("cashier", {"amount": 5})),
        lambda request: tool_results(request),
    )
    async with World(team, script) as world:
        output = (await world.run()).output

        assert ("bad_arguments" in output, ":500}" in output, runs) == (True, True, [-1, 5])


@virtual
async def test_once_through_a_function_that_is_run_again_for_each_request():
    async def lead(price: Price, context: Context):
        quoted = await context.call("quote")
        paid = [await context.call("pay", price=each) for each in (price, quoted)]
        return [*paid, await context.ask("cashier", price)]

    team = {
        "agents": {
            "lead": {"python": lead, "tools": ["pay", "quote"], "delegates": ["cashier"]},
            "cashier": CASHIER,
        },
        "tools": {"pay": {"python": amount_of}, "quote": {"python": lambda: Price(amount=7)}},
        "flows": {"main": "lead"},
    }
    async with World(team) as world:
        assert ((await world.run({"amount": 5})).output, runs) == ([500, 700, 500], [5, 7])


@pytest.mark.parametrize("agent", [{}, {"python": lambda price: price}])
@virtual
async def test_an_input_that_a_validator_refuses_fails_before_any_call(agent):
    async with World({"agents": {"a": {"accepts": Price, **agent}}}) as world:
        error = (await world.run({"amount": -1})).error

        assert (error.code, "negative" in error.message) == ("bad_input", True)
        assert (world.model.requests, runs) == ([], [-1])


async def approved_in_another_process(pay, arguments, edit=None):
    team = {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay}}}
    team["tools"]["pay"]["approval"] = "human"
    script = in_turn(calls(("pay", arguments)), lambda request: tool_results(request)[-1])
    async with World(team, script) as world:
        waiting = await world.run()
        await world.stop()
        await world.start()
        shown = waiting.waiting_for[0].arguments
        return shown, (await world.approve(waiting, *([shown | edit] if edit else []))).output


def fresh_id():
    return Field(default_factory=lambda: uuid.uuid4().hex)


@virtual
async def test_a_tool_gets_what_was_approved_without_validating_it_again():
    def pay(price: Price, id: str = fresh_id()):
        return f"{price.amount} {id}"

    shown, got = await approved_in_another_process(pay, {"price": {"amount": 5}})

    assert (got, shown["price"], runs) == (f"500 {shown['id']}", {"amount": 500}, [5])


@virtual
async def test_arguments_that_json_cannot_hold_are_validated_again_from_the_original():
    def pay(price: Price, pin: SecretStr, id: str = fresh_id()):
        return f"{price.amount} {pin.get_secret_value()} {id}"

    shown, got = await approved_in_another_process(pay, {"price": {"amount": 5}, "pin": "1234"})

    assert got == f"500 1234 {shown['id']}"


@virtual
async def test_a_tool_does_not_run_if_what_was_approved_cannot_be_made_again():
    def pay(pin: SecretStr, rate: Annotated[str, AfterValidator(lambda _: uuid.uuid4().hex)]):
        return "paid"

    _, got = await approved_in_another_process(pay, {"pin": "1234", "rate": ""})

    assert "bad_arguments" in got


@virtual
async def test_an_edit_of_one_argument_does_not_validate_the_others_twice():
    def pay(price: Price, note: str):
        return f"{price.amount} {note}"

    arguments = {"price": {"amount": 5}, "note": "old"}
    _, got = await approved_in_another_process(pay, arguments, {"note": "new"})

    assert got.startswith("500 new")


@virtual
async def test_an_object_with_derived_state_is_built_by_its_validators():
    class Trip(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date
        _year = PrivateAttr(None)

        @model_validator(mode="after")
        def derive(self):
            self._year = self.day.year
            return self

    def year(trip: Trip):
        return trip._year

    team = {"agents": {"a": {"output": Trip}, "b": {"python": year}}, "flows": {"main": ["a", "b"]}}
    async with World(team, lambda _: {"day": "2031-01-02"}) as world:
        assert (await world.run()).output == 2031


async def test_a_validator_that_hangs_costs_its_step_and_not_the_reply_or_other_tasks(tmp_path):
    release = threading.Event()

    class Slow(BaseModel):
        amount: Annotated[int, AfterValidator(lambda n: release.wait(60) and n)]

    agents = {"a": {"output": Slow, "timeout": 0.5}, "b": {"python": lambda x: x}}
    team = {"agents": agents, "flows": {"main": "a", "other": "b"}}
    async with World(team, lambda _: {"amount": 1}, bus=tmp_path / "store.db") as world:
        stuck = await world.submit()
        assert (await world.run(flow="other")).status == "completed"
        result = await world.result(stuck)
        release.set()

        assert (result.error.code, result.usage.model_calls) == ("timeout", 1)


@pytest.mark.parametrize("key", ["alias", "validation_alias", "serialization_alias"])
@pytest.mark.parametrize("declared", [True, False])
@virtual
async def test_a_field_with_an_alias_reaches_the_next_step(key, declared):
    class Order(BaseModel):
        order_id: int = Field(0, **{key: "orderId"})

    def take(order: Order):
        return order.order_id

    name = "order_id" if key == "serialization_alias" else "orderId"
    first = {"python": lambda _: Order(**{name: 17}), **({"output": Order} if declared else {})}
    team = {"agents": {"a": first, "b": {"python": take}}, "flows": {"main": ["a", "b"]}}
    async with World(team) as world:
        assert (await world.run()).output == 17


class Invoice(BaseModel):
    net: Decimal
    tax: Decimal
    lines: list[Decimal]
    area: str = "020"


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("{{ a.net + a.tax }}", "109.30"),
        ("{{ (a.tax - a.net) * 2 }}", "181.40"),
        ("{{ [a.net < a.tax, a.tax > 99.5, a.net == 9.3, a.net == '9.30'] }}", [True] * 4),
        ("{{ a.lines | sum }} {{ a.lines | max }} {{ a.lines | sort | first }}", "30 20 10"),
        ("{{ (a.net / 7) | round(2) }} {{ a.net | float }} {{ a.net | int }}", "1.33 9.3 9"),
        (
            "{{ a.net ~ a.tax }} {{ a.net + ' EUR' }} {{ a.area + '7946' }}",
            "9.30100 9.30 EUR 0207946",
        ),
    ],
)
@virtual
async def test_decimal_fields_are_numbers_in_expressions(expression, value):
    team = {"agents": {"a": {"output": Invoice}}, "flows": {"main": ["a", {"value": expression}]}}
    async with World(team, lambda _: {"net": "9.30", "tax": "100", "lines": ["20", "10"]}) as world:
        assert (await world.run()).output == value


@pytest.mark.parametrize("expression", ["{{ a.net + a.net }}", "{{ a.net * 2 }}"])
@virtual
async def test_amounts_that_nobody_declared_are_not_joined_as_text(expression):
    agents = {"a": {"python": lambda _: {"net": Decimal("9.30")}}}
    async with World({"agents": agents, "flows": {"main": ["a", {"value": expression}]}}) as world:
        assert (await world.run()).error.code == "bad_expression"


@pytest.mark.parametrize(("amount", "status"), [("100.00", "waiting"), ("9.00", "completed")])
@virtual
async def test_an_approvals_condition_compares_decimals_as_numbers(amount, status):
    def pay(amount: Decimal, limit: Decimal): ...

    tools = {"pay": {"python": pay, "approval": {"when": "arguments.amount > arguments.limit"}}}
    script = by_agent(a=in_turn(calls(("pay", {"amount": amount, "limit": "50"})), "done"))
    team = {"agents": {"a": {"instructions": "a", "tools": ["pay"]}}, "tools": tools}
    async with World(team, script) as world:
        assert (await world.run()).status == status
