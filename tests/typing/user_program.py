"""What type checkers must infer for a user. A wrong line has an `ignore`, which they must need."""

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, assert_type

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from callboard import Agent, Context, Model, Result, TaskError, Team, Tool, tool


class Item(BaseModel):
    name: str
    parts: list["Item"] = []


@dataclass
class Refusal:
    reason: str


class Colour(Enum):
    RED = "red"


class Address(TypedDict):
    city: str


class Shop:
    def offers(self) -> list[str]:
        return []


@tool(effect="read", poll="5s")
def lookup(name: str, context: Context[Shop], limit: int = 3) -> list[Item]:
    assert_type(context.deps, Shop)
    context.deps.ofers()  # type: ignore[attr-defined]
    return []


@tool
async def pay(cents: int, context: Context) -> bool:
    assert_type(context.deps, Any)
    return True


def brief(question: str, context: Context[Shop]) -> str:
    return str(context.deps.offers())


async def tools_keep_their_signatures(context: Context[Shop]) -> None:
    assert_type(lookup("kettle", context), list[Item])
    assert_type(await pay(1, context), bool)
    lookup(1, context)  # type: ignore[arg-type]


async def steps_keep_their_signatures(context: Context[Shop]) -> None:
    async def count(name: str, *, limit: int = 3) -> int:
        return min(len(name), limit)

    assert_type(await context.step(Refusal, "late"), Refusal)
    assert_type(await context.step(lookup, "kettle", context, limit=1), list[Item])
    assert_type(await context.step(count, "kettle", limit=1), int)
    assert_type(await context.step(lambda: Path.cwd()), Path)
    await context.step(count, 1)  # type: ignore[call-overload]
    await context.step(count)  # type: ignore[call-overload]
    assert_type(await context.sleep("3d"), None)
    await context.sleep([3])  # type: ignore[arg-type]
    assert_type(await context.wait("parcel", timeout=60), Any)


async def agents_know_their_output() -> None:
    model = Model("m")
    clerk = Agent(
        "clerk",
        model=model,
        instructions=brief,
        output=list[Item] | Refusal,
        tools=[lookup, pay, Tool("read_file", roots=["notes"])],
        must_use=[lookup],
    )
    result = await clerk.run("…", deps=Shop())
    assert_type(result, Result[list[Item] | Refusal])
    assert_type(result.unwrap(), list[Item] | Refusal)
    assert_type(result.output, list[Item] | Refusal | None)
    assert_type(replace(clerk, max_steps=3).run_sync("…").unwrap(), list[Item] | Refusal)

    assert_type(Agent("a", output=Item), Agent[Item])
    assert_type(Agent("a", output=Colour), Agent[Colour])
    assert_type(Agent("a", output=Address, accepts=list[int] | None), Agent[Address])
    assert_type(Agent("a", output=dict[str, list[int]]), Agent[dict[str, list[int]]])
    assert_type(Agent("a", output=Literal["yes", "no"]), Agent[Literal["yes", "no"]])
    assert_type(Agent("a", output=Annotated[int, Field(gt=0)]), Agent[int])
    assert_type(Agent("a", model="m", instructions=Path("a.md")), Agent[str])
    assert_type(Agent("a", output="report"), Agent[Any])
    assert_type(Agent("a", output={"type": "object"}), Agent[Any])
    assert_type(Agent("a", python=brief), Agent[Any])

    await clerk.run("…", dep=1)  # type: ignore[call-arg]
    Agent("a", max_steps="many")  # type: ignore[call-overload]


async def teams_give_json_unless_asked() -> None:
    agents: list[Agent] = [Agent("a", output=Item), Agent("b")]
    team = Team("shop", agents=agents, flows={"main": agents})
    assert_type((await team.run("…")).output, Any)
    assert_type((await team.run("…", output=Item, id="1")).unwrap(), Item)
    assert_type(team.run_sync("…", output=Item | Refusal).unwrap(), Item | Refusal)
    async with team.start() as client:
        task = await client.submit("…")
        assert_type((await task.result()).output["name"], Any)
        try:
            assert_type((await task.result(output=list[Item])).unwrap(), list[Item])
        except TaskError as error:
            assert_type(error.result.output, Any)
