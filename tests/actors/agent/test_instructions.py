"""Instructions from a file, a template or a function."""

import asyncio
from itertools import count
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator

from callboard import Agent, CallboardError, Context, Team
from callboard.contracts.events.assignment import Instructed
from callboard.observability.timeline import timeline
from callboard.testing import replay
from support.cli import Cli
from support.model_server import HANG, ModelServer, calls
from support.world import World, in_turn, system, until, virtual


def one(instructions, **agent):
    tools = {"look": {"python": lambda: "seen", "effect": "read"}}
    return {"agents": {"a": {"instructions": instructions, **agent}}, "tools": tools}


@pytest.mark.parametrize("given", [lambda path: {"file": path.name}, lambda path: path])
@virtual
async def test_a_file_is_literal_however_it_was_saved(tmp_path, given):
    (path := tmp_path / "a.md").write_text("${HOME} {{ é }}\r\nB", "utf-8-sig", newline="")
    async with World(one(given(path)), base=tmp_path) as world:
        assert (await world.run()).output == "${HOME} {{ é }}\nB(go)"


@pytest.mark.parametrize(
    ("instructions", "cause"),
    [
        ({"file": "absent.md"}, "absent.md: This cannot be read"),
        ({"template": "{{ imput.name }}"}, "Did you mean 'input'"),
        ({"template": "{{ input"}, "In `{{ input`"),
        ({"templat": "x"}, "Did you mean 'template'"),
        ({"template": "x", "file": "y"}, "one of `file`, `template` and `python`"),
        (["x"], "must be text"),
        (lambda input, other: "", "needs 'other'"),
    ],
)
def test_a_mistake_is_found_when_the_team_is_built(instructions, cause):
    with pytest.raises(CallboardError) as raised:
        Team("shop", agents=[Agent("a", model="m", instructions=instructions)])
    assert cause in str(raised.value)


@virtual
async def test_a_template_is_filled_in_once_and_values_stay_text():
    template = {"template": "{{ input.name }} has {{ metadata.plan }} at {{ tenant }}"}
    async with World(one(template)) as world:
        await world.run({"name": "{{ 6 * 7 }}"}, metadata={"plan": "gold"}, tenant="acme")
        missing = await world.run({"name": "Ada"})

        assert list(map(system, world.model.requests)) == ["{{ 6 * 7 }} has gold at acme"]
        assert missing.error.code == "bad_expression"
        assert "instructions of a" in missing.error.message and "plan" in missing.error.message


@virtual
async def test_a_function_is_not_asked_again_once_it_has_answered():
    answers = ["Be brief."]

    async def brief():
        return answers.pop()

    async with World(one(brief), system) as world:
        assert (await world.run()).output == "Be brief."


@virtual
async def test_a_function_runs_once_for_each_assignment_whatever_is_killed():
    numbers, hangs = count(), [HANG]

    async def brief(question: str, context: Context[str]):
        return f"{question} {context.deps} {context.metadata['name']} {next(numbers)}"

    script = in_turn(calls(("look", {})), lambda request: hangs.pop() if hangs else "Done.")
    async with World(one(brief, tools=["look"]), script, deps="shop") as world:
        task = await world.submit(metadata={"name": "Ada"})
        await until(lambda: not hangs)
        await world.stop()
        await world.start()

        assert (await world.result(task)).output == "Done."
        assert list(map(system, world.model.requests)) == ["go shop Ada 0"] * 3
        assert await world.events(task.id, Instructed) == [Instructed("go shop Ada 0")]
        shown = [
            node.details.get("instructions")
            for node in timeline(await world.record(task.id)).walk()
        ]
        assert "go shop Ada 0" in shown


@virtual
async def test_a_function_that_is_killed_runs_again():
    starts = []

    async def brief():
        starts.append(1)
        await asyncio.sleep(5)
        return f"start {len(starts)}"

    async with World(one(brief)) as world:
        task = await world.submit()
        await until(lambda: starts)
        await world.stop()
        await world.start()
        assert (await world.result(task)).output == "start 2(go)"


async def hang():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("brief", "code", "words"),
    [
        (lambda: {}["plan"], "agent_error", "KeyError: 'plan' (test_instructions.py:"),
        (lambda: None, "agent_error", "returned NoneType"),
        (hang, "timeout", "working time"),
    ],
)
@virtual
async def test_a_function_that_fails_costs_only_its_step(brief, code, words):
    async with World(one(brief, timeout=30)) as world:
        error = (await world.run()).error
        assert (error.code, words in error.message, world.model.requests) == (code, True, [])


class Bill(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


@virtual
async def test_a_function_gets_the_input_as_it_was_validated():
    def brief(bill: Bill):
        return f"Owes {bill.cents}"

    agents = {"read": {"python": lambda _: {"cents": 12}, "output": Bill}}
    team = one(brief, accepts=Bill)
    team |= {"agents": team["agents"] | agents, "flows": {"main": ["read", "a"]}}
    async with World(team) as world:
        assert (await world.run()).output.startswith("Owes 1200(")


def test_a_replay_takes_what_a_function_wrote_from_the_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.py").write_text("import uuid\ndef brief():\n    return uuid.uuid4().hex\n")
    with ModelServer() as server:
        Path("team.yaml").write_text(
            f"team: shop\nmodels: {{default: {{name: m, base_url: '{server.url}'}}}}\n"
            "agents: {a: {instructions: {python: 'prompts.py:brief'}}}"
        )
        result = Team.load().run_sync("go", id="t")
    Path("t.json").write_text(Cli(tmp_path)("export", "t", "--format", "record").out)

    assert replay("t.json").output == result.output
