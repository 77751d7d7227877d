"""Callables that look as if they could not work, or like wrappers, and run as they are."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
from typing_extensions import TypedDict

from callboard import CallboardError, Context, tool
from callboard.actors.tools.python import bind_agent, bind_function
from callboard.actors.tools.wrappers import settings_of

CONTEXT = Context("task-1")


async def call(function, /, **arguments):
    return await bind_function("tool", function).run(arguments, CONTEXT)


async def test_a_method_of_a_json_class_is_given_its_object():
    assert await bind_agent(str.upper)("a", CONTEXT) == await call(str.upper, self="a") == "A"


async def test_a_cache_is_refused_only_if_no_call_could_be_hashed():
    @functools.cache
    def optional(query: str | list[str], tags: list[str] | None = None):
        return query

    @functools.cache
    def required(tags: Annotated[list[str], "Tags."]): ...

    assert await call(optional, query="a") == "a"
    with pytest.raises(CallboardError, match="cannot hash 'tags'"):
        bind_function("tool", required)


def reporting_to(report):
    def run(*args, **keywords):
        report(len(keywords))
        return keywords

    return run


class Reporting:
    def __init__(self, report):
        self.report = report

    def __call__(self, *args, **keywords):
        self.report(len(keywords))
        return keywords


@pytest.mark.parametrize("make", [reporting_to, Reporting])
async def test_a_function_that_only_uses_another_keeps_its_own_signature(make):
    assert await call(make(lambda n: n), order=17) == {"order": 17}
    assert settings_of(make(tool(approval="human")(lambda n: n))).approval


async def test_stars_of_a_type_that_json_lacks_are_passed_over():
    def search(query: str, *locks: threading.Event, **others: threading.Event):
        return query

    assert await call(search, query="a") == "a"


class Visit(TypedDict):
    day: date


async def test_an_agent_gets_the_dates_in_a_typed_dict():
    def plan(visits: list[Visit]):
        return visits[0]["day"].year

    assert await bind_agent(plan)([{"day": "2025-01-02"}], CONTEXT) == 2025


@dataclass(slots=True)
class Holder:
    function: Callable

    def __call__(self, order: str):
        return self.function(order)

    def run(self, order: str):
        return self.function(order)

    def other(self):
        return "Nothing is refunded."


def pipeline(*functions):
    def run(order: str):
        return [function(order) for function in functions]

    return run


def dispatcher(**handlers):
    def run(kind: str, order: str):
        return handlers[kind](order)

    return run


def test_approval_is_kept_by_whatever_was_handed_the_function():
    @tool(approval="human")
    def refund(order: str): ...

    holders = [Holder(refund), Holder(refund).run, pipeline(len, refund), dispatcher(a=refund)]
    assert [bool(settings_of(each).approval) for each in holders] == [True] * 4
    assert not settings_of(Holder(refund).other).approval
