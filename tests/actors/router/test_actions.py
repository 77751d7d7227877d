"""Tools that change the world: never twice without a person's word, and always listed."""

import asyncio
import json
import threading
from urllib.error import HTTPError

import pytest

from callboard import CallboardError, Context
from callboard.bus.base import BusError
from support.model_server import HANG, calls
from support.world import World, by_agent, in_turn, this_process, tool_results, until, virtual

SYSTEM = ("router", "synthesizer", "watchdog")
PAY = in_turn(calls(("pay", {"order": "17"})), lambda request: tool_results(request)[-1])


class Bank:
    def __init__(self, seconds=10):
        self.seconds, self.ledger, self.keys = seconds, [], []

    async def pay(self, order: str, context: Context):
        self.ledger.append(order)
        self.keys.append(context.idempotency_key)
        await asyncio.sleep(self.seconds)
        await this_process.get().bus.breathe()
        return "paid"

    def team(self, agent=None, others=None, **tool):
        agents = {
            "clerk": {"instructions": "clerk", "tools": ["pay"], **(agent or {})},
            **(others or {}),
        }
        return {
            "agents": agents,
            "tools": {"pay": {"python": self.pay, **tool}},
            "flows": {"main": "clerk"},
        }


def outcomes(result):
    return [action.outcome for action in result.actions]


async def killed_during_the_tool(world, bank):
    task = await world.submit()
    await until(lambda: bank.ledger)
    await world.stop()
    await world.start()
    return await world.result(task)


@virtual
async def test_a_once_tool_whose_outcome_a_crash_hid_waits_for_a_person():
    bank = Bank()
    async with World(bank.team(), PAY) as world:
        result = await killed_during_the_tool(world, bank)
        [question] = result.waiting_for
        assert (question.kind, question.arguments) == ("unknown_outcome", {"order": "17"})
        assert "paused" in question.reason
        assert outcomes(result) == ["unknown"]
        with pytest.raises(CallboardError, match="result as the value"):
            await world.client.approve(question.id)

        result = await world.approve(result, "It went through.")
        assert (result.output, outcomes(result), bank.ledger) == (
            "It went through.",
            ["done"],
            ["17"],
        )


@virtual
async def test_a_person_can_have_it_run_again_with_the_same_key():
    bank = Bank()
    async with World(bank.team(), PAY) as world:
        result = await world.approve(await killed_during_the_tool(world, bank), retry=True)

        assert (result.output, outcomes(result), bank.ledger) == ("paid", ["done"], ["17", "17"])
        assert len(set(bank.keys)) == 1


@virtual
async def test_rejecting_an_unknown_outcome_fails_the_step():
    bank = Bank()
    async with World(bank.team(), PAY) as world:
        result = await world.reject(await killed_during_the_tool(world, bank))

        assert (result.error.code, outcomes(result)) == ("unknown_outcome", ["unknown"])


@pytest.mark.parametrize("effect", ["read", "idempotent"])
@virtual
async def test_a_repeatable_tool_is_run_again_with_the_same_key(effect):
    bank = Bank()
    async with World(bank.team(effect=effect), PAY) as world:
        result = await killed_during_the_tool(world, bank)

        assert (result.output, len(bank.keys), len(set(bank.keys))) == ("paid", 2, 1)
        assert outcomes(result) == ([] if effect == "read" else ["done"])


@virtual
async def test_each_call_has_its_own_key_even_with_the_same_arguments():
    bank, twice = Bank(), calls(("pay", {"order": "17"}), ("pay", {"order": "17"}))
    async with World(bank.team(effect="idempotent"), in_turn(twice, "done")) as world:
        await world.run()
        await world.run()

        assert len(set(bank.keys)) == 4


@virtual
async def test_a_paused_process_that_wakes_withdraws_the_question():
    bank = Bank(seconds=1)
    async with World(bank.team(), PAY, start=False) as world:
        await world.start(*SYSTEM)
        first = await world.start("clerk")
        task = await world.submit()
        await until(lambda: bank.ledger)
        first.bus.pause(60)
        await world.start("clerk")
        assert (await world.result(task)).status == "waiting"
        await asyncio.sleep(70)

        result = await world.result(task)
        assert (result.output, outcomes(result), bank.ledger) == ("paid", ["done"], ["17"])


@virtual
async def test_a_timeout_of_a_once_tool_is_an_unknown_outcome():
    bank = Bank()
    async with World(bank.team(timeout=2), PAY) as world:
        result = await world.run()

        assert [question.kind for question in result.waiting_for] == ["unknown_outcome"]


async def test_a_thread_that_finishes_after_its_timeout_withdraws_the_question(bus):
    release = threading.Event()

    def pay(order: str):
        release.wait(30)
        return "paid late"

    team = {
        "agents": {"clerk": {"tools": ["pay"]}},
        "tools": {"pay": {"python": pay, "timeout": 0.1}},
    }
    async with World(team, PAY, bus=bus) as world:
        task = await world.submit()
        assert (await world.result(task)).status == "waiting"
        release.set()

        events = [event.type async for event in task.events()]
        assert "question.closed" in events
        assert (await world.result(task)).output == "paid late"


@pytest.mark.full
@virtual
async def test_a_tool_that_runs_for_an_hour_keeps_its_lease_and_starts_once():
    bank = Bank(seconds=3600)
    async with World(bank.team(timeout="2h"), PAY) as world:
        await world.start()
        result = await world.run()

        assert (result.output, bank.ledger) == ("paid", ["17"])


@virtual
async def test_an_action_whose_result_cannot_be_stored_is_not_reported_as_failed():
    team = {
        "agents": {"a": {"tools": ["pay"]}},
        "tools": {"pay": {"python": lambda order: object()}},
    }
    async with World(team, PAY) as world:
        result = await world.run()

        assert (outcomes(result), result.output[:4]) == (["done"], "Done")


@virtual
async def test_a_step_that_has_acted_goes_to_a_person_and_never_to_another_agent():
    bank = Bank()
    agent = {"max_steps": 2, "fallback": ["spare", "human"]}
    team = bank.team(agent, {"spare": {"instructions": "spare", "tools": ["pay"]}})
    async with World(team, lambda _: calls(("pay", {"order": "17"}))) as world:
        result = await world.run()

        assert "already acted" in result.waiting_for[0].reason
        assert bank.ledger == ["17"]


@virtual
async def test_a_delegates_action_also_bars_its_parents_fallback():
    bank = Bank()
    boss = {"instructions": "boss", "delegates": ["clerk"], "max_steps": 2, "fallback": ["clerk"]}
    team = bank.team(others={"boss": boss}) | {"flows": {"main": "boss"}}
    async with World(team, by_agent(clerk=PAY, boss=calls(("clerk", {"task": "x"})))) as world:
        result = await world.run()

        assert (result.error.code, bank.ledger, outcomes(result)) == ("max_steps", ["17"], ["done"])


@virtual
async def test_the_actions_of_a_cancelled_branch_are_listed():
    async def quick(_):
        await asyncio.sleep(1)
        return "first"

    bank = Bank(seconds=3)
    race = {"parallel": ["quick", "clerk"], "join": {"first": True}}
    team = bank.team(others={"quick": {"python": quick}}) | {"flows": {"main": race}}
    async with World(team, PAY) as world:
        result = await world.run()

        assert (result.output, outcomes(result)) == ({"quick": "first", "clerk": None}, ["done"])


@virtual
async def test_nothing_runs_before_approval_and_a_rejection_reaches_the_model():
    bank = Bank()
    async with World(bank.team(approval="human"), PAY) as world:
        waiting = await world.run()
        assert (waiting.waiting_for[0].kind, outcomes(waiting)) == ("tool", ["requested"])
        result = await world.reject(waiting, "Too much.")

        assert "Too much." in json.loads(result.output)["error"]["message"]
        assert (outcomes(result), bank.ledger) == (["rejected"], [])


@virtual
async def test_edited_arguments_are_checked_used_and_told_to_the_model():
    bank = Bank()
    async with World(bank.team(approval="human"), PAY) as world:
        good = await world.approve(await world.run(), {"order": "18"})
        waiting = await world.run()
        with pytest.raises(CallboardError, match="does not fit the schema"):
            await world.approve(waiting, {"nonsense": 1})

        assert (bank.ledger, good.actions[0].arguments) == (["18"], {"order": "18"})
        assert "changed the arguments" in good.output
        assert (await world.approve(waiting)).output == "paid"


@virtual
async def test_an_approval_covers_one_call_only():
    bank, pay = Bank(), calls(("pay", {"order": "17"}))
    async with World(bank.team(approval="human"), in_turn(pay, pay, "done")) as world:
        first = await world.run()
        second = await world.approve(first)

        assert (second.status, bank.ledger) == ("waiting", ["17"])
        with pytest.raises(CallboardError, match="first decision stands"):
            await world.client.approve(first.waiting_for[0].id)


@pytest.mark.parametrize(
    ("when", "status"),
    [
        ("arguments.order == '17'", "waiting"),
        ("arguments.order == '1'", "completed"),
        ("arguments.x > 1", "waiting"),
    ],
)
@virtual
async def test_approval_is_needed_when_its_condition_holds_or_cannot_be_worked_out(when, status):
    async with World(Bank().team(approval={"by": "human", "when": when}), PAY) as world:
        assert (await world.run()).status == status


@pytest.mark.parametrize(
    ("verdict", "status", "outcome"),
    [
        ({"approve": True}, "waiting", "requested"),
        ({"approve": False}, "completed", "rejected"),
        ("gibberish", "completed", "rejected"),
    ],
)
@virtual
async def test_a_chain_asks_the_reviewer_first_and_a_failed_review_is_a_no(
    verdict, status, outcome
):
    bank = Bank()
    team = bank.team(others={"checker": {"instructions": "checker"}}, approval=["checker", "human"])
    async with World(team, by_agent(clerk=PAY, checker=verdict)) as world:
        result = await world.run()
        assert (result.status, outcomes(result), bank.ledger) == (status, [outcome], [])

        if status == "waiting":
            assert (await world.approve(result)).output == "paid"


@virtual
async def test_a_cached_tool_runs_once_per_task_across_its_agents():
    bank = Bank()
    team = bank.team(others={"second": {"tools": ["pay"]}}, effect="read", cache=True)
    async with World(team | {"flows": {"main": ["clerk", "second"]}}, PAY) as world:
        assert [(await world.run()).output for _ in range(2)] == ["paid", "paid"]
        assert len(bank.ledger) == 2


class ReadTimeout(Exception):  # noqa: N818 - as HTTP libraries name it
    pass


def wrapped(cause):
    error = RuntimeError("The payment failed.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ReadTimeout(), "unknown"),
        (wrapped(ConnectionResetError()), "unknown"),
        (wrapped(ConnectionRefusedError()), "failed"),
        (HTTPError("url", 504, "Gateway Timeout", None, None), "unknown"),
        (HTTPError("url", 404, "Not Found", None, None), "failed"),
        (asyncio.CancelledError(), "unknown"),
        (BusError("bus_unreachable", "Another team's bus."), "failed"),
        (ValueError("No such order."), "failed"),
    ],
)
@virtual
async def test_a_request_that_got_no_answer_is_not_reported_as_a_failure(error, outcome):
    def pay(order):
        raise error

    async with World(
        {"agents": {"a": {"tools": ["pay"]}}, "tools": {"pay": {"python": pay}}}, PAY
    ) as world:
        assert outcomes(await world.run()) == [outcome]


@virtual
async def test_a_deadline_does_not_cut_an_action_short():
    async with World(Bank(seconds=4).team() | {"deadline": 2}, PAY) as world:
        result = await world.run()

        assert (result.error.code, outcomes(result)) == ("deadline", ["done"])


@virtual
async def test_a_call_whose_outcome_is_unknown_is_not_made_again_by_another_step_unasked():
    bank = Bank()
    team = bank.team(others={"boss": {"instructions": "boss", "delegates": ["clerk"]}}, timeout=1)
    boss = in_turn(calls(("clerk", {"task": "pay"})), calls(("clerk", {"task": "try again"})), "no")
    async with World(team | {"flows": {"main": "boss"}}, by_agent(boss=boss, clerk=PAY)) as world:
        asked_again = await world.reject(await world.run())

        assert [question.kind for question in asked_again.waiting_for] == ["tool"]
        assert outcomes(await world.reject(asked_again)) == ["unknown", "rejected"]
        assert bank.ledger == ["17"]


@virtual
async def test_a_call_that_hung_for_all_the_agents_time_can_still_be_answered():
    async with World(Bank(seconds=500).team({"timeout": 30}), PAY) as world:
        assert (await world.approve(await world.run(), "It went through.")).status == "completed"


@virtual
async def test_a_running_tasks_status_shows_how_its_actions_stand():
    async with World(
        Bank(seconds=0.1).team(), in_turn(calls(("pay", {"order": "1"})), HANG)
    ) as world:
        task = await world.submit()
        await asyncio.sleep(0.5)

        assert outcomes(await task.status()) == ["done"]
