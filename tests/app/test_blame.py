"""A replay names the step where a difference began, not the one where it shows."""

import pytest

from callboard import Agent, Context, Model, Team, steps
from callboard.testing import Difference, replay
from support.cli import Cli
from support.model_server import ModelServer


@pytest.fixture
def blamed(tmp_path, monkeypatch):
    """Records one flow, replays another, and gives the step that is blamed."""
    monkeypatch.chdir(tmp_path)
    with ModelServer() as server:

        def writer(name="writer", instructions="W"):
            return Agent(name, model=Model("m", base_url=server.url), instructions=instructions)

        def blame(then, now):
            Team("shop", flows={"main": then(writer)}).run_sync("go", id="t")
            cli = Cli(tmp_path)
            cli.write("team.yaml", "team: shop\nagents: {a: {python: 'json:dumps'}}")
            cli.write("t.json", cli("export", "t", "--format", "record").out)
            with pytest.raises(Difference) as raised:
                replay("t.json", Team("shop", flows={"main": now(writer)}))
            return raised.value.step

        yield blame


def function(name, output):
    return Agent(name, python=lambda _: output)


def test_a_function_whose_output_changes_a_later_prompt(blamed):
    def flow(output):
        return lambda writer: [
            function("tidy", output),
            Agent("same", python=lambda x: x),
            writer(),
        ]

    assert blamed(flow("old"), flow("new")) == "tidy"


def test_a_function_that_now_fails_before_later_calls(blamed):
    broken = Agent("tidy", python=lambda _: 1 / 0)

    assert blamed(lambda w: [function("tidy", 1), w()], lambda w: [broken, w()]) == "tidy"


def test_a_function_that_changes_only_the_ending(blamed):
    assert blamed(lambda w: [w(), function("end", 1)], lambda w: [w(), function("end", 2)]) == "end"


def test_a_delegate_and_not_its_leader(blamed):
    async def lead(input, context: Context):
        return await context.ask("helper", input)

    def flow(output):
        return lambda w: [Agent("lead", python=lead, delegates=[function("helper", output)]), w()]

    assert blamed(flow("old"), flow("new")) == "helper"


def test_a_changed_prompt_and_not_an_earlier_output_that_it_never_sees(blamed):
    def flow(clock, instructions):
        return lambda w: [function("clock", clock), steps.value("fixed"), w("writer", instructions)]

    assert blamed(flow(1, "old"), flow(2, "new")) == "writer"


def test_the_first_of_the_steps_that_are_gone(blamed):
    start = function("start", "go")

    assert blamed(lambda w: [start, w("zoe"), w("abe")], lambda w: [start]) == "zoe"
