"""Users' validators run in effects, and are applied to a value once however far it travels."""

import dataclasses
import threading
import uuid
from datetime import date
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    create_model,
    model_validator,
)

from callboard import Context
from callboard.actors.runtime import deciding, worker
from support.model_server import calls
from support.world import World, in_turn, tool_results, virtual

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
    decide = deciding.decide

    def watched(*arguments):
        before = len(runs)
        turn = decide(*arguments)
        assert len(runs) == before
        return turn

    for module in (worker, deciding):
        monkeypatch.setattr(module, "decide", watched)


def amount_of(price: Price):
    return price.amount


CASHIER = {"python": amount_of, "accepts": Price}


@pytest.mark.parametrize(
    "clerk",
    [
        {"output": Price},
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
        assert (await world.run()).output == 500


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
        assert ((await world.run({"amount": 5})).output, runs.count(5)) == ([500, 700, 500], 1)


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


async def handed_on(value, taken_as, output=None):
    """The Result of a step that is given what the step before it returned."""

    def take(given):
        return given

    take.__annotations__["given"] = taken_as
    first = {"python": lambda _: value, **({"output": output} if output else {})}
    team = {"agents": {"a": first, "b": {"python": take}}, "flows": {"main": ["a", "b"]}}
    async with World(team) as world:
        return await world.run()


class Account(BaseModel):
    amount: int = Field(0, le=100)
    email: Annotated[str, AfterValidator(lambda text: text.lower())] = ""

    @model_validator(mode="after")
    def not_thirteen(self):
        assert self.amount != 13
        return self


@pytest.mark.parametrize("declared", [True, False])
@virtual
async def test_an_object_built_by_users_code_is_not_converted_again(declared):
    result = await handed_on(Price(amount=5), Price, Price if declared else None)

    assert result.output == {"amount": 500}


@pytest.mark.parametrize(("output", "code"), [(Account, "invalid_output"), (None, "bad_input")])
@pytest.mark.parametrize("amount", [13, 5000])
@virtual
async def test_an_object_changed_after_it_was_built_must_still_pass(amount, output, code):
    changed = Account().model_copy(update={"amount": amount})

    assert (await handed_on(changed, Account, output)).error.code == code


@virtual
async def test_an_object_changed_after_it_was_built_is_normalised():
    changed = Account().model_copy(update={"email": "A@B"})

    assert (await handed_on(changed, Account, Account)).output["email"] == "a@b"


class Bounded(BaseModel):
    amount: Annotated[int, Field(le=100), AfterValidator(in_cents)]


class AfterInit(BaseModel):
    amount: int

    def model_post_init(self, _):
        self.amount = in_cents(self.amount)


class OwnInit(BaseModel):
    amount: int

    def __init__(self, amount):
        super().__init__(amount=in_cents(amount))


@pytest.mark.parametrize("kind", [Bounded, AfterInit, OwnInit])
@virtual
async def test_once_however_the_class_converts(kind):
    assert ((await handed_on({"amount": 5}, kind, kind)).output, runs) == ({"amount": 500}, [5])


@virtual
async def test_equal_json_in_two_classes_is_marked_for_each():
    class Tip(Price): ...

    class Bill(BaseModel):
        price: Price
        tip: Tip

    class Copy(Bill): ...

    result = await handed_on({"price": {"amount": 5}, "tip": {"amount": 5}}, Copy, Bill)

    assert result.output == {"price": {"amount": 500}, "tip": {"amount": 500}}


@virtual
async def test_a_class_of_the_same_name_in_another_module_has_its_own_validators():
    lax = create_model(
        "Account",
        __module__="web",
        amount=Annotated[int, AfterValidator(lambda n: n)],
        email=(str, ""),
    )

    assert (await handed_on({"amount": 13}, Account, lax)).error.code == "bad_input"


@virtual
async def test_a_marked_part_changes_nothing_for_the_fields_around_it():
    class Around(BaseModel):
        model_config = ConfigDict(strict=True)
        price: Price
        day: date
        paid: Annotated[bool, AfterValidator(lambda paid, info: paid and info.context is None)]

    value = {"price": Price(amount=5), "day": "2031-01-02"}

    assert (await handed_on(value | {"paid": True}, Around)).output["paid"] is True
    assert (await handed_on(value | {"paid": "yes"}, Around)).error.code == "bad_input"


@pytest.mark.parametrize("amounts", [(5, 5), (5, 500)])
@virtual
async def test_each_call_that_a_model_makes_is_validated(amounts):
    team = {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": amount_of}}}
    paying = [calls(("pay", {"price": {"amount": amount}})) for amount in amounts]
    async with World(team, in_turn(*paying, "done")) as world:
        await world.run()

        assert runs == list(amounts)


class Transfer(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    amount: Annotated[int, AfterValidator(in_cents)] = Field(alias="sum")
    note: Annotated[str, AfterValidator(lambda text: text.upper())]


@pytest.mark.parametrize("given", [{"amount": 5, "note": "old"}, Transfer(sum=5, note="old")])
@virtual
async def test_an_edit_validates_only_its_field_of_an_instance_or_an_alias(given):
    def pay(transfer: Transfer):
        return f"{transfer.amount} {transfer.note}"

    async def lead(_, context: Context):
        return await context.call("pay", transfer=given)

    tools = {"pay": {"python": pay, "approval": "human"}}
    async with World(
        {"agents": {"a": {"python": lead, "tools": ["pay"]}}, "tools": tools}
    ) as world:
        waiting = await world.run()
        edited = {"transfer": waiting.waiting_for[0].arguments["transfer"] | {"note": "new"}}

        assert (await world.approve(waiting, edited)).output == "500 NEW"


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


@pytest.mark.full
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
