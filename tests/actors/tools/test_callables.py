"""However a callable is wrapped, bound or generated, it works or is refused at once."""

import contextlib
import functools
import inspect
import math
import operator
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypeVar, Unpack
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, validate_call
from typing_extensions import Doc, TypeAliasType, TypedDict

from callboard import Agent, CallboardError, Context, Model, Team, Tool, tool
from callboard._api.collect import team_data
from callboard.actors.tools.python import bind_agent, bind_function
from callboard.actors.tools.wrappers import settings_of
from callboard.contracts.errors import ToolError
from callboard.contracts.values import plain

CONTEXT = Context("task-1")
T = TypeVar("T")
Count = TypeAliasType("Count", int)
Here = TypeAliasType("Here", Context)


async def call(function, **arguments):
    bound = bind_function("tool", function)
    return plain(await bound.run(bound.parameters.check(arguments), CONTEXT), "It")


def fields(function):
    return bind_function("tool", function).parameters.schema["properties"]


def double(n: int):
    """Doubles."""
    return n * 2


def times(factor, n: int):
    return n * factor


def with_wraps(function):
    return functools.wraps(function)(lambda *args, **keywords: function(*args, **keywords))


def without_wraps(function):
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


def by_keywords(function):
    @functools.wraps(function)
    def wrapper(**keywords):
        return function(**keywords)

    return wrapper


def with_own_signature(function):
    def wrapper(n: int):
        return function(n)

    return wrapper


def with_first(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(2, *args, **keywords)

    return wrapper


def with_factor(function):
    def wrapper(*args, **keywords):
        wrapper.used = True
        return function(*args, factor=2, **keywords)

    return wrapper


def with_stored_factor(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        keywords["factor"] = 2
        return function(*args, **keywords)

    return wrapper


class Static:
    __call__ = staticmethod(double)


class Counted:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **keywords):
        return self.function(*args, **keywords)


class Shop:
    class Amount(BaseModel):
        cents: int

    def method(self, n: int):
        return n * 2

    def scale(self, factor, n: int, key="none"):
        return n * factor

    @classmethod
    def of_class(cls, n: "int"):
        return n * 2

    @functools.singledispatchmethod
    def dispatched(self, n: int):
        return n * 2

    @functools.cache  # noqa: B019
    def cached(self, n: int):
        return n * 2

    def nested(self, amount: "Amount"):
        return amount.cents

    async def __call__(self, n: int):
        return n * 2

    static = staticmethod(double)
    halfway = functools.partialmethod(scale, 2, key="secret")


def generated(**keywords):
    return keywords["n"] * 2


generated.__signature__ = inspect.signature(double)


def executed():
    exec("def made(n: 'Whole', /): return n * 2", names := {"Whole": int})
    return names["made"]


def typed_by_variable(n: T, context: "Context[Unknown]"):  # noqa: F821
    return n * 2


def aliased(a: Here, b: Annotated[Context | None, "Ours."], n: Count):
    return n * 2 if a is b is CONTEXT else None


DOUBLERS = {
    "partial": functools.partial(times, 2),
    "named partial": functools.update_wrapper(functools.partial(times, 2), times),
    "wrapped partial": with_wraps(functools.partial(lambda n, factor: n * factor, factor=2)),
    "supplied argument": functools.wraps(times)(lambda n: times(2, n)),
    "supplied first": with_first(times),
    "supplied keyword": without_wraps(with_factor(times)),
    "stored keyword": with_stored_factor(times),
    "static call": Static(),
    "method": Shop().method,
    "class method": Shop.of_class,
    "static method": Shop.static,
    "partial method": Shop().halfway,
    "dispatched method": Shop().dispatched,
    "cached method": Shop().cached,
    "instance": Shop(),
    "dispatch": functools.singledispatch(double),
    "validated": validate_call(double),
    "keywords only": by_keywords(double),
    "signature": generated,
    "exec": executed(),
    "type variable": typed_by_variable,
    "aliases": aliased,
    "autospec": mock.create_autospec(double, side_effect=double),
    "marked method": tool(effect="read")(Shop().method),
}


@pytest.mark.parametrize("name", DOUBLERS)
async def test_any_callable_is_a_tool_and_an_agent(name):
    function = DOUBLERS[name]
    assert list(fields(function)) == ["n"]
    assert await call(function, n=4) == await bind_agent(function)(4, CONTEXT) == 8


@pytest.mark.full
@pytest.mark.parametrize("kind", [mock.Mock, mock.MagicMock, mock.AsyncMock])
async def test_a_mock_takes_anything(kind):
    assert await call(kind(side_effect=double), n=4) == 8
    assert await bind_agent(kind(side_effect=double))(4, CONTEXT) == 8
    assert bind_function("tool", kind()).description == ""


async def test_a_builtin_and_a_class_are_tools():
    class Order(BaseModel):
        items: list[str] = Field(default_factory=list)

    @dataclass
    class Line:
        amount: "Shop.Amount"
        notes: list[str] = field(default_factory=list)

    assert await call(tool(effect="read")(math.sqrt), x=4) == 2
    assert await call(Order) == {"items": []}
    assert await call(Line, amount={"cents": 1}) == {"amount": {"cents": 1}, "notes": []}
    assert bind_function("order", Order).description == ""


async def test_star_arguments_are_offered_with_their_types():
    class Keys(TypedDict):
        a: int
        b: NotRequired[int]

    def total(first: int, *others: int, **named: Shop.Amount):
        return first + sum(others) + sum(each.cents for each in named.values())

    def unpacked(**keys: Unpack[Keys]):
        return keys

    assert await call(total, first=1, others=[2, 3], tip={"cents": 4}) == 10
    assert await call(unpacked, a="1") == {"a": 1}


@pytest.mark.parametrize("name", ["key", "context"])
async def test_kwargs_cannot_override_what_is_hidden(name):
    def send(context: Context, key: str, **rest): ...

    with pytest.raises(ToolError, match=f"{name} cannot be set"):
        await call(functools.partial(send, key="secret"), **{name: "mine"})


async def test_an_annotation_may_name_a_local_or_nested_type():
    def make():
        class Local(BaseModel):
            n: int

        @tool
        def read(value: "list[Local]"):
            return value[0].n

        return read

    assert await call(make(), value=[{"n": 1}]) == 1
    assert await call(Shop().nested, amount={"cents": 2}) == 2


async def test_an_agent_gets_the_model_behind_an_alias():
    amounts = TypeAliasType("amounts", list[Shop.Amount])

    def first(given: amounts):
        return given[0].cents

    assert await bind_agent(first)([{"cents": 3}], CONTEXT) == 3


async def fetch(n: int): ...
def lines(n: int):
    yield n


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (contextlib.contextmanager(lines), "context manager"),
        (functools.cache(fetch), "runs once"),
        (functools.cache(lines), "runs once"),
        (Shop.method, "no object"),
        (Shop.halfway, "no object"),
        (functools.partial(double, 1, 2), "no signature"),
        (dict, "no signature"),
    ],
)
def test_what_cannot_work_is_refused_when_the_team_is_built(function, cause):
    with pytest.raises(CallboardError, match=cause):
        Team("t", agents=[Agent("a", python=double, tools=[Tool("it", python=function)])])


def test_a_tool_is_named_in_snake_case():
    class HTTPLookup:
        def __call__(self): ...

    def _getOrder(): ...  # noqa: N802

    tools = [HTTPLookup(), _getOrder, without_wraps(double), Shop().halfway, Counted(times)]
    assert list(team_data("t", tools=tools)["tools"]) == [
        *("http_lookup", "get_order", "double", "scale", "times")
    ]
    with pytest.raises(CallboardError, match=r"<lambda> cannot be.*Tool\("):
        team_data("t", tools=[lambda: 1])


KEEP_ALL = [with_wraps, without_wraps, functools.partial, functools.cache, Counted, tool(timeout=5)]
KEEP_APPROVAL = [
    with_own_signature,
    lambda function: lambda n: function(n),
    lambda function: functools.partial(operator.call, function),
    lambda function: lambda *args, **keywords: function(1, *args, **keywords),
    lambda function: lambda *args, **keywords: function(*args, n=1, **keywords),
]


@pytest.mark.full
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(KEEP_ALL + KEEP_APPROVAL), max_size=5))
def test_no_stack_of_wrappers_loses_an_approval(wrappers):
    @tool(effect="idempotent", approval={"by": "human", "when": "arguments.n > 9"})
    def pay(n: int): ...

    function = functools.reduce(lambda inner, wrap: wrap(inner), wrappers, with_wraps(pay))
    found = settings_of(function)

    assert found.approval.by == ["human"]
    if set(wrappers) <= set(KEEP_ALL):
        assert (found.effect, found.approval.when) == ("idempotent", "arguments.n > 9")
        assert fields(function) == {"n": {"type": "integer"}}
    else:
        assert (found.effect, found.approval.when) == (None, None)


def test_a_mark_holds_on_any_kind_of_method():
    marked = tool(approval="human")

    class Till:
        def free(self, n: int): ...

        over_class = marked(classmethod(lambda cls: 1))
        over_static = marked(staticmethod(lambda: 1))
        under_class = classmethod(marked(lambda cls: 1))
        halfway = marked(functools.partialmethod(free, 1))
        dispatched = marked(functools.singledispatchmethod(lambda self, n: 1))
        __call__ = marked(lambda self: 1)

    till = Till()
    methods = [till.over_class, till.over_static, till.under_class, till.halfway, till.dispatched]
    for each in [*methods, till, marked(till.free), lambda: till.over_class()]:
        assert settings_of(each).approval, each
    assert not settings_of(till.free).approval


def test_the_reviewer_of_a_wrapped_tool_joins_the_team():
    @tool(approval=Agent("boss", model=Model("m")))
    def pay(n: int): ...

    assert "boss" in team_data("t", tools=[with_own_signature(pay)])["agents"]


def test_a_mark_that_does_not_apply_is_pointed_out(caplog):
    @tool(approval="human")
    def pay(n: int): ...

    def tip():
        return pay(1)

    look = with_own_signature(tool(effect="read")(lambda n: n))
    Team("t", agents=[Agent("a", python=double, tools=[tip, Tool("look", python=look)])])

    assert settings_of(tip).approval is None
    assert "'tip' calls pay directly" in caplog.text
    assert "'look' wraps a function whose `effect` is `read`" in caplog.text


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    n (int): How\n        many.\n    context: Ours.",
        "Keyword Arguments:\n  n: How many.",
        "Parameters\n----------\nm, n : int\n    How many.\n\ncontext\n    Ours.",
        ":param int n: How\n    many.\n:type n: int",
        ":param dict[str, int] or None n: How many.",
        "Args:\n    n (:obj:`int`, optional): How many.",
        "Args:\n    m (Literal['a:b']): Which.\n    n (tuple(int, int)): How many.",
        "Args:\n    - m: Which.\n    - `n`: How many.",
    ],
)
@pytest.mark.parametrize(
    "rest",
    ["Note:\n    Slow.", "Notes\n-----\nSlow.", ":returns: It.\n\n.. note:: Slow.", "Be kind."],
)
def test_a_docstring_describes_the_parameters_and_keeps_the_rest(section, rest):
    def count(n: int): ...

    count.__doc__ = f"Counts.\n\n{section}\n\n{rest}"
    assert fields(count)["n"]["description"].split() == ["How", "many."]
    assert bind_function("count", count).description == f"Counts.\n\n{rest}"


def test_a_list_within_a_parameters_description_is_kept_as_written():
    def count(n: int):
        """Counts.

        Args:
            n (int): How many (at most): nine.
                - one (default): Few.
        """

    assert fields(count)["n"]["description"] == "How many (at most): nine.\n- one (default): Few."


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[int, "How many."],
        Annotated[int, Doc("How many.")],
        Annotated[int, "Other.", Field(description="How many.")],
        Annotated[int, "How many."] | None,
    ],
)
def test_an_annotation_describes_its_parameter(kind):
    def count(n: kind): ...

    assert fields(count)["n"]["description"] == "How many."


@pytest.mark.parametrize("is_async", [False, True])
async def test_nested_iterators_are_read_once_and_off_the_loop(is_async):
    class Page(BaseModel):
        rows: Iterable[bool]

    def off_loop():
        yield threading.current_thread() is not threading.main_thread()

    async def stream():
        yield off_loop()

    def result():
        shared = off_loop()
        return {
            "twice": (shared, shared),
            "page": Page(rows=off_loop()),
            "stream": deque([stream()]),
        }

    async def later():
        return result()

    assert await call(later if is_async else result) == {
        "twice": [[True], [True]],
        "page": {"rows": [True]},
        "stream": [[[True]]],
    }


async def test_a_cursor_is_read_in_the_thread_that_made_it():
    def rows():
        return sqlite3.connect(":memory:").execute("select 1")

    async def later():
        return {"rows": rows()}

    assert (await call(rows), await call(later)) == ([[1]], {"rows": [[1]]})
