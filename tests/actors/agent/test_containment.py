"""Code that is not ours runs as it was meant to, and costs no more than its step if it fails."""

import asyncio

import pytest

from callboard import Context
from callboard.actors.agent import user_code
from support.model_server import calls, echo
from support.world import World, in_turn, tool_results, user, virtual

PAYING = in_turn(calls(("pay", {})), lambda request: tool_results(request)[-1])


def team(pay):
    return {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay}}}


async def receipts():
    yield "paid"


def blocking_receipts():
    yield "paid"


async def forgets_to_await():
    return asyncio.sleep(0, ["paid"])


@pytest.mark.parametrize("pay", [receipts, blocking_receipts, forgets_to_await, lambda: receipts()])
@virtual
async def test_a_generator_or_a_coroutine_is_run_to_its_end(pay):
    async with World(team(pay), PAYING) as world:
        result = await world.run()

        assert (result.output, result.degraded) == ('["paid"]', [])


@virtual
async def test_a_generator_that_raises_is_not_recorded_as_done():
    def pay():
        yield "begun"
        raise TimeoutError

    async with World(team(pay), PAYING) as world:
        assert [action.outcome for action in (await world.run()).actions] == ["unknown"]


@virtual
async def test_a_result_that_cannot_be_stored_is_listed_in_degraded():
    async with World(team(lambda: {"id": 4711, "by": object()}), PAYING) as world:
        result = await world.run()

        [action], [note] = result.actions, result.degraded
        assert (action.outcome, note.code, note.message[:7]) == ("done", "result_lost", "pay ran")
        assert '{"id":4711,"by":"<object>"}' in result.output


@pytest.mark.parametrize("error", [KeyError(), SystemExit(), asyncio.CancelledError()], ids=repr)
@virtual
async def test_an_exception_in_a_model_adapter_fails_one_step(error):
    def script(request):
        if user(request) == "poison":
            raise error
        return echo(request)

    async with World({"agents": {"a": {}}}, script) as world:
        assert (await world.run("poison")).error.code == "model_rejected"
        assert (await world.run()).status == "completed"


@virtual
async def test_a_fault_of_our_own_around_a_tool_fails_one_step_and_hides_no_action(monkeypatch):
    monkeypatch.setattr(user_code, "raised_by", lambda *_: 1 / 0)
    async with World(team(lambda: {}["receipt"]), PAYING) as world:
        result = await world.run()
        assert (result.error.code, result.actions[0].outcome) == ("internal_error", "unknown")

        monkeypatch.undo()
        assert (await world.run()).status == "completed"


@virtual
async def test_a_function_screen_sees_its_history():
    def polite(message, context: Context):
        return all("rude" not in said for said, _ in context.history)

    agents = {"polite": {"python": polite, "history": 1}, "a": {}}
    async with World({"agents": agents, "screen": "polite", "flows": {"main": "a"}}) as world:
        assert (await world.run(history=[("Be rude.", "No.")])).error.code == "refused"
        assert (await world.run(history=[("Be rude.", ""), ("Hi.", "")])).status == "completed"
