"""`guard.output`: what it may change or refuse, and that no draft gets past it."""

import asyncio
from contextlib import aclosing

import pytest
from pydantic import BaseModel, field_validator

from callboard import Agent, CallboardError, Context, Team, ToolError
from callboard.contracts.models import ModelFault, ModelReply
from support.chats import said
from support.model_server import HANG, calls
from support.world import World, by_agent, in_turn, system, until, virtual


def no_promises(text: str, context: Context):
    if "promise" in text:
        raise ToolError("Make no promises.")
    return f"{text} ({context.metadata.get('shop')})"


def guarded(guard=no_promises, **agent):
    agents = {"a": {"instructions": "a", "guard": {"output": guard}, **agent}, "b": {}}
    return {"agents": agents, "flows": {"main": "a"}}


async def test_a_refused_output_goes_back_to_the_model(bus):
    async with World(guarded(), in_turn("I promise.", "I will try."), bus=bus) as world:
        assert (await world.run(metadata={"shop": "Acme"})).output == "I will try. (Acme)"
        assert "Make no promises." in said(world.model.requests[-1])[-1]


@pytest.mark.parametrize(
    ("agent", "tries"), [({}, 3), ({"python": lambda _: "I promise.", "instructions": ""}, 0)]
)
@virtual
async def test_an_output_that_keeps_being_refused_fails_the_step(agent, tries):
    async with World(guarded(**agent), lambda request: "I promise.") as world:
        result = await world.run()
        assert (result.error.code, result.output) == ("output_refused", None)
        assert len(world.model.requests) == tries


@pytest.mark.parametrize(
    ("guard", "code"),
    [
        (lambda x: 1 / 0, "agent_error"),
        (lambda x: None, "agent_error"),
        (lambda x: "one", "invalid_output"),
    ],
)
@pytest.mark.parametrize("output", [int, {"type": "integer"}])
@virtual
async def test_a_guard_that_goes_wrong_lets_nothing_through(guard, code, output):
    async with World(guarded(guard, output=output), lambda request: "1") as world:
        assert (await world.run()).error.code == code


class Bill(BaseModel):
    cents: int
    note: str = ""

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


@virtual
async def test_a_typed_guard_gets_and_gives_the_value_with_its_validators_applied_once():
    def annotate(bill: Bill):
        return bill.model_copy(update={"note": f"{bill.cents} cents"})

    async with World(guarded(annotate, output=Bill), lambda request: {"cents": 12}) as world:
        assert (await world.run()).output == {"cents": 1200, "note": "1200 cents"}


@virtual
async def test_a_guard_that_is_killed_runs_again_and_the_answer_is_not_bought_again():
    starts = []

    async def slow(text):
        starts.append(text)
        await asyncio.sleep(5)
        return text.upper()

    async with World(guarded(slow)) as world:
        task = await world.submit()
        await until(lambda: starts)
        await world.stop()
        await world.start()
        assert ((await world.result(task)).output, len(world.model.requests)) == ("A(GO)", 1)


@virtual
async def test_a_fallback_is_held_to_the_guard():
    script = by_agent(a=ModelFault("rejected", "No."))
    async with World(guarded(lambda text: text.upper(), fallback=["b"]), script) as world:
        assert (await world.run()).output == "(GO)"


@virtual
async def test_a_cancelled_task_does_not_give_the_refused_draft_as_its_partial_output():
    async with World(guarded(), in_turn("I promise.", HANG)) as world:
        task = await world.submit()
        await until(lambda: len(world.model.requests) == 2)
        await task.cancel()
        assert (await world.result(task)).output is None


@pytest.mark.parametrize("guard", [{"output": lambda text: text}, None])
@virtual
async def test_no_text_is_streamed_past_a_guard_not_even_a_delegates(guard):
    async def complete(request, on_text):
        on_text("A draft.")
        await asyncio.sleep(1)
        first = request.messages[0]["content"] == "a" and len(request.messages) == 2
        return await real(request, on_text) if first else ModelReply("A draft.")

    team = guarded(delegates=["b"])
    team["agents"]["a"]["guard"] = guard
    async with World(team, lambda request: calls(("b", {"task": "x"}))) as world:
        real, world.model.complete = world.model.complete, complete
        async with aclosing((await world.submit()).events()) as events:
            writers = {event.step async for event in events if event.type == "text"}
        assert (writers, system(world.model.requests[0])) == (set() if guard else {"a", "b"}, "a")


def test_a_guard_must_take_the_value():
    with pytest.raises(CallboardError, match="no parameter for it"):
        Team("shop", agents=[Agent("a", model="m", guard={"output": lambda: "x"})])
