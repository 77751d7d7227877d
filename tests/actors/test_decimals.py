"""Fields declared as Decimal are numbers in expressions, and no other text is."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from support.model_server import calls
from support.world import World, by_agent, in_turn, virtual


class Invoice(BaseModel):
    net: Decimal
    tax: Decimal
    lines: list[Decimal]
    rates: dict[str, Decimal] = {"low": Decimal(9), "high": Decimal(10)}
    area: str = "020"


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("{{ a.net + a.tax }}", 109.3),
        ("{{ (a.tax - a.net) * 2 }}", 181.4),
        ("{{ [a.net < a.tax, a.tax > 99.5, a.net == 9.3, a.net == '9.30'] }}", [True] * 4),
        ("{{ a.lines | sum }} {{ a.lines | max }} {{ a.lines | sort | first }}", "30 20 10"),
        ("{{ (a.net / 7) | round(2) }} {{ a.net | float }} {{ a.net | int }}", "1.33 9.3 9"),
        ("{{ a.net // 2 }} {{ a.net % 2 }} {{ a.net | round(0, 'ceil') }}", "4 1.30 10.0"),
        ("{{ '%.3f' | format(a.net) }} {{ 'owed' if a.net - a.net else 'even' }}", "9.300 even"),
        ("{{ [a.rates.low + a.rates.high, a.rates.low < a.rates.high] }}", [19, True]),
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


@virtual
async def test_a_sum_is_still_a_number_in_a_later_step():
    flow = ["a", {"value": "{{ a.net + a.tax }}", "as": "sum"}, {"value": "{{ sum + sum }}"}]
    team = {"agents": {"a": {"output": Invoice}}, "flows": {"main": flow}}
    async with World(team, lambda _: {"net": "10", "tax": "2", "lines": []}) as world:
        assert (await world.run()).output == 24


@virtual
async def test_text_that_shares_only_a_name_with_a_decimal_stays_text():
    def pay(net: Decimal, invoice: Invoice): ...

    team = {
        "agents": {"a": {"python": lambda x: x, "tools": ["pay"]}},
        "tools": {"pay": {"python": pay}},
        "flows": {"main": ["a", {"value": "{{ '44' + a.net }}"}]},
    }
    async with World(team) as world:
        assert (await world.run({"net": "077"})).output == "44077"
