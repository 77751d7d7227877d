import asyncio
import functools
import threading
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from callboard.actors.context import Context
from callboard.actors.tools.python import bind_agent, bind_function
from callboard.contracts.errors import CallboardError, ToolError

CONTEXT = Context("task-1")


class Parcel(BaseModel):
    sent: date
    kilos: int = 1


async def call(function, **arguments):
    tool = bind_function("tool", function)
    return await tool.run(tool.parameters.check(arguments), CONTEXT)


def refund(order: str, context: Context, cents: Annotated[int, Field(gt=0)] = 100):
    """Pay money back.

    Args:
        order: The order's number.
    """
    return order, cents, context.task_id


def test_the_schema_comes_from_the_signature_and_docstring():
    tool = bind_function("refund", refund)
    assert tool.description == "Pay money back."
    assert tool.parameters.schema == {
        "type": "object",
        "additionalProperties": False,
        "required": ["order"],
        "properties": {
            "order": {"type": "string", "description": "The order's number."},
            "cents": {"type": "integer", "default": 100, "exclusiveMinimum": 0},
        },
    }


def test_checked_arguments_are_those_that_will_run():
    check = bind_function("refund", refund).parameters.check
    assert check({"order": "7"}) == {"order": "7", "cents": 100}
    assert check({"order": "7", "cents": "500"}) == {"order": "7", "cents": 500}


@pytest.mark.parametrize("name", ["context", "force"])
def test_an_unknown_or_hidden_argument_is_refused(name):
    with pytest.raises(ValueError, match=name):
        bind_function("refund", refund).parameters.check({"order": "7", name: 1})


async def test_the_context_is_given():
    assert await call(refund, order="7") == ("7", 100, "task-1")


async def test_arguments_arrive_as_their_annotated_types():
    async def ship(parcels: "list[Parcel]", context: "Context | None" = None) -> "Unknown":  # noqa: F821
        return parcels, context

    got = await call(ship, parcels=[{"sent": "2025-01-02"}])
    assert got == ([Parcel(sent=date(2025, 1, 2))], CONTEXT)


async def test_any_kind_and_name_of_parameter_works():
    unset = object()

    def odd(schema, /, _id: int = None, *, model_config=unset, n: int = Field(3), **rest):  # noqa: RUF013
        return schema, _id, model_config, n, rest

    assert await call(odd, schema=1, more=2) == (1, None, unset, 3, {"more": 2})


async def test_what_a_partial_binds_is_hidden_from_the_model():
    def send(text: str, key: str):
        return text, key

    bound = functools.partial(send, key="secret")
    assert "secret" not in str(bind_function("send", bound).parameters.schema)
    assert await call(bound, text="hi") == ("hi", "secret")


async def test_callable_objects_and_decorated_coroutines_are_awaited():
    class Doubler:
        async def __call__(self, n: int):
            return n * 2

    wrapped = functools.wraps(Doubler().__call__)(lambda n: Doubler()(n))
    assert await call(Doubler(), n=2) == await call(wrapped, n=2) == 4


async def test_a_sync_tool_leaves_the_loop_free_and_hears_of_a_cancel():
    started = threading.Event()

    def wait(context: Context):
        started.set()
        return context.cancelled.wait(30)

    running = asyncio.create_task(bind_function("wait", wait).run({}, Context("t")))
    await asyncio.to_thread(started.wait)
    running.cancel()
    assert await running is True


def test_a_type_with_no_schema_is_explained():
    def use(lock: threading.Thread): ...

    with pytest.raises(CallboardError, match="use has no JSON Schema"):
        bind_function("use", use)


async def test_an_agent_gets_its_input_as_the_model_it_names():
    def weigh(context: Context, parcel: Parcel):
        return parcel.sent.year, context.task_id

    assert await bind_agent(weigh)({"sent": "2025-01-02"}, CONTEXT) == (2025, "task-1")
    with pytest.raises(ToolError, match="sent: Field required"):
        await bind_agent(weigh)({}, CONTEXT)


async def test_an_agent_cannot_change_the_recorded_input():
    given = {"items": [1]}
    assert await bind_agent(lambda order: order["items"].pop())(given, CONTEXT) == 1
    assert given == {"items": [1]}


def test_an_agent_that_needs_a_second_argument_is_refused():
    with pytest.raises(CallboardError, match="'ctx'"):
        bind_agent(lambda text, ctx: text)
