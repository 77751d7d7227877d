"""Annotations without quotes that name what only a type checker imports."""

import sys

import pytest

from callboard import Agent, CallboardError, Team
from callboard.testing import Stage, call

# From Python 3.14, annotations are deferred without this line, and are then not text.
DEFER = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
SOURCE = """
import functools
from typing import TYPE_CHECKING

from pydantic import BaseModel

from callboard import Context, tool

if TYPE_CHECKING:
    from shop import Price, Shop

def open_shop() -> Shop:
    raise AssertionError("A stage opens no deps.")

def price(part: str, context: Context[Shop]) -> Price:
    return context.deps[part]

@functools.wraps(price)
def wrapped(*args, **keywords):
    return price(*args, **keywords)

def make():
    class Part(BaseModel):
        name: str

    @tool(effect="read")
    def price(part: Part, context: Context[Shop]) -> Price:
        return context.deps[part.name]

    return price

local = make()

def charge(amount: Price): ...
"""


@pytest.fixture
def app():
    exec(DEFER + SOURCE, names := {"__name__": "app"})
    return names


@pytest.mark.parametrize(
    ("name", "part"), [("price", "lid"), ("wrapped", "lid"), ("local", {"name": "lid"})]
)
def test_the_types_of_deps_and_of_a_result_need_not_exist(app, name, part):
    clerk = Agent("clerk", model="gpt-6-luna", tools=[app[name]])
    stage = Stage(Team("shop", agents=[clerk], deps=app["open_shop"]), deps={"lid": 3})
    stage.model(clerk, call("price", part=part), lambda messages: messages[-1]["content"])

    assert stage.run("How much is a lid?").output == "3"


def test_the_missing_type_of_an_argument_is_named(app):
    with pytest.raises(CallboardError, match="'amount' in charge cannot be read: name 'Price'"):
        Team("shop", agents=[Agent("clerk", model="gpt-6-luna", tools=[app["charge"]])])
